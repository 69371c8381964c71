"""The programs and packages that a sandbox without an image can use."""

import contextlib
import os
import sys
import venv

import pytest

from swe17_jax.errors import SandboxError
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, check_sandbox, interpreter, open_sandbox
from swe17_jax.sandbox.workspace import at_start


@pytest.fixture(params=["bubblewrap", "unisolated"])
def kind(request):
    return request.param


def sh(script, files=None, **settings):
    with contextlib.closing(open_sandbox(SandboxConfig(timeout_s=120, **settings))) as sandbox:
        for path, text in (files or {}).items():
            sandbox.write(path, text)
        return sandbox.run(["sh", "-ec", script])


def test_pytest_runs_by_both_names(kind):
    outcome = sh("pytest; python -m pytest", {"test_a.py": "def test_a(): pass"}, kind=kind)
    assert outcome.stdout.count("1 passed") == 2 and "plugins:" not in outcome.stdout


def test_nothing_else_is_installed(kind):
    code = "import pkgutil, sys; print(*(m.name for m in pkgutil.iter_modules()))"
    found = set(sh(f"python -c '{code}'", kind=kind).stdout.split())
    assert {"pytest", "pluggy"} <= found and found.isdisjoint({"pip", "numpy", "xdist", "swe17_jax"})


def test_pytest_comes_from_its_bytecode(kind):
    log = sh("python -v -c 'import pluggy' 2>&1 | grep 'code object.*pluggy'", kind=kind).stdout.splitlines()
    assert log and all(line.endswith(".pyc'") for line in log)


def test_a_pytest_with_no_list_of_files(tmp_path, monkeypatch):
    for folder in ("pytest", "_pytest", "other", "pytest-8.0.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "py.py").touch()
    (tmp_path / "pytest-8.0.dist-info/METADATA").write_text("Name: pytest\n")
    (tmp_path / "pytest-8.0.dist-info/top_level.txt").write_text("_pytest\npy\npytest\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert list(interpreter._pytest.__wrapped__()) == ["pytest/_pytest", "pytest/py.py", "pytest/pytest"]


def test_packages_can_be_imported(kind, tmp_path, monkeypatch):
    (tmp_path / "deps").mkdir()
    (tmp_path / "deps/dep.py").write_text("print('hi')")
    monkeypatch.chdir(tmp_path)
    script = "python -P -S -c 'import dep'; PYTHONPATH=src python -c 'import dep'"
    assert sh(script, kind=kind, packages="deps").stdout == "hi\nhi\n"


def test_toolchains_come_first_on_the_path(kind, tmp_path):
    for name in ("git", "second"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "data").write_text(name)
        (tmp_path / name / "bin" / name).write_text(f"#!/bin/sh\ncat {tmp_path}/{name}/data")
        (tmp_path / name / "bin" / name).chmod(0o755)
    toolchains = f"{tmp_path}/git:{tmp_path}/second"
    assert sh("git; second", kind=kind, toolchains=toolchains).stdout == "gitsecond"


def test_a_toolchain_keeps_its_own_python_packages(tmp_path):
    venv.EnvBuilder(symlinks=True).create(tmp_path)
    (tmp_path / "bin/python").unlink()
    (tmp_path / "bin/python").symlink_to(interpreter.BASE)
    (tmp_path / f"lib/python3.{sys.version_info.minor}/site-packages/dep.py").write_text("print('hi')")
    assert sh("python -c 'import dep'", toolchains=str(tmp_path)).stdout == "hi\n"


def test_all_of_them_are_read_only(tmp_path):
    (tmp_path / "tool/bin").mkdir(parents=True)
    paths = f"/sandbox/pytest/pytest /sandbox/python/bin $PYTHONPATH {tmp_path}/tool/bin {tmp_path}"
    script = f"for path in {paths}; do test -d $path; test ! -w $path; done"
    assert sh(script, packages=str(tmp_path), toolchains=f"{tmp_path}/tool").exit_code == 0


@pytest.mark.parametrize(
    ("flag", "folder", "message"),
    [
        ("packages", "absent", "not a folder"),
        ("toolchains", "absent", "not a folder"),
        ("toolchains", "", "no bin/"),
        ("toolchains", "/", "its own folder"),
    ],
)
def test_bad_folders_are_named(tmp_path, flag, folder, message):
    with pytest.raises(SandboxError, match=f"--sandbox.{flag} names '{tmp_path / folder}'.*{message}"):
        check_sandbox(SandboxConfig(**{flag: str(tmp_path / folder)}))


PROGRAMS = {
    "node": ("node a.js", {"a.js": "require('assert').ok(1); console.log('hi')"}),
    "g++": ("g++ a.cpp; ./a.out", {"a.cpp": '#include <cstdio>\nint main() { std::puts("hi"); }'}),
    "git": ("git apply p; cat a", {"a": "ho\n", "p": "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-ho\n+hi\n"}),
    "javac": (
        "javac A.java; java A",
        {"A.java": 'class A { public static void main(String[] a) { System.out.println("hi"); } }'},
    ),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_system_programs_run_under_the_default_memory_limit(program):
    if not os.path.exists(f"/usr/bin/{program}"):
        pytest.skip(f"{program} is not installed")
    outcome = sh(*PROGRAMS[program])
    assert outcome.stdout == "hi\n", outcome.stderr


def test_a_package_that_the_task_holds_is_not_installed_too(kind):
    task = Task("t", "", {"src/iniconfig/__init__.py": ""}, {})
    with at_start(SandboxConfig(kind), task) as sandbox:
        script = "python -P -c 'import iniconfig; print(iniconfig.__file__)'"
        assert sandbox.run(["sh", "-c", script]).stdout.endswith("workspace/src/iniconfig/__init__.py\n")
