"""SWE-bench's rows, whose `patch` fixes a bug, and SWE-smith's, whose `patch` plants one."""

import re
import shlex

from swe17_jax.curation.importing import diffs
from swe17_jax.curation.importing.config import ImportConfig
from swe17_jax.curation.importing.rows import Row, Unsupported, source, text, texts
from swe17_jax.errors import require
from swe17_jax.grading import file_roles, official
from swe17_jax.sandbox.config import MAX_COMMAND_BYTES

_LIMITS = {"timeout_s": 1800, "memory_mb": 10_240}
# The steps of an official script that the grader does itself, or that only fill the log.
_GRADERS_OWN = re.compile(r"git (apply|checkout|status|show|-c core.fileMode=false diff)\b")
# Tests of psf/requests that call httpbin.org, or that wait on a private address.
_ONLINE_TESTS = re.compile(r"(RequestsTestCase|RequestsTestSuite)::\w*HTTP_200_OK|::test_connect_timeout")


def convert(row: Row, config: ImportConfig) -> Row:
    """A row of SWE-bench or SWE-smith as a task's row, with its official image, command and parser."""
    task_id, repo, patch = (text(row, field) for field in ("instance_id", "repo", "patch"))
    require(re.fullmatch(r"\w[\w.-]*", task_id), f"'instance_id' is {task_id[:80]!r}, which no image has")
    failing = texts(row, "FAIL_TO_PASS")
    expected = list(dict.fromkeys(failing + texts(row, "PASS_TO_PASS")))
    require(not patch.strip() or "\n+++ " in patch or "diff --git " in patch, "'patch' is not a unified diff")
    changed = diffs.paths(patch)

    is_planted = repo.startswith("swesmith/") or ("image_name" in row and not row.get("test_patch"))
    if is_planted:
        require(patch.strip(), "'patch' is empty, so there is no bug")
        image = text(row, "image_name", f"swesmith.x86_64.{repo.rpartition('/')[2]}")
        # As officially, the agent does not see the failing tests. A doctest's file is the code itself.
        files = {test.partition("::")[0] for test in failing if "::" in test and not test.startswith("../")}
        withheld = sorted(filter(file_roles.is_test, files.difference(changed)))
        patches: Row = {"files_patch": patch, "solution_patch": diffs.reverse(patch), "withheld": withheld}
        tests = list(dict.fromkeys(test.partition("::")[0] for test in expected if "::" in test))
    else:
        image = text(row, "image", f"sweb.eval.x86_64.{task_id}:latest")
        patches = {"tests_patch": text(row, "test_patch"), "solution_patch": patch}
        tests = diffs.paths(patches["tests_patch"])

    prompt, workdir = source(row, "problem_statement", ""), config.workdir or "/testbed"
    if not prompt.strip():
        raise Unsupported("no_prompt: it has no problem_statement")
    if not failing:
        raise Unsupported("no_tests: FAIL_TO_PASS is empty")
    command, report = config.command_for(tests), config.report
    if not (command and report):
        script, parser = _official_test(row, is_planted, workdir)
        command, report = command or _without_setting_up(script, tests), report or parser
    if len(command.encode()) > MAX_COMMAND_BYTES:
        raise Unsupported(f"too_large: its test command is over {MAX_COMMAND_BYTES:,} bytes")
    if report == "pytest":  # the official parser took some progress marks for tests
        expected = [test for test in expected if not re.fullmatch(r"\[[\d%]*\]?", test)]
    is_online = repo == "psf/requests" and any(map(_ONLINE_TESTS.search, expected))
    return {
        "prompt": prompt,
        "image": config.image_of(task_id) or _published(image),
        "workdir": workdir,
        "command": command,
        "report": report,
        "expected": expected,
        "never_skip": failing,
        "network_for": "verifier" if is_online else "",
        "remark": "network: its tests need --sandbox.network=verifier" if is_online else "",
        **patches,
        **_LIMITS,
    }


def _published(image: str) -> str:
    """The name on Docker Hub. It is given in full, as Podman does not assume a registry."""
    if "/" not in image:
        image = f"swebench/{image.lower().replace('__', '_1776_')}"
    return image if re.search(r"[.:]|^localhost$", image.partition("/")[0]) else f"docker.io/{image}"


def _official_test(row: Row, is_planted: bool, workdir: str) -> tuple[str, str]:
    """The script that the official harness would run, and the report that names its parser."""
    if (kind := text(row, "eval_type", "pass_and_fail")) != "pass_and_fail":
        raise Unsupported(f"eval_type: {kind[:40]} counts a test that never ran as passed")
    fields = {name: text(row, name) for name in ("instance_id", "repo", "patch")}
    try:
        if is_planted:
            tests = {name: texts(row, name) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}
            return official.ask("swesmith_test", fields | tests, shlex.quote(workdir))
        if row.get("eval_script"):
            return source(row, "eval_script"), official.ask("swebench_report", text(row, "log_parser"))
        fields |= {"version": str(row.get("version")), "test_patch": source(row, "test_patch")}
        return official.ask("swebench_test", fields, shlex.quote(workdir))
    except official.Refusal as refusal:
        raise Unsupported(f"{refusal}; give --command and --report") from None


def _without_setting_up(script: str, tests: list[str]) -> str:
    """An official script, less the steps that put the test files in place. It ends with the tests' status."""
    # The sandbox sets this variable. The official containers do not, and some tests can tell.
    kept, delimiter, hidden = ["unset PYTHONDONTWRITEBYTECODE"], "", set(tests)
    for line in script.split("\n"):
        if delimiter:
            delimiter = "" if line == delimiter else delimiter
        elif official.END in line:
            kept += ["status=$?", line, "exit $status"]
            break
        elif _GRADERS_OWN.match(line):
            delimiter = "".join(re.findall(r"<<'(\w+)'$", line))
        elif not (line.startswith("rm -f ") and hidden.issuperset(line.split()[2:])):
            kept.append(line)
    require(not delimiter, f"'eval_script' never ends the text that {delimiter} began")
    return "\n".join(kept)
