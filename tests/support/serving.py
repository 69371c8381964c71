"""A server in a thread of this process, on loopback."""

import asyncio
import contextlib
import threading

from aiohttp import web

from swe17_jax.agent.api.app import make_runner
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.serve.responder import ChatConfig, StatelessResponder
from swe17_jax.serve.server import listen


class Server:
    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self.url = ""

    def call(self, coroutine):
        """The limit only turns a hang into a failure."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(300)


@contextlib.contextmanager
def serving(sampler, tokenizer, key="", context=4096, sampling=None, **chat):
    responder = StatelessResponder(
        sampler, tokenizer, ChatConfig(context, **chat), sampling or SamplingConfig()
    )
    server, runner = Server(), make_runner(responder, "the/model", key, shutdown_s=0.1)
    thread = threading.Thread(target=server.loop.run_forever, daemon=True)
    thread.start()
    with listen("127.0.0.1", 0, key) as listener:
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.call(runner.setup())
        server.call(web.SockSite(runner, listener).start())
        try:
            yield server
        finally:
            server.call(runner.cleanup())
            server.loop.call_soon_threadsafe(server.loop.stop)
            thread.join()
