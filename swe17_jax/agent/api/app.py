"""The HTTP side of both APIs: routes, keys, errors and streaming."""

import asyncio
import contextlib
import hmac
import ipaddress
import urllib.parse
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Protocol

import msgspec
from aiohttp import web

from swe17_jax.agent.api import anthropic, openai
from swe17_jax.agent.api.query import Query, Refusal
from swe17_jax.agent.api.reply import Reply
from swe17_jax.errors import InputError
from swe17_jax.progress import say_once

MAX_REQUEST_MB = 32
_QUIET_S = 15.0  # a client that hears nothing for long gives up, and asks again


class Responder(Protocol):
    """What answers the requests. Its methods raise InputError for one that they refuse."""

    async def answer(self, query: Query, show: Callable[[Reply], None]) -> Reply:
        """Samples a reply. It may `show` the reply whenever that grows. A client that leaves cancels it."""

    async def count(self, query: Query) -> int:
        """The number of tokens in the query's prompt."""


def is_loopback(host: str) -> bool:
    """Whether this name or address is one that only this machine can reach."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def make_runner(responder: Responder, model: str, key: str, shutdown_s: float) -> web.AppRunner:
    """A server that has no port yet. With no `key`, it answers only this machine's own programs."""

    @web.middleware
    async def guard(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            _admit(request, key)
            return await handler(request)
        except ConnectionError:  # the client has left
            raise
        except Exception as error:
            refusal = _as_refusal(error, request)
            return web.json_response(_api_of(request).error(refusal), status=refusal.status)

    async def complete(request: web.Request) -> web.StreamResponse:
        return await _Exchange(request, await _read(request)).run(responder)

    async def count(request: web.Request) -> web.StreamResponse:
        return web.json_response({"input_tokens": await responder.count(await _read(request))})

    async def models(request: web.Request) -> web.StreamResponse:
        listing = _api_of(request).models(request.match_info.get("name", model))
        return web.json_response(listing["data"][0] if request.match_info else listing)

    app = web.Application(middlewares=[guard], client_max_size=MAX_REQUEST_MB << 20)
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_post("/v1/messages", complete)
    app.router.add_post("/v1/messages/count_tokens", count)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/v1/models/{name:.+}", models)
    return web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=shutdown_s)


def _api_of(request: web.Request) -> ModuleType:
    if request.path.startswith("/v1/chat/"):
        return openai
    return (
        anthropic
        if request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        else openai
    )


def _admit(request: web.Request, key: str) -> None:
    headers = request.headers
    if key:
        offered = headers.get("x-api-key", ""), headers.get("Authorization", "").removeprefix("Bearer ")
        if not any(hmac.compare_digest(each.encode(errors="replace"), key.encode()) for each in offered):
            raise Refusal("the API key is missing or wrong", 401)
        return
    # Any web page can make a browser send requests to loopback, if need be under a name of its own.
    for url in (f"//{request.host}", headers.get("Origin", "//localhost")):
        with contextlib.suppress(ValueError):
            if is_loopback(urllib.parse.urlsplit(url).hostname or ""):
                continue
        raise Refusal(
            f"without an API key, only requests to and from loopback are served, not {url:.80}", 403
        )


async def _read(request: web.Request) -> Query:
    if (request.content_length or 0) > request.client_max_size:
        raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
    try:
        return _api_of(request).read(await request.read())
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InputError(f"the request cannot be read: {error}") from None


def _as_refusal(error: Exception, request: web.Request) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(str(error).encode(errors="replace").decode())
    if isinstance(error, RecursionError):
        return Refusal("the request is nested too deeply")
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return Refusal(f"a request may have at most {MAX_REQUEST_MB} MB", error.status)
    if isinstance(error, web.HTTPException):
        served = "POST /v1/chat/completions, POST /v1/messages and GET /v1/models"
        return Refusal(
            f"{request.method} {request.path!r:.80}: {error.reason}. There are {served}", error.status
        )
    say_once(f"A request has failed: {error!r}")
    return Refusal(f"the server has failed: {error!r}", 500)


class _Exchange:
    """One request for a reply. The status is sent as late as possible, so that an error can have its own."""

    def __init__(self, request: web.Request, query: Query) -> None:
        self._request, self._query, self._api = request, query, _api_of(request)
        kind = "text/event-stream" if query.stream else "application/json"
        self._response = web.StreamResponse(headers={"Content-Type": kind, "Cache-Control": "no-cache"})
        self._changed = asyncio.Event()
        self._reply: Reply | None = None
        self._stream: openai.Stream | anthropic.Stream | None = None
        self._sent = 0, 0  # characters of reasoning, and of content
        self._written = asyncio.get_running_loop().time()

    async def run(self, responder: Responder) -> web.StreamResponse:
        answering = asyncio.ensure_future(responder.answer(self._query, self._show))
        answering.add_done_callback(lambda _: self._changed.set())
        try:
            await self._until_done(answering)
            reply = answering.result()
            if self._query.stream:
                message = reply.message
                stream = await self._send_text(
                    reply, message.get("reasoning_content", ""), message["content"]
                )
                await self._write(b"".join(stream.end()))
            else:
                await self._write(msgspec.json.encode(self._api.whole(self._query, reply)))
        except ConnectionError:
            pass  # the client has left
        except Exception as error:
            if not self._response.prepared:
                raise
            await self._fail(_as_refusal(error, self._request))
        finally:
            answering.cancel()
        return self._response

    def _show(self, reply: Reply) -> None:
        if self._query.stream:
            self._reply = reply
            self._changed.set()

    async def _until_done(self, answering: asyncio.Future[Reply]) -> None:
        """A slow client is sent fewer and larger pieces, so nothing queues up for it."""
        while not answering.done():
            try:
                async with asyncio.timeout_at(self._written + _QUIET_S):
                    await self._changed.wait()
            except TimeoutError:
                await self._write(b": waiting\n\n" if self._query.stream else b" ")
            self._changed.clear()
            if self._reply and not answering.done():
                await self._send_text(self._reply, *self._reply.settled())

    async def _send_text(
        self, reply: Reply, reasoning: str, content: str
    ) -> openai.Stream | anthropic.Stream:
        """Sends the part of each text that has not been sent yet."""
        events: list[bytes] = []
        if self._stream is None:
            self._stream = self._api.Stream(self._query, reply)
            events += self._stream.start()
        new = reasoning[self._sent[0] :], content[self._sent[1] :]
        self._sent = self._sent[0] + len(new[0]), self._sent[1] + len(new[1])
        await self._write(b"".join([*events, *self._stream.add(*new)]))
        return self._stream

    async def _fail(self, refusal: Refusal) -> None:
        if self._query.stream:
            await self._write(self._api.error_event(refusal))
        elif self._request.transport:  # it has been told 200, and must not take an error for a reply
            self._request.transport.abort()

    async def _write(self, data: bytes) -> None:
        if data:
            await self._response.prepare(self._request)
            await self._response.write(data)
            self._written = asyncio.get_running_loop().time()
