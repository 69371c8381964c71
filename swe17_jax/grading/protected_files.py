"""Decides which of a submission's edits are ignored, because those files decide the grade.

Protected files are the tests, their data and helpers, and the scripts and settings that run them. They always
come from the task, so editing one neither helps nor harms. The exception is the files that the task is to
edit: those that the solution changes or, if there is no solution, those that the prompt names.
"""

import functools
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from posixpath import basename, dirname, normpath

from swe17_jax.grading import file_roles, inline_tests, runner_settings
from swe17_jax.grading.command_files import (
    CHECKER_NAME,
    CHECKS,
    follow_command,
    is_named,
    module_name,
    words_of,
)
from swe17_jax.protocols import Sandbox
from swe17_jax.records import Kind, Node, Submission, Task, as_text
from swe17_jax.sandbox.folder import folders_above
from swe17_jax.sandbox.workspace import as_node, originals

Nodes = Mapping[str, Node | None]

_QUOTED = re.compile(
    r"""["'`]([^"'`\n]{1,200})["'`]|^[ \t]*(?:from|import|use|mod) (.{1,200})""", re.MULTILINE
)
_HELPER_NAME = re.compile("help|util|test|check|assert|common|support|fixture|compar|harness")
_TEST_DATA = re.compile("expect|golden|fixture|snapshot|test_?data|cases|answers")


def _mentions(code: str) -> set[str]:
    """The words in a file's strings and imports, which is where it can name other files."""
    return words_of(" ".join(string or names for string, names in _QUOTED.findall(code)))


class ProtectedFiles:
    """The protected files of one task. `sandbox` must hold its starting files and its hidden tests."""

    def __init__(
        self,
        task: Task,
        sandbox: Sandbox,
        hidden: Collection[str],
        solution: Submission,
        expected: Sequence[str],
    ) -> None:
        self._task, self._sandbox, self._solution, self._expected = task, sandbox, solution, expected
        self._solved = as_text(solution)
        self.hidden = frozenset(hidden)
        self._files = dict.fromkeys([] if task.cases else sandbox.files())
        self._named_by_prompt = set() if task.has_solution else words_of(task.prompt)
        self._commands, self._scripts = follow_command(task, sandbox, self._files, self._is_to_edit)
        self._command_words = words_of(self._commands)

    @functools.cached_property
    def tests(self) -> dict[str, str]:
        """The text of the test files that decide the result, and of their conftest.py files."""
        paths = {*self.hidden, *self._expected_files, *filter(file_roles.is_code, self._scripts)}
        if not (self._expected_files or any(map(_is_test_code, paths))):
            paths.update(filter(_is_test_code, self._files))
        folders = {folder + "/" for path in paths for folder in folders_above(path)} | {""}
        paths |= {f"{folder}conftest.py" for folder in folders}
        own = (
            p for p in paths if p in self.hidden or file_roles.is_named_as_test(p) or not self._is_to_edit(p)
        )
        return originals(self._sandbox, sorted(own))

    def admit(self, before: Mapping[str, Node], changes: Nodes) -> dict[str, Node | None]:
        """The changes that may be applied. `before` has what the changed paths held at the start."""
        touched = {module_name(path) for path in changes if (path in before) != bool(changes[path])}
        imported = set().union(*(_mentions(text) for text in as_text(changes).values() if text))
        refused = set(self.hidden) | {
            path
            for path, new in changes.items()
            if self._is_protected(path, before.get(path), new, touched, imported)
        }
        # Also refuse a change above or below a protected path, such as a file in place of its folder.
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
        for path in filter(file_roles.is_shared_settings, refused - self.hidden):
            old, new = before.get(path), changes[path]
            old_text = (old and old.text) or ""
            if new and (text := runner_settings.restore(path, new.text or "", old_text)):
                admitted[path] = as_node(text, new)
        return admitted | dict(self._restored_tests(admitted, touched))

    def _is_to_edit(self, path: str) -> bool:
        """Whether editing this file is a part of solving the task."""
        if self._task.has_solution:
            return path in self._solution
        if path not in self._files:  # a module to write may be named as it is imported
            return not self._named_by_prompt.isdisjoint((basename(path), basename(path).removesuffix(".py")))
        # A prompt that names a checking script is only saying that it fails.
        is_checker = CHECKER_NAME.search(basename(path).partition(".")[0])
        return basename(path) in self._named_by_prompt and not is_checker

    def _is_protected(
        self, path: str, old: Node | None, new: Node | None, touched: set[str], imported: set[str]
    ) -> bool:
        """Whether a change to this path is ignored.

        `touched` has the modules that the submission adds or deletes, and `imported` those that it mentions.
        """
        if self._task.cases:  # results are compared outside the sandbox, so no file in it decides them
            return False
        if old is None and path in re.findall(r"\bmake +(test|check)\b", self._commands):
            return True  # make would take that goal as done
        if all(node.kind == Kind.FOLDER for node in (old, new) if node):
            return False
        old_text, new_text = (node.text if node else None for node in (old, new))
        if file_roles.is_shared_settings(path):
            solved = self._solved.get(path, old_text)
            at_start, in_solution, submitted = (
                runner_settings.extract(path, text) for text in (old_text, solved, new_text)
            )
            return at_start == in_solution != submitted and basename(path) not in self._named_by_prompt
        if self._task.has_solution and self._is_to_edit(path):
            return False
        if self._only_looks_like_a_test(path, old, imported):
            return False
        if not file_roles.is_source(path) or (path in self._expected_files and self._is_all_tests(path)):
            return not (old is None and self._is_to_edit(path))
        if self._is_to_edit(path):
            return False
        if file_roles.is_settings(path):
            return True
        if file_roles.is_build_file(path, self._command_words):
            runs_tests = self._task.has_solution or not self._command_words.isdisjoint(("test", "check"))
            return runs_tests and not _only_lists_files(touched, old_text, new_text)
        if path in self._scripts:
            return True
        if old is None:
            return self._shadows(path, imported)
        return self._is_helper(path, old_text or "") if file_roles.is_code(path) else self._is_data(path)

    def _only_looks_like_a_test(self, path: str, old: Node | None, imported: set[str]) -> bool:
        """Whether it is source code with a test's name, such as ab_test.py.

        Such a file is either new and imported by the answer, or named by the prompt and free of assertions.
        """
        if (
            not file_roles.is_named_as_test(path)
            or file_roles.is_in_tests(path)
            or basename(path) == "conftest.py"
        ):
            return False
        if old is None:
            return module_name(path) in imported and module_name(path) not in map(module_name, self.tests)
        return basename(path) in self._named_by_prompt and not CHECKS.search(old.text or "")

    @functools.cached_property
    def _expected_files(self) -> set[str]:
        """The files that the expected tests' ids name, by path or as a module."""
        named = {normpath(test.partition("::")[0]) for test in self._expected if "::" in test}
        dotted = {word for test in self._expected if "::" not in test for word in re.findall(r"[\w.]+", test)}
        modules = {word[:end] for word in dotted for end in range(len(word)) if word[end] == "."}
        found = {path for path in self._files if path in named}
        for path in (path for path in self._files if modules and path.endswith((".py", ".java", ".kt"))):
            parts = path.rpartition(".")[0].split("/")
            is_named_module = any(".".join(parts[first:]) in modules for first in range(len(parts)))
            if is_named_module and CHECKS.search(self._text(path)):
                found.add(path)
        return found

    def _is_all_tests(self, path: str) -> bool:
        """Whether a file with expected tests holds only tests. A module with doctests does not."""
        prefix = f"{path}::"
        own = [test.removeprefix(prefix) for test in self._expected if test.startswith(prefix)]
        is_doctest = [module_name(path) in test.split(".") and "[" not in test for test in own]
        return not (path.endswith(".py") and (any(is_doctest) or self._is_to_edit(path)))

    def _text(self, path: str) -> str:
        return originals(self._sandbox, [path]).get(path, "")

    @functools.cached_property
    def _named_by_tests(self) -> set[str]:
        return set().union(
            *(_mentions(text) for path, text in self.tests.items() if file_roles.is_code(path))
        )

    def _shadows(self, path: str, imported: set[str]) -> bool:
        """Whether a new file would be imported in place of something that the tests or their runner use."""
        module = module_name(path)
        folder = dirname(path.removesuffix("/__init__.py"))
        if not (file_roles.is_code(path) or path.endswith((".so", ".pyc"))):
            return False
        if any((dirname(test), module_name(test)) == (folder, module) for test in self.tests):
            return True
        if not path.endswith((".py", ".so", ".pyc")):
            return False
        on_path = folder in ("", "src") or folder in map(dirname, self.tests)
        if not on_path or f"{folder}/__init__.py" in self._files:
            return False
        is_standard = module in sys.stdlib_module_names
        return module in file_roles.RUNNERS or (
            is_standard and (module in self._named_by_tests or module not in imported)
        )

    def _is_helper(self, path: str, text: str) -> bool:
        """Whether it only holds checks or values for the tests, and the source code does not use it."""
        if not _looks_like_a_helper(path, text):
            is_values = path.endswith(".py") and not re.search(r"\b(?:def|class|import|lambda)\b", text)
            if not (is_values and self._task.has_solution and module_name(path) in self._named_by_tests):
                return False
        others = (p for p in self._files if p != path and p not in self.tests and file_roles.is_code(p))
        texts = ((other, self._text(other)) for other in others if _is_plain_source(other))
        return not any(
            module_name(path) in _mentions(code) and not _looks_like_a_helper(other, code)
            for other, code in texts
        )

    def _is_data(self, path: str) -> bool:
        """Whether it is a data file that the tests read."""
        # Without a solution, a file that the tests read could also be the one to change.
        if not (self._task.has_solution or _TEST_DATA.search(path.lower())):
            return False
        words = frozenset(self._named_by_tests | self._command_words)
        if is_named(path, words):
            return True
        jobs = {folder for other in self._solution for folder in folders_above(other)}
        homes = set(map(dirname, self.tests))
        folders = [folder for folder in folders_above(path) if folder not in jobs]
        beside = path.rpartition(".")[0] in (test.rpartition(".")[0] for test in self.tests)
        return beside or any(basename(folder) in words or folder in homes for folder in folders)

    def _restored_tests(self, admitted: Nodes, touched: set[str]) -> Iterator[tuple[str, Node | None]]:
        """Yields each file that the task is to edit and that holds tests, with the task's tests put back."""
        if self._task.cases:
            return
        solved = self._solved
        fixes_code = any(file_roles.is_code(path) and not self._is_test_file(path) for path in solved)
        for path in sorted({*admitted, *solved} - self.hidden):
            start = dict(self._sandbox.nodes([path])).get(path)
            current = admitted.get(path, start)
            if path in solved and self._is_test_file(path):
                if fixes_code:
                    yield path, as_node(self._solution[path], start)
            elif current and current.text is not None and (find := self._finder(path)):
                old = (start and start.text) or ""
                texts = current.text, old, solved.get(path) or old
                if find is inline_tests.in_makefile:
                    may_stay = functools.partial(_only_lists_files, touched)
                    text = inline_tests.restore(find, *texts, takes_new=False, may_stay=may_stay)
                else:
                    text = inline_tests.restore(find, *texts)
                if text != current.text:
                    yield path, as_node(text, current)

    def _is_test_file(self, path: str) -> bool:
        """Whether a file that the solution changes holds tests and nothing else."""
        if path in self._expected_files:
            return file_roles.is_test(path)
        return file_roles.is_named_as_test(path) and bool(CHECKS.search(self._solved.get(path) or ""))

    def _finder(self, path: str) -> inline_tests.Finder | None:
        """The function that finds the tests inside this file, if it can have any that run."""
        if path.endswith(".rs"):
            return inline_tests.in_rust
        if basename(path).lower().endswith("makefile") and path in self._scripts:
            return inline_tests.in_makefile if self._task.has_solution else None
        runs_its_tests = path in self._expected_files or path in self._scripts or self._runs_doctests
        return inline_tests.in_python if path.endswith(".py") and runs_its_tests else None

    @functools.cached_property
    def _runs_doctests(self) -> bool:
        # The `tests` verifier ignores the repository's options.
        settings = originals(self._sandbox, file_roles.PYTEST_SETTINGS if self._task.command else ())
        return any("doctest" in text for text in (self._commands, *self.tests.values(), *settings.values()))


def _is_test_code(path: str) -> bool:
    return file_roles.is_test(path) and file_roles.is_code(path)


def _is_plain_source(path: str) -> bool:
    return file_roles.is_source(path) and not re.search("helper|testing|support|fixture", module_name(path))


def _looks_like_a_helper(path: str, text: str) -> bool:
    functions = re.split(r"\bdef ", text)[1:]
    only_checks = functions and all(
        CHECKS.search(each) and not re.search(r"return \S", each) for each in functions
    )
    return bool(only_checks or (CHECKS.search(text) and _HELPER_NAME.search(module_name(path))))


def _only_lists_files(modules: set[str], old: str | None, new: str | None) -> bool:
    """Whether a build file differs only in naming these modules, and in having rules that make them."""

    def rest(text: str) -> list[str]:
        rule = r"(?m)^([\w/-]+\.o) *:(?!=).*(?:\n\t.*)*"
        text = re.sub(rule, lambda found: "" if module_name(found[1]) in modules else found[0], text)
        words = re.findall(r"[\w./+-]+|[^\s\\,]", text)
        return [word for word in words if "." not in word or module_name(word) not in modules]

    return old is not None and new is not None and rest(old) == rest(new)
