"""The link to an emulated bucket: a threaded HTTP server that counts, slows and breaks requests."""

import collections
import contextlib
import dataclasses
import http.server
import re
import socket
import socketserver
import sys
import threading
import time

from tests.support.emulator import failure

STATUSES = ("400", "401", "403", "408", "429", "500", "503")
KINDS = (*STATUSES, "hang", "cut", "corrupt", "lost")


@dataclasses.dataclass
class _Fault:
    kind: str
    count: float
    match: object

    def wants(self, request):
        return self.match(request) if callable(self.match) else re.search(self.match or "", str(request))


class _Direction:
    """One way along the link. All connections take turns on it."""

    def __init__(self):
        self.bits_per_s, self.bytes = None, 0
        self._free_at, self._lock = 0.0, threading.Lock()

    def blocks(self, size):
        """Yields the (start, end) of each block of a transfer once it has crossed."""
        rate, due = self.bits_per_s, time.monotonic()
        step = max(int(rate / 8 * 0.01), 1500) if rate else 1 << 20
        for start in range(0, size, step):
            end = min(start + step, size)
            with self._lock:
                self.bytes += end - start
                if rate:  # from when the last block was due, so that oversleeping costs no bandwidth
                    due = self._free_at = max(self._free_at, due) + 8 * (end - start) / rate
            if rate:
                time.sleep(max(due - time.monotonic(), 0))
            yield start, end


class Proxy:
    """A context manager. `environment` points Google's client, gcsfs and tensorstore at it."""

    def __init__(self, emulator, empty_folder):
        self.page_size = 1000
        self.requests = collections.Counter()  # by operation, faulted ones included
        self.fired = collections.Counter()  # by kind
        self.connections = 0
        self._emulator, self._faults, self._lock = emulator, [], threading.Lock()
        self._up, self._down, self._round_trip_s = _Direction(), _Direction(), 0.0
        self._server = _Server(self)
        self.address = f"http://127.0.0.1:{self._server.server_address[1]}"
        # With any of these missing, some library asks the cloud's metadata address for credentials.
        self.environment = {
            "STORAGE_EMULATOR_HOST": self.address,
            "TENSORSTORE_GCS_HTTP_URL": self.address,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "FSSPEC_GS": '{"token":"anon"}',
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "NO_GCE_CHECK": "true",
            "CLOUDSDK_CONFIG": str(empty_folder),
            "TPU_SKIP_MDS_QUERY": "1",
            "no_proxy": "127.0.0.1",
        }

    @property
    def bytes_up(self):
        """From the clients, with HTTP headers."""
        return self._up.bytes

    @property
    def bytes_down(self):
        return self._down.bytes

    def inject(self, kind, count=1, match=None):
        """Spoils the next `count` requests that the fault can apply to; math.inf makes an outage.

        A status, such as "503", is sent in place of doing the request; "hang" neither does nor answers it.
        "cut" drops the connection half way through the reply to a read; "corrupt" flips a bit of a download.
        "lost" does a write or a delete, and drops the connection.

        `match` is a function of the `emulator.Request`, or a regular expression to look for in its operation
        and object name: "write run/ledger/00000001".
        """
        assert kind in KINDS, kind
        with self._lock:
            self._faults.append(_Fault(kind, count, match))

    def heal(self):
        """Forgets the faults that have not fired."""
        with self._lock:
            self._faults.clear()

    def shape(self, bits_per_s=None, round_trip_s=0.0):
        """Each direction gets the bandwidth. A request costs a round trip, and so does a new connection."""
        self._up.bits_per_s = self._down.bits_per_s = bits_per_s
        self._round_trip_s = round_trip_s

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _fire(self, kinds, request):
        for fault in list(self._faults):
            if fault.count > 0 and fault.kind in kinds and fault.wants(request):
                with self._lock:
                    if fault.count > 0:
                        fault.count -= 1
                        self.fired[fault.kind] += 1
                        return fault.kind
        return None

    def _answer(self, request):
        """The reply, if it gets that far, and the fault that befalls the request."""
        with self._lock:
            self.requests[request.operation] += 1
        if fault := self._fire((*STATUSES, "hang"), request):
            return None if fault == "hang" else failure(int(fault), "An injected fault."), fault
        reply = self._emulator.answer(request, self.page_size)
        kinds = []
        if reply.status < 300 and request.operation in ("write", "delete"):
            kinds = ["lost"]
        elif reply.status < 300 and reply.body:
            kinds = {"get": ["cut", "corrupt"], "list": ["cut"], "stat": ["cut"]}.get(request.operation, [])
        return reply, self._fire(kinds, request)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, proxy):
        self.proxy, self.open = proxy, set()
        super().__init__(("127.0.0.1", 0), _Connection)
        # Or the kernel would take megabytes of an upload ahead of a shaped link.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)

    def handle_error(self, *args):
        if not isinstance(sys.exception(), ConnectionError):  # clients are killed at any moment
            super().handle_error(*args)


class _Connection(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy = self.server.proxy
        with self.proxy._lock:
            self.proxy.connections += 1
        self.server.open.add(self.connection)
        try:
            time.sleep(self.proxy._round_trip_s)
            super().handle()
        finally:
            self.server.open.discard(self.connection)

    def log_message(self, *_):
        pass

    def _serve(self):
        proxy = self.proxy
        request = proxy._emulator.parse(self.command, self.path, self.headers, self._receive())
        time.sleep(proxy._round_trip_s / 2)
        reply, fault = proxy._answer(request)
        time.sleep(proxy._round_trip_s / 2)
        self.close_connection |= fault in ("hang", "lost", "cut")
        if fault == "hang":
            self.rfile.read()  # until the client gives up
        elif fault != "lost":
            self._send(reply, fault)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _receive(self):
        head = len(self.raw_requestline) + sum(len(k) + len(v) + 4 for k, v in self.headers.items()) + 2
        list(self.proxy._up.blocks(head))
        if self.headers.get("Transfer-Encoding") == "chunked":
            chunks = []
            while size := int(self.rfile.readline().strip() or b"1", 16):  # at the stream's end, fail to read
                chunks.append(self._read(size + 2)[:-2])
            self._read(2)
            return b"".join(chunks)
        if "Content-Length" not in self.headers and "uploadType" in self.path:
            raise ConnectionError  # the headers were cut short, which is not an empty upload
        return self._read(int(self.headers.get("Content-Length") or 0))

    def _read(self, size):
        blocks = []
        for start, end in self.proxy._up.blocks(size):
            blocks.append(self.rfile.read(end - start))
            if len(blocks[-1]) < end - start:
                raise ConnectionError
        return b"".join(blocks)

    def _send(self, reply, fault):
        headers = reply.headers.copy()
        headers["Content-Length"] = size = len(reply.body)
        lines = [f"HTTP/1.1 {reply.status} {self.responses.get(reply.status, ['Error'])[0]}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        head, body = "\r\n".join([*lines, "", ""]).encode(), memoryview(reply.body)
        if fault == "cut":
            body = body[: size // 2]
        elif fault == "corrupt":
            body = bytearray(body)
            body[size // 2] ^= 1
        # A small reply goes in one write, and a large one is not copied.
        for part in [head + body] if size < 1 << 16 else [head, body]:
            for start, end in self.proxy._down.blocks(len(part)):
                self.wfile.write(part[start:end])
