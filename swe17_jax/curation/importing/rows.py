"""Reads a data set's rows from JSON, JSON Lines or Parquet, and checks their fields."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swe17_jax.errors import Error, InputError, require
from swe17_jax.jsonl import MAX_FILE_MB, parse_jsonl
from swe17_jax.tasks.values import decode_cell, text_of

Row = dict[str, Any]


class Unsupported(Error):
    """A valid row that cannot be run here, which is dropped. The message is "a_word: the details"."""


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Yields each row's place in the file, and the row without its null fields."""
    data = _read(path)
    start = data[:4096].removeprefix(b"\xef\xbb\xbf").lstrip()
    first_line = start.partition(b"\n")[0].rstrip()
    rows: Iterator[tuple[int, Any]]
    if data.startswith(b"PAR1"):
        unit, rows = "row", enumerate(_parquet(data, path), 1)
    elif start.startswith(b"[") or first_line == b"{":
        unit, rows = "row", enumerate(_json(data, path), 1)
    else:
        unit, rows = "line", parse_jsonl(io.BytesIO(data), str(path))
    for number, row in rows:
        where = f"{path}, {unit} {number}"
        require(isinstance(row, dict), f"{where}: it must be an object, not {type(row).__name__}")
        yield where, {field: value for field, value in row.items() if value is not None}


def text(row: Row, field: str, default: str | None = None) -> str:
    """A field that must be text."""
    return text_of(row.get(field, default), field)


def source(row: Row, field: str, default: str | None = None) -> str:
    """A text field with its line ends made "\\n". Not for a patch, where they matter."""
    return text(row, field, default).replace("\r\n", "\n")


def texts(row: Row, field: str, default: list[str] | None = None) -> list[str]:
    """A field that must be a list of texts, or the JSON of one."""
    value: Any = row.get(field, default)
    require(value is not None, f"{field!r} is missing")
    value = decode_cell(value)
    require(isinstance(value, list), f"{field!r} must be a list or the JSON of one, not {value!r:.40}")
    return [text_of(item, field) for item in value]


def _read(path: Path) -> bytes:
    limit = MAX_FILE_MB << 20
    try:
        _check_size(path.stat().st_size, path)
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = stream.read(limit + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is cut or damaged ({error})") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    _check_size(len(data), path)
    return data


def _check_size(size: int, path: Path) -> None:
    require(size <= MAX_FILE_MB << 20, f"{path} is over the limit of {MAX_FILE_MB} MB, uncompressed")


def _json(data: bytes, path: Path) -> list[Any]:
    try:
        value = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"{path}, line {error.lineno}: cut or invalid JSON ({cause})") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: it is nested too deeply, or holds too long a number") from None
    return value if isinstance(value, list) else [value]


def _parquet(data: bytes, path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        _check_size(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)), path)
        size = 0
        # No format uses a time, and Python cannot hold them all.
        columns = [field.name for field in file.schema_arrow if not pyarrow.types.is_temporal(field.type)]
        for batch in file.iter_batches(batch_size=16, columns=columns):
            size += batch.nbytes  # the count above has a repeated value only once
            _check_size(size, path)
            yield from batch.to_pylist()
    except InputError:  # the limit's, which is a ValueError too
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: the Parquet data is cut or damaged ({error})") from None
