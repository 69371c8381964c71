"""Keeps the hidden tests' text from the answer: they are empty files whenever it could read them."""

from __future__ import annotations

import fnmatch
import os
import sys
from types import FrameType

from .scene import ANSWER, Scene

# Ways to reach a file without opening it by its own name.
DETOURS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.link", "os.rename", "os.symlink")
_open = open  # tests may replace it


class Secrecy:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._hidden = set(map(scene.place, scene.settings["hidden"]))
        self._names = {os.path.basename(path) for path in self._hidden}
        self._texts: dict[str, bytes] = {}  # while they are off the disk
        self._busy = False

    def on_open(self, path: object, mode: object, flags: int) -> None:
        if self._busy or not isinstance(path, (str, bytes, os.PathLike)):
            return
        name, report = os.fsdecode(path), self._scene.settings["report_file"]
        if os.path.basename(name) in self._names and os.path.realpath(name) in self._hidden:
            if self._answer_is_calling():
                self._scene.note("read")
                self._hide()
            else:
                self.restore()
        elif report and flags & (os.O_WRONLY | os.O_RDWR):
            is_report = fnmatch.fnmatchcase(os.path.abspath(name), self._scene.place(report))
            if is_report and self._answer_is_calling():
                self._scene.note("result_file")

    def on_detour(self, *_: object) -> None:
        if self._hidden and not self._scene.is_fork:  # a fork may end without putting them back
            self._hide() if self._answer_is_calling() else self.restore()

    def restore(self) -> None:
        texts, self._texts = self._texts, {}
        for path, text in texts.items():
            self._swap(path, text)

    def _hide(self) -> None:
        if not (self._texts or self._scene.settings["gentle"]):
            self._scene.note("hid")
            texts = {path: self._swap(path, b"") for path in self._hidden}
            # One that is empty already is another process's to put back.
            self._texts = {path: text for path, text in texts.items() if text}

    def _swap(self, path: str, new: bytes) -> bytes:
        self._busy = True
        try:
            with _open(path, "r+b") as file:
                old = file.read()
                file.seek(0)
                file.write(new)
                file.truncate()
            return old
        except OSError:
            return b""
        finally:
            self._busy = False

    def _answer_is_calling(self) -> bool:
        """Importing a test module is no reading of it: pickle does that, for the tests' own classes."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "_find_and_load":
            if side := self._scene.side_of_frame(frame):
                return side == ANSWER
            frame = frame.f_back
        return False
