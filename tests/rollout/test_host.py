"""Hosts against a scripted trainer."""

import asyncio
import threading
import time

import ml_dtypes
import numpy as np
import pytest

from swe17_jax.config import RolloutConfig, RunConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.errors import Error, InputError, StoreError
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.report.status import read_status
from swe17_jax.rollout.host import Host
from swe17_jax.store import documents, layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.heartbeat import FINISHED, STOPPED, HostStatus, Periodic, TrainerStatus, read_hosts
from swe17_jax.store.pins import Note
from swe17_jax.store.results import Evaluation, RunRecord, StepMetrics
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from tests.support.groups import episode, segment

TRAIN, HELD_OUT = arithmetic_tasks()
STEPS = 5


class Player:
    """An engine and an agent whose score is the value of the first weight."""

    paused = version = None
    evaluated = 0

    def needs(self, name, spans):
        return True

    def stage(self, weights, changes=None):
        self.staged = float(weights["w"][0])

    async def switch(self, version):
        self.weight, self.version = self.staged, version
        return 0.25

    def pause(self, paused):
        self.paused = paused

    async def play(self, task, seed):
        await asyncio.sleep(0.002)
        self.evaluated += task in HELD_OUT
        return episode(self.weight, segment(np.random.default_rng(seed), 2, version=self.version))


class Scene:
    def __init__(self, folder):
        self.store, self.stop = FolderStore(folder), threading.Event()
        self.players = [Player() for _ in range(3)]
        self.player, self.publisher = self.players[0], Publisher(self.store, 0, SyncConfig())
        self.store.put(layout.RUN, documents.encode(RunRecord({"steps": STEPS}, {}, 64, 8)))

    def publish(self, *steps, value=None):
        for step in steps:
            weights = np.random.default_rng(0).normal(size=2000).astype(ml_dtypes.bfloat16)
            weights[0] = value or step
            self.publisher.publish(step, {"w": weights}, pinned=step % 2 == 0 or step == STEPS)
            self.store.put(layout.metrics(step), documents.encode(StepMetrics(step, {})))

    def damage(self, version):
        self.store.put(f"{self.publisher.history[version].folder}/00000000", b"junk")

    def beat(self, full=False, activity="", epoch=0, step=0):
        status = TrainerStatus(epoch, step, activity, full, None, time.time())
        self.store.put(layout.TRAINER_STATUS, documents.encode(status))

    def groups(self, version):
        return self.store.list(layout.numbered(layout.GROUPS, version))

    def evaluations(self):
        found = (documents.read(self.store, key, Evaluation) for key in self.store.list(layout.EVALS))
        return [(each.step, *set(np.ravel(each.scores))) for each in found]

    def serve(self, script=None, hosts=1, silence_s=60):
        """Until the run is done, or the script ends."""
        sync = SyncConfig(poll_s=0.01, silence_s=silence_s)
        config = RunConfig(rollout=RolloutConfig(2, eval_samples=2), sync=sync, engine=EngineConfig(slots=2))

        async def direct():
            if script:
                await script()
                self.stop.set()

        async def together():
            serving = [
                Host(self.store, config, TRAIN, HELD_OUT[:3], each, each).serve(self.stop)
                for each in self.players[:hosts]
            ]
            await asyncio.wait_for(asyncio.gather(*serving, direct()), 60)

        asyncio.run(together())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def test_late_hosts_evaluate_each_pinned_version_once_with_its_own_weights(scene):
    scene.publish(*range(6))
    scene.beat(full=True, activity=FINISHED)
    scene.serve(hosts=3)
    assert scene.evaluations() == [(0, 0), (2, 2), (4, 4), (5, 5)]
    assert sum(player.evaluated for player in scene.players) == 4 * 3 * 2
    assert [(host.version, host.digest) for host in read_hosts(scene.store, 0)] == [
        (5, scene.publisher.latest.digest)
    ] * 3
    assert [player.weight for player in scene.players] == [5] * 3


@pytest.mark.parametrize(("activity", "silence_s"), [("evaluating", 1), (STOPPED, 600)])
def test_an_evaluation_is_taken_over_from_a_host_that_is_silent_or_has_left(scene, activity, silence_s):
    scene.publish(5)
    scene.beat(full=True, activity=FINISHED)
    scene.store.put(layout.claim(0, 0, 0), documents.encode(Note("gone")))
    scene.store.put(layout.host_status("gone"), documents.encode(HostStatus("gone", activity)))
    scene.serve(silence_s=silence_s)
    assert scene.evaluations() == [(5, 5)]


def test_it_plays_only_while_the_trainer_is_alive_and_short_of_groups(scene, capsys):
    async def script():
        scene.beat(full=True)
        scene.publish(0, 1)
        await until(lambda: scene.player.paused and scene.player.version == 1)
        assert not scene.store.list(layout.GROUPS)
        with Periodic(scene.beat, 0.1):
            await until(lambda: len(scene.groups(1)) > 5)
        await until(lambda: scene.player.paused)
        with Periodic(lambda: scene.beat(epoch=1), 0.1):
            await until(lambda: not scene.player.paused)

    scene.serve(script, silence_s=1)
    assert "No word from the trainer" in capsys.readouterr().err


def test_it_does_not_heed_a_deposed_trainer(scene):
    async def script():
        await until(lambda: scene.groups(0))
        scene.beat(activity=STOPPED, epoch=0)
        scene.publish(3)
        await until(lambda: len(scene.groups(1)) > 20)

    scene.beat(epoch=1)
    scene.publish(1)
    scene.serve(script)
    assert not scene.player.paused


def test_it_stays_while_a_restarted_trainer_may_replace_the_last_version(scene):
    async def script():
        await until(scene.evaluations)
        scene.publish(5, value=9)
        await until(lambda: len(scene.evaluations()) == 2)

    scene.publish(5)
    scene.beat(full=True, step=3)
    scene.serve(script)
    assert scene.evaluations() == [(5, 5), (5, 9)]


def test_it_plays_on_while_a_download_is_held_up(scene, monkeypatch):
    get, asked, released = scene.store.get, threading.Event(), threading.Event()

    def slow(key, *args):
        if key.startswith("weights/00000001/"):
            asked.set()
            released.wait(60)
        return get(key, *args)

    async def script():
        await until(lambda: scene.groups(0))
        scene.publish(3)
        await until(asked.is_set)
        played = len(scene.groups(0))
        await until(lambda: len(scene.groups(0)) > played + 10)
        (host,) = read_status(scene.store)["hosts"]
        assert scene.player.version == 0
        assert host["version"] is None or host["lag"] == 1
        released.set()
        await until(lambda: scene.groups(1))

    monkeypatch.setattr(scene.store, "get", slow)
    scene.beat()
    scene.publish(1)
    scene.serve(script)


def test_hosts_that_cannot_apply_a_delta_say_so_and_get_one_snapshot(scene):
    async def script():
        def stuck():
            return [host for host in read_hosts(scene.store, 0) if "00000000 is damaged" in host.activity]

        await until(lambda: len(stuck()) == 2)
        assert len(scene.store.list(layout.REQUESTS)) == 1
        scene.publisher.tend(4)
        await until(lambda: [player.version for player in scene.players[:2]] == [1, 1])

    scene.publish(1, 3)
    scene.damage(1)
    with Periodic(scene.beat, 0.1):
        scene.serve(script, hosts=2, silence_s=2)
    assert [player.weight for player in scene.players[:2]] == [3, 3]
    assert [offer.version for offer in scene.publisher.history.snapshots()] == [0, 1]


def test_a_host_that_no_snapshot_helps_gives_up(scene, monkeypatch):
    get = scene.store.get
    monkeypatch.setattr(scene.store, "get", lambda key, *args: None if "weights/" in key else get(key, *args))
    scene.publish(1)
    scene.beat()
    with Periodic(lambda: scene.publisher.tend(4), 0.01), pytest.raises(Error, match="have not helped"):
        scene.serve()


def test_a_full_disk_ends_the_host_with_its_cause(scene, monkeypatch):
    def full(key, data):
        raise StoreError(f"cannot write {key}: No space left on device")

    scene.publish(1)
    scene.beat()
    monkeypatch.setattr(scene.store, "create", full)
    with pytest.raises(StoreError, match=r"groups/.*No space"):
        scene.serve()
    assert read_status(scene.store)["hosts"] == []


def test_a_host_leaves_a_run_that_was_replaced(scene):
    async def replace():
        await until(lambda: scene.groups(0))
        scene.store.put(layout.RUN, documents.encode(RunRecord({"steps": STEPS}, {}, 64, 8, "new")))
        await asyncio.Event().wait()

    scene.publish(1)
    scene.beat()
    with pytest.raises(InputError, match="was replaced by another"):
        scene.serve(replace)


def test_a_version_in_another_format_is_named(scene):
    scene.publish(1)
    scene.store.put(layout.manifest(1), b'{"format": 2}')
    with pytest.raises(InputError, match="versions/00000001 has format 2, and this swe17 reads format 1"):
        scene.serve()
