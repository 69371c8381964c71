"""The contract that every store passes."""

import concurrent.futures
import os

import pytest

from swe17_jax.store.folder import FolderStore


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "run")


def test_put_replaces_and_delete_removes(store):
    assert store.get("a/b") is None
    store.put("a/b", b"one")
    store.put("a/b", b"")
    assert store.get("a/b") == b""
    store.delete("a/b")
    store.delete("a/b")
    assert store.get("a/b") is None
    assert store.list("a") == []


def test_one_of_racing_creators_wins(store):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        wrote = list(pool.map(lambda i: store.create("key", bytes([i]) * 100_000), range(16)))
    assert wrote.count(True) == 1
    assert store.get("key") == bytes([wrote.index(True)]) * 100_000


def test_list_is_sorted_and_starts_where_it_is_told(store):
    keys = ["g/1/a", "g/1/b", "g/10/a", "g/2/a", "g/2/b/c", "g/3"]
    for key in [*reversed(keys), "gg/1", "f/9"]:
        store.put(key, b"")
    assert store.list("nothing") == []
    for start in ["", "g/1/b", "g/1/c", "g/2/", "g/2/b/d", "g/4"]:
        assert store.list("g", start) == [key for key in keys if key >= start]


def test_a_reader_never_sees_part_of_an_object(store):
    whole = [bytes([i]) * 1_000_000 for i in range(20)]
    store.put("k/key", whole[0])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.put("k/key", data) for data in whole])
        while not writing.done():
            assert store.get("k/key") in whole
            assert store.list("k") == ["k/key"]
    assert store.get("k/key") == whole[-1]


def test_a_failed_write_leaves_the_old_object_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    store = FolderStore(tmp_path)
    store.put("key", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.put("key", b"new")
    assert store.get("key") == b"old"
    assert os.listdir(tmp_path) == ["key"]
