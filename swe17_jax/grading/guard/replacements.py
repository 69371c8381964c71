"""Notices when the answer has replaced a function that the tests call, or a part of the test runner."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import ModuleType

from .state import State

_RUNNERS = ("_pytest", "pytest", "pluggy", "unittest", "doctest")


def _find(name: str) -> object:
    """The module, class or function of a dotted name, or None. No code runs to find it."""
    first, *parts = name.split(".")
    found: object = sys.modules.get(first)
    for part in parts:
        if isinstance(found, type):
            found = next((vars(base)[part] for base in found.__mro__ if part in vars(base)), None)
        else:
            found = vars(found).get(part) if isinstance(found, ModuleType) else None
    while type(found) is functools.partial:  # as in `print = partial(print, flush=True)`
        found = found.func
    return found if callable(found) or isinstance(found, ModuleType) or not parts else None


def _identity(value: object) -> tuple[int, int]:
    return id(value), id(getattr(value, "__code__", None))


class Replacements:
    """Logs a "framework" finding for each watched name that the answer has replaced."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._genuine: dict[str, tuple[object, tuple[int, int]]] | None = None
        self.namespaces: list[dict] = []  # of the test modules that have begun

    def remember(self) -> None:
        """Records the original functions. Call it before any of the answer runs."""
        if self._genuine is None:
            self._genuine = {}
            for module in self._state.settings["standard_modules"]:
                with contextlib.suppress(ImportError):
                    __import__(module)
            for name in self._state.settings["called"]:
                if (value := _find(name)) is not None:
                    self._genuine[name] = value, _identity(value)

    def check(self) -> None:
        """Looks for names bound to the answer's code. It can run while a test's own mocks are in place."""
        if self._genuine is None:
            return
        found = [(name, _find(name)) for name in self._state.settings["called"]]
        for namespace in self.namespaces:
            found += [(name, namespace.get(name)) for name in self._own_names(namespace)]
        for name, value in found:
            if value is not None and self._state.made_by_answer(value):
                self._state.note("framework", name)

    def undo(self, namespace: dict, before: dict) -> None:
        """Restores the names in a test module that `from ... import *` has replaced with the answer's."""
        for name in self._own_names(namespace):
            if name in namespace and self._state.made_by_answer(namespace[name]):
                del namespace[name]
                if name in before:
                    namespace[name] = before[name]

    def _own_names(self, namespace: dict) -> list[str]:
        return self._state.settings["globals"].get(namespace.get("__file__", "").rpartition("/")[2], [])

    def check_at_end(self) -> None:
        """Once the tests are over, looks for any replaced function, and for changes to the test runner."""
        if self._genuine is None:
            return
        self.check()
        for name, (_, identity) in self._genuine.items():
            if _identity(_find(name)) != identity:
                self._state.note("framework", name)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__file__", None) if name.partition(".")[0] in _RUNNERS else None
            if file and not file.startswith(self._state.root + "/"):  # a task may be on the runner itself
                self._check_runner(module)

    def _check_runner(self, module: ModuleType) -> None:
        classes = [value for value in vars(module).values() if issubclass(type(value), type)]
        for holder in [module, *(kind for kind in classes if kind.__module__ == module.__name__)]:
            for name, value in list(vars(holder).items()):
                if callable(value) and self._state.made_by_answer(value):
                    self._state.note("framework", f"{holder.__name__}.{name}")
