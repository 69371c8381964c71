"""Runs HumanEvalFix's JavaScript and C++ tests, which print nothing when they pass.

A wrapper prints a secret token once the last assertion holds. Only that counts as a pass, whatever the exit
status is and whatever the answer prints.
"""

import re

from swe17_jax.curation.importing.rows import Row
from swe17_jax.errors import require

_COMMAND = """\
token=$SRANDOM$RANDOM$RANDOM
out=$({{ {run} <<<"$token"; }} 2>&1)
status=$?
tail -n 20 <<<"${{out%"$token"}}" | tr -d '\\r' | sed 's/^/# /'
if [[ $out == *"$token" ]]; then echo 'ok 1 - tests'; else echo 'not ok 1 - tests'; fi
exit $status"""

_JAVASCRIPT = """\
const fs = require("fs");
const token = fs.readFileSync(0, "utf8").trim();
const {{ exit }} = process;
// Copies, which the answer cannot patch. The real console.assert does not throw.
const JSON = {{ stringify: globalThis.JSON.stringify, parse: globalThis.JSON.parse }};
const console = {{ log() {{}}, assert(holds) {{ if (!holds) throw new Error("an assertion failed"); }} }};
Error.stackTraceLimit = 0;
let seed = 1;
Math.random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
const answer = fs.readFileSync("solution.js", "utf8") + "\\n;return {name};";
{{
const {name} = new Function("require", "module", "exports", answer)(require, {{ exports: {{}} }}, {{}});
{helpers}
{test}
}}
fs.writeSync(1, token);
exit(0);
"""

_CPP = """\
#define main main_of_answer
#include "../solution.cpp"
#undef main
#include <stdio.h>
{test}
int main() {{
    char token[64];
    if (scanf("%63s", token) != 1) return 1;
    run_tests();
    fputs(token, stdout);
}}
"""


def declared(head: str) -> str:
    """The function that a JavaScript declaration leaves open. One row's `entry_point` misspells it."""
    return _last_function(head)[1]


def javascript(head: str, test: str) -> Row:
    """The verifier fields of a task whose tests are in JavaScript."""
    require("console.assert" in test, "'test' has no console.assert, so any answer would pass")
    function = _last_function(head)
    wrapper = _JAVASCRIPT.format(name=function[1], helpers=head[: function.start()], test=test)
    return _verifier("tests/run.js", wrapper, "node tests/run.js") | {"timeout_s": 10}


def cpp(head: str, test: str) -> Row:
    """The verifier fields of a task whose tests are in C++."""
    require("assert" in test, "'test' has no assert, so any answer would pass")
    test, count = re.subn(r"\bint main ?\(\)", "int run_tests()", test)
    require(count == 1 and test.rstrip().endswith("}"), "'test' does not end with one `int main()`")
    # Only main may end without a return.
    wrapper = _CPP.format(test=test.rstrip()[:-1] + "return 0;\n}")
    build = "g++ -std=c++11 -w -o tests/run tests/run.cpp"
    if "<openssl/" in head:
        build += " -lcrypto"
    return _verifier("tests/run.cpp", wrapper, f"{build} && tests/run") | {"timeout_s": 30}


def _last_function(head: str) -> re.Match[str]:
    found = list(re.finditer(r"^(?:const|let|var|function) (\w+)", head, re.MULTILINE))
    require(found, "'declaration' declares no function")
    return found[-1]


def _verifier(path: str, wrapper: str, run: str) -> Row:
    return {
        "tests": {path: wrapper},
        "command": _COMMAND.format(run=run),
        "report": "tap",
        "expected": ["tests"],
    }
