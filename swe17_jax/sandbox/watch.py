"""Holds a running command to its totals: its own time, its memory, its processes and its files."""

import contextlib
import math
import os
import shutil
import time

from swe17_jax.errors import SandboxError
from swe17_jax.parallel import usable_cores
from swe17_jax.protocols import Link
from swe17_jax.sandbox import procfs, stopwatch
from swe17_jax.sandbox.config import MAX_PROCESSES, SandboxConfig

LOOK_S = 0.05  # between two looks at a command
_WAITING_LOOK_S = 1.0  # at one that waits for the model, as a hundred may do at once
MIN_FREE_BYTES = 1 << 20  # a disk with less is full
_STARVED_FACTOR, _STARVED_S = 30, 120.0  # a command that has not had its time after so long never will
_ENTRY_BYTES = 4096  # the least that a file or a folder counts for


class Disk:
    """Bounds what a sandbox's folder may gain, over all of its commands."""

    def __init__(self, root: str, limit_mb: int) -> None:
        self._root = root
        self.limit_mb = limit_mb
        self._start = self._size = self._measure()

    def is_overfull(self, processes: tuple[int, ...] = ()) -> bool:
        """Whether the folder is over its limit and still growing. A later command may thus delete files."""
        # Walking a large tree is slow. It is done a tenth of the time, or when the disk is filling.
        is_filling = self._free - self._free_now() >= (self.limit_mb << 20) // 64
        if not (time.monotonic() >= self._next_walk or is_filling or self._is_over):
            return False
        before, self._size = self._size, self._measure() + procfs.nameless_bytes(processes)
        return self._is_over and self._size > before

    @property
    def _is_over(self) -> bool:
        return self._size - self._start > self.limit_mb << 20

    def _free_now(self) -> int:
        return shutil.disk_usage(self._root).free

    def _measure(self) -> int:
        started = time.monotonic()
        self._free = self._free_now()
        size, folders = 0, [self._root]
        while folders:
            folder = folders.pop()
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    with contextlib.suppress(OSError):  # the command may have just removed it
                        size += max(entry.stat(follow_symlinks=False).st_blocks * 512, _ENTRY_BYTES)
                        if entry.is_dir(follow_symlinks=False):
                            folders.append(entry.path)
        self._next_walk = started + max(LOOK_S, 10 * (time.monotonic() - started))
        return size


class ContainerDisk:
    """Bounds what a container may gain, whose files are too many to walk.

    It is over its limit if it has written that much, and its disk has lost that much room. The first alone
    would count a file that is rewritten, and the second the other containers.
    """

    def __init__(self, first: int, limit_mb: int) -> None:
        """`first` is the container's first process, which inherits the counts of those that have ended."""
        self._first, self.limit_mb = first, limit_mb
        self._start = self._free = self._free_now()

    def is_overfull(self, processes: tuple[int, ...] = ()) -> bool:
        """Whether it is over its limit and still growing. A later command may thus delete files."""
        before, self._free = self._free, self._free_now()
        if self._free < MIN_FREE_BYTES:
            raise SandboxError("the disk that holds the containers is full")
        limit = self.limit_mb << 20
        is_filling = self._free < before and self._start - self._free > limit
        return is_filling and procfs.written_bytes(processes or [self._first]) > limit

    def _free_now(self) -> float:
        try:
            return shutil.disk_usage(f"/proc/{self._first}/root").free
        except OSError:  # the engine runs as another user, or on another machine
            return math.inf


class Watch:
    """Checks one command against its limits, each time that `look` is called.

    Its time is what it would take on an idle machine: its time on a core, and its sleep. The wait for a core
    is left out, so that other work on the machine changes no result.
    """

    def __init__(
        self, config: SandboxConfig, processes: procfs.ProcessTree, disk: Disk | ContainerDisk | None
    ) -> None:
        self._config, self._processes, self._disk = config, processes, disk
        self._started = self._looked = self._measured = time.monotonic()
        self._own_s = self._cpu_s = 0.0
        self.asleep = False  # at the last look
        self.over = ""  # the limit on a total that it has passed

    @property
    def timed_out(self) -> bool:
        """Whether the command has used up its time."""
        return self._own_s >= self._config.timeout_s

    def ends(self, link: Link | None) -> bool:
        """Whether the command must be stopped now."""
        return self.timed_out or bool(self.over) or bool(link and link.should_stop)

    def look(self, link: Link | None = None) -> None:
        """Measures the command, unless that was done a moment ago."""
        now = time.monotonic()
        if link and link.is_waiting:
            self._look_while_waiting(now)
        elif now - self._looked >= LOOK_S:
            self._look(now)
        if link:
            link.spent_s = min(self._own_s, link.timeout_s)

    def _look_while_waiting(self, now: float) -> None:
        """The clock stands still, and only the totals are held."""
        self._started += now - self._looked
        self._looked, self.asleep = now, True
        if now - self._measured >= _WAITING_LOOK_S:
            usage = self._processes.usage()
            self._measured, self._cpu_s = now, max(usage.cpu_s, self._cpu_s)
            self.over = self._excess(usage)

    def _look(self, now: float) -> None:
        passed = now - self._looked
        self._looked = self._measured = now
        usage = self._processes.usage()
        self.asleep = usage.asleep
        # Threads that run side by side share their seconds, as they would on the clock.
        worked = max(usage.cpu_s - self._cpu_s, 0) / max(1, min(usage.runnable, usable_cores()))
        # If this thread was itself held up, the command may only have been waiting for its output to be read.
        slept = min(passed, 4 * LOOK_S) if self.asleep else 0.0
        own_s = min(self._own_s + worked + slept, now - self._started)
        stopwatch.excuse(passed - (own_s - self._own_s))
        self._own_s, self._cpu_s = own_s, max(usage.cpu_s, self._cpu_s)
        self.over = self._excess(usage)
        if now - self._started > _STARVED_FACTOR * self._config.timeout_s + _STARVED_S:
            raise SandboxError(
                f"this machine is too busy: a command got {own_s:.1f} s in {now - self._started:.0f} s"
            )

    def finish(self) -> None:
        """Counts the files once more after the command has ended, since they outlast it."""
        self.over = self.over or self._disk_excess(())

    def _excess(self, usage: procfs.Usage) -> str:
        most = self._config.memory_mb << 20
        if usage.threads > MAX_PROCESSES:
            return f"more than {MAX_PROCESSES:,} processes and threads"
        if usage.resident_bytes > most and procfs.held_bytes(usage.processes) > most:
            return f"more than {self._config.memory_mb:,} MB of memory"
        return self._disk_excess(usage.processes)

    def _disk_excess(self, processes: tuple[int, ...]) -> str:
        if self._disk and self._disk.is_overfull(processes):
            return f"more than {self._disk.limit_mb:,} MB of files"
        return ""
