"""Reads each test's result from what a test runner writes."""

from collections.abc import Callable, Mapping, Sequence

# Each takes untrusted text, and gives test id to whether it passed. None raises.
FORMATS: dict[str, Callable[[str], dict[str, bool]]] = {}


def unmet(expected: Sequence[str], results: Mapping[str, bool]) -> list[str]:
    """The expected tests that have no explicit pass."""
    return [test for test in expected if not results.get(test)]
