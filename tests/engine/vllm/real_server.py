"""Against a real vLLM server, on loopback. `make test-vllm` runs this, and RECORD=1 rewrites replies.json."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import requests
from flax.traverse_util import unflatten_dict

from swe17_jax.engine.vllm import wire
from swe17_jax.errors import Error
from swe17_jax.model.hf.hub import Model
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.store import layout, ledger
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync.subscriber import Subscriber
from tests.engine.contract import Contract, errors, request
from tests.engine.test_jax_engine import run
from tests.engine.vllm.fake import GENERATE, REPLIES
from tests.engine.vllm.site import SAMPLING, Site
from tests.support.cluster import Cluster

PYTHON = Path(__file__).parents[3] / ".bench/vllm/bin/python"
KEY = "sk-for-this-test"
FLAGS = ("--enable-scale-out", "--logprobs-mode=processed_logprobs", "--max-logprobs=64")


class Server:
    def __init__(self, address, folder, flags=FLAGS):
        self._address, self._folder, self._flags = address, folder, flags

    def __enter__(self):
        command = [
            PYTHON,
            "-m",
            "vllm.entrypoints.openai.api_server",
            f"--model={self._folder}",
            *self._flags,
        ]
        command += ["--host=127.0.0.1", f"--port={self._address.rpartition(':')[2]}", "--dtype=float32"]
        command += [
            "--enforce-eager",
            "--no-enable-chunked-prefill",  # the CPU build dies on splitting a prompt that has a seed
            "--max-model-len=256",
            "--block-size=32",
            f"--kv-cache-memory-bytes={1 << 27}",
        ]
        environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        environment |= {"HF_HUB_OFFLINE": "1", "VLLM_API_KEY": KEY, "GLOO_SOCKET_IFNAME": "lo"}
        log = self._folder.with_suffix(".log")
        with log.open("a") as file:
            self._process = subprocess.Popen(
                command, env=os.environ | environment, stdout=file, stderr=file, start_new_session=True
            )
        deadline = time.monotonic() + 600
        try:
            while not self._answers():
                assert self._process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.5)
        except BaseException:
            self.kill()
            raise
        return self

    def _answers(self):
        try:
            return requests.get(f"{self._address}/health", timeout=5).ok
        except requests.RequestException:
            return False

    def __exit__(self, *_):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with its engine's processes
        self._process.wait()

    kill, restart = __exit__, __enter__


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Site(tmp_path_factory.mktemp("site")) as made:
        patch.setenv("VLLM_API_KEY", KEY)
        yield made


def form(value):
    """Its keys and types, without its numbers."""
    if isinstance(value, dict):
        return {key: form(each) for key, each in value.items()}
    return [form(each) for each in value[:1]] if isinstance(value, list) else type(value).__name__


class TestServer(Contract):
    kind = "vllm"

    @pytest.fixture(autouse=True, scope="class")
    @staticmethod
    def server(site):
        with Server(site.addresses[0], site.served):
            yield

    def test_the_fakes_replies_have_the_real_ones_form(self, site):
        body = wire.body(request(0, 3, 2), SAMPLING, False, logprobs=2)
        calls = {
            "/v1/models": ("GET", "/v1/models", None),
            "/tokenize": ("POST", "/tokenize", {"prompt": "def"}),
            "/pause": ("POST", "/pause?mode=keep", None),
            "/collective_rpc": ("POST", "/collective_rpc", {"method": "reload_weights"}),
            "/reset_prefix_cache": ("POST", "/reset_prefix_cache", None),
            "/update_weight_version": ("POST", "/update_weight_version", {"new_version": "1"}),
            "/resume": ("POST", "/resume", None),
            GENERATE: ("POST", GENERATE, body),
            "too many logprobs": ("POST", GENERATE, wire.body(request(0), SAMPLING, False, logprobs=65)),
            "absent": ("POST", "/absent", None),
            "unauthorized": ("GET", "/v1/models", None),
        }
        replies = {}
        for name, (method, path, body) in calls.items():
            headers = {} if name == "unauthorized" else {"Authorization": f"Bearer {KEY}"}
            reply = requests.request(method, site.addresses[0] + path, json=body, headers=headers, timeout=60)
            replies[name] = {
                "status": reply.status_code,
                "body": json.loads(reply.text.replace(str(site.served), "model")),
            }
        if os.environ.get("RECORD"):
            REPLIES.write_text(json.dumps(replies, indent=1) + "\n")
        recorded = json.loads(REPLIES.read_text())
        assert form(replies) == form(recorded)
        assert [reply["status"] for reply in replies.values()] == [
            reply["status"] for reply in recorded.values()
        ]

    def test_other_weights_are_refused(self, site):
        async def scenario():
            await site.start("vllm", 1)
            await site.start("vllm", 2, follows=False)

        with pytest.raises(Error, match="other weights"):
            run(scenario())


def test_vllms_default_log_probabilities_are_refused(site):
    with Server(site.addresses[0], site.served, FLAGS[:1]), pytest.raises(Error, match="--logprobs-mode"):
        run(site.start("vllm"))


def test_a_run_trains_on_the_server_alone_and_loses_no_group_when_it_is_killed(site, tmp_path):
    store, steps = FolderStore(tmp_path / "run"), 6
    with Cluster(store, tmp_path / "logs") as cluster:
        plugin = site.start_trainer(cluster, f"--steps={steps}", "--lockstep", "--rollout.eval_every=3")
        site.follow(cluster, tmp_path / "served")
        with Server(site.addresses[0], tmp_path / "served") as server:
            host = cluster.start(
                "host", "rollout", plugin, "--engine=vllm", f"--engine.servers={site.addresses[0]}"
            )
            cluster.wait_for_step(2)
            server.kill()
            assert ledger.count_steps(store) < steps
            server.restart()
            cluster.finish()
        assert "leaving it alone" in host.log.read_text()
        rows = cluster.ask("report")
        assert cluster.ask("replay")[0]["matches"]
    print("mismatch_max by step:", [row["mismatch_max"] for row in rows[1:]])
    assert all(
        row["mismatch_max"] < 1e-3 and not row["staleness/mean"] + row["episode/errors"] for row in rows[1:]
    )
    assert [row["step"] for row in rows if "eval/pass@1" in row] == [0, 3, 6]

    entries, subscriber = list(ledger.read_ledger(store)), Subscriber(store)
    assert [key for entry in entries for key in entry.keys] == [
        layout.group(number // 2, layout.LOCKSTEP_HOST, number) for number in range(2 * steps)
    ]
    subscriber.history.refresh()
    for entry in entries[1:]:  # it was played with version step - 1, and the one before does not give it
        subscriber.advance(entry.step - 2)
        old = Model(
            site.config, unflatten_dict({k: np.float32(v) for k, v in subscriber.weights.items()}, sep="/")
        )
        segments = [e.segments[0] for group in ledger.load_groups(store, entry) for e in group.episodes]
        sampling = SamplingConfig()
        assert (
            max(errors(old, s.tokens[: s.positions[0]], s.samples, sampling).max() for s in segments) > 1e-2
        )
