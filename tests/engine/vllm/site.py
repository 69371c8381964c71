"""A stored run with three versions, an export that follows it, and engines that play for it."""

import contextlib
import json

import jax
import ml_dtypes
import numpy as np
from flax.traverse_util import flatten_dict

from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.engine.vllm.engine import VllmEngine
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.hf.hub import Model
from swe17_jax.presets import tiny
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.run import preset
from swe17_jax.run.create import create_or_resume
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.follower import Follower
from swe17_jax.sync.publisher import Publisher
from swe17_jax.tasks.files import dump_tasks
from swe17_jax.tokenizer.text import Tokenizer
from tests.run.test_compiling import COIN
from tests.support.checkpoints import tiny_model
from tests.support.cluster import Cluster
from tests.support.groups import one_device
from tests.support.tiny_kimi import free_address

LENGTH = 128
SAMPLING = SamplingConfig(top_p=0.8, temperature=0.7, max_kept=16)


class Site:
    """A context manager. `served` is the folder for the servers at `addresses`."""

    def __init__(self, folder, servers=1, **changes):
        self.folder, self.served, self.files = folder, folder / "served", tiny.model_files()
        # vLLM's kernels take no narrower head.
        settings = json.loads(self.files["config.json"]) | {"head_dim": 32, "num_hidden_layers": 2} | changes
        self.files["config.json"], self.tokenizer = json.dumps(settings).encode(), Tokenizer(self.files)
        made = [tiny_model(seed, **settings | {"tie_word_embeddings": True}) for seed in range(3)]
        self.models = [
            Model(m.config, jax.tree.map(lambda x: np.float32(x.astype(ml_dtypes.bfloat16)), m.params))
            for m in made
        ]
        self.config, self.addresses = made[0].config, [f"http://{free_address()}" for _ in range(servers)]
        write_model(folder / "model", self.files, self.config, self.models[0].params)

    def __enter__(self):
        self.store = FolderStore(self.folder / "versions")
        create_or_resume(
            self.store, preset("tiny", model=self.folder / "model", run_dir=self.store.url("")), tiny.PRESET
        )
        publisher = Publisher(self.store, 0, SyncConfig())
        for step, model in enumerate(self.models):
            publisher.publish(step, flatten_dict(model.params, sep="/"))
        with contextlib.ExitStack() as stack:
            self.follow(stack.enter_context(Cluster(self.store, self.folder / "logs")), self.served)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def follow(self, cluster, out):
        flags = "--follow", f"--out={out}", f"--server={','.join(self.addresses)}"
        log = cluster.start("export", "export", *flags).log
        cluster.wait(lambda: "Wrote version" in log.read_text(), "the first export")

    def engine(self, kind, sampling=SAMPLING, addresses=None, follows=True, length=LENGTH, **settings):
        if kind == "jax":
            return JaxEngine(EngineConfig(4), self.config, sampling, length, "float32", one_device())
        config = EngineConfig(4, kind=kind, servers=",".join(addresses or self.addresses), **settings)
        return VllmEngine(
            config, self.config, self.tokenizer, sampling, length, self.store if follows else None
        )

    async def start(self, kind, version=0, **settings):
        """The engine, and the function that moves it to another version."""
        follower = Follower(self.store, engine := self.engine(kind, **settings), "test")
        follower.history.refresh()
        assert await follower.move_to(version)
        return engine, follower.move_to

    def start_trainer(self, cluster, *flags):
        """Of a run of short episodes that are rewarded by lot. Returns the flag that its hosts need."""
        (self.folder / "coin.py").write_text(COIN)
        (self.folder / "held_out.jsonl").write_bytes(dump_tasks(arithmetic_tasks()[1][:2]))
        plugin = f"--plugin={self.folder}/coin.py:Coin"
        flags += (
            "--preset=tiny",
            f"--model={self.folder / 'model'}",
            f"--eval_tasks={self.folder / 'held_out.jsonl'}",
        )
        flags += (
            "--agent.max_tokens=8",
            "--train.groups_per_step=2",
            "--rollout.group_size=4",
            "--engine.slots=4",
        )
        cluster.start("trainer", "train", plugin, *flags, "--sampling.max_kept=16", "--sync.keep_snapshots=0")
        return plugin
