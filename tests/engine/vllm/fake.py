"""A stand-in for vLLM. It fills in replies that were recorded from the real one, and fails on request."""

import asyncio
import base64
import copy
import io
import json
import threading
from pathlib import Path

import jax
import numpy as np
from aiohttp import web

from swe17_jax.model import load_model
from swe17_jax.model.hf.hub import read_files
from swe17_jax.model.transformer import Transformer, to_logits
from swe17_jax.tokenizer.text import Tokenizer
from tests.recipe import reference

REPLIES = Path(__file__).with_name("replies.json")
GENERATE = "/inference/v1/generate"
_DEVELOPMENT = ("/pause", "/resume", "/collective_rpc", "/reset_prefix_cache", "/update_weight_version")


def recorded(name):
    return copy.deepcopy(json.loads(REPLIES.read_text())[name])


def _answer(name, **changes):
    reply = recorded(name)
    return web.json_response(reply["body"] | changes, status=reply["status"])


def _forward(config, params, tokens):
    output = Transformer(config).run(params, tokens[None], np.arange(len(tokens))[None])
    return to_logits(params, output.hidden[0]), output.routing[0]


_forward = jax.jit(_forward, static_argnums=0)


class Fake:
    """Each request to generate uses up one of `faults`: a status, "hang", "cut", "abort" or an edit."""

    def __init__(self, address, folder, **flags):
        self.address, self.folder, self.faults, self.calls = address, folder, [], []
        self.flags = {"max_logprobs": 64, "max_model_len": 4096, "processed": True, "absent": ()} | flags

    def __enter__(self):
        self._model, self._label = load_model(self.folder), "default"
        self._tokenizer = self.flags.get("tokenizer") or Tokenizer(read_files(self.folder))
        self._prefixes = {}  # a prompt that is cached goes on with the weights that it was computed with
        self._loop, self._running = asyncio.new_event_loop(), asyncio.Event()
        self._running.set()
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

        async def listen():
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", int(self.address.rpartition(":")[2])).start()

        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()
        return self

    def __exit__(self, *_):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    kill, restart = __exit__, __enter__

    async def _handle(self, http):
        path, key = http.path, self.flags.get("key")
        body = await http.json() if http.can_read_body else {}
        self.calls.append((path, body))
        if (
            key
            and path.startswith(("/v1", "/inference"))
            and http.headers.get("Authorization") != f"Bearer {key}"
        ):
            return _answer("unauthorized")
        if path in self.flags["absent"]:
            return _answer("absent")
        if path == GENERATE:
            return await self._faulty(http, body)
        if path == "/v1/models":
            return _answer(
                path,
                data=[recorded(path)["body"]["data"][0] | {"max_model_len": self.flags["max_model_len"]}],
            )
        if path == "/tokenize":
            return _answer(path, tokens=self._tokenizer.encode(body["prompt"]))
        if path == "/collective_rpc":
            assert body["method"] == "reload_weights" and not self._running.is_set()
            self._model = load_model(body["kwargs"]["weights_path"])
        elif path == "/reset_prefix_cache":
            self._prefixes.clear()
        elif path == "/update_weight_version":
            self._label = body["new_version"]
        elif path in ("/pause", "/resume"):
            (self._running.set if path == "/resume" else self._running.clear)()
        return _answer(path if path in _DEVELOPMENT else "absent")

    async def _faulty(self, http, body):
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return web.Response(
                status=fault, text=f"no: {http.headers.get('Authorization')}", headers={"Retry-After": "1"}
            )
        if fault == "cut":
            http.transport.close()
        if fault in ("hang", "cut"):
            await asyncio.Event().wait()
        if (body["sampling_params"]["logprobs"] or 0) > self.flags["max_logprobs"]:
            return _answer("too many logprobs")
        reply = await self._generate(
            body["token_ids"], body["sampling_params"] | self.flags.get("forced", {})
        )
        if fault == "abort":
            reply["choices"][0]["finish_reason"] = "abort"
        elif fault:
            fault(reply["choices"][0])
        return web.json_response(reply)

    async def _generate(self, prompt, asked):
        reply, rng, row = recorded(GENERATE)["body"], np.random.default_rng(asked["seed"]), list(prompt)
        choice, content, sets, spans = reply["choices"][0], [], [], []
        while len(content) < asked["max_tokens"] and not (content and row[-1] in asked["stop_token_ids"]):
            await asyncio.sleep(0)
            await self._running.wait()
            model = self._prefixes.setdefault(tuple(prompt), self._model)
            logits, routing = map(
                np.asarray, _forward(model.config, model.params, np.int32(row + [0] * (-len(row) % 128)))
            )
            raw = np.float64(logits[len(row) - 1])
            shaped = self._shape(raw, row, asked)
            token = int(rng.choice(len(shaped), p=np.exp(shaped)))
            shown = np.maximum(shaped if self.flags["processed"] else reference.log_softmax(raw), -9999.0)
            ranked = list(dict.fromkeys([token, *np.argsort(-shown).tolist()]))[: max(asked["logprobs"], 1)]
            entries = [{"token_id": t, "logprob": shown[t], "rank": 1} for t in ranked]
            content.append(entries[0] | {"top_logprobs": entries})
            sets.append(np.flatnonzero(shaped > -np.inf).tolist())
            spans += (
                []
                if spans and spans[-1]["version"] == self._label
                else [{"version": self._label, "start": len(row) - len(prompt)}]
            )
            spans[-1]["end"] = len(content)
            row.append(token)
        choice |= {
            "token_ids": row[len(prompt) :],
            "logprobs": {"content": content},
            "weight_versions": spans,
        }
        choice["sampling_mask"] = sets if self.flags.get("masks") else None
        if self.flags.get("routing"):
            dense = np.zeros((len(row) - 1, model.config.layers - routing.shape[1], routing.shape[2]))
            np.save(
                file := io.BytesIO(), np.uint8(np.concatenate([dense, routing[: len(row) - 1, :, ::-1]], 1))
            )
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        scores = reference.log_softmax(np.float64(logits[: len(prompt)]))
        own = [{str(token): {"logprob": scores[i, token]}} for i, token in enumerate(prompt[1:])]
        return reply | {"prompt_logprobs": [None, *own] if "prompt_logprobs" in asked else None}

    @staticmethod
    def _shape(logits, seen, asked):
        logits = logits.copy()
        logits[seen] *= np.where(
            logits[seen] > 0, 1 / asked["repetition_penalty"], asked["repetition_penalty"]
        )
        logits /= asked["temperature"]
        order = np.argsort(-logits)
        logits[order[asked["top_k"] or len(order) :]] = -np.inf
        if asked["top_p"] < 1:
            logits[
                order[np.searchsorted(np.cumsum(reference.softmax(logits)[order]), asked["top_p"]) + 1 :]
            ] = -np.inf
        return reference.log_softmax(logits)
