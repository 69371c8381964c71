"""The host against a scripted trainer."""

import asyncio
import threading

import ml_dtypes
import numpy as np
import pytest
from swe17_jax.sync.manifest import SyncConfig

from swe17_jax.rollout import host
from swe17_jax.rollout.play import RolloutConfig
from swe17_jax.store import documents, layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.heartbeat import FINISHED, TrainerStatus, read_hosts
from swe17_jax.store.results import Evaluation
from swe17_jax.sync.publisher import Publisher
from swe17_jax.tasks.arithmetic import arithmetic_tasks
from tests.groups import episode, segment

TRAIN, HELD_OUT = arithmetic_tasks()


class Player:
    """An engine and an agent whose score is the value of the one weight."""

    paused = None

    async def update(self, weights, version):
        self.weight, self.version = float(weights["w"][0]), version
        return 0.25

    def pause(self, paused):
        self.paused = paused

    async def play(self, task, seed):
        await asyncio.sleep(0.002)
        return episode(self.weight, segment(np.random.default_rng(seed), 2, version=self.version))


class Scene:
    def __init__(self, folder):
        self.store, self.player = FolderStore(folder), Player()
        self.publisher = Publisher(self.store, 0)

    def publish(self, *steps):
        for step in steps:
            self.publisher.publish(step, lambda step=step: {"w": np.array([step], ml_dtypes.bfloat16)})

    def beat(self, full, activity=""):
        self.store.put(layout.TRAINER_STATUS, documents.encode(TrainerStatus(0, 5, activity, full, None)))

    def serve(self, script):
        rollout, sync = RolloutConfig(2, eval_every=2, eval_samples=2), SyncConfig(poll_s=0.01)
        job = host.Assignment(5, 0, False, 2, rollout, sync, TRAIN, HELD_OUT[:3])

        async def both():
            serving = host.Host(self.store, job, self.player, self.player).serve(threading.Event())
            await asyncio.wait_for(asyncio.gather(serving, script()), 60)

        asyncio.run(both())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def test_a_late_host_evaluates_each_pinned_version_with_its_own_weights(scene):
    scene.publish(*range(6))
    scene.beat(full=True, activity=FINISHED)
    scene.serve(lambda: asyncio.sleep(0))
    found = [documents.read(scene.store, key, Evaluation) for key in scene.store.list(layout.EVALS)]
    assert [(e.step, e.scores) for e in found] == [(step, [[step] * 2] * 3) for step in (0, 2, 4, 5)]
    (status,) = read_hosts(scene.store, 0)
    assert (status.version, status.digest, status.pause_s) == (5, scene.publisher.latest.digest, 0.25)


def test_it_plays_only_while_the_trainer_is_alive_and_short_of_groups(scene, monkeypatch, capsys):
    async def script():
        scene.beat(full=True)
        scene.publish(0, 1)
        await until(lambda: scene.player.paused and scene.player.version == 1)
        assert not scene.store.list(layout.GROUPS)
        scene.beat(full=False)
        await until(lambda: len(scene.store.list(layout.groups_of(1))) > 5)
        monkeypatch.setattr(host, "SILENCE_S", 0)
        await until(lambda: scene.player.paused)
        scene.publish(5)
        await until(lambda: scene.store.get(layout.evaluation(2)))
        scene.publisher.publish(5, lambda: {"w": np.array([9], ml_dtypes.bfloat16)})  # redone, to other bits
        scene.beat(full=True, activity=FINISHED)

    scene.serve(script)
    assert documents.read(scene.store, layout.evaluation(3), Evaluation).scores == [[9, 9]] * 3
    assert "No word from the trainer" in capsys.readouterr().err
