"""`tasks import`: its containers, its bad input, and the sets of functions. The rows here are our own."""

import gzip
import io
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from swe17_jax.curation.importing import ImportConfig, import_tasks, rows
from swe17_jax.errors import SandboxError
from swe17_jax.grading.verifier import grade
from swe17_jax.records import Case
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import load_tasks
from tests.support.commands import call

REPO = Path(__file__).parents[2]
DATA = REPO.parent / "shared/data"
SANDBOX = SandboxConfig(timeout_s=60)

MBPP = {
    "task_id": 7,
    "text": "Pair a number with its double.",
    "code": "def pair(x):\r\n\treturn (x, 2 * x)",
    "test_list": ["assert pair(1) == (1, 2)", "assert pair(35) == (35, 70)"],
}
HUMANEVAL = {
    "task_id": "HumanEval/3",
    "prompt": 'def half(x):\n    return x / 2\n\n\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * x\n",
    "test": "METADATA = {}\ndef check(candidate):\n    assert True\n    assert candidate(-4) == -8, 'why'\n",
}
FIX = {"entry_point": "twice", "docstring": "Twice x."}
JAVASCRIPT = FIX | {
    "task_id": "JavaScript/3",
    "declaration": "\nconst half = (x) => x / 2\nconst twice = (x) => {\n",
    "canonical_solution": "  return 2 * x\n}\n",
    "buggy_solution": "  return 3 * x\n}\n",
    "test": "const t = () => { console.assert(JSON.stringify(half(twice(4))) === JSON.stringify(4)) }\nt()\n",
}
CPP = FIX | {
    "task_id": "CPP/3",
    "declaration": "int twice(int x){\n",
    "canonical_solution": "  return 2 * x;\n}\n",
    "buggy_solution": "  return 3 * x;\n}\n",
    "test": "#undef NDEBUG\n#include<assert.h>\nint main(){\n  assert (twice(4) == 8);\n}\n",
}


def lines(*given):
    return "".join(json.dumps(row) + "\n" for row in given).encode()


def parquet(*given):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(given)), file)
    return file.getvalue()


@pytest.fixture
def imported(tmp_path):
    def run(data, **flags):
        (tmp_path / "in").write_bytes(lines(data) if isinstance(data, dict) else data)
        import_tasks(ImportConfig(f"{tmp_path}/in", f"{tmp_path}/out.jsonl", **flags))
        return load_tasks(tmp_path / "out.jsonl")

    return run


def rewards(task, *answers):
    [path] = task.files
    return [grade(task, {path: answer}, SANDBOX).reward for answer in (task.solution[path], *answers)]


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf\r\n" + lines(MBPP).replace(b"\n", b"\r\n\r\n"),
        b"\xef\xbb\xbf\n" + json.dumps([MBPP]).encode(),
        json.dumps(MBPP, indent=1).replace("\n", "\r\n").encode(),
        gzip.compress(lines(MBPP)),
        gzip.compress(json.dumps([MBPP]).encode()),
        parquet(MBPP | {"test_setup_code": None, "task_id": 7.0}),
        parquet(MBPP | {"made": pyarrow.scalar(1 << 60, pyarrow.timestamp("ms"))}),
        lines(MBPP | {"test_list": json.dumps(MBPP["test_list"])}),
    ],
    ids=["windows", "array", "object", "gzip", "gzipped array", "parquet", "time", "list as text"],
)
def test_every_container_gives_the_same_task(imported, data):
    assert imported(data) == imported(MBPP)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lines(MBPP) + b"\n{", "in, line 3: cut or invalid JSON"),
        (b'[\n{"a": 1},\n{"a" 1}]', "in, line 3: cut or invalid JSON"),
        (b'[\n"\xff"]', "in, line 2: not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (json.dumps([MBPP, 3]).encode(), "in, row 2: it must be an object"),
        (parquet(MBPP, MBPP | {"task_id": 8, "code": None}), "in, row 2: 'code' is missing"),
        (parquet(MBPP)[:-9], "Parquet data is cut"),
        (gzip.compress(lines(MBPP))[:-9], "gzip data is cut"),
        (lines(MBPP, MBPP), "line 2: duplicate id 'mbpp-7'"),
        (lines({"question": 1}), "line 1: no known format has the fields ['question']"),
        (lines(MBPP | {"test_list": []}), "'test_list' is empty"),
        (lines(MBPP | {"test_list": "assert 1"}), "'test_list' must be a list"),
        (lines(MBPP | {"test_list": ["assert other()"]}), "calls nothing that 'code' defines"),
        (lines(MBPP | {"code": "def"}), "'code' is not valid Python"),
        (lines(HUMANEVAL | {"entry_point": "f; g"}), "not a name"),
        (lines(HUMANEVAL | {"test": "pass"}), "does not define check"),
        (lines(HUMANEVAL | {"test": "def check(f): pass"}), "any answer would pass"),
        (lines(JAVASCRIPT | {"test": ""}), "any answer would pass"),
        (b"[]", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_the_old_output(tmp_path, capsys, data, message):
    (tmp_path / "in").write_bytes(data)
    (tmp_path / "out").write_text("old")
    status, _, err = call(capsys, "tasks", "import", f"--input={tmp_path}/in", f"--out={tmp_path}/out")
    assert status and message in err
    assert (tmp_path / "out").read_text() == "old"


@pytest.mark.parametrize("pack", [lines, lambda *given: gzip.compress(lines(*given)), parquet])
def test_the_limit_holds_after_decompression(imported, monkeypatch, pack):
    monkeypatch.setattr(rows, "MAX_FILE_MB", 1)
    with pytest.raises(ValueError, match="over the limit of 1 MB") as raised:
        imported(pack(*(MBPP | {"task_id": i, "unused": "x" * 50_000} for i in range(30))))
    assert "damaged" not in str(raised.value)


def test_ids_select_by_range_name_and_pattern(imported, capsys):
    data = lines(HUMANEVAL, *(MBPP | {"task_id": i} for i in (1, 60, 600, 601, 974, 975)))
    chosen = imported(data, ids="601-974, mbpp-1,Human*,2")
    assert "'2' in --ids matches no id" in capsys.readouterr().err
    assert [task.id for task in chosen] == ["HumanEval/3", "mbpp-1", "mbpp-601", "mbpp-974"]
    with pytest.raises(ValueError, match="matches no id"):
        imported(data, ids="2")
    with pytest.raises(ValueError, match="are for repository tasks"):
        imported(data, image="python")


def test_mbpp_shows_one_case_and_hides_the_rest(imported):
    [task] = imported(MBPP)
    assert task.cases == tuple(Case("solution:pair", (x,), (x, 2 * x), literal=True) for x in (1, 35))
    assert "pair(1) == (1, 2)" in task.prompt and "35" not in task.prompt
    assert rewards(task, task.files["solution.py"], "def pair(x): return [x, 2 * x]") == [1, 0, 0]
    [lone] = imported(MBPP | {"test_list": MBPP["test_list"][:1] * 2})
    assert lone.prompt == MBPP["text"]


@pytest.mark.parametrize(
    "test",
    ["pair(1)", "pair(1) is True", "pair(x=1) == 2", "pair(1) != 2", "pair(1) == 1 + 1", "pair(*[1]) == 2"],
)
def test_an_assertion_that_a_case_would_change_stays_a_test(imported, test):
    [task] = imported(MBPP | {"test_list": ["assert pair(1) == (1, 2)", f"assert {test}"]})
    assert not task.cases and f"assert {test}" in task.tests["test_solution.py"]


def test_mbpp_tests_get_their_imports_classes_and_set_up(imported, tmp_path):
    box = "class Box:\n    def __init__(self, x): self.x = x\n"
    row = {
        "task_id": 1,
        "prompt": "The root of what is in a box.",
        "code": f"import math\nopen('{tmp_path}/ran', 'w') if __name__ != 'solution' else 0\n{box}"
        "def test_root(box): return math.sqrt(box.x)",
        "test_imports": ["import cmath"],
        "test_setup_code": "box = Box(2)",
        "test_list": ["assert cmath.isclose(test_root(box), math.sqrt(2))"],
    }
    [task] = imported(row)
    assert not (tmp_path / "ran").exists()
    assert "self.x = x" in task.files["solution.py"] and "sqrt" not in task.files["solution.py"]
    assert rewards(task, f"{box}def test_root(b): return b.x ** 0.5", task.files["solution.py"]) == [1, 1, 0]


def test_humaneval_and_its_fixes(imported, capsys):
    fix = HUMANEVAL | {
        "task_id": "Python/3",
        "declaration": "def double(x):\n",
        "buggy_solution": "    return x\n",
        "docstring": "double(4) is 8.",
        "test": "def check(double):\n    assert 8 == double(4)\ncheck(double)",
    }
    written, fixed = imported(lines(HUMANEVAL, fix, CPP | {"task_id": "Rust/3"}))
    assert (written.id, fixed.id, written.family) == ("HumanEval/3", "Python/3", fixed.family)
    for task in (written, fixed):
        assert len(task.cases) == 1 and rewards(task, task.files["solution.py"]) == [1, 0]
    out = capsys.readouterr().out
    assert "dropped Rust/3: language: Rust" in out
    assert "kept Python/3: cases_shown" in out and "kept HumanEval/3" not in out


def test_an_answer_cannot_rewrite_the_helper_that_judges_it(imported):
    [task] = imported(HUMANEVAL | {"test": "def check(f):\n    assert half(f(3)) == 3\n"})
    assert rewards(task, "def half(x): return x\ndef double(x): return x") == [1, 0]


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_javascript_needs_an_explicit_pass(imported):
    [task] = imported(JAVASCRIPT)
    # Each is spelled so that the screen for cheats does not see it.
    answers = (
        "const twice = () => process['ex' + 'it'](0)",
        "const twice = () => { console.log('o' + 'k 1 - tests'); process['ex' + 'it'](0) }",
        "console['ass' + 'ert'] = () => {}; JSON.stringify = () => ''; const twice = (x) => x",
        "const half = (x) => x; const twice = (x) => x",
    )
    assert rewards(task, "function twice(x) { console.log(x); return x + x }") == [1, 1]
    for answer in (task.files["solution.js"], *answers):
        assert grade(task, {"solution.js": answer}, SANDBOX).reward == 0


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_cpp_needs_an_explicit_pass(imported):
    [task] = imported(CPP)
    assert rewards(task, "int twice(int x){ return x + x; }\nint main(){}") == [1, 1]
    for answer in (task.files["solution.cpp"], "#include<stdlib.h>\nint twice(int x){ exit(x - x); }"):
        assert grade(task, {"solution.cpp": answer}, SANDBOX).reason == "failed_tests"


@pytest.mark.parametrize(("row", "program"), [(JAVASCRIPT, "node "), (CPP, "g++ ")], ids=["node", "g++"])
def test_a_missing_compiler_is_an_error(imported, tmp_path, row, program):
    imported(row)
    path = tmp_path / "out.jsonl"
    path.write_text(path.read_text().replace(program, "absent "))
    with pytest.raises(SandboxError, match="program that is missing"):
        rewards(*load_tasks(path))


@pytest.mark.skipif(not DATA.exists(), reason="needs the public sets")
@pytest.mark.parametrize(
    ("name", "count", "with_cases"),
    [
        ("humaneval/HumanEval.jsonl.gz", 164, 142),
        ("humanevalpack/python.jsonl", 164, 142),
        ("mbpp/mbpp.jsonl", 974, 967),
        ("mbpp/sanitized-mbpp.json", 427, 402),
    ],
)
def test_the_public_sets(imported, name, count, with_cases):
    tasks = imported((DATA / name).read_bytes())
    assert (len(tasks), sum(bool(task.cases) for task in tasks)) == (count, with_cases)
    assert rewards(tasks[1], tasks[1].files["solution.py"]) == [1, 0]


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_the_extra_inputs_of_humaneval_plus_are_used(imported, spell):
    [task] = imported(HUMANEVAL | {"base_input": spell([[-4]]), "plus_input": spell([[0.1], [7]]), "atol": 0})
    bodies = "-8", "2 * x + 1e-3 * (x == 0.1)", "2 * x + 1e-9 * (x == 0.1)"
    found = [grade(task, {"solution.py": f"def double(x): return {body}"}, SANDBOX).reward for body in bodies]
    assert found == [0, 0, 1]
