"""Parses Python that is never run out here."""

import ast
import threading
import warnings

MAX_SOURCE_MB = 2
# Neither the warnings' filters nor Python 3.11's parser may be used by two threads at once.
_LOCK = threading.Lock()


def squeeze(text: str) -> str:
    """For comparing code whatever its layout."""
    return "".join(text.split())


def parse(source: str) -> ast.Module | None:
    """None if it does not parse. As bytes, so that a coding line means what it will to the interpreter."""
    try:
        with _LOCK, warnings.catch_warnings(action="ignore"):
            return ast.parse(source.encode(errors="surrogateescape"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
