import errno
import os
import shutil
import subprocess
import sys

import pytest

from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.progress import bar, say
from swe17_jax.tasks.files import dump_tasks
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call


def test_a_file_gets_plain_lines(capsys):
    with bar("Outer", 2) as outer, bar("Inner", 3, leave=False) as inner:
        say("Hello")
        inner.update(3)
        outer.update(2)
    err = capsys.readouterr().err
    assert "\r" not in err and "\x1b" not in err
    assert [line.partition(" [")[0] for line in err.splitlines()] == [
        "Outer: 0/2",
        "Inner: 0/3",
        "Hello",
        "Outer: 2/2",
    ]


def test_a_full_disk_is_one_line_with_the_cause(tmp_path, monkeypatch, capsys):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks(arithmetic_tasks()[0][:1]))
    monkeypatch.setattr(os, "fsync", full)
    status, _, err = call(
        capsys, "tasks", "check", f"--tasks={tmp_path}/tasks.jsonl", f"--out={tmp_path}/out"
    )
    assert status == 1 and "No space left on device" in err.splitlines()[-1] and "Traceback" not in err


@pytest.mark.slow
def test_so_it_is_while_a_checkpoint_is_saved(tmp_path):
    write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=320)
    (tmp_path / "small").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=100k none small && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], cwd=tmp_path).returncode:
        pytest.skip("cannot mount a small disk here")
    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks(arithmetic_tasks()[0][:20]))
    flags = "--preset=tiny", "--run_dir=small/run", "--model=model", "--tasks=tasks.jsonl"
    command = [*mount, "env", "JAX_PLATFORMS=cpu", sys.executable, "-m", "swe17_jax", "train", *flags]
    err = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600).stderr
    assert "No space left on device" in err.splitlines()[-1] and "Traceback" not in err
