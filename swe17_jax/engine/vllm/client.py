"""One server's HTTP API. launch/README.md lists what is assumed of it."""

import asyncio
import os
from typing import Any, TypeVar

import aiohttp
import msgspec

from swe17_jax.engine.config import KEY_VARIABLE
from swe17_jax.errors import Error, require

T = TypeVar("T")

GENERATE = "/inference/v1/generate"

_CONNECT_S = 10
_NEEDS = {
    GENERATE: "start it with --enable-scale-out",
    "/v1/models": "is it vLLM?",
    "/tokenize": "is it vLLM?",
}


class Unavailable(Error):
    """A failure that may pass."""

    def __init__(self, message: str, after_s: float = 0.0) -> None:
        super().__init__(message)
        self.after_s = after_s  # how long the server asked to be left alone


class Refused(Error):
    """The server is set up in a way that cannot work."""


class Client:
    """Calls one vLLM server. Raises Unavailable if another try may work, and Refused if none can."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self.address = address
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        require(self._key.isascii() and self._key.isprintable(), f"{KEY_VARIABLE} is not one line of ASCII")
        self._timeout = aiohttp.ClientTimeout(timeout_s, sock_connect=_CONNECT_S)

    def refusal(self, cause: str) -> Refused:
        """An error that names this server."""
        return Refused(f"the server at {self.address} {cause}")

    async def call(self, path: str, body: object = None, kind: Any = Any, method: str = "POST") -> Any:
        """Sends JSON and returns the reply as `kind`. No connection is reused: a restart would kill it."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            async with aiohttp.request(
                method,
                self.address + path,
                json=body,
                headers=headers,
                timeout=self._timeout,
                allow_redirects=False,
            ) as response:
                status = response.status
                data = await response.read()
                after = response.headers.get("Retry-After", "")
        except (aiohttp.ClientError, TimeoutError) as error:
            # An error's own text may quote the request.
            raise Unavailable(f"{self.address} gave no answer to {path} ({type(error).__name__})") from None
        if status == 200:
            try:
                return await asyncio.to_thread(msgspec.json.decode, data or b"null", type=kind)
            except msgspec.DecodeError as error:
                raise self.refusal(
                    f"answered {path} in a form that swe17 does not know: {self._safe(str(error))}"
                ) from None
        said = f"answered {path} with {status}: {self._safe(data.decode(errors='replace'))}"
        if status in (408, 425, 429) or status >= 500:
            raise Unavailable(f"{self.address} {said}", float(after) if after.isdecimal() else 0.0)
        if status in (401, 403):
            said += f"; set {KEY_VARIABLE} to its --api-key"
        elif status == 404:
            said += f"; {_NEEDS.get(path, 'start it with VLLM_SERVER_DEV_MODE=1 in its environment')}"
        raise self.refusal(said)

    def _safe(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    async def reload(self, folder: str, label: str) -> None:
        """Has the server load the weights in `folder`, and call them `label`.

        Requests in flight wait, and go on from keys and values that are computed anew. If a step fails the
        server stays paused, since its weights may be anything.
        """
        await self.call("/pause?mode=keep&clear_cache=false")
        await self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        reset = await self.call(
            "/reset_prefix_cache?reset_running_requests=true&reset_external=true", kind=dict
        )
        if not reset.get("success"):
            raise Unavailable(f"{self.address} could not reset its prefix cache")
        await self.call("/update_weight_version", {"new_version": label})
        await self.call("/resume")
