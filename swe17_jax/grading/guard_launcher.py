"""Runs a test command under the guard (`grading.guard`), and reads what the guard found."""

import collections
import dataclasses
import functools
import json
import secrets
from collections.abc import Mapping, Sequence
from importlib import resources

from swe17_jax.grading.guard_settings import Scope, for_node, for_python
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import Task
from swe17_jax.sandbox.interpreter import STARTUP

# A finding is one of these words. "framework" is followed by the name that the answer replaced.
READ = "read"  # the answer opened a hidden test
HID = "hid"  # the guard emptied the hidden tests for a while
CRASH = "crash"  # an exception from the answer ended the tests
UNFINISHED = "unfinished"  # the tests' process stopped before their end
_FINDINGS = ("framework", "equal_to_everything", "skip", "result_file", READ, HID, CRASH)

# The guard's modules, each after those that it imports.
_MODULES = ("state", "secrecy", "comparisons", "replacements", "plugin", "start")

# This must parse in any version of Python that an image has. The image's own sitecustomize still runs.
_SITECUSTOMIZE = """
import os, sys
sys.path[:] = [folder for folder in sys.path if folder != os.environ.get({startup!a})]
if sys.version_info >= (3, 8) and {startup!a} in os.environ:
    package = sys.modules["swe17_guard"] = type(sys)("swe17_guard")
    package.__path__ = []
    for name, source in {sources!a}:
        part = sys.modules["swe17_guard." + name] = type(sys)("swe17_guard." + name)
        part.__package__ = "swe17_guard"
        eval(compile(source, part.__name__, "exec"), vars(part))
    part.start({settings!a})
own = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = own
"""
# The first two lines of stdin are the guards for Python and for Node.js. The script prints the command's
# output, then $0 as a separator, then the guards' log.
_SCRIPT = f"""
export {STARTUP}="$TMPDIR/.swe17" SWE17_WORKSPACE="$(pwd -P)"
mkdir -p "${STARTUP}" && : >"${STARTUP}/log" && head -n 2 >"${STARTUP}/both" || exit 127
head -n 1 "${STARTUP}/both" >"${STARTUP}/sitecustomize.py"
sed 1d "${STARTUP}/both" >"${STARTUP}/node.cjs"
export PYTHONPATH="${STARTUP}${{PYTHONPATH:+:$PYTHONPATH}}"
export NODE_OPTIONS="--require ${STARTUP}/node.cjs $NODE_OPTIONS"
"$@"
status=$?
printf %s "$0"
cat "${STARTUP}/log"
exit $status
"""


@dataclasses.dataclass(frozen=True)
class Log:
    """What the guard recorded during one command."""

    findings: frozenset[str] = frozenset()
    results: Mapping[str, bool] | None = None  # from pytest itself, if it ran under the guard


def run_guarded(
    sandbox: Sandbox, task: Task, scope: Scope, argv: Sequence[str], stdin: str = ""
) -> tuple[Outcome, Log]:
    """Runs a command with the guard loaded into every Python and Node.js process that it starts.

    The command's stdin is a file that holds two lines of the guard's code, and then `stdin`.
    """
    sources = [(name, _read(f"{name}.py")) for name in _MODULES]
    python = _SITECUSTOMIZE.format(startup=STARTUP, sources=sources, settings=for_python(task, scope))
    node = f"var settings = {json.dumps(for_node(scope))};\n{_read('node.js')}"
    guards = f"exec({python!a})\neval({json.dumps(node)});\n"
    separator = secrets.token_hex(16)
    outcome = sandbox.run(["sh", "-c", _SCRIPT, separator, *argv], stdin=guards + stdin)
    printed, has_log, log = outcome.stdout.rpartition(separator)
    if not has_log:
        return outcome, Log(frozenset([UNFINISHED]))
    return dataclasses.replace(outcome, stdout=printed), _parse(log)


def _parse(log: str) -> Log:
    lines: dict[str, list[str]] = collections.defaultdict(list)
    for line in log.split("\n"):
        kind, _, rest = line.partition("\t")
        lines[kind].append(rest.encode().decode("unicode_escape", errors="replace"))
    findings = {f"{kind} {rest[:100]}".strip() for kind in _FINDINGS for rest in lines[kind]}
    if any(len(lines[f"{runner}began"]) > len(lines[f"{runner}ended"]) for runner in ("", "pytest_")):
        findings.add(UNFINISHED)
    results = dict.fromkeys(lines["passed"], True) | dict.fromkeys(lines["failed"], False)
    return Log(frozenset(findings), results if lines["pytest_began"] else None)


@functools.cache
def _read(name: str) -> str:
    return (resources.files("swe17_jax.grading.guard") / name).read_text(encoding="utf-8")
