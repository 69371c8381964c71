"""An emulated GCS bucket, in a network namespace from which nothing else can be reached.

    with Bucket(folder) as bucket:
        os.environ.update(bucket.environment)
        bucket.proxy.inject("503", count=2, match="write run/ledger/")
        GcsStore(f"{bucket.url}/run").put("ledger/1", b"")

Threads that already exist stay outside the namespace, so run Orbax on the bucket only in a subprocess.
So too whatever looks for credentials: google.auth reads NO_GCE_CHECK only when it is imported.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys
import tempfile

from tests.support.emulator import Emulator
from tests.support.proxy import Proxy

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


class NoNamespace(Exception):
    pass


@contextlib.contextmanager
def loopback_only():
    """Gives the calling thread, and the threads and processes that it starts, a network of loopback alone."""
    if sys.platform != "linux":
        raise NoNamespace("network namespaces need Linux")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net", "rb") as outside:
        # The first call changes nothing; it shows that there is a way back.
        if libc.setns(outside.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNET):
            cause = os.strerror(ctypes.get_errno())
            raise NoNamespace(f"cannot make a network namespace ({cause}); run under `unshare -rn`")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            if libc.setns(outside.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot leave the network namespace")


class Bucket:
    """A context manager, to be entered and left by one thread. It does not change `os.environ`."""

    def __init__(self, folder, name="bucket"):
        self.name, self.url, self._folder = name, f"gs://{name}", folder

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._stack.enter_context(loopback_only())
            os.makedirs(self._folder, exist_ok=True)
            self._empty = self._stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder))
            self._emulator = Emulator(self.name)
            self.proxy = self.another_proxy()
            self.environment = self.proxy.environment
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def another_proxy(self):
        """A further link to the same objects, with its own environment, shape, faults and counts."""
        return self._stack.enter_context(Proxy(self._emulator, self._empty))
