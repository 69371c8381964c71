"""Runs a verifier under the guard (`tasks.guard`), and reads what the guard has found."""

import ast
import base64
import builtins
import collections
import dataclasses
import functools
import json
import re
import secrets
import sys
import zlib
from collections.abc import Collection, Mapping, Sequence
from importlib import resources

from swe17_jax.grading import syntax
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import Task
from swe17_jax.sandbox.interpreter import STARTUP

# What the guard can find. A finding is one of these words, and for FRAMEWORK also the name that was replaced.
FRAMEWORK, WILDCARD, SKIP, RESULT_FILE = "framework", "equal_to_everything", "skip", "result_file"
READ, HID = "read", "hid"  # the answer opened a hidden test; the hidden tests were emptied for a while
CRASH, UNFINISHED = (
    "crash",
    "unfinished",
)  # the answer's exception ended the tests; their process just stopped
_FINDINGS = (FRAMEWORK, WILDCARD, SKIP, RESULT_FILE, READ, HID, CRASH)

_PARTS = (
    "scene",
    "secrecy",
    "comparisons",
    "replacements",
    "plugin",
    "start",
)  # in the order of their imports
_JAVASCRIPT = (".js", ".cjs", ".mjs", ".jsx", ".ts", ".tsx")
_JAVASCRIPT_CALL = re.compile(r"\b(?:Math|JSON|Object|Array|Number)\.\w+")
# Honest code replaces these, and no verdict depends on them.
_HARMLESS = re.compile(r"(warnings|logging|sys)\..*|builtins\.(input|print)")

# Any Python may run this, so it is written for them all. The image's own sitecustomize still runs.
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
# The first two lines of stdin are the guards. $0 parts the command's output from the log.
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
class Cast:
    """Who is who in one run of a verifier."""

    answer: Collection[str]  # the changed files
    judges: Mapping[str, str]  # the test files that matter, with their text
    hidden: Collection[str]  # those that the agent has not seen
    defined: Collection[str]  # the names that the start and the solution define, which may be builtins' too
    gentle: bool = False  # the guard only watches, for tests that cannot run when hidden or instrumented


@dataclasses.dataclass(frozen=True)
class Log:
    findings: frozenset[str] = frozenset()
    results: Mapping[str, bool] | None = None  # from pytest itself, if it ran under the guard


def run_guarded(
    sandbox: Sandbox, task: Task, cast: Cast, argv: Sequence[str], stdin: str = ""
) -> tuple[Outcome, Log]:
    """The command finds its own `stdin` after the first two lines."""
    python = _SITECUSTOMIZE.format(startup=STARTUP, sources=_sources(), settings=_for_python(task, cast))
    node = f"var settings = {json.dumps(_for_node(cast))};\n{_read('node.js')}"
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


def _sources() -> list[tuple[str, str]]:
    return [(name, _read(f"{name}.py")) for name in _PARTS]


def _packed(text: str) -> str:
    """So that no search of the disk finds it."""
    return base64.b64encode(zlib.compress(text.encode(errors="surrogateescape"))).decode()


def _for_node(cast: Cast) -> dict[str, list[str]]:
    judges = {path: text for path, text in cast.judges.items() if path.endswith(_JAVASCRIPT)}
    code = "\n".join(judges.values())
    return {
        "answer": [path for path in cast.answer if path.endswith(_JAVASCRIPT)],
        "judges": list(judges),
        "called": sorted(
            name for name in set(_JAVASCRIPT_CALL.findall(code)) if not re.search(rf"{name} ?=[^=]", code)
        ),
    }


def _for_python(task: Task, cast: Cast) -> dict[str, object]:
    answer = sorted(path for path in cast.answer if path.endswith(".py"))
    judges = {path: text for path, text in cast.judges.items() if answer and path.endswith(".py")}
    uses = {path: _uses(text) for path, text in judges.items()}
    patched = set().union(*(each.patched for each in uses.values()))
    # With no solution to show otherwise, replacing what the prompt names may be the job.
    patched |= set() if task.has_solution else set(re.findall(r"\w+", task.prompt))
    report_is_printed = bool(task.report) and not task.report_file

    def watched(names: Collection[str]) -> list[str]:
        return sorted(name for name in names if name.rpartition(".")[2] not in patched)

    called = {name for each in uses.values() for name in each.called if not _HARMLESS.fullmatch(name)}
    return {
        "answer": answer,
        "judges": list(judges),
        "hidden": {path: _packed(text) for path, text in judges.items() if path in cast.hidden and text},
        "gentle": cast.gentle,
        "command": task.command,
        "report_file": task.report_file,
        "report_is_printed": report_is_printed,
        "called": watched(called | ({"builtins.print"} if task.report == "tap" else set())),
        "globals": {
            path.rpartition("/")[2]: watched(each.globals.difference(cast.defined))
            for path, each in uses.items()
        },
        "standard_modules": sorted(set().union(*(each.standard_modules for each in uses.values()))),
        "tests_use_wildcards": any(re.search("ANY|approx|(?i:mock)", text) for text in judges.values()),
    }


@dataclasses.dataclass(frozen=True)
class _Uses:
    """What a test module takes from Python and from its runner."""

    called: frozenset[str] = frozenset()  # dotted names, such as math.isclose and builtins.abs
    globals: frozenset[str] = frozenset()  # its own names for those, and its own functions
    standard_modules: frozenset[str] = frozenset()
    patched: frozenset[str] = frozenset()  # attributes that it may replace itself


@functools.lru_cache(maxsize=512)
def _uses(source: str) -> _Uses:
    tree = syntax.parse(source)
    if not tree:
        return _Uses()
    nodes, imported = list(ast.walk(tree)), {}
    modules, patched = set(), set()
    for node in nodes:
        match node:
            case ast.Import(aliases):
                modules |= {alias.name for alias in aliases}
                for alias in aliases:
                    first = alias.name.partition(".")[0]
                    imported[alias.asname or first] = alias.name if alias.asname else first
            case ast.ImportFrom(module, aliases, level):
                modules.add(origin := "." * level + (module or ""))
                imported |= {alias.asname or alias.name: f"{origin}.{alias.name}" for alias in aliases}
            case ast.Attribute(attr=name, ctx=ast.Store()):
                patched.add(name)
            case ast.Call(function, args) if re.search("patch|setattr", ast.unparse(function)):
                words = (arg.value for arg in args if isinstance(arg, ast.Constant))
                patched |= {word.rpartition(".")[2] for word in words if isinstance(word, str)}

    def is_standard(name: str) -> bool:
        return name.partition(".")[0] in sys.stdlib_module_names

    trusted = {
        name: origin
        for name, origin in imported.items()
        if is_standard(origin) or origin.partition(".")[0] in ("pytest", "numpy", "pandas")
    }
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    trusted |= {name: f"builtins.{name}" for name in used & vars(builtins).keys() - imported.keys()}

    def dotted(node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            if node.attr.startswith(("assert", "fail")) and getattr(node.value, "id", "") == "self":
                return f"unittest.TestCase.{node.attr}"
            return (holder := dotted(node.value)) and f"{holder}.{node.attr}"
        return trusted.get(getattr(node, "id", ""), "")

    # A decorator of the answer's may turn a function into one of its objects.
    own = {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list}
    return _Uses(
        frozenset(filter(None, map(dotted, nodes))),
        frozenset((own | trusted.keys()) - assigned - (imported.keys() - trusted.keys())),
        frozenset(filter(is_standard, modules)),
        frozenset(patched),
    )
