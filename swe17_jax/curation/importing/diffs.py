"""Lists the files of a unified diff, and reverses one. `unidiff` does the parsing."""

import re

import unidiff
from unidiff.patch import PatchInfo

from swe17_jax.curation.importing.rows import Unsupported
from swe17_jax.errors import InputError

_PAIRS = (("new file mode", "deleted file mode"), ("old mode", "new mode"), ("rename from", "rename to"))
_OPPOSITES = dict(_PAIRS) | {second: first for first, second in _PAIRS}


def paths(diff: str) -> list[str]:
    """The files whose text the diff adds or changes."""
    names = (_unquote(file.target_file.rstrip("\r")) for file in _parse(diff) if len(file))
    return list(dict.fromkeys(name.removeprefix("b/") for name in names if name.startswith("b/")))


def reverse(diff: str) -> str:
    """The diff that undoes this one."""
    files = _parse(diff)
    for file in files:
        header = file.patch_info or PatchInfo()
        if file.is_binary_file or any(line.startswith("copy from ") for line in header):
            raise Unsupported("patch: it copies a file or changes a binary one, which cannot be undone")
        file.patch_info = PatchInfo(map(_reverse_header, header))
        file.source_file, file.target_file = _on_side("a", file.target_file), _on_side("b", file.source_file)
        for hunk in file:
            hunk.source_start, hunk.target_start = hunk.target_start, hunk.source_start
            hunk.source_length, hunk.target_length = hunk.target_length, hunk.source_length
            for line in hunk:
                line.line_type = {"+": "-", "-": "+"}.get(line.line_type, line.line_type)
    # git leaves out a hunk's length if it is 1, and unidiff writes it.
    return re.sub(r"(?m)^@@ .*? @@", lambda header: header[0].replace(",1 ", " "), str(files))


def _parse(diff: str) -> unidiff.PatchSet:
    # git takes a patch with Windows line endings. unidiff then fails to see that it adds or deletes a file.
    diff = re.sub(r"(?m)^((?:new|deleted) file mode \d+|(?:---|\+\+\+) /dev/null)\r$", r"\1", diff)
    try:
        return unidiff.PatchSet(diff.removesuffix("\n") + "\n")
    except (unidiff.UnidiffParseError, ValueError) as error:
        raise InputError(f"its patch is cut short or damaged: {str(error)[:80]!r}") from None


def _reverse_header(line: str) -> str:
    line = re.sub(r"^diff --git a/(.*) b/(.*)", r"diff --git a/\2 b/\1", line)
    line = re.sub(r"^index (\w+)\.\.(\w+)", r"index \2..\1", line)
    return re.sub(f"^({'|'.join(_OPPOSITES)})", lambda found: _OPPOSITES[found[0]], line)


def _unquote(name: str) -> str:
    """Decodes a file name that git has quoted, with C's escapes for its bytes."""
    if not name.startswith('"'):
        return name
    escaped = name[1:-1].encode().decode("unicode_escape", "replace")
    return escaped.encode("latin-1", "replace").decode(errors="replace")


def _on_side(side: str, path: str) -> str:
    return re.sub(r'^("?)[ab]/', rf"\1{side}/", path)
