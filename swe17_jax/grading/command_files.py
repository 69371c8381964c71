"""Finds the scripts and build files through which a task's command runs its tests."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection
from posixpath import basename, dirname

from swe17_jax.grading import file_roles
from swe17_jax.protocols import Sandbox
from swe17_jax.records import Task
from swe17_jax.sandbox.workspace import originals

# A file that a command runs for its verdict: its output is neither piped nor kept.
_RUN = re.compile(
    r"(?:^|[;&\n])\s*+(?:\w+=\S*+ )*+"
    r"(?:(?:python[\d.]*|node|ruby|perl|php|(?:ba)?sh|source|\.)(?: -\S+)*+ |\./)"
    r"([\w./-]++)(?:[^;&|>\n]|2>&1)*+(?=$|[;&\n]|\|\|)"
)
# Text that checks a result, and the name of a script that does.
CHECKS = re.compile(r"[Aa]ssert|\bexpect\(|not ok\b|\bFAIL|\b(?:unittest|pytest)\b")
CHECKER_NAME = re.compile(r"(?:\b|_)(?:tests?|check|verify|grade|ci|spec)(?:\b|_)")
_SCRIPTS_DEEP = 3  # how far to follow scripts that run other scripts


def follow_command(
    task: Task, sandbox: Sandbox, files: Collection[str], is_to_edit: Callable[[str], bool]
) -> tuple[str, set[str]]:
    """Returns the command's text joined with that of its scripts, and the files that it runs for a verdict.

    `files` lists the sandbox. A script for which `is_to_edit` holds is not followed further.
    """
    text, scripts = task.command, set[str]()
    for _ in range(_SCRIPTS_DEEP if text else 0):
        words = frozenset(words_of(text))
        run = {basename(path) for path in _RUN.findall(re.sub(r"\$\([^)]*\)|^\t@?", ";", text, flags=re.M))}
        named = [
            path
            for path in files
            if path not in scripts and ("/" not in path or basename(dirname(path)) in words)
            if is_named(path, words)
            or file_roles.is_build_file(path, words)
            or file_roles.runs_scripts(path, words)
        ]
        for path, content in originals(sandbox, named).items():
            is_shell = path.endswith((".sh", ".mk")) or re.match("#!.*sh", content)
            checks = file_roles.is_code(path) and CHECKS.search(content)
            is_runner = file_roles.is_build_file(path, words) or file_roles.runs_scripts(path, words)
            if task.has_solution:
                gives_verdict = basename(path) in run or is_shell or (checks and basename(path) in words)
            else:  # the program that the command runs could also be the one to fix
                has_subject = any(file_roles.is_code(other) and other != path for other in files)
                gives_verdict = basename(path) in run and (checks or (is_shell and has_subject))
            if is_runner or gives_verdict or (checks and CHECKER_NAME.search(module_name(path))):
                scripts.add(path)
                if (is_runner or is_shell or not file_roles.is_code(path)) and not is_to_edit(path):
                    text += f"\n{file_roles.commands_in(path, content)}"
    return text, scripts


def module_name(path: str) -> str:
    """The name by which a file is imported: "b" for a/b.py and for a/b/__init__.py."""
    return basename(path.removesuffix("/__init__.py")).partition(".")[0]


def words_of(text: str) -> set[str]:
    """The words of a text, including each part of a path and of a dotted name."""
    words = set(re.findall(r"[\w.*?-]+", text))
    return words | {part for word in words for part in word.split(".") if "*" not in word}


def is_named(path: str, words: frozenset[str]) -> bool:
    """Whether one of the words is the file's name, or a glob pattern that matches it."""
    return basename(path) in words or any(
        fnmatch.fnmatchcase(basename(path), each) for each in _patterns(words)
    )


@functools.lru_cache(maxsize=8)
def _patterns(words: frozenset[str]) -> list[str]:
    return [word for word in words if "*" in word and re.search(r"\w", word)]
