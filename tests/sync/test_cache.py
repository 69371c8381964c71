import collections
import concurrent.futures
import os
import shutil
import threading

import pytest

from swe17_jax.errors import InputError
from swe17_jax.store import documents
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync import DeltaError, parts
from swe17_jax.sync.cache import Cache
from tests.sync.weights import holds, masters, publish, subscribe


class Counting(FolderStore):
    """Notes each download of a part."""

    def __init__(self, root):
        super().__init__(root)
        self.downloads = []

    def get(self, key, *args):
        if key in self.parts():
            self.downloads.append(key)
        return super().get(key, *args)

    def parts(self):
        return [key for key in self.list("weights") if not key.endswith("index")]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", 3000)
    publish(FolderStore(tmp_path / "run"), range(3))
    return Counting(tmp_path / "run")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("*/" + "[0-9a-f]" * 32))


def test_hosts_that_share_a_cache_download_each_part_once(store, folder):
    start = threading.Barrier(4, timeout=60)

    def host(_):
        cache = Cache(folder, 1e9)
        start.wait()
        return subscribe(store, 2, cache)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(holds(subscriber, masters(2)) for subscriber in pool.map(host, range(4)))
    assert len(store.parts()) > 3
    assert collections.Counter(store.downloads) == dict.fromkeys(store.parts(), 1)


@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda data: b"", lambda data: 2 * data])
def test_a_damaged_entry_is_replaced(store, folder, damage):
    subscribe(store, 2, Cache(folder, 1e9))
    entry = entries(folder)[0]
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    store.downloads.clear()
    assert holds(subscribe(store, 2, Cache(folder, 1e9)), masters(2))
    assert len(store.downloads) == 1 and entry.read_bytes() == whole


def test_a_damaged_download_is_not_cached(store, folder):
    store.put(store.parts()[-1], b"junk")
    with pytest.raises(DeltaError, match="is damaged"):
        subscribe(store, 2, Cache(folder, 1e9))
    assert sorted(entry.read_bytes() for entry in entries(folder)) == sorted(
        map(store.get, store.parts()[:-1])
    )


def test_a_cache_that_breaks_costs_only_downloads_but_a_bad_folder_is_refused_at_once(store, folder, capsys):
    cache = Cache(folder, 1e9)
    shutil.rmtree(folder)
    folder.write_text("a file")
    assert holds(subscribe(store, 2, cache), masters(2))
    assert sorted(store.downloads) == store.parts()
    assert "downloading without it" in capsys.readouterr().err
    with pytest.raises(InputError, match="cache_dir cannot be used"):
        Cache(folder, 1e9)


def test_the_oldest_entries_go_when_the_cache_is_over_its_limit(store, folder):
    deltas = [store.get(key) for key in store.parts()[-2:]]
    subscribe(store, 0, Cache(folder, 1e9))
    for entry in entries(folder):
        os.utime(entry, (0, 0))
    stranger = entries(folder)[0].with_name("notes.txt")
    stranger.write_text("not the cache's")
    subscriber = subscribe(store, 0, Cache(folder, sum(map(len, deltas))))
    subscriber.advance(2)
    assert sorted(entry.read_bytes() for entry in entries(folder)) == sorted(deltas)
    assert len(list(folder.glob("*/*.lock"))) <= 2 and stranger.exists()


def test_weights_larger_than_the_cache_do_not_overfill_it_on_their_way(folder):
    cache, most = Cache(folder, 2000), 0
    for number in range(100):
        data = bytes([number]) * 100
        assert cache.fetch(documents.content_hash(data), 100, lambda data=data: data) == data
        most = max(most, 100 * len(entries(folder)))
    assert 2000 <= most <= 2200


def test_what_killed_hosts_left_goes_once_it_is_old(folder):
    cache = Cache(folder, 1e9)
    names = [f".{'a' * 32}", f"{'a' * 32}.lock", "a" * 32, ".notes", f".{'b' * 32}", f"{'b' * 32}.lock"]
    paths = [folder / "swe17-parts" / name for name in names]
    for path in paths:
        path.touch()
    for path in paths[:4]:
        os.utime(path, (0, 0))
    cache.trim()
    assert [path for path in paths if path.exists()] == paths[2:]
