import gzip

import pytest

from swe17_jax import jsonl
from swe17_jax.errors import InputError
from swe17_jax.jsonl import read_jsonl

CLEAN = '{"a": "é\u2028\x85"}\n{"b": "\\ud83d\\ude00"}\n'.encode()
ROWS = [{"a": "é\u2028\x85"}, {"b": "😀"}]
BOM = b"\xef\xbb\xbf"


def read(tmp_path, data, name="f.jsonl"):
    (tmp_path / name).write_bytes(data)
    return list(read_jsonl(tmp_path / name))


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (CLEAN, [1, 2]),
        (CLEAN.rstrip(), [1, 2]),
        (BOM + CLEAN.replace(b"\n", b"\r\n"), [1, 2]),
        (CLEAN.replace(b"\n", b"\n" + BOM), [1, 2]),
        (b"\n" + CLEAN.replace(b"\n", b"\n \t\n"), [2, 4]),
    ],
)
def test_spellings_of_one_file(tmp_path, data, lines):
    expected = list(zip(lines, ROWS, strict=True))
    assert read(tmp_path, data) == read(tmp_path, gzip.compress(data), "f.jsonl.gz") == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (BOM + b"\n\n", "is empty"),
        (CLEAN[:-5], "line 2: cut or invalid JSON"),
        (b'{}\n{"a": "\xe9"}', "line 2: not UTF-8"),
        ("{}".encode("utf-16"), "line 1: not UTF-8"),
        (b"[{}]", "line 1: each line must hold one JSON object"),
        (b"null", "line 1: each line must hold one JSON object"),
        (b'{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        (b'{"a": "\\uD800"}', "line 1: .* lone surrogate"),
        pytest.param(b'{"a":' + b"[" * 100_000, "line 1: nested too deeply", id="deep"),
        pytest.param(b'{"a":' + b"9" * 5000 + b"}", "line 1: .*digits", id="long integer"),
    ],
)
def test_bad_files(tmp_path, data, message):
    with pytest.raises(InputError, match=rf"f\.jsonl.* {message}") as error:
        read(tmp_path, data)
    assert len(str(error.value)) < len(str(tmp_path)) + 200


def test_bad_gzip(tmp_path):
    data = gzip.compress(CLEAN)
    for damaged in (CLEAN, data[:-1], data[:20], data[:10] + b"\xff" * 30):
        with pytest.raises(InputError, match=r"f\.gz, line \d: the gzip data is cut or damaged"):
            read(tmp_path, damaged, "f.gz")


def test_missing_file_or_folder(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent: No such file"):
        list(read_jsonl(tmp_path / "absent"))
    with pytest.raises(InputError, match="Is a directory"):
        list(read_jsonl(tmp_path))


@pytest.mark.parametrize(("limit", "what"), [("MAX_LINE_MB", "line"), ("MAX_FILE_MB", "file")])
def test_limits_count_decompressed_bytes(tmp_path, monkeypatch, limit, what):
    monkeypatch.setattr(jsonl, limit, 1)
    with pytest.raises(InputError, match=f"line 1: the {what} is over the limit of 1 MB"):
        read(tmp_path, gzip.compress(b" " * (2 << 20) + b"{}"), "f.gz")
