"""Reads JSON Lines, naming the file, line and cause of whatever is wrong."""

import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

from swe17_jax.errors import InputError, require

# After decompression: callers hold every row in memory.
MAX_LINE_MB = 64
MAX_FILE_MB = 1024


def read_jsonl(path: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Line number and object of each row of a UTF-8 file, which is gzipped if its name ends in .gz."""
    name = os.path.expanduser(path)
    try:
        with gzip.open(name) if name.lower().endswith(".gz") else open(name, "rb") as stream:
            yield from parse_jsonl(stream, name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None


def read_json(path: str | os.PathLike[str]) -> Any:
    """A UTF-8 file that holds one JSON value."""
    with open(path, "rb") as file, naming(os.fspath(path)):
        data = file.read((MAX_FILE_MB << 20) + 1)
        require(len(data) <= MAX_FILE_MB << 20, f"the file is over the limit of {MAX_FILE_MB} MB")
        return _parse(data, "the file must hold one whole value")


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts the place before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def parse_jsonl(stream: io.BufferedIOBase, source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The same for an open stream, which messages call `source`."""
    number = size = rows = 0
    while True:
        number += 1
        try:
            # Split as bytes: str.splitlines would also split at a U+2028 inside a string.
            line = stream.readline((MAX_LINE_MB << 20) + 1)
            size += len(line)
            require(len(line) <= MAX_LINE_MB << 20, f"the line is over the limit of {MAX_LINE_MB} MB")
            require(size <= MAX_FILE_MB << 20, f"the file is over the limit of {MAX_FILE_MB} MB")
            row = _parse_line(line)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{source}, line {number}: the gzip data is cut or damaged ({error})") from None
        except ValueError as error:
            raise InputError(f"{source}, line {number}: {error}") from None
        if not line:
            break
        if row is not None:
            rows += 1
            yield number, row
    require(rows, f"{source} is empty")


def _parse_line(line: bytes) -> dict[str, Any] | None:
    if not (start := line.decode("utf-8-sig", "replace").rstrip()[:20]):
        return None
    row = _parse(line, "each line must hold one whole object")
    require(isinstance(row, dict), f"each line must hold one JSON object, not {start!r}")
    return row


def _parse(data: bytes, rule: str) -> Any:
    try:
        text = data.decode("utf-8-sig").rstrip()
        row = json.loads(text, object_pairs_hook=_unique_keys)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 (byte {error.start + 1}); save the file as UTF-8") from None
    except UnicodeEncodeError as error:
        raise InputError(f"a string holds the lone surrogate {error.object[error.start]!a}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise InputError(
            f"cut or invalid JSON ({error.msg.removesuffix(' at')} at {place}); {rule}"
        ) from None
    except RecursionError:
        raise InputError("nested too deeply") from None
    return row


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = {}
    for key, value in pairs:
        if key in row:  # json would silently keep the last
            raise InputError(f"the key {key[:60]!r} appears twice in one object")
        row[key] = value
    return row
