import threading

import pytest

from swe17_jax.store import layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.heartbeat import HostStatus, Periodic, heartbeat, read_hosts


def test_the_last_status_is_written_on_exit(tmp_path):
    store, statuses = FolderStore(tmp_path), [HostStatus("h", digest="first", heard=3)]
    with heartbeat(store, layout.host_status("h"), lambda: statuses[-1], poll_s=30, beat_s=30):
        statuses.append(HostStatus("h", digest="last", heard=3))
    assert [host.digest for host in read_hosts(store, 3)] == ["last"]
    assert read_hosts(store, 4) == []


def test_a_failure_in_the_thread_reaches_its_owner():
    called = threading.Event()

    def fail():
        called.set()
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"), Periodic(fail, 30):
        called.wait()
