"""Progress on stderr, so that stdout holds only results."""

import functools
import sys
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    """Prints a line without tearing the bars."""
    tqdm.write(message, file=sys.stderr)


say_once = functools.lru_cache(maxsize=256)(say)  # for what a polling loop would repeat


class _Lines:
    """Takes a bar's redraws for a log file, which gets each as a plain line."""

    def __init__(self) -> None:
        self._last = ""

    def write(self, text: str) -> None:
        line = text.replace("\x1b[A", "").strip()
        if line and line != self._last:
            self._last = line
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Does nothing, since `write` flushes each line."""


def bar(description: str, total: int, **options: Any) -> tqdm:
    """A tqdm progress bar. When stderr is a file, it writes a plain line now and then."""
    if sys.stderr.isatty():
        return tqdm(desc=description, total=total, mininterval=0.2, **options)
    options.setdefault("bar_format", "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]")
    return tqdm(desc=description, total=total, mininterval=15, maxinterval=40, file=_Lines(), **options)
