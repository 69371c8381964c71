"""Runs `swe17`, in this process or as users do."""

import json
import os
import subprocess
import sys

from swe17_jax.commands import dispatch


def start(*args, environment=None, **options):
    """A process of its own, which has one CPU device and may not use the hub."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"} | (environment or {})
    command = [sys.executable, "-m", "swe17_jax", *map(str, args)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, **options)


def finish(*args):
    process = start(*args, stderr=subprocess.PIPE)
    try:
        out, err = process.communicate(timeout=1800)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out, err


def call(capsys, *args):
    capsys.readouterr()
    return dispatch(list(map(str, args))), *capsys.readouterr()


def json_lines(capsys, *args):
    status, out, err = call(capsys, *args, "--json")
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]
