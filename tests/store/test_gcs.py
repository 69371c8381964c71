"""What the GCS store does when the link or the service fails. The contract is in test_store.py."""

import concurrent.futures
import gzip
import math
import os
import random
import subprocess
import sys
import threading
import time
import tracemalloc
import types

import google.auth
import pytest
import tenacity
from google.cloud import storage
from google.oauth2.credentials import Credentials

from swe17_jax.errors import InputError, StoreError, TooLarge
from swe17_jax.store import gcs
from swe17_jax.store.gcs import GcsStore

DATA = random.Random(0).randbytes(100_000)
SIZES = pytest.mark.parametrize("data", [DATA, DATA * 90], ids=["multipart", "resumable"])


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The store's clock moves only when it sleeps, which takes no time."""
    slept = []
    clock = types.SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    for module in (gcs, tenacity, tenacity.nap):
        monkeypatch.setattr(module, "time", clock)
    return slept


@pytest.fixture
def store(bucket):
    return GcsStore(f"{bucket.url}/run")


@pytest.fixture
def rival(bucket, monkeypatch):
    """The same run, over a link that has no faults."""
    with monkeypatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", bucket.another_proxy().address)
        return GcsStore(f"{bucket.url}/run")


def raw_blob(bucket, name):
    return storage.Client(project=None).bucket(bucket.name).blob(name)


@pytest.mark.parametrize(("path", "root"), [("", ""), ("/", ""), ("//a//b/", "a/b/")])
def test_slashes_do_not_matter(bucket, path, root):
    store = GcsStore(bucket.url + path)
    store.put("x/y", b"1")
    assert store.url("x/y") == f"{bucket.url}/{root}x/y"
    assert store.list("x") == store.list("") == ["x/y"]
    assert raw_blob(bucket, f"{root}x/y").download_as_bytes() == b"1"


@pytest.mark.parametrize(
    "url", ["gs://", "gs:///run", "gs:/bucket", "s3://bucket", "gs://Bucket", "gs://abc/../d", "gs://abc/d#1"]
)
def test_a_malformed_url_is_refused(bucket, url):
    with pytest.raises(InputError, match="not of the form gs://bucket"):
        GcsStore(url)


def test_each_call_is_one_request_on_one_connection(bucket, store):
    store.put("a/1", DATA)
    store.create("a/2", DATA)
    store.get("a/1")
    store.get("a/3")
    store.list("a")
    store.delete("a/1")
    assert bucket.proxy.requests == {"list": 2, "write": 2, "get": 2, "delete": 1}  # with the probe
    assert bucket.proxy.connections == 1


def test_32_transfers_run_at_once_and_keep_their_connections(bucket, store):
    together = threading.Barrier(32, timeout=60)
    bucket.proxy.inject("503", match=lambda _: together.wait() < 0)  # never fires
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        for _ in range(2):
            assert list(pool.map(store.get, ["key"] * 32)) == [None] * 32
    assert bucket.proxy.connections == 32
    assert not together.broken


def test_a_listing_fetches_only_names_from_its_start(bucket, store):
    for i in range(20):
        store.put(f"a/{i:02d}", b"")
    bucket.proxy.page_size = 5
    before = bucket.proxy.bytes_down
    assert store.list("a", "a/12") == [f"a/{i}" for i in range(12, 20)]
    assert bucket.proxy.requests["list"] == 1 + 2
    assert bucket.proxy.bytes_down - before < 600


def test_a_listing_leaves_out_placeholders_and_other_runs(bucket, store):
    for name in ["run/", "run/a/", "run/a/b/", "run/a/c", "run2/a/d"]:
        raw_blob(bucket, name).upload_from_string(b"")
    assert store.list("a") == store.list("") == ["a/c"]


@pytest.mark.parametrize("kind", ["408", "429", "500", "503"])
def test_every_call_outlasts_a_busy_service(bucket, kind, capsys):
    def despite_faults(call, *args):
        bucket.proxy.inject(kind, 2)
        return call(*args)

    store = despite_faults(GcsStore, bucket.url)
    despite_faults(store.put, "a/1", DATA)
    assert despite_faults(store.create, "a/2", DATA)
    assert despite_faults(store.get, "a/1") == DATA
    despite_faults(store.delete, "a/1")
    assert despite_faults(store.list, "a") == ["a/2"]
    assert bucket.proxy.fired == {kind: 12}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("operation", ["write", "get", "list", "delete"])
def test_a_request_that_hangs_is_sent_again(bucket, operation):
    store = GcsStore(bucket.url, timeout_s=0.3)
    bucket.proxy.inject("hang", match=operation)
    store.put("a/1", DATA)
    assert store.get("a/1") == DATA
    store.delete("a/1")
    assert store.list("a") == []
    assert bucket.proxy.fired == {"hang": 1}


def test_a_slow_transfer_may_outlast_the_timeout(bucket):
    store, data = GcsStore(bucket.url, retry_s=1, timeout_s=1), DATA * 320
    bucket.proxy.shape(8 * len(data) / 2)
    store.put("key", data)
    assert store.get("key") == data


@pytest.mark.parametrize("kinds", [["cut"], ["corrupt"], ["cut", "corrupt", "cut"]])
def test_a_damaged_download_is_fetched_again(bucket, store, kinds):
    store.put("key", DATA)
    for kind in kinds:
        bucket.proxy.inject(kind)
    assert store.get("key") == DATA
    assert bucket.proxy.fired.total() == len(kinds)


def test_a_cut_page_is_fetched_again(bucket, store):
    keys = [f"a/{i}" for i in range(6)]
    for key in keys:
        store.put(key, b"")
    bucket.proxy.page_size = 2
    bucket.proxy.inject("cut", match=lambda request: "pageToken" in request.query)
    assert store.list("a") == keys
    assert bucket.proxy.fired == {"cut": 1}


def test_an_object_replaced_during_a_retry_is_not_spliced(bucket, store, rival):
    store.put("key", DATA)
    bucket.proxy.inject("cut", match=lambda _: rival.put("key", DATA[::-1]) is None)
    assert store.get("key") == DATA[::-1]


@pytest.mark.parametrize("encoding", [None, "gzip"])
def test_an_object_over_the_limit_is_not_held(bucket, store, encoding):
    blob, data = raw_blob(bucket, "run/key"), bytes(30 << 20)
    blob.content_encoding = encoding
    blob.upload_from_string(gzip.compress(data) if encoding else data)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            store.get("key", limit=1 << 20)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert store.get("key") == data


@SIZES
def test_a_create_whose_reply_is_lost_knows_its_own_write(bucket, store, data):
    bucket.proxy.inject("lost")
    bucket.proxy.inject("503", match="stat")
    assert store.create("key", data)
    assert bucket.proxy.fired == {"lost": 1, "503": 1}
    assert store.get("key") == data
    assert not store.create("key", data)


@SIZES
@pytest.mark.parametrize("retried", [False, True])
def test_a_rival_who_writes_the_same_bytes_first_wins(bucket, store, rival, data, retried):
    def overtake(request):
        return request.operation == "write" and rival.create("key", data) and retried

    bucket.proxy.inject("503", match=overtake)
    assert not store.create("key", data)
    assert bucket.proxy.fired["503"] == retried


@SIZES
def test_a_put_or_delete_whose_reply_is_lost(bucket, store, data):
    bucket.proxy.inject("lost")
    store.put("key", data)
    assert store.get("key") == data
    bucket.proxy.inject("lost")
    store.delete("key")
    assert store.get("key") is None
    assert bucket.proxy.fired == {"lost": 2}


def test_a_writer_killed_in_mid_upload_leaves_nothing(bucket, store, capfd):
    bucket.proxy.shape(8e6)
    code = (
        f"from swe17_jax.store.gcs import GcsStore; GcsStore('{bucket.url}/run').put('key', bytes(50 << 20))"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as writer:
        while bucket.proxy.bytes_up < 100_000 and writer.poll() is None:
            time.sleep(0.01)
        writer.kill()
    assert bucket.proxy.requests["begin"] == 1
    bucket.proxy.shape()
    while len(bucket.proxy._server.open) > 1:
        time.sleep(0.01)
    assert store.get("key") is None
    assert capfd.readouterr().err == ""


def test_an_outage_is_reported_now_and_then_and_ends_in_an_error(bucket, store, pauses, capsys):
    bucket.proxy.inject("503", math.inf)
    with pytest.raises(StoreError, match=r"gs://bucket/run/key: gave up after 600 s.*HTTP 503: An injected"):
        store.get("key")
    assert 0.1 <= pauses[0] <= 0.3
    assert 30 < len(set(pauses)) < 120
    lines = capsys.readouterr().err.splitlines()
    assert 10 < len(lines) <= 20
    assert all("gs://bucket/run/key: still trying" in line and "HTTP 503" in line for line in lines)


def test_damage_that_persists_ends_in_an_error(bucket):
    store = GcsStore(bucket.url, retry_s=3)
    store.put("key", DATA)
    bucket.proxy.inject("corrupt", math.inf)
    with pytest.raises(StoreError, match=r"gave up after 3 s.*checksum mismatch"):
        store.get("key")


@pytest.mark.parametrize(
    ("kind", "message"),
    [("400", "request was refused"), ("401", "application-default login"), ("403", "storage.objectUser")],
)
def test_a_refusal_is_explained_at_once(bucket, store, pauses, kind, message):
    bucket.proxy.inject(kind, math.inf)
    for call in (lambda: GcsStore(bucket.url), lambda: store.get("key"), lambda: store.create("key", b"")):
        with pytest.raises(StoreError, match=f"^gs://bucket.*{message}"):
            call()
    assert pauses == []


def test_a_missing_bucket_is_explained(bucket):
    with pytest.raises(StoreError, match=r"^gs://other/run: there is no such bucket"):
        GcsStore("gs://other/run")


def test_an_unreachable_endpoint_is_given_up_early(bucket, monkeypatch):
    with bucket.another_proxy() as closed:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", closed.address)
    with pytest.raises(StoreError, match=r"^gs://bucket: gave up after 20 s; check the net.{,60}refused\)$"):
        GcsStore(bucket.url)


def test_no_credentials_are_sought_for_an_emulator(bucket, monkeypatch):
    monkeypatch.setattr(google.auth, "default", lambda **_: pytest.fail("it looked for credentials"))
    GcsStore(bucket.url)


@pytest.fixture
def real_service(bucket, monkeypatch):
    """The client takes the proxy for GCS itself, and so wants credentials."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", bucket.proxy.address)


@pytest.mark.usefixtures("real_service")
def test_credentials_need_no_project(bucket, monkeypatch):
    monkeypatch.setattr(google.auth, "default", lambda **_: (Credentials("token"), None))
    sent = []
    bucket.proxy.inject("503", match=lambda request: sent.append(request.headers["Authorization"]))
    GcsStore(bucket.url)
    assert sent == ["Bearer token"]


@pytest.mark.usefixtures("real_service")
@pytest.mark.parametrize(("kind", "message"), [("400", "credentials were refused"), ("hang", "gave up")])
def test_credentials_that_cannot_be_renewed_are_explained(bucket, monkeypatch, kind, message):
    expired = Credentials(
        None, "r", token_uri=f"{bucket.proxy.address}/token", client_id="i", client_secret="s"
    )
    monkeypatch.setattr(google.auth, "default", lambda **_: (expired, None))
    bucket.proxy.inject(kind, math.inf)
    with pytest.raises(StoreError, match=message):
        GcsStore(bucket.url, retry_s=0.1, timeout_s=0.2 if kind == "hang" else 60)


@pytest.mark.usefixtures("real_service")
def test_missing_credentials_are_explained(bucket):
    assert os.environ["NO_GCE_CHECK"] == "true"  # which only a new process heeds
    code = f"from swe17_jax.store.gcs import GcsStore; GcsStore('{bucket.url}')"
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[
        -1
    ]
    assert "StoreError: gs://bucket: no usable credentials; run `gcloud auth" in last
