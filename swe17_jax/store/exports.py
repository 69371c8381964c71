"""How a rollout host asks `swe17 export --follow`, which runs beside a vLLM server, for a version.

The host writes a wish. The exporter writes that version to a folder, and answers with a grant. The folder
changes only on a new wish, and a host makes none while a server reads it. So a reload gets exactly the
version that was asked for, which for an evaluation is not the latest.
"""

import dataclasses
import socket
import urllib.parse
from collections.abc import Sequence

from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout


@dataclasses.dataclass(frozen=True)
class Wish:
    """A host's request for one version of the weights."""

    version: int
    ticket: str  # new each time, so that an old grant is never taken for its answer


@dataclasses.dataclass(frozen=True)
class _Grant:
    ticket: str
    folder: str


def _key(server: str, kind: str) -> str:
    if urllib.parse.urlsplit(server).hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0"):
        server += socket.gethostname()  # every machine of a run may have one there
    return f"{layout.EXPORT_STATUS}/{documents.content_hash(server.encode())}-{kind}"


def make_wish(store: Store, servers: Sequence[str], wish: Wish) -> None:
    """Asks the exporter of each server for a version."""
    for server in servers:
        store.put(_key(server, "wish"), documents.encode(wish))


def read_wish(store: Store, server: str) -> Wish | None:
    """The latest request to this server's exporter, if there is one."""
    return documents.read_or_skip(store, _key(server, "wish"), Wish)


def grant(store: Store, servers: Sequence[str], wish: Wish, folder: str) -> None:
    """Tells the host that the folder now holds the version that it asked for."""
    for server in servers:
        store.put(_key(server, "grant"), documents.encode(_Grant(wish.ticket, folder)))


def granted(store: Store, server: str, wish: Wish) -> str | None:
    """The folder that holds the version asked for, or None until the exporter has written it."""
    found = documents.read_or_skip(store, _key(server, "grant"), _Grant)
    return found.folder if found and found.ticket == wish.ticket else None
