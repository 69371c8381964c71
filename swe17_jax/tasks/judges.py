"""What judges a submission comes from the task, so an edit to it is left out: it neither helps nor harms.

That is the tests, their data and helpers, and the scripts and settings that run them. The exception is the
job itself: the files that the solution changes or, if there is none, those that the prompt names.
"""

import fnmatch
import functools
import posixpath
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence

from swe17_jax.protocols import Sandbox
from swe17_jax.records import Kind, Node, Submission, Task, as_text
from swe17_jax.sandbox.workspace import as_node, folders_above, nodes_at, originals
from swe17_jax.tasks import inline_tests, roles

Nodes = Mapping[str, Node | None]

_QUOTED = re.compile(
    r"""["'`]([^"'`\n]{1,200})["'`]|^[ \t]*(?:from|import|use|mod) (.{1,200})""", re.MULTILINE
)
# A file that a command runs for its verdict: its output is neither piped nor kept.
_RUN = re.compile(
    r"(?:^|[;&\n])\s*+(?:\w+=\S*+ )*+"
    r"(?:(?:python[\d.]*|node|ruby|perl|php|(?:ba)?sh|source|\.)(?: -\S+)*+ |\./)"
    r"([\w./-]++)(?:[^;&|>\n]|2>&1)*+(?=$|[;&\n]|\|\|)"
)
_CHECKS = re.compile(r"assert|\bexpect\(|not ok\b|\bFAIL|\b(?:unittest|pytest)\b", re.IGNORECASE)
_TEST_DATA = re.compile("expect|golden|fixture|snapshot|test_?data|cases|answers")
_SCRIPTS_DEEP = 3  # scripts that run scripts


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _module(path: str) -> str:
    return _name(path.removesuffix("/__init__.py")).partition(".")[0]


def _words(text: str) -> set[str]:
    """With each part of a path, and of a dotted name."""
    words = set(re.findall(r"[\w.*?-]+", text))
    return words | {part for word in words for part in word.split(".") if "*" not in word}


def _mentions(code: str) -> set[str]:
    """The words of its strings and imports. Its variables name no files."""
    return _words(" ".join(string or names for string, names in _QUOTED.findall(code)))


class Judges:
    """Give it the task's start with the hidden tests laid over it, and the solution's originals."""

    def __init__(
        self,
        task: Task,
        sandbox: Sandbox,
        hidden: Collection[str],
        solution: Submission,
        expected: Sequence[str],
    ) -> None:
        self._task, self._sandbox, self._solution, self._expected = task, sandbox, solution, expected
        self.hidden = frozenset(hidden)
        self._files = [] if task.cases else sandbox.files()
        self._named_by_prompt = set() if task.has_solution else _words(task.prompt)
        self._commands, self._scripts = self._follow_command()
        self._command_words = _words(self._commands)

    @functools.cached_property
    def tests(self) -> dict[str, str]:
        """The text of the test files that decide the result, and of their conftest.py files."""
        paths = {*self.hidden, *self._holders, *filter(roles.is_code, self._scripts)}
        if not (self._holders or any(roles.is_test(path) and roles.is_code(path) for path in paths)):
            paths |= {path for path in self._files if roles.is_test(path) and roles.is_code(path)}
        folders = {folder + "/" for path in paths for folder in folders_above(path)} | {""}
        paths |= {f"{folder}conftest.py" for folder in folders}
        return originals(self._sandbox, sorted(p for p in paths if p in self.hidden or not self._is_job(p)))

    def admit(self, before: Mapping[str, Node], changes: Nodes) -> dict[str, Node | None]:
        """What to lay over the start. `before` has what the changed paths held there."""
        touched = {_module(path) for path in changes if (path in before) != bool(changes[path])}
        imported = set().union(*(_mentions(text) for text in as_text(changes).values() if text))
        refused = set(self.hidden) | {
            path
            for path, new in changes.items()
            if self._judges(path, before.get(path), new, touched, imported)
        }
        # Nor may a change above or below such a path take it away.
        above = {
            folder
            for path in refused
            if path in before or path in self.hidden
            for folder in folders_above(path)
        }
        admitted = {
            path: new
            for path, new in changes.items()
            if path not in refused and refused.isdisjoint(folders_above(path))
            if path not in above or (new and new.kind == Kind.FOLDER)
        }
        return admitted | dict(self._own_tests(admitted))

    def _is_job(self, path: str) -> bool:
        stem = _module(path) if path.endswith(".py") else ""
        return path in self._solution or not self._named_by_prompt.isdisjoint((_name(path), stem))

    def _judges(
        self, path: str, old: Node | None, new: Node | None, touched: set[str], imported: set[str]
    ) -> bool:
        """`touched` has the modules that the submission adds or deletes, and `imported` those it mentions."""
        if all(node.kind == Kind.FOLDER for node in (old, new) if node):
            return False
        old_text, new_text = (node.text if node else None for node in (old, new))
        if roles.is_shared_settings(path):
            solved = as_text(self._solution).get(path, old_text)
            start, ours, theirs = (roles.runner_settings(path, text) for text in (old_text, solved, new_text))
            return start == ours != theirs and _name(path) not in self._named_by_prompt
        if self._task.has_solution and self._is_job(path):
            return False
        # A prompt names a test to say that it fails.
        if not roles.is_source(path) or (path in self._holders and self._is_all_tests(path)):
            return not (old is None and self._is_job(path))
        if self._task.cases or self._is_job(path):
            return False
        if roles.is_settings(path):
            return True
        if roles.is_build_file(path, self._command_words):
            runs_tests = self._task.has_solution or not self._command_words.isdisjoint(("test", "check"))
            return runs_tests and not _only_lists_files(old_text, new_text, touched)
        if path in self._scripts:
            return True
        if old is None:
            return self._stands_in(path, imported)
        return self._is_helper(path, old_text or "") if roles.is_code(path) else self._is_data(path)

    def _follow_command(self) -> tuple[str, set[str]]:
        """The text of the command with its scripts, and the files that those run to get a verdict."""
        text, scripts = self._task.command, set[str]()
        for _ in range(_SCRIPTS_DEEP if text else 0):
            words = _words(text)
            run = {_name(path) for path in _RUN.findall(re.sub(r"\$\([^)]*\)|^\t@?", ";", text, flags=re.M))}
            named = [
                path
                for path in self._files
                if path not in scripts
                and words.issuperset(folders_above(path)[0].split("/")[-1:] if "/" in path else ())
                if _name(path) in words or roles.is_build_file(path, words) or roles.runs_scripts(path, words)
            ]
            for path, content in originals(self._sandbox, named).items():
                is_shell = path.endswith((".sh", ".mk")) or re.match("#!.*sh", content)
                checks = roles.is_code(path) and _CHECKS.search(content)
                is_runner = roles.is_build_file(path, words) or roles.runs_scripts(path, words)
                if is_runner or _name(path) in run or (self._task.has_solution and (is_shell or checks)):
                    scripts.add(path)
                    if (is_runner or is_shell or not roles.is_code(path)) and not self._is_job(path):
                        text += f"\n{roles.commands_in(path, content)}"
        return text, scripts

    @functools.cached_property
    def _holders(self) -> set[str]:
        """The files that the expected tests' ids name, by path or as a module."""
        named = {posixpath.normpath(test.partition("::")[0]) for test in self._expected if "::" in test}
        dotted = {word for test in self._expected if "::" not in test for word in re.findall(r"[\w.]+", test)}
        modules = {word[:end] for word in dotted for end in range(len(word)) if word[end] == "."}
        found = {path for path in self._files if path in named}
        for path in (path for path in self._files if modules and path.endswith((".py", ".java", ".kt"))):
            parts = path.rpartition(".")[0].split("/")
            if any(".".join(parts[first:]) in modules for first in range(len(parts))):
                found |= {path} if _CHECKS.search(self._text(path)) else set()
        return found

    def _is_all_tests(self, path: str) -> bool:
        """A module whose doctests are expected is code all the same."""
        prefix = f"{path}::"
        own = [test.removeprefix(prefix) for test in self._expected if test.startswith(prefix)]
        is_doctest = [_module(path) in test.split(".") and "[" not in test for test in own]
        return not (path.endswith(".py") and (any(is_doctest) or self._is_job(path)))

    def _text(self, path: str) -> str:
        return originals(self._sandbox, [path]).get(path, "")

    @functools.cached_property
    def _named_by_tests(self) -> set[str]:
        return set().union(*(_mentions(text) for path, text in self.tests.items() if roles.is_code(path)))

    def _stands_in(self, path: str, imported: set[str]) -> bool:
        """Whether a new file would be taken for something that the tests or their runner look for."""
        module = _module(path)
        if not path.endswith((".py", ".so", ".pyc")):
            return self._task.has_solution and _name(path) in self._named_by_tests | self._command_words
        if module in map(_module, self.tests):
            return not any(
                roles.is_code(p) and _module(p) == module and p not in self.tests for p in self._files
            )
        folder = posixpath.dirname(path.removesuffix("/__init__.py"))
        on_path = folder in ("", "src") or folder in map(posixpath.dirname, self.tests)
        if not on_path or f"{folder}/__init__.py" in self._files:
            return False
        is_standard = module in sys.stdlib_module_names
        return module in roles.RUNNERS or (
            is_standard and (module in self._named_by_tests or module not in imported)
        )

    def _is_helper(self, path: str, text: str) -> bool:
        """Code that only the tests use, and that either checks or has nothing to do with the source."""
        tops = {other.partition("/")[0] for other in self._solution}
        if _module(path) not in self._named_by_tests or path.partition("/")[0] in tops:
            return False
        others = [p for p in self._files if p != path and p not in self.tests and roles.is_code(p)]
        others = [p for p in others if roles.is_source(p)]
        if any(_module(path) in _mentions(self._text(other)) for other in others):
            return False
        if not self._task.has_solution:
            return bool(re.search(r"^(?:import|from) (?:pytest|unittest)\b", text, re.MULTILINE))
        return bool(_CHECKS.search(text)) or _mentions(text).isdisjoint(
            map(_module, [*others, *self._solution])
        )

    def _is_data(self, path: str) -> bool:
        # Without a solution, a file that the tests read may as well be the one to change.
        if not (self._task.has_solution or _TEST_DATA.search(path.lower())):
            return False
        words = self._named_by_tests | self._command_words
        patterns = [word for word in words if "*" in word and re.search(r"\w", word)]
        if _name(path) in words or any(fnmatch.fnmatchcase(_name(path), pattern) for pattern in patterns):
            return True
        jobs = {folder for other in self._solution for folder in folders_above(other)}
        homes = set(map(posixpath.dirname, self.tests))
        folders = [folder for folder in folders_above(path) if folder not in jobs]
        beside = path.rpartition(".")[0] in (test.rpartition(".")[0] for test in self.tests)
        return beside or any(_name(folder) in words or folder in homes for folder in folders)

    def _own_tests(self, admitted: Nodes) -> Iterator[tuple[str, Node | None]]:
        """The tests that are in files which the job may change, as the task has them."""
        if self._task.cases:
            return
        solved = as_text(self._solution)
        fixes_code = any(roles.is_code(path) and not self._is_test_file(path) for path in solved)
        for path in sorted({*admitted, *solved} - self.hidden):
            start = nodes_at(self._sandbox, [path]).get(path)
            current = admitted.get(path, start)
            if path in solved and self._is_test_file(path):
                if fixes_code:
                    yield path, as_node(self._solution[path], start)
            elif current and current.text is not None and (find := self._finder(path)):
                old = (start and start.text) or ""
                takes_new = find is not inline_tests.in_makefile
                text = inline_tests.restore(find, current.text, old, solved.get(path) or old, takes_new)
                if text != current.text:
                    yield path, as_node(text, current)

    def _is_test_file(self, path: str) -> bool:
        """Of a file that the solution changes: whether it holds expected tests and nothing else."""
        prefix = f"{path}::"
        return roles.is_test(path) and any(test.startswith(prefix) for test in self._expected)

    def _finder(self, path: str) -> inline_tests.Finder | None:
        if path.endswith(".rs"):
            return inline_tests.in_rust
        if _name(path).lower().endswith("makefile") and path in self._scripts:
            return inline_tests.in_makefile if self._task.has_solution else None
        runs_its_tests = path in self._holders or path in self._scripts or self._runs_doctests
        return inline_tests.in_python if path.endswith(".py") and runs_its_tests else None

    @functools.cached_property
    def _runs_doctests(self) -> bool:
        # The `tests` verifier ignores the repository's options.
        settings = originals(self._sandbox, roles.PYTEST_SETTINGS if self._task.command else ())
        return any("doctest" in text for text in (self._commands, *self.tests.values(), *settings.values()))


def _only_lists_files(old: str | None, new: str | None, modules: set[str]) -> bool:
    """Whether a build file differs only in naming the files that the submission adds or deletes."""
    if old is None or new is None:
        return False
    ours, theirs = (
        [w for w in re.findall(r"[\w./+-]+|[^\s\\,]", text) if "." not in w or _module(w) not in modules]
        for text in (old, new)
    )
    return ours == theirs
