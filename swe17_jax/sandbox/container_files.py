"""A container's workspace, read and written by scripts that run inside it.

Each script handles many paths, since it costs a round trip. As in `folder`, no link is followed.
"""

import collections
import errno
import os
import re
import secrets
import shlex
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from swe17_jax.errors import InputError, require
from swe17_jax.records import Kind, Node, Submission
from swe17_jax.sandbox import folder
from swe17_jax.sandbox.config import MAX_FILE_MB
from swe17_jax.sandbox.shell import PRIVATE

_KINDS = {b"f": Kind.FILE, b"l": Kind.LINK, b"d": Kind.FOLDER}
_MAX_BYTES = MAX_FILE_MB << 20  # of a file, and of the files that are read together
_ENTRY = re.compile(rb"(\w) ([0-7]+) (\d+) \./([^\0]+)\0([^\0]*)\0")
_FORMAT = r"'%y %m %s %p\0%l\0'"

# Each of these functions takes a path first. `write` takes its bytes from the script's input.
_PUT = """
set -e
is_folder() { [ -d "$1" ] && [ ! -L "$1" ]; }
remove() { if [ -e "$1" ] || [ -L "$1" ]; then rm -rf "$1"; fi; }
make_folder() { is_folder "$1" || { remove "$1"; mkdir "$1"; }; }
write() { [ -f "$1" ] && [ ! -L "$1" ] || remove "$1"; head -c "$2" >"$1"; }
"""


class _Entry(NamedTuple):
    kind: Kind | None
    mode: int
    size: int
    target: bytes  # of a link


class ContainerFiles:
    """The file methods of `protocols.Sandbox`. A subclass says how to run a script in the workspace."""

    def _chore(self, script: str, stdin: bytes = b"") -> bytes:
        """Returns the script's output. Raises InputError if it fails."""
        raise NotImplementedError

    def read(self, path: str) -> str:
        """The text of a regular file."""
        require(self._regular(path), f"{path!r} {folder.REFUSALS[errno.ENOENT]}")
        found = dict(self.nodes([path]))
        require(found, f"{path!r} is over the limit of {MAX_FILE_MB} MB")
        return found[path].data.decode(errors="surrogateescape")

    def write(self, path: str, text: str) -> None:
        """Writes a file, and the folders above it."""
        self._regular(path)
        self.put({path: text})

    def files(self) -> list[str]:
        """The paths of the regular files, in order."""
        return [path for path, kind in self.walk(lambda *_: False).items() if kind == Kind.FILE]

    def walk(self, skips: folder.Skips) -> Mapping[str, Kind]:
        """Every file, link and folder, except git's own and the folders that `skips` chooses."""
        # An image that works in / has no folder that could be told from the rest.
        listing = self._chore(f"[ . -ef / ] || find . -path ./.git -prune -o -printf {_FORMAT} || :")
        children = collections.defaultdict(list)
        for path, entry in _entries(listing).items():
            above, _, name = path.rpartition("/")
            children[above].append((name, entry.kind))
        return folder.walk_tree(children.__getitem__, skips)

    def nodes(self, paths: Iterable[str]) -> Iterator[tuple[str, Node]]:
        """The file, link or folder at each path, where one can be read."""
        batch: dict[str, _Entry] = {}
        size = 0
        for path, entry in self._readable(paths).items():
            if entry.kind and entry.kind != Kind.FILE:
                yield path, Node(entry.kind, entry.target, entry.mode)
                continue
            if size + entry.size > _MAX_BYTES:
                yield from self._contents(batch)
                batch, size = {}, 0
            batch[path], size = entry, size + entry.size
        yield from self._contents(batch)

    def digests(self, paths: Iterable[str]) -> Mapping[str, Hashable]:
        """For each path, a value that changes when its node does."""
        entries = self._readable(paths)
        files = [path for path, entry in entries.items() if entry.kind == Kind.FILE]
        listing = self._chore("xargs -0 -r md5sum || :", _arguments(files))
        sums = {
            os.fsdecode(re.sub(rb"\\(.)", _unescape, name) if escaped else name): digest
            for escaped, digest, name in re.findall(rb"(?m)^(\\?)(\w{32})  \./(.*)$", listing)
        }
        return {path: (e.kind, e.mode, e.target, sums.get(path)) for path, e in entries.items()}

    def put(self, changes: Submission) -> None:
        """Replaces whatever is at each path."""
        lines, last, pieces = [_PUT], [], []
        for path, new in sorted(changes.items()):
            folder.split(path)
            name, above = _quoted(path), [_quoted(each) for each in reversed(folder.folders_above(path))]
            if new is None:
                checks = " && ".join(f"is_folder {each}" for each in [".", *above])
                lines.append(f"if {checks}; then remove {name}; fi")
                continue
            lines += [f"make_folder {each}" for each in above]
            if isinstance(new, str):
                pieces.append(folder.encode(path, new, "surrogateescape"))
                lines.append(f"write {name} {len(pieces[-1])}")
            elif new.kind == Kind.LINK:
                require(b"\0" not in new.data, f"the link {path!r} holds a NUL")
                lines.append(f"remove {name}; ln -s -- {shlex.quote(os.fsdecode(new.data))} {name}")
            elif new.kind == Kind.FOLDER:
                lines.append(f"make_folder {name}")
                last.append(f"chmod {new.mode & folder.PERMISSIONS:o} {name}")
            else:
                pieces.append(new.data)
                lines.append(f"remove {name}; write {name} {len(new.data)}")
                lines.append(f"chmod {new.mode & folder.PERMISSIONS:o} {name}")
                if new.is_binary:  # it may have been built from older sources, so make must not trust it
                    lines.append(f"touch -d @{folder.LONG_AGO[0]} {name}")
        if changes:
            self._chore("\n".join(lines + last), b"".join(pieces))

    def _regular(self, path: str) -> bool:
        """Whether a file is at the path. Raises if anything else is there, or in its way."""
        folder.split_plain(path)
        entries = self._look([path])
        kinds = [entries[each].kind for each in folder.folders_above(path) if each in entries]
        require(set(kinds) <= {Kind.FOLDER}, f"{path!r} {folder.REFUSALS[errno.ENOTDIR]}")
        if path in entries and (kind := entries[path].kind) != Kind.FILE:
            cause = errno.ELOOP if kind == Kind.LINK else errno.EISDIR if kind else errno.ENXIO
            raise InputError(f"{path!r} {folder.REFUSALS[cause]}")
        return path in entries

    def _look(self, paths: Iterable[str]) -> dict[str, _Entry]:
        """What is at the paths, and at the folders above them."""
        wanted = {each for path in paths for each in (path, *folder.folders_above(path))}
        find = shlex.quote(f'find "$@" -maxdepth 0 -printf {_FORMAT}')
        script = f"xargs -0 -r bash -c {find} find || :"
        return _entries(self._chore(script, _arguments(wanted))) if wanted else {}

    def _readable(self, paths: Iterable[str]) -> dict[str, _Entry]:
        plain = [path for path in paths if "\0" not in path and not {"", ".", ".."} & set(path.split("/"))]
        entries = self._look(plain)
        folders = {path for path, entry in entries.items() if entry.kind == Kind.FOLDER}
        return {
            path: entry
            for path in plain
            if (entry := entries.get(path)) and entry.kind and entry.size <= _MAX_BYTES
            if folders.issuperset(folder.folders_above(path))
        }

    def _contents(self, files: Mapping[str, _Entry]) -> Iterator[tuple[str, Node]]:
        if not files:
            return
        # One `cat` reads them all, with a file that holds a boundary after each.
        boundary, between = secrets.token_hex(16), f"{PRIVATE}/boundary"
        arguments = b"".join(_arguments([path]) + f"{between}\0".encode() for path in files)
        output = self._chore(f"printf {boundary} >{between} && xargs -0 cat || :", arguments)
        pieces = output.split(boundary.encode())[:-1]
        require(len(pieces) == len(files), "the container's files cannot be read")
        for (path, entry), data in zip(files.items(), pieces, strict=True):
            yield path, Node(Kind.FILE, data, entry.mode)


def _entries(listing: bytes) -> dict[str, _Entry]:
    return {
        os.fsdecode(path): _Entry(_KINDS.get(kind), int(mode, 8) & folder.PERMISSIONS, int(size), target)
        for kind, mode, size, path, target in _ENTRY.findall(listing)
    }


def _arguments(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(f"./{path}\0") for path in paths)


def _quoted(path: str) -> str:
    return shlex.quote(f"./{path}")


def _unescape(escape: re.Match[bytes]) -> bytes:
    return {b"n": b"\n", b"r": b"\r"}.get(escape[1], escape[1])
