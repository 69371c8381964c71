"""Failures that the command line reports in a sentence, with no traceback."""


class Error(Exception):
    """A failure whose message names its cause."""


class InputError(Error, ValueError):
    """A flag, file, model or stored object that cannot be used."""


class SandboxError(Error):
    """The sandbox itself broke. This says nothing about the code inside it, so it is never a score."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
