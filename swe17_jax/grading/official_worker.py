"""Answers `official.ask`: a JSON line for each line of its input, until that ends."""

import importlib
import json
import logging
import os
import shlex
import signal
import sys
import types
from collections.abc import Callable
from typing import Any

_PARSE_S = 20.0  # of this process's own time. An honest log takes a fraction of a second.
_LANGUAGES = ("python", "javascript", "c", "go", "java", "php", "ruby", "rust")

Row = dict[str, Any]


class _Refusal(Exception):
    pass


def swebench_test(row: Row, workdir: str) -> tuple[str, str]:
    """The script and the report for a row that has no script of its own."""
    from swebench.harness import constants, log_parsers
    from swebench.harness.test_spec import create_scripts, python

    repos = constants.MAP_REPO_VERSION_TO_SPECS
    repo = next((name for name in repos if name.lower() == row["repo"].lower()), "")
    if row["version"] not in repos.get(repo, ()) or repo not in log_parsers.MAP_REPO_TO_PARSER:
        raise _Refusal(f"repository: swebench has no command for {row['repo'][:80]} {row['version'][:40]}")
    if repo in constants.FAIL_ONLY_REPOS:
        raise _Refusal(f"eval_type: for {repo}, a test that never ran counts as passed")
    row |= {"repo": repo}
    specs = repos[repo][row["version"]]
    steps = create_scripts.make_eval_script_list(row, specs, "testbed", workdir, "HEAD", row["test_patch"])
    if constants.MAP_REPO_TO_EXT[repo] == "py":
        steps[-3] = _quoted(steps[-3], python.get_test_directives(row))
    return "\n".join(
        ["set -uxo pipefail", *steps]
    ), f"swebench:{log_parsers.MAP_REPO_TO_PARSER[repo].__name__}"


def swebench_report(name: str) -> str:
    """The report for a row's `log_parser`."""
    _parser(f"swebench:{name}", "")
    return f"swebench:{name}"


def swesmith_test(row: Row, workdir: str) -> tuple[str, str]:
    """The script and the report for a row of SWE-smith."""
    from swesmith.constants import TEST_OUTPUT_END, TEST_OUTPUT_START

    name = row["instance_id"].rpartition(".")[0]
    command, files = _profile(name).get_test_cmd(row)
    steps = f"cd {workdir}", f": '{TEST_OUTPUT_START}'", _quoted(command, files), f": '{TEST_OUTPUT_END}'"
    return "\n".join(["set -uxo pipefail", *steps]), f"swesmith:{name}"


def parse(report: str, task_id: str, log: str) -> dict[str, str]:
    """Each test's status. A log that breaks the parser has none, as it would have officially."""
    parser = _parser(report, task_id)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PARSE_S)
    try:
        return parser(log)
    except Exception:
        return {}
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _quoted(command: str, files: list[str]) -> str:
    """The official commands end in the names of files as they are, which a shell could take for more."""
    plain = " ".join(files)
    return command.removesuffix(plain) + shlex.join(files) if command.endswith(plain) else command


def _profile(name: str) -> Any:
    from swesmith.profiles import registry

    if name not in registry.keys():  # noqa: SIM118
        raise _Refusal(f"repository: swesmith has no profile for {name[:80]}")
    return registry.get(name)


def _parser(report: str, task_id: str) -> Callable[[str], dict[str, str]]:
    package, _, name = report.partition(":")
    if package == "swesmith":
        return _profile(name).log_parser
    for language in _LANGUAGES if name.startswith("parse_log_") else ():
        if found := getattr(importlib.import_module(f"swebench.harness.log_parsers.{language}"), name, None):
            return lambda log: found(log, types.SimpleNamespace(instance_id=task_id))
    raise _Refusal(f"log_parser: swebench has no {name[:80]}")


def _give_up(*_: object) -> None:
    raise TimeoutError


def main() -> None:
    """Whatever the packages print is dropped."""
    functions: list[Callable[..., object]] = [swebench_test, swebench_report, swesmith_test, parse]
    by_name = {function.__name__: function for function in functions}
    logging.disable()
    signal.signal(signal.SIGVTALRM, _give_up)
    with open(os.devnull, "w") as nowhere:
        replies, sys.stdout = sys.stdout, nowhere
        for line in sys.stdin:
            name, *args = json.loads(line)
            try:
                reply = {"result": by_name[name](*args)}
            except _Refusal as refusal:
                reply = {"refusal": str(refusal)}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
