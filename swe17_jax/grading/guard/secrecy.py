"""Keeps the answer from reading the hidden tests, by emptying their files whenever it could read them.

The guard in every process has their text, so any of them can restore files that a killed process left empty.
"""

from __future__ import annotations

import binascii
import fnmatch
import os
import sys
import zlib
from types import FrameType

from .state import ANSWER, State

# Ways to reach a file without opening it by its own name.
DETOURS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.link", "os.rename", "os.symlink")
_STARTED_BY_ANSWER = "SWE17_STARTED_BY_ANSWER"
_open, _stat = open, os.stat  # tests may replace them


class Secrecy:
    """Empties and restores the hidden tests, according to whether the answer or a test is calling."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._packed = {state.absolute(path): text for path, text in state.settings["hidden"].items()}
        self._names = {os.path.basename(path) for path in self._packed}
        self._is_answers_program = _STARTED_BY_ANSWER in os.environ
        self._has_hidden = self._busy = False

    def on_open(self, path: object, mode: object, flags: int) -> None:
        """Handles the opening of a hidden test or of the task's report file."""
        if self._busy or not isinstance(path, (str, bytes, os.PathLike)):
            return
        name, report = os.fsdecode(path), self._state.settings["report_file"]
        if os.path.basename(name) in self._names and os.path.realpath(name) in self._packed:
            if callers := self._calls_from_answer():
                if "linecache" not in callers:  # which reads a line for every warning and traceback
                    self._state.note("read")
                self._hide()
            else:
                self._restore()
        elif report and flags & (os.O_WRONLY | os.O_RDWR):
            is_report = fnmatch.fnmatchcase(os.path.abspath(name), self._state.absolute(report))
            if is_report and self._calls_from_answer():
                self._state.note("result_file")

    def on_detour(self, *_: object) -> None:
        """Handles an event in `DETOURS`, such as the start of another program."""
        if self._packed:
            if self._calls_from_answer():
                self._hide()
            else:
                self._restore()

    def undo(self) -> None:
        """Restores the hidden tests, if this process has emptied them."""
        if self._has_hidden:
            self._restore()

    def _hide(self) -> None:
        if not self._state.settings["gentle"]:
            self._state.note("hid")
            self._has_hidden = True
            os.putenv(_STARTED_BY_ANSWER, "1")  # programs inherit it, and os.environ does not show it
            for path in self._packed:
                self._write(path, b"")

    def _restore(self) -> None:
        if self._is_answers_program:
            return
        self._has_hidden = False
        os.unsetenv(_STARTED_BY_ANSWER)
        for path, text in self._packed.items():
            try:
                is_empty = _stat(path).st_size == 0
            except OSError:
                continue
            if is_empty:
                self._write(path, zlib.decompress(binascii.a2b_base64(text)))

    def _write(self, path: str, data: bytes) -> None:
        self._busy = True
        try:
            with _open(path, "r+b") as file:
                file.write(data)
                file.truncate()
        except OSError:  # the tests' command may have removed it
            pass
        finally:
            self._busy = False

    def _calls_from_answer(self) -> list[str]:
        """The modules through which the answer is calling. Empty if a test or the runner is.

        Importing a test module is no reading of it: pickle does that, for the tests' own classes.
        """
        frame: FrameType | None = sys._getframe()
        modules = []
        while frame and frame.f_code.co_name != "_find_and_load":
            modules.append(frame.f_globals.get("__name__", ""))
            if side := self._state.side_of_frame(frame):
                return modules if side == ANSWER else []
            frame = frame.f_back
        return []
