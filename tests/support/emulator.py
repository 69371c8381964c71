"""gcp-storage-emulator, with the parts of GCS's JSON API that it leaves out.

Its server takes one connection at a time and closes it after each reply, so its router is called directly.
"""

import dataclasses
import io
import json
import re
import threading
import types
import uuid
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import Router
from gcp_storage_emulator.storage import Storage
from requests.structures import CaseInsensitiveDict

_OBJECTS = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)/o(?:/([^/]+)|/)?")


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: CaseInsensitiveDict
    body: bytes
    query: dict
    operation: str = "other"  # or get, stat, list, write, delete, or begin (a resumable upload)
    bucket: str = ""
    name: str = ""  # of the object; for a listing, the prefix
    metadata: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return f"{self.operation} {self.name}"


@dataclasses.dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: CaseInsensitiveDict = dataclasses.field(default_factory=CaseInsensitiveDict)


def _json(status, value):
    return Reply(
        status, json.dumps(value).encode(), CaseInsensitiveDict({"Content-Type": "application/json"})
    )


def failure(status, message):
    return _json(status, {"error": {"code": status, "message": message}})


@dataclasses.dataclass
class _Upload:
    opening: Request
    data: bytearray = dataclasses.field(default_factory=bytearray)
    outcome: Reply | None = None


class _Memory(Storage):
    def _write_config_to_file(self):
        """It would serialise every object's metadata on each write."""

    def _object_path(self, bucket_name, file_name):
        return f"{bucket_name}/{quote(file_name, safe='')}"  # or "a" and "a/" would share their bytes


class Emulator:
    """One bucket, in memory. Requests take effect one at a time, which makes preconditions atomic."""

    def __init__(self, bucket):
        self._storage, self._uploads, self._lock = _Memory(use_memory_fs=True), {}, threading.Lock()
        create_bucket(bucket, self._storage)
        self._storage.buckets[bucket]["softDeletePolicy"]["retentionDurationSeconds"] = "0"

    def parse(self, method, target, headers, body):
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        request = Request(method, target, CaseInsensitiveDict(headers), body, query)
        if not (path := _OBJECTS.fullmatch(url.path)):
            return request
        request.bucket, request.name = path[2], unquote(path[3] or "")
        if "upload_id" in query:
            request.operation, request.name = "write", self._uploads[query["upload_id"]].opening.name
        elif kind := query.get("uploadType"):
            if kind == "multipart":
                request.metadata, request.body = _split_multipart(request)
            elif kind == "resumable":
                request.metadata = json.loads(body or "{}")
            request.operation = "begin" if kind == "resumable" else "write"
            request.name = query.get("name") or request.metadata["name"]
        elif method == "GET" and not request.name:
            request.operation, request.name = "list", query.get("prefix", "")
        elif method == "GET":
            request.operation = "get" if query.get("alt") == "media" else "stat"
        elif method == "DELETE":
            request.operation = "delete"
        return request

    def answer(self, request, page_size):
        with self._lock:
            if request.bucket and request.bucket not in self._storage.buckets:
                return failure(404, "The specified bucket does not exist.")
            match request.operation:
                case "list":
                    return self._list(request, page_size)
                case "begin":
                    return self._unmet(request) or self._begin(request)
                case "write" if "upload_id" in request.query:
                    return self._resume(request)
                case "write":
                    return self._commit(request, request.body)
                case "get":
                    return self._unmet(request) or self._download(request)
                case "stat" | "delete" if unmet := self._unmet(request):
                    return unmet
            return self._call(request.method, request.target, request.headers, request.body)

    def _object(self, request):
        return self._storage.objects.get(request.bucket, {}).get(request.name)

    def _unmet(self, request):
        """The reply to a request whose object is not as it requires."""
        found, query = self._object(request), request.query
        generation = found["generation"] if found else "0"
        writes = request.operation in ("begin", "write")
        if not writes and (not found or query.get("generation", generation) != generation):
            return failure(404, f"No such object: {request.bucket}/{request.name}")
        if query.get("ifGenerationMatch", generation) != generation:
            return failure(412, "At least one of the pre-conditions you specified did not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            return Reply(304)
        return None

    def _list(self, request, page_size):
        query = request.query
        objects, folders = self._storage.get_file_list(request.bucket, request.name, query.get("delimiter"))
        items = {item["name"]: item for item in objects}
        start = max(query.get("startOffset", ""), bytes.fromhex(query.get("pageToken", "")).decode())
        end, size = query.get("endOffset"), min(page_size, int(query.get("maxResults", page_size)))
        names = sorted(name for name in [*items, *folders] if name >= start and (not end or name < end))
        fields = query.get("fields", "items,prefixes,nextPageToken")
        page = {
            "items": [
                {"name": n} if "items(name)" in fields else items[n] for n in names[:size] if n in items
            ],
            "prefixes": [name for name in names[:size] if name not in items],
            "nextPageToken": names[size].encode().hex() if len(names) > size else None,
        }
        return _json(200, {key: value for key, value in page.items() if value and key in fields})

    def _download(self, request):
        found, headers = self._object(request), request.headers.copy()
        size = int(found["size"])
        if span := re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", "")):
            if not span[1]:
                headers["Range"] = f"bytes={max(size - int(span[2]), 0)}-"
            elif int(span[1]) >= size:
                return failure(416, "The requested range cannot be satisfied.")
        reply = self._call("GET", request.target, headers)
        reply.headers["X-Goog-Generation"] = found["generation"]
        reply.headers["X-Goog-Stored-Content-Length"] = size
        if encoding := found.get("contentEncoding"):
            reply.headers["Content-Encoding"] = reply.headers["X-Goog-Stored-Content-Encoding"] = encoding
        return reply

    def _begin(self, request):
        self._uploads[name := uuid.uuid4().hex] = _Upload(request)
        location = f"http://{request.headers['Host']}{request.target}&upload_id={name}"
        return Reply(200, headers=CaseInsensitiveDict(Location=location))

    def _resume(self, request):
        """As in GCS, bytes sent twice are ignored, and a finished upload repeats its answer."""
        upload = self._uploads[request.query["upload_id"]]
        if request.method == "DELETE":
            upload.data, upload.outcome = bytearray(), failure(499, "The upload was cancelled.")
        if upload.outcome:
            return upload.outcome
        whole = f"bytes 0-*/{len(request.body)}"
        start, total = re.fullmatch(
            r"bytes (\d*).*/(.+)", request.headers.get("Content-Range", whole)
        ).groups()
        if int(start or 0) > len(upload.data):
            return failure(400, "The upload has a gap.")
        upload.data += request.body[len(upload.data) - int(start or 0) :]
        if total != str(len(upload.data)):
            held = {"Range": f"bytes=0-{len(upload.data) - 1}"} if upload.data else {}
            return Reply(308, headers=CaseInsensitiveDict(held))
        upload.data, upload.outcome = bytearray(), self._commit(upload.opening, bytes(upload.data))
        return upload.outcome

    def _commit(self, request, data):
        # Always as a resumable upload: the emulator parses a multipart one as e-mail, which is slow, and
        # fails on an empty media one.
        if unmet := self._unmet(request):
            return unmet
        target = f"/upload/storage/v1/b/{request.bucket}/o?uploadType=resumable"
        metadata = json.dumps({**request.metadata, "name": request.name}).encode()
        opened = self._call("POST", target, {"Content-Type": "application/json"}, metadata)
        return self._call("PUT", f"{target}&{opened.headers['Location'].rpartition('&')[2]}", {}, data)

    def _call(self, method, target, headers, body=b""):
        reply = Reply(500)
        connection = types.SimpleNamespace(
            storage=self._storage,
            server=types.SimpleNamespace(server_address=("127.0.0.1", 0)),
            path=target,
            headers=CaseInsensitiveDict({**headers, "Content-Length": str(len(body))}),
            rfile=io.BytesIO(body),
            send_response=lambda status, _: setattr(reply, "status", status),
            send_header=reply.headers.__setitem__,
            end_headers=lambda: None,
            wfile=types.SimpleNamespace(write=lambda content: setattr(reply, "body", content)),
        )
        Router(connection).handle(method)
        return reply


def _split_multipart(request):
    boundary = re.search(r'boundary="?([^";]+)', request.headers["Content-Type"])[1].encode()
    _, metadata, content, _ = re.split(rb"--" + re.escape(boundary), request.body)
    newline = b"\r\n" if metadata.startswith(b"\r\n") else b"\n"  # gcsfs sends the second
    metadata, content = (part.partition(2 * newline)[2].removesuffix(newline) for part in (metadata, content))
    return json.loads(metadata), content
