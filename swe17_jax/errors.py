"""Failures that the command line reports in a sentence, with no traceback."""


class Error(Exception):
    """A failure whose message names its cause."""


class InputError(Error, ValueError):
    """A flag, file, model or stored object that cannot be used."""


class Damaged(InputError):
    """A stored object that is not what any swe17 wrote."""


class TooLarge(InputError):
    """An object or a file that is over its size limit."""

    def __init__(self, source: str, limit: int) -> None:
        super().__init__(f"{source} is larger than the limit of {limit:,} bytes")


class StoreError(Error):
    """The store cannot be reached, or refuses a request. This says nothing about any object in it."""


class SandboxError(Error):
    """The sandbox itself broke. This says nothing about the code inside it, so it is never a score."""


class BrokenTask(SandboxError):
    """No submission could be graded, on any machine: the task's own patch or solution is at fault."""


def require(condition: object, message: str) -> None:
    """Raises InputError with the message, unless the condition holds."""
    if not condition:
        raise InputError(message)
