"""Keeps a server's engine at the latest version of a run."""

import asyncio
import secrets

from swe17_jax.errors import Error
from swe17_jax.progress import say_once
from swe17_jax.protocols import Engine, Store
from swe17_jax.sync.follower import Follower

_RETRY_S = 5.0


class RunFollower:
    """Takes up each version as a rollout host does, while requests go on."""

    def __init__(self, store: Store, engine: Engine, poll_s: float) -> None:
        self._follower, self._poll_s = Follower(store, engine, f"serve-{secrets.token_hex(4)}"), poll_s

    async def begin(self) -> None:
        """Returns once the engine has weights."""
        await self._keep_up()
        while not self._follower.held:
            say_once("Waiting for the run to publish its weights")
            await asyncio.sleep(self._poll_s)
            await self._keep_up()

    async def follow(self) -> None:
        """Goes on for ever, since a finished run may be extended. Trouble with the store stops no request."""
        while True:
            await asyncio.sleep(self._poll_s)
            try:
                await self._keep_up()
            except (Error, OSError) as error:
                say_once(f"Still serving the last version, since a newer one cannot be read: {error}")
                await asyncio.sleep(_RETRY_S)

    async def _keep_up(self) -> None:
        follower = self._follower
        latest = await asyncio.to_thread(follower.history.refresh)
        if latest and latest != follower.held and await follower.move_to(latest.version):
            say_once(f"Serving version {latest.version}, of step {latest.step}")
