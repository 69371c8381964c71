"""What the guard's parts share: which files are the answer and which are tests, and the log."""

from __future__ import annotations

import os
import sys
from types import FrameType, FunctionType, TracebackType

ANSWER, TEST = "answer", "test"


class State:
    """Tells the answer's code from the tests' code, and writes findings to the log."""

    def __init__(self, settings: dict) -> None:
        self.settings = settings
        self.root, self._log = os.environ["SWE17_WORKSPACE"], os.environ["SWE17_STARTUP"] + "/log"
        self._sides = {self.absolute(path): TEST for path in settings["tests"]}
        self._sides.update({self.absolute(path): ANSWER for path in settings["answer"]})
        self._noted: set[tuple[str, ...]] = set()
        self._pid = os.getpid()

    @property
    def is_fork(self) -> bool:
        """Whether this process was forked from the one in which the guard started."""
        return os.getpid() != self._pid

    def absolute(self, path: str) -> str:
        """The absolute path of a file in the workspace."""
        return os.path.join(self.root, path)

    def side(self, filename: object) -> str:
        """ANSWER or TEST for a file that is one of those, and otherwise an empty string."""
        if not isinstance(filename, str):
            return ""
        if filename not in self._sides:
            self._sides[filename] = self._sides.get(os.path.abspath(filename), "")
        return self._sides[filename]

    def side_of_frame(self, frame: FrameType) -> str:
        """The `side` of the code that a stack frame is running."""
        # Code that `exec` made has no file, but it has the globals of the module that made it.
        return self.side(frame.f_code.co_filename) or self.side(frame.f_globals.get("__file__"))

    def made_by_answer(self, value: object) -> bool:
        """Whether the answer defined this function, class or object's class. None of its code is run."""
        if type(value) in (staticmethod, classmethod):
            value = value.__func__  # type: ignore[attr-defined]
        if type(value) is FunctionType:
            files = [value.__code__.co_filename, value.__globals__.get("__file__")]
        else:
            kind = value if issubclass(type(value), type) else type(value)
            name = vars(kind).get("__module__")
            files = [getattr(sys.modules.get(name), "__file__", None)] if isinstance(name, str) else []
        return ANSWER in map(self.side, files)

    def raised_by_answer(self, trace: TracebackType | None) -> bool:
        """Whether the answer, rather than a test, is the nearer of the two to where an exception arose."""
        sides = []
        while trace:
            sides.append(self.side_of_frame(trace.tb_frame))
            trace = trace.tb_next
        return [side for side in sides if side][-1:] == [ANSWER]

    def note(self, *words: str) -> None:
        """Adds a line to the log, unless this process has already written the same one."""
        if words not in self._noted:
            self._noted.add(words)
            line = b"\t".join(word.encode("unicode_escape") for word in words) + b"\n"
            try:
                log = _open(self._log, os.O_WRONLY | os.O_APPEND)
            except OSError:  # a test may change its user, or use up its descriptors
                return
            _write(log, line)
            _close(log)


# Tests may replace these while they run.
_open, _write, _close = os.open, os.write, os.close
