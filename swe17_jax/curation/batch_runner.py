"""Calls many versions of a solution on many inputs inside one sandbox, and prints a row for each version.

They run in a forked process, which a timer kills if a call takes too long. Like `call_runner`, this
imports only what is built into the interpreter: `typing` alone would take as long as twenty versions.
"""

import _signal
import builtins
import marshal
import posix
import sys
import time

MAX_RESULT = 20_000  # characters


class Backwards(set):
    """A set that gives its items in the opposite order."""

    def __iter__(self):  # type: ignore[no-untyped-def]
        return reversed(list(set.__iter__(self)))

    def pop(self) -> object:
        """Removes and returns the first item in the reversed order."""
        item = next(iter(self)) if self else set.pop(self)
        self.remove(item)
        return item


def backwards(value: object) -> object:
    """Turns a plain set into a `Backwards`, and returns any other value unchanged."""
    return Backwards(value) if type(value) is set else value


def follow(steps: int, folder: str) -> dict[tuple[int, int], int]:
    """Counts each move from line to line in the folder's code, and ends the process after so many steps.

    Unlike a clock, that gives the same answer on any machine.
    """
    moves: dict[tuple[int, int], int] = {}
    last = 0

    def trace(frame, *_):  # type: ignore[no-untyped-def]
        nonlocal steps, last
        steps -= 1
        if steps < 0:
            posix._exit(1)
        if frame.f_code.co_filename.startswith(folder):
            move, last = (last, frame.f_lineno or 0), frame.f_lineno or 0
            moves[move] = moves.get(move, 0) + 1
        return trace

    sys.settrace(trace)
    return moves


def set_timers(seconds: float) -> None:
    """Kills this process after so much CPU time, even inside C code, or after a far longer real time."""
    _signal.setitimer(_signal.ITIMER_PROF, seconds)
    _signal.setitimer(_signal.ITIMER_REAL, 2 + 10 * seconds)


def write(files: dict[str, str]) -> None:
    """Replaces the text of these files."""
    for path, text in files.items():
        if posix.access(path, posix.F_OK):
            posix.unlink(path)  # ext4 waits for the disk when a file is overwritten
        with open(path, "wb") as file:
            file.write(text.encode())


def child(request: dict, versions: list[dict[str, str]], done: int, out: int) -> None:
    """Calls each version on each input, and writes the time and the result. The first skips `done` calls."""
    posix.dup2(1, 2)
    here, loaded = posix.getcwd() + "/", set(sys.modules)
    for version in versions:
        write(request["originals"] | version)
        for name in sys.modules.keys() - loaded:
            if (getattr(sys.modules[name], "__file__", None) or "").startswith(here):
                del sys.modules[name]
        for function, args in marshal.loads(request["calls"])[done:]:
            if request["steps"]:
                set_timers(request["import_s"])
                __import__(function.partition(":")[0])
                moves = follow(request["steps"], here)
            set_timers(request["call_s"])
            started = time.process_time()
            line = request["call"](function, args, [], [])
            sys.settrace(None)
            set_timers(request["import_s"])
            if len(line) > MAX_RESULT:
                line = f"long{hash(line)}"
            if request["steps"]:  # a name for the path: whether each move was made once, twice or more
                line += f"|{hash(frozenset((move, min(count, 3)) for move, count in moves.items()))}"
            posix.write(out, f"{time.process_time() - started},{line}\n".encode())
        done = 0


def run(request: dict, versions: list[dict[str, str]]) -> list[list[list[str]]]:
    """Runs the versions in a fork, and starts another whenever one is killed. Returns a row for each version.

    A version that has been killed `request["lives"]` times gets no more calls.
    """
    size, deaths = len(marshal.loads(request["calls"])), [0] * len(versions)
    found: list[list[str]] = []
    while len(found) < size * len(versions):
        reader, writer = posix.pipe()
        if not (pid := posix.fork()):
            try:
                child(request, versions[len(found) // size :], len(found) % size, writer)
            finally:
                posix._exit(0)
        posix.close(writer)
        with open(reader) as pipe:
            found += [line.split(",") for line in pipe.read().split("\n")[:-1]]
        posix.waitpid(pid, 0)
        if (dead := len(found) // size) < len(versions):
            found.append(["0", "killed"])
            deaths[dead] += 1
            if deaths[dead] >= request["lives"]:
                found += [["0", "untried"]] * (-len(found) % size)
    return [found[i : i + size] for i in range(0, len(found), size)]


def main() -> None:
    """Reads the request from stdin, runs the first version to set the time limit, and then runs the rest."""
    request = marshal.loads(bytes.fromhex(sys.stdin.read()))
    caller = {"__name__": "call_runner"}
    exec(request["call_runner"], caller)
    request["call"] = caller["call"]
    builtins._backwards = backwards  # type: ignore[attr-defined]
    with open(posix.dup(1), "w", buffering=1) as out:
        posix.dup2(posix.open("/dev/null", posix.O_WRONLY), 1)
        for module in request["imports"]:  # once, in place of once a fork
            try:
                __import__(module)
            except ImportError:
                continue
        sys.path.insert(0, posix.getcwd())
        [first] = run(request, request["versions"][:1])
        out.write(",".join(result for _, result in first) + "\n")
        request["call_s"] = request["mutant_s"] + 5 * max(float(seconds) for seconds, _ in first)
        for row in run(request, request["versions"][1:]):
            # A result that is the first version's too is left empty.
            out.write(",".join("" if a[1] == b[1] else a[1] for a, b in zip(row, first, strict=True)) + "\n")


if __name__ == "__main__":
    main()
