"""Listens on a port, and serves until it is interrupted."""

import asyncio
import signal
import socket

from aiohttp import web

from swe17_jax.agent.api.app import Responder, is_loopback, make_runner
from swe17_jax.errors import InputError, require
from swe17_jax.progress import say
from swe17_jax.serve.following import RunFollower

KEY_VARIABLE = "SWE17_API_KEY"
_BACKLOG = 1024
_SHUTDOWN_S = 30.0


def listen(host: str, port: int, key: str) -> socket.socket:
    """Takes the port before the model is loaded, so that a refusal comes at once."""
    require(
        key or is_loopback(host),
        f"--host={host} can be reached from other machines, so it needs a key; set {KEY_VARIABLE}",
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(f"cannot listen on port {port} of {host}: {error.strerror}") from None


async def serve(
    listener: socket.socket, responder: Responder, model: str, key: str, follower: RunFollower | None
) -> None:
    """Prints its address. At Ctrl-C or SIGTERM, it finishes the replies under way and returns."""
    runner, loop, stop = (
        make_runner(responder, model, key, _SHUTDOWN_S),
        asyncio.get_running_loop(),
        asyncio.Event(),
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    host, port = listener.getsockname()[:2]
    print(f"http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    say(f"Serving {model}. OpenAI's clients take that address with /v1, and Anthropic's without")

    work = [asyncio.create_task(each) for each in (stop.wait(), *([follower.follow()] if follower else []))]
    try:
        done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.remove_signal_handler(number)
        say(f"Stopping, after up to {_SHUTDOWN_S:g} s for the replies under way")
        await runner.cleanup()
