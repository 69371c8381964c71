"""The tiny preset's model in Kimi's shape, and a run of it on two roles of two processes each."""

import json
import signal
import socket

from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.hf.hub import config_of
from swe17_jax.presets import tiny
from swe17_jax.store import layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.versions import History
from tests.support.checkpoints import KIMI
from tests.support.cluster import Cluster


def write_tiny_kimi(folder, seed=0, **changes):
    files = tiny.model_files()
    sizes = {"qk_nope_head_dim": 16, "v_head_dim": 16, "kv_lora_rank": 32, "moe_intermediate_size": 48}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | KIMI | sizes | changes).encode()
    write_model(folder, files, config_of(files), tiny.warm_start(files, seed, DeviceConfig()))


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


def start_pair(cluster, name, command, *flags):
    """Two processes of two devices each."""
    address = free_address()
    environment = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
    world = f"--world.coordinator={address}", "--world.processes=2", "--world.timeout_s=12"
    return [
        cluster.start(f"{name}{i}", command, *flags, *world, f"--world.process={i}", environment=environment)
        for i in range(2)
    ]


def run_on_two_pairs(folder, steps, strikes, *flags):
    """`strikes` maps steps to the signal that the trainer's second process then gets. Checks the outcome."""
    store = FolderStore(folder / "run")
    train = "--preset=tiny", f"--model={folder / 'model'}", f"--steps={steps}", "--rollout.eval_every=0"
    train += "--devices.expert_parallel=2", "--train.checkpoint_every=3", "--sync.snapshot_every=3", *flags
    play = "--devices.tensor_parallel=2", "--devices.data_parallel=2", "--engine.steps_per_call=2"
    with Cluster(store, folder / "logs", {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}) as cluster:
        start_pair(cluster, "host", "rollout", *play)
        start_pair(cluster, "trainer", "train", *train)
        for step, stop in strikes.items():
            cluster.wait_for_step(step)
            pair = [cluster.roles.pop(f"trainer{i}") for i in range(2)]
            pair[1].send_signal(stop)
            statuses = [cluster.wait_for_exit(process)[0] for process in pair]
            assert statuses == [130, 130] if stop == signal.SIGTERM else all(statuses)
            leader, _ = start_pair(cluster, "trainer", "train", *train)
            cluster.wait(lambda log=leader.log: "Resuming" in log.read_text(), "the trainer to resume")
            assert ("redoing" in leader.log.read_text()) == (stop == signal.SIGKILL)
        cluster.finish()

        history = History(store)
        latest = history.refresh()
        # One version a step: every restarted trainer arrived at the weights that had been published.
        assert [version.step for version in history] == list(range(steps + 1))
        assert json.loads(store.get(layout.ledger(1)))["settings"]["mesh"] == [1, 2, 2, 1]
        rows = cluster.ask("report")
        assert rows[1]["mismatch_max"] < 1e-3 and rows[1]["routing/mismatch_frac"] < 1e-3
        assert max(row["routing/mismatch_frac"] for row in rows[2:]) > 1e-3

        leader, other = start_pair(cluster, "replay", "replay", "--json")
        cluster.finish()
        replay = json.loads(leader.stdout.read())
        assert (replay["from_step"], replay["digest"], replay["matches"]) == (0, latest.digest, True)
        assert not other.stdout.read()
    return rows
