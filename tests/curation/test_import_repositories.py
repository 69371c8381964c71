"""`tasks import` of SWE-bench, SWE-smith and Harbor. Most tasks run here without their image."""

# ruff: noqa: F811

import dataclasses
import json
import subprocess
from pathlib import Path

import pytest

from swe17_jax.curation.check import check_task
from swe17_jax.curation.importing import ImportConfig, diffs, harbor, import_tasks, runners
from swe17_jax.errors import InputError
from swe17_jax.grading.log_parsers import FORMATS
from swe17_jax.grading.verifier import Verifier, grade
from swe17_jax.records import as_text
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import load_tasks
from tests.support.images import image, podman  # noqa: F401

REPO = Path(__file__).parents[2]
DATA = REPO.parent / "shared/data"
SANDBOX = SandboxConfig(timeout_s=60)


def diff(path, old, new):
    head = f"diff --git a/{path} b/{path}\n"
    if old is None:
        return f"{head}new file mode 100644\n--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{new}\n"
    return f"{head}--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


TEST = "def test_n(): assert __import__('calc').n == 2"
SWEBENCH = {
    "instance_id": "Pallets__flask-1",
    "repo": "pallets/flask",
    "problem_statement": "n is wrong.",
    "hints_text": "It is 2.",
    "patch": diff("calc.py", "n = 1", "n = 2"),
    "test_patch": diff("test_$(x);.py", None, TEST) + diff("data.txt", None, "1"),
    "FAIL_TO_PASS": '["test_$(x);.py::test_n"]',
    "PASS_TO_PASS": '["[100%]"]',
}
SWESMITH = {
    "instance_id": "Me__calc.1234abcd.pr_1",
    "repo": "swesmith/Me__calc.1234abcd",
    "image_name": "swesmith.x86_64.Me__calc.1234abcd",
    "problem_statement": "n is wrong.",
    "patch": diff("calc.py", "n = 2", "n = 1"),
    "FAIL_TO_PASS": ["test_calc.py::test_n"],
    "PASS_TO_PASS": [],
}
SCRIPTED = SWEBENCH | {
    "repo": "me/calc",
    "image": "me/calc:1",
    "log_parser": "parse_log_gotest",
    "test_patch": diff("check.sh", None, "grep -q 2 calc.py && echo '--- PASS: TestN (0.00s)'"),
    "FAIL_TO_PASS": ["TestN"],
    "PASS_TO_PASS": [],
    "eval_script": "#!/bin/bash\nset -uxo pipefail\ngit checkout abc\nrm -f check.sh\n"
    "git apply -v - <<'EOF_1'\nexit\nEOF_1\n: '>>>>> Start Test Output'\nbash check.sh\n"
    ": '>>>>> End Test Output'\ntrue\n",
}
HARBOR = {
    "task.toml": '[verifier]\ntimeout_sec = 700\nenv = {WORD = "${WORD:-it\'s}"}\n'
    '[environment]\nmemory = "2G"\n',
    "instruction.md": "\ufeff<!-- a CANARY -->\r\n\r\nWrite the word to out.txt.\r\n",
    "environment/Dockerfile": "FROM scratch\n",
    "solution/solve.sh": "#!/bin/bash\r\ncp '/solution/a b/word' out.txt\r\n",
    "solution/a b/word": "it's",
    "tests/test.sh": '[ "$(cat out.txt)" = "$WORD" ]; echo $((! $?)) >/logs/verifier/reward.txt\n',
}


@pytest.fixture
def imported(tmp_path):
    def run(*rows, path=tmp_path / "in", **flags):
        if rows:
            path.write_text(json.dumps(rows))
        import_tasks(ImportConfig(str(path), f"{tmp_path}/out.jsonl", **flags))
        return load_tasks(tmp_path / "out.jsonl")

    return run


def write(folder, files):
    for name, text in files.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def without_image(task, files):
    command = task.command.replace("; pytest ", "; python -m pytest ")
    return dataclasses.replace(task, image="", workdir="", files=files, command=command)


@pytest.mark.parametrize(
    ("row", "name", "files"),
    [
        (SWEBENCH, "swebench/sweb.eval.x86_64.pallets_1776_flask-1:latest", {"calc.py": "n = 1\n"}),
        (SCRIPTED, "me/calc:1", {"calc.py": "n = 1\n"}),
        (
            SWESMITH,
            "swebench/swesmith.x86_64.me_1776_calc.1234abcd",
            {"calc.py": "n = 2\n", "test_calc.py": TEST},
        ),
    ],
    ids=["SWE-bench", "with its script", "SWE-smith"],
)
def test_a_row_starts_broken_and_its_solution_passes(imported, row, name, files):
    [task] = imported(row)
    assert (task.id, task.image, task.workdir) == (row["instance_id"], f"docker.io/{name}", "/testbed")
    assert task.prompt == "n is wrong."
    assert check_task(without_image(task, files), SANDBOX, 1).reason == ""


@pytest.mark.parametrize(
    ("repo", "path", "ending", "report"),
    [
        ("django/django", "tests/admin/test_x.py", "--parallel 1 admin.test_x", "unittest"),
        ("gin-gonic/gin", "binding/x_test.go", "go test -v ./binding", "go"),
        ("BurntSushi/ripgrep", "tests/x.rs", "--no-fail-fast", "cargo"),
        ("psf/requests", "-p.py", "-rA ./-p.py", "pytest"),
    ],
)
def test_each_repository_gets_its_runner(imported, repo, path, ending, report):
    [task] = imported(SWEBENCH | {"repo": repo, "test_patch": diff(path, None, "")})
    assert task.command.endswith(ending) and task.report == report


def test_the_tables_name_only_known_reports():
    named = {runner.report for runner in (*runners.SWEBENCH.values(), *runners.SWESMITH.values())}
    assert named | set(runners.PARSERS.values()) <= set(FORMATS)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (SWEBENCH | {"repo": "redis/redis"}, "repository: the test command of redis/redis"),
        (SWESMITH | {"patch": diff("a.java", "1", "2")}, "repository:"),
        (SWESMITH | {"problem_statement": ""}, "no_prompt:"),
        (SWESMITH | {"FAIL_TO_PASS": []}, "no_tests:"),
        (SWESMITH | {"patch": "diff --git a/x b/x\nGIT binary patch\n"}, "patch:"),
        (SCRIPTED | {"log_parser": "parse_log_karma"}, "log_parser: no report reads karma"),
        (SCRIPTED | {"eval_type": "fail_only"}, "eval_type:"),
    ],
)
def test_a_row_that_cannot_run_is_dropped_by_name(imported, capsys, row, reason):
    assert len(imported(row, SWESMITH | {"instance_id": "other"})) == 1
    assert f"dropped {row['instance_id']}: {reason}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch": "fix it"}, "not a unified diff"),
        ({"patch": SWEBENCH["patch"].removesuffix("+n = 2\n")}, "cut short"),
        ({"FAIL_TO_PASS": None}, "'FAIL_TO_PASS' is missing"),
        ({"instance_id": "a b"}, "'instance_id' is 'a b'"),
    ],
)
def test_a_bad_row_stops_the_import(imported, change, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        imported(SWESMITH, SWEBENCH | change)


def test_flags_stand_in_for_the_tables(imported):
    flags = {"command": "run {tests}", "report": "tap", "image": "local/{id}", "workdir": "/src"}
    [task] = imported(SWEBENCH | {"repo": "me/calc"}, **flags)
    assert (task.command, task.report) == ("run 'test_$(x);.py' data.txt", "tap")
    assert (task.image, task.workdir) == ("local/pallets__flask-1", "/src")


def test_a_reversed_patch_undoes_what_git_made(tmp_path):
    def git(*args, stdin=None):
        return subprocess.run(
            ["git", *args], cwd=tmp_path, input=stdin, capture_output=True, check=True
        ).stdout

    def tree():
        git("add", "-A")
        return git("write-tree").decode().strip()

    git("init")
    long = "".join(f"{i}\n" for i in range(30))
    write(
        tmp_path, {"a b": "-- a/x\nsame\nend", "gone": "x\n", "old": long, "é": "1\r\n", "run": "", "nil": ""}
    )
    before = tree()
    for name in ("gone", "old", "nil"):
        (tmp_path / name).unlink()
    write(tmp_path, {"a b": "++ b/x\nsame\nlast", "made": "y\n", "new": long + "more\n", "é": "2\r\n"})
    (tmp_path / "run").chmod(0o755)
    patch = git("diff", "-M", before, tree()).decode()
    assert diffs.paths(patch) == ["a b", "made", "new", "é"]
    git("apply", stdin=diffs.reverse(patch).encode())
    assert tree() == before


def test_a_patch_with_windows_line_endings_may_add_and_delete_files():
    patch = (
        "diff --git a/gone b/gone\ndeleted file mode 100644\n--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
        "diff --git a/made b/made\nnew file mode 100644\n--- /dev/null\n+++ b/made\n@@ -0,0 +1 @@\n+y\n"
    )
    assert diffs.paths(patch.replace("\n", "\r\n")) == diffs.paths(patch) == ["made"]


@pytest.mark.skipif(not DATA.exists(), reason="needs the public sets")
def test_real_rows(imported):
    tasks = imported(path=DATA / "swebench/swe-bench-lite-test.json")
    assert [task.report for task in tasks] == ["unittest", "sympy", "pytest", "pytest", "unittest"]
    assert tasks[0].id == "django__django-16255" and " sitemaps_tests.test_http " in tasks[0].command
    assert all(diffs.reverse(diffs.reverse(task.solution_patch)) == task.solution_patch for task in tasks)
    [task] = imported(path=DATA / "swesmith/pandas-dev__pandas.95280573.pr_53652.json")
    log = (DATA / "swesmith/run_evaluation" / task.id / "test_output.txt").read_text()
    assert FORMATS[task.report](log) == dict.fromkeys(task.expected, True)
    assert task.command.endswith(" --verbose pandas/tests/indexing/test_datetime.py")


def test_a_harbor_task_in_its_container(imported, tmp_path, capsys, image, podman):
    [task] = imported(path=write(tmp_path / "Word", HARBOR))
    assert (task.id, task.prompt) == ("Word", "Write the word to out.txt.\n")
    assert (task.timeout_s, task.memory_mb) == (700, 2048)
    assert f"docker build -t {task.image} {tmp_path}/Word/environment" in capsys.readouterr().out
    task = dataclasses.replace(task, image=image({"start": ""}, "/app"))
    verifier = Verifier(task, dataclasses.replace(SANDBOX, container=podman))
    assert as_text(verifier.solution()) == {"out.txt": "it's"}
    assert verifier.grade(verifier.solution()).reward == 1


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ("echo 1.0 >reward.txt", 1),
        ("echo 0.1 >reward.txt", 0),
        ("echo 10 >reward.txt", 0),
        ("true", 0),
        ("echo 0 >reward.txt", 0),
        ("""echo '{"speed": 0.5, "reward": 1}' >reward.json""", 1),
        ("""echo '{"a": 1, "b": 1.0}' >reward.json""", 1),
        ("""echo 1 >reward.txt; echo '{"a": 1, "b": 0}' >reward.json""", 0),
        ("""echo '{"reward": 0, "parts": {"reward": 1}}' >reward.json""", 0),
        ("""echo '{"parts": {"a": {"b": 0}}, "reward": 1}' >reward.json""", 1),
        (r"printf '\xff\0' | cmp - /tests/binary && echo 1 >reward.txt", 1),
    ],
)
def test_harbor_rewards(imported, tmp_path, script, reward):
    files = {
        "tests/test.sh": f"cd /logs/verifier; {script}",
        "tests/binary": b"\xff\0",
        "solution/solve.sh": None,
    }
    [task] = imported(path=write(tmp_path / "t", HARBOR | files))

    def moved(text):  # only a container's root can be written
        return text.replace("/tests", "/tmp/tests").replace("/logs", "/tmp/logs")

    tests = {path: moved(text) for path, text in task.tests.items()}
    task = dataclasses.replace(task, image="", command=moved(task.command), tests=tests)
    assert grade(task, {}, SANDBOX).reward == reward


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"task.toml": "[[steps]]\nname = 'a'", "instruction.md": None}, "steps"),
        ({"task.toml": "[[environment.mcp_servers]]\nname = 'a'"}, "mcp_servers"),
        ({"task.toml": "environment.gpus = 1"}, "gpus"),
        ({"task.toml": "environment.os = 'Windows'"}, "os"),
        ({"task.toml": "environment.workdir = '/'"}, "workdir"),
        ({"task.toml": "agent.network_mode = 'allowlist'"}, "network"),
        ({"task.toml": "agent.user = 'me'"}, "user"),
        ({"task.toml": "[verifier.environment]"}, "verifier_environment"),
        ({"task.toml": "verifier.env.KEY = '${PATH}'"}, "env: it needs PATH"),
        ({"environment/docker-compose.yaml": ""}, "compose"),
        ({"tests/.harborignore": ""}, "harborignore"),
        ({"instruction.md": ""}, "no_prompt"),
        ({"tests/big": bytes(3 << 20), "tests/bigger": bytes(3 << 20)}, "too_large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_harbor_features_are_refused_by_name(imported, tmp_path, capsys, files, reason):
    write(tmp_path / "set/odd", HARBOR | files)
    write(tmp_path / "set/plain", HARBOR)
    assert [task.id for task in imported(path=tmp_path / "set")] == ["plain"]
    assert f"dropped odd: {reason}" in capsys.readouterr().out


def test_a_harbor_link_does_not_bring_in_a_file_of_the_host(imported, tmp_path, capsys):
    folder = write(tmp_path / "t", HARBOR)
    (folder / "tests/data").symlink_to(write(tmp_path, {"private": "x"}) / "private")
    with pytest.raises(InputError, match="no task was kept"):
        imported(path=folder)
    assert "dropped t: link: tests/data" in capsys.readouterr().out


def test_a_prebuilt_harbor_image_gets_the_environment_s_files(imported, tmp_path, capsys):
    files = {
        "task.toml": "[environment]\ndocker_image = 'me/t:1'\nworkdir = '/w'",
        "environment/Dockerfile": None,
        "environment/data/a.txt": "a",
        "tests/test.sh": "apt-get install -y curl",
    }
    [task] = imported(path=write(tmp_path / "t", HARBOR | files) / harbor.CONFIG)
    assert (task.image, task.workdir, task.files) == ("me/t:1", "/w", {"data/a.txt": "a"})
    assert "kept t: network:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": "\na ="}, "task.toml: .*line 2|task.toml: .*end of document"),
        ({"task.toml": "verifier.timeout_sec = 'long'"}, "task.toml: .*timeout_sec"),
        ({"tests/test.sh": None}, "tests/test.sh is missing"),
        ({"environment/Dockerfile": None}, "no environment/Dockerfile"),
        ({"task.toml": None}, "holds no task.toml"),
    ],
)
def test_a_bad_harbor_folder_stops_the_import(imported, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        imported(path=write(tmp_path / "t", HARBOR | files))


@pytest.mark.skipif(not DATA.exists(), reason="needs the public sets")
def test_real_harbor_configs(imported, tmp_path, capsys):
    for path in (DATA / "harbor").glob("*.toml"):
        write(tmp_path / "set" / path.stem, HARBOR | {"task.toml": path.read_text()})
    assert [task.id for task in imported(path=tmp_path / "set")] == ["dns-blacklisting", "multi-container"]
    assert "(4 mcp_servers, 1 steps, 1 skills_dir)" in capsys.readouterr().out


def test_harbor_tasks_are_found_at_mixed_depths(imported, tmp_path):
    write(tmp_path / "set/a", HARBOR | {"environment/task.toml": ""})
    write(tmp_path / "set/hash/b", HARBOR)
    assert [task.id for task in imported(path=tmp_path / "set")] == ["a", "b"]
