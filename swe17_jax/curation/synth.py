"""`tasks synth`: plants bugs in a Python repository or in solutions, and keeps those that tests catch."""

import dataclasses
import fnmatch
import functools
import itertools
import math
import random
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import xxhash

from swe17_jax.agent import functions
from swe17_jax.curation import bug_reports, mutants, pipeline, synth_from_tasks
from swe17_jax.curation.journal import Journal
from swe17_jax.curation.pipeline import Verdict
from swe17_jax.curation.repo_files import read_tree
from swe17_jax.errors import InputError, require
from swe17_jax.grading import file_roles, log_parsers
from swe17_jax.grading.trial import Trial
from swe17_jax.grading.verifier import Verifier
from swe17_jax.options import option, section
from swe17_jax.progress import say
from swe17_jax.records import Repo, Task
from swe17_jax.sandbox import SandboxConfig, check_sandbox
from swe17_jax.store.outputs import check_output
from swe17_jax.tasks.files import load_tasks, make_repo, parse_task

_CLEAN_RUNS = 3
_TRIES_PER_TASK = 20  # give up on tests that catch fewer than one bug in this many
# Python that the tests do not import.
_ASIDE = re.compile(
    r"(docs?|examples?|bench(marks?)?|scripts|tools)/|(.*/)?(setup|noxfile|versioneer|_?_version_?_?|__main__)\.py"
)
_TEST_MODULE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test)\.py$")


@dataclasses.dataclass(frozen=True)
class SynthConfig:
    """The flags of `swe17 tasks synth`."""

    repo: str = option(
        "", "The folder of a Python repository that pytest tests: a checkout, or unpacked source."
    )
    out: str = option("", pipeline.OUT_HELP)
    count: int = option(100, "Tasks to make, if the tests catch so many bugs.")
    seed: int = option(0, "Chooses the bugs.")
    show_tests: bool = option(False, "Put the tests in the agent's workspace too.")
    max_mb: float = option(20.0, "Refuse a repository with more text than this.")
    max_test_s: float = option(120.0, "Refuse a repository whose tests take longer than this.")
    sandbox: SandboxConfig = section(SandboxConfig)
    tasks: str = option("", "In place of --repo, a task file: the bugs are planted in its solutions.")
    source_files: str = option(
        "", "Plant bugs only in these files: patterns with commas between. Empty: any."
    )
    test_files: str = option(
        "", "Leave out every test_*.py and *_test.py but these: patterns with commas between."
    )
    operators: str = option(
        "", f"The kinds of bug, with commas between. Empty: {', '.join(mutants.OPERATORS)}."
    )
    max_function_chars: int = option(
        0, "Plant bugs only in functions this short, not counting their docstrings. 0: anywhere."
    )
    name_function: bool = option(False, "A short prompt that names the function, and one test that fails.")

    def __post_init__(self) -> None:
        require(self.count >= 1, "--count must be at least 1")
        require(0 < self.max_mb <= 1024, f"--max_mb is {self.max_mb}, not in (0, 1024]")
        require(0 < self.max_test_s <= 3600, f"--max_test_s is {self.max_test_s}, not in (0, 3600]")
        require(self.max_function_chars >= 0, "--max_function_chars must be at least 0")
        for name in _listed(self.operators):
            require(name in mutants.OPERATORS, f"--operators has {name!r}, not one of {mutants.OPERATORS}")
        for name in ("source_files", "test_files", "operators", "max_function_chars", "name_function"):
            require(not (self.tasks and getattr(self, name)), f"--{name} needs --repo")


def _listed(flag: str) -> list[str]:
    return [word.strip() for word in flag.split(",") if word.strip()]


def _matching(paths: Collection[str], patterns: str, flag: str) -> set[str]:
    """The paths that match any of the patterns, or all of them if there is no pattern."""
    found = {pattern: fnmatch.filter(paths, pattern) for pattern in _listed(patterns)}
    for pattern, matches in found.items():
        require(matches, f"--{flag}: {pattern!r} matches no such file")
    return set().union(*found.values()) if found else set(paths)


def synth(config: SynthConfig) -> None:
    """Plants bugs in `--repo` or in the solutions of `--tasks`, and writes the tasks."""
    require(bool(config.repo) != bool(config.tasks), "give one of --repo and --tasks")
    verdicts, journal = plant_in_repo(config) if config.repo else _from_tasks(config)
    pipeline.conclude(verdicts, config.out, journal)


def _from_tasks(config: SynthConfig) -> tuple[list[Verdict], Journal]:
    check_output(config.out, config.tasks)
    tasks = load_tasks(config.tasks)
    usable = [task for task in tasks if not synth_from_tasks.obstacle(task)]
    unusable = [
        Verdict(task.id, reason=reason) for task in tasks if (reason := synth_from_tasks.obstacle(task))
    ]
    check_sandbox(config.sandbox, usable)
    journal = pipeline.open_journal(config.out, ("synth", config.sandbox))
    return unusable + _plant(
        synth_from_tasks.candidates(usable, config.seed), synth_from_tasks.judge, config, journal
    ), journal


def plant_in_repo(config: SynthConfig) -> tuple[list[Verdict], Journal]:
    """Tries bugs in a repository until its tests have caught enough. Returns a verdict for each bug."""
    check_output(config.out)
    root = Path(config.repo).expanduser().resolve()
    tree = read_tree(root, config.max_mb)
    test_modules = [path for path in tree if _TEST_MODULE.search(path)]
    left_out = set(test_modules) - _matching(test_modules, config.test_files, "test_files")
    tree = {path: text for path, text in tree.items() if path not in left_out}
    tests = {path: text for path, text in tree.items() if file_roles.is_test(path)}
    files = tree if config.show_tests else {path: text for path, text in tree.items() if path not in tests}
    require(any(path.endswith(".py") for path in tests), f"{root} has no tests: no tests/ and no test_*.py")
    sources = _sources(tree)
    require(sources, f"{root} has no Python code besides its tests, its scripts and files that have copies")
    sources = {p: sources[p] for p in sorted(_matching(sources, config.source_files, "source_files"))}
    check_sandbox(config.sandbox)

    journal = pipeline.open_journal(
        config.out, ("synth", config.max_test_s, config.name_function, config.sandbox)
    )
    expected, timeout_s = _clean_runs(make_repo(root.name, files, tests, ()), config, journal)
    repo = make_repo(root.name, files, tests, expected)
    candidates = _candidates(repo, sources, timeout_s, config)
    judge = functools.partial(_judge, name_function=config.name_function)
    return _plant(candidates, judge, config, journal), journal


def _plant(
    candidates: Iterator[Task],
    judge: Callable[[Task, SandboxConfig], Verdict],
    config: SynthConfig,
    journal: Journal,
) -> list[Verdict]:
    candidates = itertools.islice(candidates, _TRIES_PER_TASK * config.count)
    verdicts: list[Verdict] = []
    # A round tries no more bugs than are still wanted, so the number of cores cannot change the output.
    while batch := list(itertools.islice(candidates, config.count - sum(bool(v.task) for v in verdicts))):
        verdicts += pipeline.judge_all("Planting", batch, lambda task: judge(task, config.sandbox), journal)
        if any(verdict.error for verdict in verdicts):
            break
    return verdicts


def _sources(tree: Mapping[str, str]) -> dict[str, str]:
    """The files to plant bugs in. One that has a copy would have its fix in plain view."""
    code = {p: text for p, text in tree.items() if file_roles.is_python_source(p) and not _ASIDE.match(p)}
    return {
        p: text for p, text in code.items() if not any(text in t for other, t in tree.items() if other != p)
    }


def _clean_runs(repo: Repo, config: SynthConfig, journal: Journal) -> tuple[list[str], float]:
    """The tests that pass every time, and a time limit for them."""
    key = journal.key(repo.name)
    if entry := journal.get(key):
        return entry[0], entry[1]
    row = {"id": repo.name, "prompt": "-", "repo": repo.name, "timeout_s": config.max_test_s}
    task, seconds = parse_task(row, {repo.name: repo}), []
    for run in range(_CLEAN_RUNS):
        started = time.monotonic()
        trial = Verifier(task, config.sandbox).run({})
        seconds.append(time.monotonic() - started)
        passed = [test for test in task.expected or trial.results if trial.results.get(test)]
        if trial.failure or not passed:
            journal.remove()
            raise InputError(f"the tests of {config.repo} do not run: {_cause(trial, config)}")
        if run == 0 and len(passed) < len(trial.results):
            say(f"Left out {len(trial.results) - len(passed)} tests or test files that do not pass as it is")
        task = dataclasses.replace(task, expected=tuple(passed))
    say(f"{len(passed)} tests pass {_CLEAN_RUNS} times in a row, in {min(seconds):.1f} s")
    # With room for a busy host, and in coarse steps so that the output seldom depends on the clock.
    timeout_s = 10.0 * 2 ** max(0, math.ceil(math.log2(min(seconds) / 2)))
    journal.add(key, [passed, timeout_s])
    return passed, timeout_s


def _cause(trial: Trial, config: SynthConfig) -> str:
    if trial.failure == "timeout":
        return f"they take more than --max_test_s={config.max_test_s:g}"
    errors = [
        f"{test}: {error.strip().splitlines()[-1]}" for test, error in trial.errors.items() if error.strip()
    ]
    cause = f"{trial.failure or 'none passes'}: {errors[0] if errors else trial.output}"
    if "No module named" in cause:
        cause += "\n--sandbox.packages names a folder of its dependencies"
    return cause


def _is_wanted(bug: mutants.Mutant, config: SynthConfig) -> bool:
    if config.operators and bug.operator not in _listed(config.operators):
        return False
    if not (config.max_function_chars or config.name_function):
        return True
    function = functions.functions(bug.source).get(bug.function)
    if function is None or bug.line - 1 not in function.lines:
        return False
    most = config.max_function_chars
    return not most or len(functions.show(bug.source, bug.function)) <= most


def _candidates(
    repo: Repo, sources: Mapping[str, str], timeout_s: float, config: SynthConfig
) -> Iterator[Task]:
    """Yields a task for each bug, spread over the functions. `_judge` writes its prompt later."""
    name = repo.name.rpartition("@")[0]
    paths = {text: path for path, text in sources.items()}
    bugs = [bug for text in sources.values() for bug in mutants.mutants(text) if _is_wanted(bug, config)]
    for bug in mutants.draw(bugs, random.Random(config.seed)):
        path = paths[bug.source]
        row = {
            "id": f"{name}-{xxhash.xxh3_64_hexdigest(f'{repo.name} {path} {bug.text}'.encode())[:12]}",
            "family": f"{name}:{path}:{bug.function}",
            "prompt": "-",
            "repo": repo.name,
            "files": {path: bug.text},
            "solution": {path: bug.source},
            "timeout_s": timeout_s,
        }
        yield parse_task(row, {repo.name: repo})


def _judge(task: Task, config: SandboxConfig, name_function: bool) -> Verdict:
    """Keeps a bug if the test suite still runs and some tests fail, and writes the task's prompt."""
    trial = Verifier(task, config).run({})
    failed = log_parsers.unmet(task.expected, trial.results)
    if trial.failure == "timeout":
        return Verdict(task.id, reason="timeout: the tests do not end")
    if trial.failure or any(test not in trial.results for test in failed):
        return Verdict(task.id, reason="breaks_suite: some tests are not even collected or run")
    if not failed:
        return Verdict(task.id, reason=f"not_caught: no test notices this bug in {task.family}")
    prompt, shown = bug_reports.write(task, failed, trial.errors, name_function)
    return Verdict(task.id, dataclasses.replace(task, prompt=prompt, extra={"failing": shown}))
