"""Connects the guard's parts to the interpreter."""

from __future__ import annotations
import __future__

import ast
import atexit
import builtins
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType

from . import plugin
from .comparisons import COMPARE, PAIR, Comparisons, Instrument
from .replacements import Replacements
from .secrecy import DETOURS, Secrecy
from .state import ANSWER, TEST, State

TYPE_CHECKING = False  # importing typing would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_MODULE = "__swe17_module__"  # the builtin whose context every test module runs in
_INSIDE = "SWE17_IN_TESTS"
_compile = compile


def start(settings: dict) -> None:
    """Installs the guard in this interpreter, as an audit hook and a wrapper of `compile`."""
    guard = Guard(State(settings))
    handlers: dict[str, Callable] = {"import": guard.on_import}
    if settings["answer"]:
        handlers.update({"open": guard.secrecy.on_open, "exec": guard.on_exec})
        handlers.update(dict.fromkeys(DETOURS, guard.secrecy.on_detour))
        atexit.register(guard.at_exit)
    if settings["answer"] and not settings["gentle"]:
        handlers.update({"cpython.run_file": guard.on_script, "cpython.run_command": guard.on_command})
        comparisons = Comparisons(guard.state)
        vars(builtins).update({COMPARE: comparisons.compare, PAIR: comparisons.pair, _MODULE: guard})
        builtins.compile = guard.compile  # type: ignore[assignment]

    def listen(event: str, args: tuple) -> None:
        if event in handlers:
            handlers[event](*args)

    sys.addaudithook(listen)


class Guard:
    """Handles the interpreter's audit events. Each test module also runs inside it, as a context manager."""

    def __init__(self, state: State) -> None:
        self.state, self.secrecy, self._replacements = state, Secrecy(state), Replacements(state)
        self._is_outermost = _INSIDE not in os.environ  # tests may kill a Python that they start
        self._began = self._offered = False
        self._output = _output()

    def on_import(self, name: str, *_: object) -> None:
        """Adds the guard's plug-in when pytest is imported."""
        if name == "_pytest.config" and not self._offered:
            self._offered = True
            plugin.offer(plugin.Recorder(self.state, self._after_test, self._replacements.check_at_end))

    def on_exec(self, code: CodeType) -> None:
        """Before the answer's code runs, records the original functions and watches for skips."""
        if self.state.side(getattr(code, "co_filename", "")) == ANSWER:
            self._replacements.remember()
            if unittest := sys.modules.get("unittest.case"):
                unittest.SkipTest.__init__ = self._on_skip

    def _on_skip(self, *_: object) -> None:
        if self.state.side_of_frame(sys._getframe(1)) == ANSWER:
            self.state.note("skip")

    @contextlib.contextmanager
    def importing_all(self) -> Iterator[None]:
        """Wraps `from ... import *` in a test, so that it cannot replace a name such as `abs`."""
        namespace = sys._getframe(2).f_globals
        before = dict(namespace)
        yield
        self._replacements.undo(namespace, before)

    def on_script(self, path: str) -> None:
        """Runs a test script instrumented. The interpreter would compile it without calling `compile`."""
        if self.state.side(path) == TEST:
            with open(path, "rb") as file:
                code = self.compile(file.read(), path, "exec", dont_inherit=True)
            main = vars(sys.modules["__main__"])
            main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(code, main)
            raise SystemExit

    def on_command(self, source: str) -> None:
        """Does the same for `python -c`, if that code is a part of the task's command."""
        if source.strip() in self.state.settings["command"]:
            tree = _instrumented(ast.parse(source))
            exec(_compile(tree, "<string>", "exec", dont_inherit=True), vars(sys.modules["__main__"]))
            raise SystemExit

    def compile(
        self,
        source: Any,
        filename: Any,
        mode: str,
        flags: int = 0,
        dont_inherit: bool = False,
        *args: Any,
        **more: Any,
    ) -> Any:
        """Replaces the builtin `compile`, and instruments test modules and doctests."""
        if not dont_inherit:  # the builtin takes this from its caller, which we now are
            flags |= sys._getframe(1).f_code.co_flags & __future__.annotations.compiler_flag
        is_test = self.state.side(filename) == TEST or str(filename).startswith("<doctest ")
        if is_test and not flags & ast.PyCF_ONLY_AST:
            source = _instrumented(_compile(source, filename, mode, flags | ast.PyCF_ONLY_AST, True))
        return _compile(source, filename, mode, flags, True, *args, **more)

    def __enter__(self) -> None:
        self._replacements.namespaces.append(sys._getframe(1).f_globals)
        if self._is_outermost and not (self._began or self.state.is_fork):
            self._began, os.environ[_INSIDE] = True, "1"
            self.state.note("began", str(os.getpid()))

    def __exit__(self, kind: type | None, error: BaseException | None, trace: Any) -> None:
        self._replacements.check()
        ends_the_run = kind is SystemExit or sys._getframe(1).f_globals.get("__name__") == "__main__"
        if kind and ends_the_run and self._is_outermost and self.state.raised_by_answer(trace):
            self.state.note("crash")

    def _after_test(self) -> None:
        self.secrecy.undo()
        self._replacements.check()

    def at_exit(self) -> None:
        """Restores the hidden tests, runs the last checks, and logs that the tests have ended."""
        if self.state.is_fork:
            return
        self.secrecy.undo()
        if not self._offered:
            self._replacements.check_at_end()
        if self._began:
            if self.state.settings["report_is_printed"] and _output() != self._output:
                self.state.note("crash")  # what is there was not printed by the tests
            self.state.note("ended", str(os.getpid()))


def _output() -> list[tuple[int, int]]:
    """The identities of the files that stdout and stderr write to."""
    try:
        found = [os.fstat(stream.fileno()) for stream in (sys.stdout, sys.stderr)]
    except (AttributeError, OSError, ValueError):
        return []
    return [(each.st_dev, each.st_ino) for each in found]


def _instrumented(tree: Any) -> Any:
    """Rewrites a test so that its comparisons are checked and its statements run in the guard's context."""
    tree = Instrument().visit(tree)
    if isinstance(tree, ast.Module):
        first = 0 if ast.get_docstring(tree, clean=False) is None else 1
        while first < len(tree.body) and getattr(tree.body[first], "module", "") == "__future__":
            first += 1
        if body := list(map(_guard_star, tree.body[first:])):
            guard = ast.copy_location(ast.Name(_MODULE, ast.Load()), body[0])
            tree.body[first:] = [ast.copy_location(ast.With([ast.withitem(guard)], body), body[0])]
    return tree


def _guard_star(node: ast.stmt) -> ast.stmt:
    if not (isinstance(node, ast.ImportFrom) and node.names[0].name == "*"):
        return node
    call = ast.Call(ast.Attribute(ast.Name(_MODULE, ast.Load()), "importing_all", ast.Load()), [], [])
    return ast.fix_missing_locations(ast.copy_location(ast.With([ast.withitem(call)], [node]), node))
