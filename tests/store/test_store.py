"""The contract that every store passes."""

import concurrent.futures
import errno
import os
import random

import pytest

from swe17_jax.errors import StoreError, TooLarge
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.gcs import GcsStore


@pytest.fixture(params=["folder", "gcs"])
def store(request, tmp_path):
    if request.param == "folder":
        return FolderStore(tmp_path / "run")
    bucket = request.getfixturevalue("bucket")
    bucket.proxy.page_size = 4
    return GcsStore(f"{bucket.url}/run", retry_s=0)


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


def test_list_covers_many_pages_and_the_root(store):
    keys = [f"g/{i // 10}/{i:02d}" for i in range(30)]
    for key in [*keys, "top"]:
        store.put(key, b"")
    assert store.list("g") == store.list("g/") == keys
    assert store.list("g", keys[7]) == keys[7:]
    assert store.list("") == [*keys, "top"]


def test_a_folder_is_not_an_object(store):
    store.put("a/b/c", b"x")
    assert store.get("a/b") is None
    assert store.get("a/b/c/d") is None
    store.delete("a/b")
    store.delete("a/b/c/d")
    assert store.list("a") == ["a/b/c"]
    assert store.list("a/b/c") == []


def test_the_limit_is_exact(store):
    store.put("a/key", bytes(100_000))
    assert store.get("a/key", limit=100_000) == bytes(100_000)
    with pytest.raises(TooLarge, match="run/a/key is larger than the limit of 99,999 bytes"):
        store.get("a/key", limit=99_999)
    store.put("a/key", b"")
    assert store.get("a/key", limit=0) == b""


def test_a_large_object(store):
    data = random.Random(0).randbytes(9 << 20)  # GCS's client uploads differently above 8 MiB
    assert store.create("key", data)
    assert not store.create("key", data[::-1])
    assert store.get("key") == data
    store.put("key", data[1:])
    assert store.get("key") == data[1:]


def test_odd_keys_and_bytes(store):
    names = ["a b", "a+b", "a%2Fb", "a?b=c&d", "a#1", "a:b", "a\\b", "é", "\uff5e", "😀", "*", '"', "~"]
    objects = {f"k é+/{name}": b"\r\n\r\n--\n" + name.encode() + bytes(range(256)) + b"\r" for name in names}
    keys = sorted(objects)
    assert all(store.create(key, data) for key, data in objects.items())
    for i, key in enumerate(keys):
        assert store.list("k é+", key) == keys[i:]
    for key in keys:
        assert store.get(key) == objects[key]
        store.delete(key)
    assert store.list("k é+") == []


# The rest is about folders alone.


def test_a_failed_write_leaves_the_old_object_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    store = FolderStore(tmp_path)
    store.put("key", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match=f"cannot write {tmp_path}/key: No space"):
        store.put("key", b"new")
    assert store.get("key") == b"old"
    assert os.listdir(tmp_path) == ["key"]


def test_a_file_in_place_of_the_root_is_named(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(StoreError, match="run/key: Not a directory"):
        FolderStore(tmp_path / "run").create("key", b"")


@pytest.mark.parametrize(("method", "key"), [("get", "loop"), ("list", "loop"), ("delete", "loop/key")])
def test_any_failure_is_a_store_error(tmp_path, method, key):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(StoreError, match=f"{key}: Too many levels"):
        getattr(FolderStore(tmp_path), method)(key)


def test_a_fifo_is_not_an_object(tmp_path):
    os.mkfifo(tmp_path / "key")
    assert FolderStore(tmp_path).get("key") is None
    assert FolderStore(tmp_path).list("") == []


def test_delete_removes_the_folders_that_it_empties(tmp_path):
    store = FolderStore(tmp_path / "run")
    store.put("a/b/c/1", b"")
    store.put("a/2", b"")
    store.delete("a/b/c/1")
    assert os.listdir(tmp_path / "run/a") == ["2"]
    store.delete("a/2")
    assert os.listdir(tmp_path / "run") == []


def test_a_write_survives_the_removal_of_its_folders(tmp_path, monkeypatch):
    def churn(i):
        for _ in range(300):
            assert store.create(f"a/b/c/{i}", b"")
            assert f"a/b/c/{i}" in store.list("a")
            store.delete(f"a/b/c/{i}")

    store = FolderStore(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))


def test_a_link_that_nfs_made_but_reports_as_taken_is_ours(tmp_path, monkeypatch):
    store, link = FolderStore(tmp_path), os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))  # the request is sent again
    assert store.create("key", b"ours")
    assert not store.create("key", b"ours")


@pytest.mark.parametrize(("method", "call"), [("get", "fstat"), ("list", "scandir")])
def test_a_read_is_tried_again_if_another_nfs_client_removes_its_file(tmp_path, monkeypatch, method, call):
    store, real = FolderStore(tmp_path), getattr(os, call)
    store.put("a/key", b"new")
    key, expected = ("a/key", b"new") if method == "get" else ("a", ["a/key"])
    faults = [errno.ESTALE] * 2

    def stale(*args):
        if faults:
            raise OSError(faults.pop(), "Stale file handle")
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, stale)
        assert getattr(store, method)(key) == expected
        faults += [errno.ESTALE] * 1000  # as when the export itself is gone
        with pytest.raises(StoreError, match=f"{key}: Stale file handle"):
            getattr(store, method)(key)
