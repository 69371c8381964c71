"""Calls a task's cases inside the sandbox, and prints a line for each: its value, or a word for its failure.

It is never told the expected values, so code that tampers with it gains no more than it would by returning
the same values. It starts once a grade, so it imports only what is built into the interpreter.
"""

import marshal
import posix
import sys


def encode(value: object) -> str:
    """A plain value as words in prefix order, each a type letter and then a number, bytes or a length.

    A subclass gives its builtin value, and anything else raises TypeError. Hex is exact and has no limit.
    """
    if value is None:
        return "n"
    if isinstance(value, int):
        return "i" + hex(value)
    if isinstance(value, float):
        return "f" + float.hex(value)
    if isinstance(value, complex):
        return f"c2 {encode(value.real)} {encode(value.imag)}"
    if isinstance(value, str):
        return "s" + str.encode(value, "utf-8", "surrogatepass").hex()
    if isinstance(value, bytes | bytearray):
        return "b" + memoryview(value).hex()
    if isinstance(value, dict):
        return " ".join([f"d{len(value)}", *map(encode, value.items())])
    if isinstance(value, list | tuple | set | frozenset):
        letter = "l" if isinstance(value, list) else "t" if isinstance(value, tuple) else "e"
        return " ".join([f"{letter}{len(value)}", *map(encode, value)])
    raise TypeError("not a plain value")


def compiles(path: str) -> bool:
    """Whether a file is free of syntax errors. A missing file counts as free of them."""
    try:
        with open(path, "rb") as file:
            compile(file.read(), path, "exec")
    except OSError:
        pass
    except Exception:  # besides SyntaxError, NUL bytes and deep nesting raise errors of their own
        return False
    return True


def call(function: str, args: tuple, sources: list[str], errors: list[BaseException]) -> str:
    """Calls "module:name", and returns "=" and the encoded value, or a word for the failure.

    Any exception is appended to `errors`. `sources` are the files to check for a syntax error if the import
    fails.
    """
    module, _, name = function.partition(":")
    try:
        __import__(module)
    except ModuleNotFoundError as error:
        return f"No module named {str(error.name)[:80]!a}"
    except BaseException as error:
        errors.append(error)
        return "exception" if all(map(compiles, sources)) else "syntax_error"
    try:
        target = sys.modules[module]
        for part in name.split("."):
            target = getattr(target, part)
        value = target(*args)  # type: ignore[operator]
    except ModuleNotFoundError as error:
        return f"No module named {str(error.name)[:80]!a}"
    except BaseException as error:
        errors.append(error)
        return "exception"
    try:
        return "=" + encode(value)
    except BaseException as error:
        errors.append(error)
        return "wrong_answer"


def main() -> None:
    """Reads the calls from stdin and prints their results, with the called code's own output discarded."""
    calls, sources = marshal.loads(bytes.fromhex(sys.stdin.read()))
    with open(posix.dup(1), "w", buffering=1) as results, open(posix.dup(2), "w", buffering=1) as log:
        null = posix.open("/dev/null", posix.O_WRONLY)
        posix.dup2(null, 1)
        posix.dup2(null, 2)
        results.write("ready\n")
        sys.path.insert(0, posix.getcwd())
        errors: list[BaseException] = []
        for function, args in calls:
            line = call(function, args, sources, errors)
            results.write(line + "\n")
            if line[0] != "=":
                log.write("".join(f"{type(error).__name__}: {error}"[:300] + "\n" for error in errors))
                break
    posix._exit(0)  # without waiting for the candidate's threads or exit handlers


if __name__ == "__main__":
    main()
