"""A store in a Google Cloud Storage bucket."""

import contextlib
import io
import os
import random
import re
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import google.auth
import requests
import tenacity
import urllib3
from google.api_core import exceptions as api
from google.auth import exceptions as auth
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.transport.requests import AuthorizedSession
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption

from swe17_jax.errors import InputError, StoreError, TooLarge
from swe17_jax.progress import say
from swe17_jax.protocols import OBJECT_BYTES

_URL = re.compile(r"gs://([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(/[^#?\r\n]*)?")  # Orbax ends a path at # or ?
_CONNECTIONS = 32
_PROBE_S = 20.0
_BACKOFF = tenacity.wait_exponential(multiplier=0.2, max=10)
_QUIET_S = 5.0  # of retries, before they are reported
_REPEAT_S = 30.0  # between two such reports
_NONCE = "swe17-nonce"
_LINK_FAULTS = (OSError, urllib3.exceptions.HTTPError, auth.TransportError, DataCorruption)
_FAULTS = (api.GoogleAPIError, auth.GoogleAuthError, *_LINK_FAULTS)
_LOG_IN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
_REMEDIES = {
    401: f"the credentials were refused; {_LOG_IN}",
    403: "permission was denied; give the account roles/storage.objectUser on the bucket",
    404: "there is no such bucket; check its name, or make it with `gcloud storage buckets create`",
}

T = TypeVar("T")


class GcsStore:
    """Implements `protocols.Store`. A request fails after `timeout_s` of silence; retries last `retry_s`.

    The client's own retries are off: they resume a cut download without checking its checksum.
    """

    def __init__(self, url: str, retry_s: float = 600.0, timeout_s: float = 60.0) -> None:
        parts = _URL.fullmatch(url)
        folders = [name for name in (parts[2] or "").split("/") if name] if parts else []
        if not parts or {".", ".."} & set(folders):
            raise InputError(f"{url!r} is not of the form gs://bucket or gs://bucket/folder")
        self._root = "".join(f"{name}/" for name in folders)
        self._retry_s = retry_s
        self._quiet_until = 0.0
        self._once: dict[str, Any] = {"retry": None, "timeout": timeout_s}
        try:
            self._bucket = _make_client().bucket(parts[1])
        except (auth.GoogleAuthError, OSError, ValueError) as error:
            raise StoreError(f"{url}: no usable credentials; {_LOG_IN} ({_cause(error)})") from error
        probe = {"max_results": 1, "timeout": min(timeout_s, _PROBE_S / 2), "retry": None}
        self._retry("", lambda: [*self._bucket.list_blobs(prefix=self._root, **probe)], _PROBE_S)

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None:
        """The object, or None if there is none."""

        def download() -> bytes | None:
            # Each try starts afresh, so it cannot join two generations.
            buffer = _Buffer(self.url(key), limit)
            try:
                self._blob(key).download_to_file(buffer, **self._once)
            except api.NotFound:
                return None
            return buffer.getvalue()

        return self._retry(key, download)

    def put(self, key: str, data: bytes) -> None:
        """Writes or replaces an object."""
        self._retry(key, lambda: self._upload(key, data))

    def create(self, key: str, data: bytes) -> bool:
        """Writes an object unless its key exists. Returns whether it did."""
        mark = {_NONCE: uuid.uuid4().hex}

        def upload() -> bool:
            try:
                self._upload(key, data, mark, if_generation_match=0)
            except api.PreconditionFailed:
                # The object may be ours, from a try whose reply was lost.
                found = self._bucket.get_blob(self._root + key, **self._once)
                return found is not None and found.metadata == mark
            return True

        return self._retry(key, upload)

    def list(self, prefix: str, start: str = "") -> Sequence[str]:
        """The keys under the folder `prefix` that sort at or after `start`, in order."""
        query = {
            "prefix": self._root + f"{prefix.rstrip('/')}/".lstrip("/"),
            "start_offset": self._root + start if start else None,
            "fields": "items(name),nextPageToken",
        }
        names, token = [], None

        def read_page() -> str | None:
            blobs = self._bucket.list_blobs(page_token=token, **query, **self._once)
            names.extend([blob.name for blob in next(blobs.pages)])
            return blobs.next_page_token

        while token := self._retry(prefix, read_page):
            pass
        return [name.removeprefix(self._root) for name in names if not name.endswith("/")]

    def delete(self, key: str) -> None:
        """Removes the object if there is one."""

        def remove() -> None:
            with contextlib.suppress(api.NotFound):
                self._blob(key).delete(**self._once)

        self._retry(key, remove)

    def url(self, key: str) -> str:
        """The key's gs:// address."""
        return f"gs://{self._bucket.name}/{self._root}{key}".rstrip("/")

    def _blob(self, key: str) -> storage.Blob:
        return self._bucket.blob(self._root + key)

    def _upload(self, key: str, data: bytes, metadata: dict[str, str] | None = None, **options: int) -> None:
        blob = self._blob(key)
        blob.metadata = metadata
        blob.cache_control = "no-store"  # or a public bucket may serve an hour-old heartbeat
        blob.upload_from_string(data, "application/octet-stream", **options, **self._once)

    def _retry(self, key: str, call: Callable[[], T], at_most_s: float = float("inf")) -> T:
        limit_s = min(self._retry_s, at_most_s)

        def left_s(state: tenacity.RetryCallState) -> float:
            return limit_s - (state.seconds_since_start or 0.0)

        def report(state: tenacity.RetryCallState) -> None:
            error = state.outcome.exception() if state.outcome else None
            if error and limit_s - left_s(state) >= _QUIET_S and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _REPEAT_S
                say(f"{self.url(key)}: still trying, for up to {left_s(state):.0f} s more ({_cause(error)})")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, _FAULTS) and not _refusal(e)),
            stop=tenacity.stop_after_delay(limit_s),
            wait=lambda state: min(_BACKOFF(state) * random.uniform(0.5, 1.5), left_s(state)),
            before_sleep=report,
            reraise=True,
        )
        began = time.monotonic()
        try:
            return retrying(call)
        except _FAULTS as error:
            spent_s = time.monotonic() - began
            gave_up = f"gave up after {spent_s:.0f} s; check the network and the service's status"
            raise StoreError(f"{self.url(key)}: {_refusal(error) or gave_up} ({_cause(error)})") from error


def _make_client() -> storage.Client:
    """A client on our own session, which has a larger pool of connections and sends bodies in blocks."""
    # Or the client fetches the bucket's metadata in the background, only to label traces.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    credentials: Credentials = AnonymousCredentials()
    if not os.environ.get("STORAGE_EMULATOR_HOST"):
        credentials, _ = google.auth.default(scopes=storage.Client.SCOPE)
    session = AuthorizedSession(credentials)
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(pool_maxsize=_CONNECTIONS))
    return storage.Client(project=None, credentials=credentials, _http=session)


def _refusal(error: Exception) -> str | None:
    """What went wrong and what to do about it, or None if another try may work."""
    if isinstance(error, api.GoogleAPICallError):
        status = error.code or 0
        passing = status in (408, 410, 429) or status >= 500  # 410: the upload's session was dropped
        return None if passing else _REMEDIES.get(status, "the request was refused")
    if isinstance(error, _LINK_FAULTS) or isinstance(error.__cause__, auth.TransportError):
        return None
    return None if getattr(error, "retryable", False) else _REMEDIES[401]


def _cause(error: BaseException) -> str:
    """One short line: the libraries' own messages nest, and hold whole URLs."""
    if isinstance(error, api.GoogleAPICallError) and error.response is not None:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return f"HTTP {error.response.status_code}: {error.response.json()['error']['message'][:300]}"
        return f"HTTP {error.response.status_code}"
    if isinstance(error, DataCorruption):
        return "checksum mismatch"
    while isinstance(error, _LINK_FAULTS) and (inner := error.__cause__ or error.__context__):
        error = inner
    return " ".join(str(error).split())[:200] or type(error).__name__


class _Buffer(io.BytesIO):
    """Holds a download, and stops it once it passes `limit` bytes."""

    def __init__(self, source: str, limit: int) -> None:
        self._source, self._limit = source, limit

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._limit:
            raise TooLarge(self._source, self._limit)
        return super().write(data)


class _Adapter(requests.adapters.HTTPAdapter):
    """Sends a body in blocks, so that the timeout applies to each block and not to the whole upload."""

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        if isinstance(request.body, bytes):
            body, request = request.body, request.copy()
            request.body = io.BytesIO(body)
        return super().send(request, *args, **options)
