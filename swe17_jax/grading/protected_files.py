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

from swe17_jax.grading import file_roles, inline_tests
from swe17_jax.protocols import Sandbox
from swe17_jax.records import Kind, Node, Submission, Task, as_text
from swe17_jax.sandbox.workspace import as_node, folders_above, nodes_at, originals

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
_CHECKS = re.compile(r"[Aa]ssert|\bexpect\(|not ok\b|\bFAIL|\b(?:unittest|pytest)\b")
_CHECKER_NAME = re.compile(r"(?:\b|_)(?:tests?|check|verify|grade|ci|spec)(?:\b|_)")
_HELPER_NAME = re.compile("help|util|test|check|assert|common|support|fixture|compar|harness")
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


def _matches(path: str, words: frozenset[str]) -> bool:
    """Whether one of them is its name, or a pattern for it."""
    return _name(path) in words or any(fnmatch.fnmatchcase(_name(path), each) for each in _patterns(words))


@functools.lru_cache(maxsize=8)
def _patterns(words: frozenset[str]) -> list[str]:
    return [word for word in words if "*" in word and re.search(r"\w", word)]


def _mentions(code: str) -> set[str]:
    """The words of its strings and imports. Its variables name no files."""
    return _words(" ".join(string or names for string, names in _QUOTED.findall(code)))


class Judges:
    """Its sandbox holds the task's start, with the hidden tests laid over it."""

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
        self._files = dict.fromkeys([] if task.cases else sandbox.files())
        self._named_by_prompt = set() if task.has_solution else _words(task.prompt)
        self._commands, self._scripts = self._follow_command()
        self._command_words = _words(self._commands)

    @functools.cached_property
    def tests(self) -> dict[str, str]:
        """The text of the test files that decide the result, and of their conftest.py files."""
        paths = {*self.hidden, *self._holders, *filter(file_roles.is_code, self._scripts)}
        if not (
            self._holders or any(file_roles.is_test(path) and file_roles.is_code(path) for path in paths)
        ):
            paths |= {path for path in self._files if file_roles.is_test(path) and file_roles.is_code(path)}
        folders = {folder + "/" for path in paths for folder in folders_above(path)} | {""}
        paths |= {f"{folder}conftest.py" for folder in folders}
        own = (p for p in paths if p in self.hidden or file_roles.is_named_as_test(p) or not self._is_job(p))
        return originals(self._sandbox, sorted(own))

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
        for path in filter(file_roles.is_shared_settings, refused - self.hidden):
            old, new = before.get(path), changes[path]
            if new and (
                text := file_roles.with_runner_settings(path, new.text or "", (old and old.text) or "")
            ):
                admitted[path] = as_node(text, new)
        return admitted | dict(self._own_tests(admitted, touched))

    def _is_job(self, path: str) -> bool:
        if self._task.has_solution:
            return path in self._solution
        if path not in self._files:  # a module to write may be named as it is imported
            return not self._named_by_prompt.isdisjoint((_name(path), _name(path).removesuffix(".py")))
        # A prompt names a checker to say that it fails.
        return _name(path) in self._named_by_prompt and not _CHECKER_NAME.search(
            _name(path).partition(".")[0]
        )

    def _judges(
        self, path: str, old: Node | None, new: Node | None, touched: set[str], imported: set[str]
    ) -> bool:
        """`touched` has the modules that the submission adds or deletes, and `imported` those it mentions."""
        if self._task.cases:  # they are compared outside the sandbox, which runs nothing but the answer
            return False
        if old is None and path in re.findall(r"\bmake +(test|check)\b", self._commands):
            return True  # make would take that goal as done
        if all(node.kind == Kind.FOLDER for node in (old, new) if node):
            return False
        old_text, new_text = (node.text if node else None for node in (old, new))
        if file_roles.is_shared_settings(path):
            solved = as_text(self._solution).get(path, old_text)
            start, ours, theirs = (
                file_roles.runner_settings(path, text) for text in (old_text, solved, new_text)
            )
            return start == ours != theirs and _name(path) not in self._named_by_prompt
        if self._task.has_solution and self._is_job(path):
            return False
        if self._only_looks_like_a_test(path, old, imported):
            return False
        if not file_roles.is_source(path) or (path in self._holders and self._is_all_tests(path)):
            return not (old is None and self._is_job(path))
        if self._is_job(path):
            return False
        if file_roles.is_settings(path):
            return True
        if file_roles.is_build_file(path, self._command_words):
            runs_tests = self._task.has_solution or not self._command_words.isdisjoint(("test", "check"))
            return runs_tests and not _only_lists_files(touched, old_text, new_text)
        if path in self._scripts:
            return True
        if old is None:
            return self._stands_in(path, imported)
        return self._is_helper(path, old_text or "") if file_roles.is_code(path) else self._is_data(path)

    def _only_looks_like_a_test(self, path: str, old: Node | None, imported: set[str]) -> bool:
        """As ab_test.py does: it checks nothing, and either the prompt names it or the answer imports it."""
        if (
            not file_roles.is_named_as_test(path)
            or file_roles.is_in_tests(path)
            or _name(path) == "conftest.py"
        ):
            return False
        if old is None:
            return _module(path) in imported and _module(path) not in map(_module, self.tests)
        return _name(path) in self._named_by_prompt and not _CHECKS.search(old.text or "")

    def _follow_command(self) -> tuple[str, set[str]]:
        """The text of the command with its scripts, and the files that those run to get a verdict."""
        text, scripts = self._task.command, set[str]()
        for _ in range(_SCRIPTS_DEEP if text else 0):
            words = frozenset(_words(text))
            run = {_name(path) for path in _RUN.findall(re.sub(r"\$\([^)]*\)|^\t@?", ";", text, flags=re.M))}
            named = [
                path
                for path in self._files
                if path not in scripts
                and words.issuperset(folders_above(path)[0].split("/")[-1:] if "/" in path else ())
                if _matches(path, words)
                or file_roles.is_build_file(path, words)
                or file_roles.runs_scripts(path, words)
            ]
            for path, content in originals(self._sandbox, named).items():
                is_shell = path.endswith((".sh", ".mk")) or re.match("#!.*sh", content)
                checks = file_roles.is_code(path) and _CHECKS.search(content)
                is_runner = file_roles.is_build_file(path, words) or file_roles.runs_scripts(path, words)
                if self._task.has_solution:
                    judges = _name(path) in run or is_shell or (checks and _name(path) in words)
                else:  # the program that the command runs may as well be the one to fix
                    has_subject = any(file_roles.is_code(other) and other != path for other in self._files)
                    judges = _name(path) in run and (checks or (is_shell and has_subject))
                if is_runner or judges or (checks and _CHECKER_NAME.search(_module(path))):
                    scripts.add(path)
                    if (is_runner or is_shell or not file_roles.is_code(path)) and not self._is_job(path):
                        text += f"\n{file_roles.commands_in(path, content)}"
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
        return set().union(
            *(_mentions(text) for path, text in self.tests.items() if file_roles.is_code(path))
        )

    def _stands_in(self, path: str, imported: set[str]) -> bool:
        """Whether a new file would be taken for something that the tests or their runner look for."""
        module = _module(path)
        folder = posixpath.dirname(path.removesuffix("/__init__.py"))
        if not (file_roles.is_code(path) or path.endswith((".so", ".pyc"))):
            return False
        if any((posixpath.dirname(test), _module(test)) == (folder, module) for test in self.tests):
            return True
        if not path.endswith((".py", ".so", ".pyc")):
            return False
        on_path = folder in ("", "src") or folder in map(posixpath.dirname, self.tests)
        if not on_path or f"{folder}/__init__.py" in self._files:
            return False
        is_standard = module in sys.stdlib_module_names
        return module in file_roles.RUNNERS or (
            is_standard and (module in self._named_by_tests or module not in imported)
        )

    def _is_helper(self, path: str, text: str) -> bool:
        """Code that the source does not use, and that only checks, or only holds values for the tests."""
        if not _looks_like_a_helper(path, text):
            is_values = path.endswith(".py") and not re.search(r"\b(?:def|class|import|lambda)\b", text)
            if not (is_values and self._task.has_solution and _module(path) in self._named_by_tests):
                return False
        others = (p for p in self._files if p != path and p not in self.tests and file_roles.is_code(p))
        texts = ((other, self._text(other)) for other in others if _is_plain_source(other))
        return not any(
            _module(path) in _mentions(code) and not _looks_like_a_helper(other, code)
            for other, code in texts
        )

    def _is_data(self, path: str) -> bool:
        # Without a solution, a file that the tests read may as well be the one to change.
        if not (self._task.has_solution or _TEST_DATA.search(path.lower())):
            return False
        words = frozenset(self._named_by_tests | self._command_words)
        if _matches(path, words):
            return True
        jobs = {folder for other in self._solution for folder in folders_above(other)}
        homes = set(map(posixpath.dirname, self.tests))
        folders = [folder for folder in folders_above(path) if folder not in jobs]
        beside = path.rpartition(".")[0] in (test.rpartition(".")[0] for test in self.tests)
        return beside or any(_name(folder) in words or folder in homes for folder in folders)

    def _own_tests(self, admitted: Nodes, touched: set[str]) -> Iterator[tuple[str, Node | None]]:
        """The tests that are in files which the job may change, as the task has them."""
        if self._task.cases:
            return
        solved = as_text(self._solution)
        fixes_code = any(file_roles.is_code(path) and not self._is_test_file(path) for path in solved)
        for path in sorted({*admitted, *solved} - self.hidden):
            start = nodes_at(self._sandbox, [path]).get(path)
            current = admitted.get(path, start)
            if path in solved and self._is_test_file(path):
                if fixes_code:
                    yield path, as_node(self._solution[path], start)
            elif current and current.text is not None and (find := self._finder(path)):
                old = (start and start.text) or ""
                texts = current.text, old, solved.get(path) or old
                if find is inline_tests.in_makefile:
                    text = inline_tests.restore(
                        find, *texts, False, functools.partial(_only_lists_files, touched)
                    )
                else:
                    text = inline_tests.restore(find, *texts)
                if text != current.text:
                    yield path, as_node(text, current)

    def _is_test_file(self, path: str) -> bool:
        """Of a file that the solution changes: whether it holds tests and nothing else."""
        if path in self._holders:
            return file_roles.is_test(path)
        return file_roles.is_named_as_test(path) and bool(
            _CHECKS.search(as_text(self._solution).get(path) or "")
        )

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
        settings = originals(self._sandbox, file_roles.PYTEST_SETTINGS if self._task.command else ())
        return any("doctest" in text for text in (self._commands, *self.tests.values(), *settings.values()))


def _is_plain_source(path: str) -> bool:
    return file_roles.is_source(path) and not re.search("helper|testing|support|fixture", _module(path))


def _looks_like_a_helper(path: str, text: str) -> bool:
    functions = re.split(r"\bdef ", text)[1:]
    only_checks = functions and all(
        _CHECKS.search(each) and not re.search(r"return \S", each) for each in functions
    )
    return bool(only_checks or (_CHECKS.search(text) and _HELPER_NAME.search(_module(path))))


def _only_lists_files(modules: set[str], old: str | None, new: str | None) -> bool:
    """Whether a build file differs only in naming these modules, and in having rules that make them."""

    def rest(text: str) -> list[str]:
        rule = r"(?m)^([\w/-]+\.o) *:(?!=).*(?:\n\t.*)*"
        text = re.sub(rule, lambda found: "" if _module(found[1]) in modules else found[0], text)
        words = re.findall(r"[\w./+-]+|[^\s\\,]", text)
        return [word for word in words if "." not in word or _module(word) not in modules]

    return old is not None and new is not None and rest(old) == rest(new)
