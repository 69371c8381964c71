"""64 clients against `swe17 serve` while its run publishes new weights, beside the bare engine.

python -m tests.long.serve_load experiments/results/serve_load.json [SECONDS]

The clients are openai's and anthropic's, half of each streaming. Each asks SmolLM2-135M to repair one of the
default preset's functions, in up to 48 tokens, over and over. Every 30 s a version that differs in 1% of its
weights is published. The bare engine gets the same prompts and updates in this process, with no HTTP and no
text, for half the time before the server and half after. The first 20 s of each part are not counted.
"""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import jax
import jax.numpy as jnp
import numpy as np
import openai
from flax.traverse_util import flatten_dict

from swe17_jax.agent.one_turn import one_turn_prompt
from swe17_jax.caches import keep_compiled_programs
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.model.hf import hub
from swe17_jax.presets import PRESETS
from swe17_jax.progress import say
from swe17_jax.records import Request
from swe17_jax.run import preset
from swe17_jax.run.create import create_or_resume
from swe17_jax.serve.following import RunFollower
from swe17_jax.store.backends import open_store
from swe17_jax.sync.publisher import Publisher
from swe17_jax.tokenizer.text import Tokenizer
from tests.support.commands import start
from tests.support.groups import one_device

CLIENTS, MAX_TOKENS, CONTEXT, UPDATE_S, WARM_UP_S = 64, 48, 512, 30, 20


class Site:
    def __init__(self, folder):
        self.config = preset(run_dir=folder)
        self.store = open_store(folder)
        self.run, params = create_or_resume(self.store, self.config, PRESETS["default"])
        self.params = jax.tree.map(lambda x: np.array(x, jnp.bfloat16), flatten_dict(params(), sep="/"))
        self.publisher, self.step = Publisher(self.store, 0, self.config.sync), 0
        self.publisher.publish(0, self.params)

    def publish(self):
        self.step += 1
        for array in jax.tree.leaves(self.params):
            array.reshape(-1).view(np.uint16)[self.step % 100 :: 100] ^= 1
        self.publisher.publish(self.step, jax.tree.map(np.copy, self.params))

    async def load(self, ask, seconds, sample=lambda: None):
        """`ask` returns the number of tokens in a reply. Each is spread evenly over its request's time."""
        tasks, replies, failures = itertools.cycle(self.run.tasks), [], []
        first = time.monotonic() + WARM_UP_S
        last = first + seconds

        async def client(number):
            while (began := time.monotonic()) < last:
                messages = [{"role": "user", "content": one_turn_prompt(next(tasks)).request}]
                try:
                    tokens = await ask(number, messages)
                except Exception as error:
                    failures.append(repr(error))
                else:
                    replies.append((began, time.monotonic(), tokens))

        async def updates():
            while time.monotonic() + UPDATE_S < last:
                await asyncio.gather(asyncio.sleep(UPDATE_S), asyncio.to_thread(self.publish))
                sample()

        await asyncio.gather(updates(), *map(client, range(CLIENTS)))
        began, ended, tokens = np.transpose(replies)
        share = np.clip(np.minimum(ended, last) - np.maximum(began, first), 0, None) / (ended - began)
        found = {
            "tokens_per_s": round(tokens @ share / seconds, 1),
            "replies": len(replies),
            "lost": failures,
        }
        say(str(found))
        return found

    async def bare(self, seconds):
        tokenizer, seeds, model = Tokenizer(self.run.files), itertools.count(), hub.config_of(self.run.files)
        engine = JaxEngine(
            EngineConfig(CLIENTS), model, self.config.sampling, CONTEXT, "float32", one_device()
        )
        await (follower := RunFollower(self.store, engine, 0.03)).begin()
        following = asyncio.create_task(follower.follow())

        async def ask(number, messages):
            request = Request(tuple(tokenizer.prompt(messages)), MAX_TOKENS, tokenizer.stop_ids, next(seeds))
            return len((await engine.generate(request)).tokens)

        found = await self.load(ask, seconds)
        following.cancel()
        return found

    async def served(self, seconds):
        process = start("serve", f"--run_dir={self.config.run_dir}", "--port=0", f"--agent.context={CONTEXT}")
        url, memory, versions = process.stdout.readline().strip(), [], set()
        gpt = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        claude = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0)

        async def ask(number, messages):
            options = {"model": "m", "messages": messages, "max_tokens": MAX_TOKENS}
            if number % 4 == 0:
                reply = await gpt.chat.completions.create(**options)
                versions.add(reply.system_fingerprint)
                return reply.usage.completion_tokens
            if number % 4 == 1:
                options |= {"stream": True, "stream_options": {"include_usage": True}}
                return [c async for c in await gpt.chat.completions.create(**options)][
                    -1
                ].usage.completion_tokens
            if number % 4 == 2:
                return (await claude.messages.create(**options)).usage.output_tokens
            async with claude.messages.stream(**options) as stream:
                return (await stream.get_final_message()).usage.output_tokens

        def sample():
            memory.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 >> 20)

        try:
            return await self.load(ask, seconds, sample) | {"resident_mb": memory, "versions": len(versions)}
        finally:
            process.kill()


def main(out, seconds="300"):
    keep_compiled_programs()
    with tempfile.TemporaryDirectory() as folder:
        site, seconds = Site(folder), float(seconds)
        parts = {
            "before": site.bare(seconds / 2),
            "served": site.served(seconds),
            "after": site.bare(seconds / 2),
        }
        result = {name: asyncio.run(part) for name, part in parts.items()}
    before, served, after = (part["tokens_per_s"] for part in result.values())
    result["ratio"] = round(2 * served / (before + after), 3)
    Path(out).write_text(json.dumps(result, indent=1) + "\n")
    print(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
