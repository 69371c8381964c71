"""What the processes of one command are using, read from /proc. It needs no control groups.

Where there is no /proc, a command has no processes to be found, and so seems to be asleep.
"""

import contextlib
import dataclasses
import os
import re
import threading
from collections.abc import Iterable

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_WANTS_TO_RUN = (b"R", b"D")  # on a core, in line for one, or in line for the disk
# Positions in /proc/PID/stat, counted from the field after the program's name.
_STATE, _PARENT, _SESSION, _THREADS, _STARTED, _RESIDENT_PAGES = 0, 1, 3, 17, 19, 21
_CPU_TICKS = slice(11, 15)


@dataclasses.dataclass(frozen=True)
class Usage:
    """What a command's processes are using at one moment."""

    processes: tuple[int, ...]
    asleep: bool
    threads: int
    runnable: int  # of those threads
    cpu_s: float  # so far, with that of the children that have ended
    resident_bytes: int  # a page counts once for each process that shares it


def _read(path: str) -> bytes:
    """Reads a file of /proc. It is empty once its process has ended."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _list(path: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{path}")
    except OSError:
        return []


def _stat(path: str) -> list[bytes]:
    return _read(f"{path}/stat").rpartition(b")")[2].split()


class ProcessTree:
    """A command's processes are its first one, its session, and all that descend from those.

    A container's first process descends from Docker or Podman, so it is found by `marker`, with which its
    command line begins.
    """

    def __init__(self, root: int, marker: str = "") -> None:
        everyone = _TABLE.read() if marker else ()
        self._marked = {pid for pid in everyone if _read(f"{pid}/cmdline").startswith(marker.encode())}
        self._roots = self._marked or {root}

    @property
    def first(self) -> int:
        """The process from which the others descend."""
        return min(self._roots)

    def usage(self) -> Usage:
        """Adds up what the processes are using now."""
        members = [pid for pid, origin in _TABLE.read().items() if not self._roots.isdisjoint(origin.lineage)]
        threads = runnable = ticks = pages = 0
        for pid in members:
            if fields := _stat(str(pid)):
                own = int(fields[_THREADS])
                stats = [fields] if own == 1 else [_stat(f"{pid}/task/{t}") for t in _list(f"{pid}/task")]
                threads += own
                runnable += sum(each[_STATE] in _WANTS_TO_RUN for each in stats if each)
                ticks += sum(map(int, fields[_CPU_TICKS]))
                pages += int(fields[_RESIDENT_PAGES])
        # Once a container has ended, the time that its engine takes to clean up is not the command's.
        asleep = not runnable and bool(threads or not self._marked)
        return Usage(tuple(members), asleep, threads, runnable, ticks * _TICK_S, pages * _PAGE_BYTES)


@dataclasses.dataclass(frozen=True)
class _Origin:
    inode: int  # of its folder in /proc, which tells it from an earlier process of the same number
    lineage: frozenset[int]  # itself, its ancestors and their sessions, when it was first seen


class _Table:
    """Where each process of this machine came from. All commands share it, so each process is read once."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origin] = {}
        self._lock = threading.Lock()

    def read(self) -> dict[int, _Origin]:
        with self._lock, contextlib.suppress(FileNotFoundError), os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
            known = {pid: origin for pid, origin in self._origins.items() if origin.inode == inodes.get(pid)}
            new = {pid: fields for pid in inodes.keys() - known if (fields := _stat(str(pid)))}
            for pid in sorted(new, key=lambda pid: (int(new[pid][_STARTED]), pid)):  # parents first
                parent = known.get(int(new[pid][_PARENT]))
                lineage = frozenset((pid, int(new[pid][_SESSION]), *(parent.lineage if parent else ())))
                known[pid] = _Origin(inodes[pid], lineage)
            self._origins = known
        return self._origins


_TABLE = _Table()


def _total(text: bytes, *names: bytes) -> int:
    return sum(int(n) for name in names for n in re.findall(rb"^%s: +(\d+)" % name, text, re.MULTILINE))


def held_bytes(processes: Iterable[int]) -> int:
    """The memory that no file backs, with each shared page counted once. Slower to find than a `Usage`."""
    held = 0
    for pid in processes:
        shares = _read(f"{pid}/smaps_rollup")
        if b"Pss_Anon" in shares:
            held += _total(shares, b"Pss_Anon", b"Pss_Shmem") << 10
        else:  # another user's process, or one that has hidden itself
            held += _total(_read(f"{pid}/status").replace(b"\t", b" "), b"RssAnon", b"RssShmem") << 10
    return held


def nameless_bytes(processes: Iterable[int]) -> int:
    """The size of the files that are open but in no folder: deleted ones, and those made in memory."""
    sizes = {}
    for pid in processes:
        for descriptor in _list(f"{pid}/fd"):
            with contextlib.suppress(OSError):
                found = os.stat(f"/proc/{pid}/fd/{descriptor}")
                if not found.st_nlink:
                    sizes[found.st_dev, found.st_ino] = found.st_blocks * 512
    return sum(sizes.values())


def written_bytes(processes: Iterable[int]) -> int:
    """The bytes that these processes, and the children that they have had, wrote to any disk."""
    texts = [_read(f"{pid}/io") for pid in processes]
    return sum(_total(text, b"write_bytes") - _total(text, b"cancelled_write_bytes") for text in texts)


def available_mb() -> float:
    """The memory that this machine could give a new command."""
    text = _read("meminfo")
    return _total(text, b"MemAvailable") / 1024 if text else float("inf")


def out_of_memory_kills() -> int:
    """How many processes the kernel has ended for lack of memory."""
    return sum(map(int, re.findall(rb"^oom_kill (\d+)", _read("vmstat"), re.MULTILINE)))
