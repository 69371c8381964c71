"""Fetching, against an index on loopback."""

import dataclasses
import functools
import hashlib
import http.server
import shutil
import threading

import pytest

from swe17_jax.errors import InputError
from swe17_jax.presets.repo import HELD_OUT, TRAINING, Package, tasks_of
from swe17_jax.sandbox import SandboxConfig
from tests.curation.test_synth import write

CODE = (
    "def is_on(volts):\n    return volts > 0\n\n\ndef long():\n"
    + "    volts = 1 + 1\n" * 12
    + "    return volts\n"
)
TESTS = "from lamp import *\ndef test():\n    assert is_on(1) and not is_on(0) and long() == 2\n"


@pytest.fixture
def package(tmp_path, monkeypatch):
    trap = f"open({str(tmp_path / 'built')!r}, 'w')"
    write(tmp_path / "lamp-1.0", {"lamp.py": CODE, "test_lamp.py": TESTS, "setup.py": trap, "PKG-INFO": ""})
    index = write(tmp_path / "index", {"lamp/index.html": '<a href="lamp-1.0.tar.gz">lamp-1.0.tar.gz</a>'})
    shutil.make_archive(index / "lamp/lamp-1.0", "gztar", tmp_path, "lamp-1.0")
    digest = hashlib.sha256((index / "lamp/lamp-1.0.tar.gz").read_bytes()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=index)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
        yield Package("lamp", "1.0", digest, 2)
        server.shutdown()


def test_a_package_is_fetched_once_and_never_built(package, tmp_path):
    tasks = tasks_of(package, SandboxConfig())
    assert [task.family for task in tasks] == ["lamp:lamp.py:is_on"] * 2
    assert tasks[0].prompt.startswith("Fix the bug in `is_on`. It makes test fail: assert")
    assert tasks[0].extra == {"failing": ["test_lamp.py::test"]} and "test_lamp.py" in tasks[0].files
    shutil.rmtree(tmp_path / "index")
    assert tasks_of(package, SandboxConfig()) == tasks and not (tmp_path / "built").exists()


@pytest.mark.parametrize("change", [{"sha256": "0" * 64}, {"version": "2.0"}])
def test_another_archive_than_the_pinned_one_is_refused(package, change):
    with pytest.raises(InputError, match="cannot fetch lamp=="):
        tasks_of(dataclasses.replace(package, **change), SandboxConfig())


def test_no_held_out_package_is_trained_on():
    assert {package.name for package in TRAINING}.isdisjoint(package.name for package in HELD_OUT)
