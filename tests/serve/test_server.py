"""The server on the real engine, and the command."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import signal
import subprocess
import threading
import time

import jax
import numpy as np
import openai
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.model.hf.hub import Model
from swe17_jax.model.lora import FROZEN, is_adapter
from swe17_jax.presets import PRESETS
from swe17_jax.recipe.sampling import SamplingConfig, draw, draw_each
from swe17_jax.run import preset
from swe17_jax.run.create import create_or_resume
from swe17_jax.store.backends import open_store
from swe17_jax.sync.base import write_base
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from swe17_jax.tasks.files import dump_tasks
from tests.agent.scripted import TASK, TOKENIZER
from tests.support.checkpoints import byte_tokenizer_files, tiny_model, write_tiny_model
from tests.support.commands import call, start
from tests.support.serving import serving

MODEL = tiny_model(vocab_size=TOKENIZER.size)
HELLO = [{"role": "user", "content": "Hello, and tell me something that fills more than a page."}]
PROMPT = tuple(TOKENIZER.prompt(HELLO))


async def start_engine():
    config, mesh = EngineConfig(4, steps_per_call=2), make_mesh(jax.devices()[:2], data=2)
    engine = JaxEngine(config, MODEL.config, SamplingConfig(), 1024, "float32", mesh, serving=True)
    await engine.update(flatten_dict(MODEL.params, sep="/"), 0)
    return engine


def likeliest(model, count):
    """By whole forward passes, with no engine."""
    tokens = np.zeros((1, len(PROMPT) + count), np.int32)
    tokens[0, : len(PROMPT)] = PROMPT
    for at in range(len(PROMPT), tokens.shape[1]):
        tokens[0, at] = np.argmax(model.logits(tokens)[0, at - 1])
    assert TOKENIZER.stop_ids.isdisjoint(tokens[0, len(PROMPT) :].tolist())
    return TOKENIZER.decode(tokens[0, len(PROMPT) :])


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_row_is_drawn_as_an_engine_with_its_settings_would():
    keys, logits = jax.random.split(jax.random.key(0), 60), np.random.default_rng(0).normal(size=(60, 99))
    temperatures, top_ps = np.repeat([[0.5, 1.0, 2.0], [0.6, 0.95, 1.0]], 20, 1)
    found = jax.jit(draw_each, static_argnums=4)(keys, logits, temperatures, top_ps, 8).token
    for first in (0, 20, 40):
        own = functools.partial(draw, config=SamplingConfig(top_ps[first], temperatures[first], 8))
        assert np.array_equal(found[first:][:20], jax.jit(jax.vmap(own))(keys, logits).token[first:][:20])


@pytest.fixture(scope="module")
def site():
    class Late:
        """The engine is made on the server's own loop."""

        async def generate(self, request):
            return await engine.generate(dataclasses.replace(request, stop_ids=frozenset()))

    with serving(Late(), TOKENIZER, context=1024) as server:
        engine = server.call(start_engine())
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            yield engine, server, client


def text(client, **options):
    return client.chat.completions.create(model="m", messages=HELLO, **options).choices[0].message.content


def test_temperature_seed_and_stop(site):
    client = site[2]
    greedy = likeliest(MODEL, 12)
    assert text(client, temperature=0, max_tokens=12) == greedy
    first, again, other = (text(client, seed=seed, max_tokens=8) for seed in (-1, -1, 2))
    assert first == again != other
    assert text(client, top_p=0.01, temperature=0.2, max_tokens=12) == greedy
    stop = next(character for character in greedy[2:] if character.isascii() and character not in greedy[:2])
    assert text(client, temperature=0, stop=stop) == greedy.partition(stop)[0]


def test_an_idle_server_remembers_prefixes(site, monkeypatch):
    engine, _, client = site
    text(client, max_tokens=1)
    fed, run = [], engine._decoder.run
    monkeypatch.setattr(engine._decoder, "run", lambda parts: fed.extend(parts[0].runs) or run(parts))
    text(client, max_tokens=1)
    assert sum(len(each.tokens) for each in fed) == 1


@pytest.mark.parametrize("streamed", [True, False])
def test_a_client_that_leaves_frees_its_pages(site, streamed, monkeypatch):
    engine, server, client = site
    scheduler, run, allowed = engine._shards.schedulers[0], engine._decoder.run, threading.Semaphore(4)
    monkeypatch.setattr(engine._decoder, "run", lambda parts: allowed.acquire(timeout=120) and run(parts))
    options = {"model": "m", "messages": HELLO, "temperature": 0, "stream": streamed}

    async def ask_and_leave():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as own:
            asking = asyncio.ensure_future(own.chat.completions.create(**options))
            await asyncio.to_thread(until, lambda: scheduler._pool.available < engine.sizes.pages)
            await anext(await asking) if streamed else asking.cancel()

    asyncio.run(ask_and_leave())
    until(lambda: all(result.cancelled() for result in list(engine._results.values())))
    allowed.release()  # the pass that was under way, which is far from enough to finish
    allowed.release(4)
    until(lambda: not engine._results)
    server.call(asyncio.sleep(0))
    assert not scheduler.jobs and scheduler._pool.available == engine.sizes.pages


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model=m", "--host=0.0.0.0"], "SWE17_API_KEY"),
        (["--model=m", "--host="], "SWE17_API_KEY"),
        (["--model=m", "--port=70000"], "--port"),
        (["--model=m", "--version=best"], "--run_dir"),
        ([], "either --model or --run_dir"),
    ],
)
def test_refusals_come_before_any_model_is_read(capsys, monkeypatch, flags, cause):
    monkeypatch.delenv("SWE17_API_KEY", raising=False)
    status, _, err = call(capsys, "serve", *flags)
    assert status == 1 and cause in err


@pytest.mark.slow
def test_it_follows_a_run_and_drops_no_request(tmp_path, laptop):
    """With LoRA, so it needs the base as well as each version."""
    write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=TOKENIZER.size)
    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks([TASK]))
    paths = {name: tmp_path / "tasks.jsonl" for name in ("tasks", "eval_tasks")}
    config = preset(run_dir=tmp_path / "run", model=tmp_path / "model", **paths | {"lora.rank": 2})
    store = open_store(config.run_dir)
    create_or_resume(store, config, PRESETS["default"])
    models = [tiny_model(10 + step, rank=2, vocab_size=TOKENIZER.size) for step in range(4)]
    weights = [flatten_dict(jax.tree.map(lambda x: x.astype(FROZEN), m.params), sep="/") for m in models]
    adapters = [{name: x for name, x in each.items() if is_adapter(name)} for each in weights]
    write_base(store, 0, {name: x for name, x in weights[0].items() if not is_adapter(name)})
    publisher = Publisher(store, 0, SyncConfig())
    publisher.publish(0, adapters[0])

    flags = [f"--run_dir={config.run_dir}", "--port=0", "--engine.slots=4", "--agent.context=128"]
    process = start("serve", *flags, environment={"SWE17_API_KEY": "secret"}, stderr=subprocess.PIPE)
    try:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), process.stderr.read()
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)
        seen = set()

        def keep_asking():
            while "version-3" not in seen:
                seen.add(client.chat.completions.create(model="m", messages=HELLO).system_fingerprint)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            clients = [pool.submit(keep_asking) for _ in range(4)]
            for step in range(1, 4):
                until(lambda: f"version-{step - 1}" in seen or any(each.done() for each in clients))  # noqa: B023
                publisher.publish(step, adapters[step])
            for each in clients:
                each.result(120)
        assert seen == {f"version-{n}" for n in range(4)}

        params = unflatten_dict({n: np.float32(x) for n, x in (weights[0] | adapters[3]).items()}, sep="/")
        assert text(client, temperature=0, max_tokens=8) == likeliest(Model(models[0].config, params), 8)

        chunks = client.chat.completions.create(model="m", messages=HELLO, stream=True)
        process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].choices[0].finish_reason and process.wait(120) == 130
    finally:
        process.kill()
        process.communicate()
