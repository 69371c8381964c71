"""Readers and writers that handle only their own slices of the weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from swe17_jax.store.folder import FolderStore
from swe17_jax.store.versions import History
from swe17_jax.sync.chunks import PUBLISHED, Spec, digest, zeros
from tests.support.tiny_kimi import free_address
from tests.sync.two_processes import ELEMENTS, masters


@pytest.mark.slow
def test_each_of_two_processes_publishes_and_fetches_about_half(tmp_path):
    address = free_address()
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, "-m", "tests.sync.two_processes", tmp_path, address]
    options = {"env": environment, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE}
    pair = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        reports = [json.loads(process.communicate(timeout=900)[0]) for process in pair]
    finally:
        for process in pair:
            process.kill()
    history = History(FolderStore(tmp_path))
    history.refresh()
    assert [(version.parent, version.digest) for version in history] == [
        (step - 1 if step else None, digest(masters(step), PUBLISHED, ELEMENTS)) for step in range(3)
    ]
    total = sum(version.stored_bytes for version in history)
    assert sum(report["written"] for report in reports) == total
    assert all(0.45 * total < size < 0.58 * total for report in reports for size in report.values())


def test_a_share_of_kimis_experts_takes_only_its_own_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    experts = zeros({"up": Spec([60, 384, 2048, 7168], "bfloat16")}, whole=False)["up"]
    experts[59, 383] = 1
    assert experts[59, 383, -1, -1] == 1 and not experts[30, 7].any()
    assert resident() - before < experts.nbytes / 2000
