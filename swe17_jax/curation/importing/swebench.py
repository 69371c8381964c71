"""SWE-bench's rows, whose `patch` fixes a bug, and SWE-smith's, whose `patch` plants one."""

import dataclasses
import posixpath
import re
from collections.abc import Sequence

from swe17_jax.curation.importing import diffs, runners
from swe17_jax.curation.importing.config import ImportConfig
from swe17_jax.curation.importing.rows import Row, Unsupported, source, text, texts
from swe17_jax.curation.importing.runners import Runner
from swe17_jax.errors import require
from swe17_jax.grading.log_parsers import FORMATS

_LIMITS = {"timeout_s": 1800, "memory_mb": 10_240}


def convert(row: Row, config: ImportConfig) -> Row:
    """A row of SWE-bench or SWE-smith as a task's row, with the image and the test command to use."""
    task_id, repo, patch = (text(row, field) for field in ("instance_id", "repo", "patch"))
    require(re.fullmatch(r"\w[\w.-]*", task_id), f"'instance_id' is {task_id[:80]!r}, which no image has")
    failing = texts(row, "FAIL_TO_PASS")
    expected = list(dict.fromkeys(failing + texts(row, "PASS_TO_PASS")))
    require(not patch.strip() or "\n+++ " in patch or "diff --git " in patch, "'patch' is not a unified diff")
    changed = diffs.paths(patch)

    if repo.startswith("swesmith/") or ("image_name" in row and not row.get("test_patch")):
        name = repo.rpartition("/")[2]
        image = text(row, "image_name", f"swesmith.x86_64.{name}")
        keys = [name.rpartition(".")[0].lower(), *(posixpath.splitext(path)[1] for path in changed)]
        runner = next((runners.SWESMITH[key] for key in keys if key in runners.SWESMITH), None)
        tests = [test.partition("::")[0] for test in expected if "::" in test]
        patches = {"files_patch": patch, "solution_patch": diffs.reverse(patch)}
        require(patch.strip(), "'patch' is empty, so there is no bug")
    else:
        image = text(row, "image", f"sweb.eval.x86_64.{task_id}:latest")
        patches = {"tests_patch": text(row, "test_patch"), "solution_patch": patch}
        tests = diffs.paths(patches["tests_patch"])
        runner = (
            _own_runner(row, tests, config) if row.get("eval_script") else runners.SWEBENCH.get(repo.lower())
        )

    prompt = source(row, "problem_statement", "")
    if not prompt.strip():
        raise Unsupported("no_prompt: it has no problem_statement")
    if not failing:
        raise Unsupported("no_tests: FAIL_TO_PASS is empty")
    if not (runner or (config.command and config.report)):
        raise Unsupported(
            f"repository: the test command of {repo[:80]} is unknown; give --command and --report"
        )
    runner = runner or Runner("", "")
    if config.command:
        runner = Runner(config.command, runner.report, runner.suffix)
    runner = dataclasses.replace(runner, report=config.report or runner.report)
    if runner.report == "pytest":  # the official parser took some progress marks for tests
        expected = [test for test in expected if not re.fullmatch(r"\[[\d%]*\]?", test)]
    return {
        "prompt": prompt,
        "image": config.image_of(task_id) or _published(image),
        "workdir": config.workdir or "/testbed",
        "command": runner.command_for(tests),
        "report": runner.report,
        "expected": expected,
        **patches,
        **_LIMITS,
    }


def _published(image: str) -> str:
    """The name on Docker Hub. It is given in full, as Podman does not assume a registry."""
    if "/" not in image:
        image = f"swebench/{image.lower().replace('__', '_1776_')}"
    return image if re.search(r"[.:]|^localhost$", image.partition("/")[0]) else f"docker.io/{image}"


def _own_runner(row: Row, tests: Sequence[str], config: ImportConfig) -> Runner:
    """The test command from a row's `eval_script`, without the steps that the grader does itself.

    Those are the git commands, and the removal of the test files.
    """
    parser = text(row, "log_parser").removeprefix("parse_log_")
    report = config.report or runners.PARSERS.get(parser, parser)
    if report not in FORMATS:
        raise Unsupported(f"log_parser: no report reads {parser[:40]}; give --command and --report")
    if (kind := text(row, "eval_type", "pass_and_fail")) != "pass_and_fail":
        raise Unsupported(f"eval_type: {kind[:40]} counts a test that never ran as passed")
    kept, delimiter, hidden = [], "", set(tests)
    for line in source(row, "eval_script").split("\n"):
        if delimiter:
            delimiter = "" if line == delimiter else delimiter
        elif ">>>>> End Test Output" in line:  # so the exit status is that of the tests
            break
        elif line.startswith("git "):
            delimiter = "".join(re.findall(r"<<'(\w+)'$", line))
        elif not (line.startswith("rm -f ") and hidden.issuperset(line.split()[2:])):
            kept.append(line)
    require(not delimiter, f"'eval_script' never ends the text that {delimiter} began")
    return Runner("\n".join(kept), report)
