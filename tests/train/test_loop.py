"""The trainer against a scripted host."""

import dataclasses
import itertools
import time

import numpy as np
import pytest

from swe17_jax.errors import Error
from swe17_jax.report.metrics import read_metrics
from swe17_jax.store import layout
from swe17_jax.store.heartbeat import FINISHED, STOPPED
from swe17_jax.store.ledger import read_ledger
from swe17_jax.store.pins import pinned
from swe17_jax.train.learner import Learner
from tests.support.groups import group
from tests.train.script import (
    Script,
    Watched,
    digests,
    evaluate,
    saved,
    status_once,
    trained,
    trainer,
    upload,
    useful,
)


def step_rows(store):
    return [row for row in read_metrics(store) if row["step"]]


@pytest.mark.slow
def test_five_steps_publishing_every_two(store):
    upload(store, *useful(5))
    trainer(store, 5, publish_every=2).train()
    assert [step for step, _ in digests(store)] == [0, 2, 4, 5]
    rows = step_rows(store)
    assert [row["step"] for row in rows if "sync/delta_frac" in row] == [2, 4, 5]
    assert [row["staleness/mean"] for row in rows] == [0, 1, 2, 3, 4]
    assert store.list(layout.EVALS) == [layout.evaluation(0), layout.evaluation(3)]
    assert status_once(store, bool).activity == FINISHED


def test_bad_groups_are_set_aside_by_name_and_the_run_goes_on(store, capsys):
    outside = group([1, 0])
    (segment,) = outside.episodes[0].segments
    segment.tokens[-1] = min(set(range(96)) - set(segment.samples.kept_ids))
    bad = [outside, b"junk", group([1, 0], version=7), group([0.7] * 7), group([1, None])]
    # A step takes the older groups first, and stops once it has enough.
    first = upload(store, *useful(1), host="first")
    trainer(store, 1).train()
    keys = upload(store, *bad, group([1, 0, None], version=1), version=1)
    trainer(store, 2).train()

    assert f"{keys[0]}: a sampled token is not in its kept-set" in capsys.readouterr().err
    _, entry = read_ledger(store)
    assert (trained(store), entry.trained[0].rewards) == ([*first, keys[5]], [1, 0])
    reasons = {dropped.key: dropped.reason for dropped in entry.dropped}
    assert [reasons[key] for key in keys[:5]] == ["invalid"] * 3 + ["no_signal"] * 2
    _, row = step_rows(store)
    assert (row["groups/invalid"], row["groups/no_signal"], row["episode/errors"]) == (3, 2, 2)
    assert row["reward/mean"] == pytest.approx((7 * 0.7 + 1 + 1) / 10)


def test_only_groups_without_signal_end_the_run_with_a_message(store):
    started = trainer(store, 1, patience=5)
    upload(store, *[group([0, 0])] * 5)
    with pytest.raises(Error, match=r"last 5 groups.*5 no_signal; their mean reward is 0.00"):
        started.train()


def test_another_runs_groups_end_the_run_by_name_and_do_not_end_its_restart(store):
    started = trainer(store, 1, patience=5)
    upload(store, *(dataclasses.replace(made, run="other") for made in useful(5)))
    with pytest.raises(Error, match=r"5 invalid.*played for another run"):
        started.train()

    waits = itertools.count()
    stop = Script(store, lambda: next(waits) == 20 and upload(store, *useful(1), first=5))
    trainer(store, 1, stop, patience=5).train()
    assert trained(store) == [layout.group(0, "host", 5)]


def test_a_run_that_has_lost_its_last_metrics_says_so(store):
    upload(store, *useful(1))
    trainer(store, 1).train()
    store.delete(layout.metrics(1))
    with pytest.raises(Error, match="metrics/00000001 is missing"):
        trainer(store, 1).train()


def test_nothing_is_published_from_a_non_finite_gradient(store):
    upload(store, group([1e300, 0]))
    stop = Script(store, lambda: trained(store) and upload(store, *useful(1), first=1))
    with np.errstate(over="ignore"):
        trainer(store, 2, stop).train()
    first, second, third = (digest for _, digest in digests(store))
    assert first == second != third
    assert [(row["skipped"], row["grad_norm"] is None) for row in step_rows(store)] == [(1, True), (0, False)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "max_staleness", "paused"),
    [(4, 4, True), (3, 4, False), (2, 0, True)],
    ids=["enough", "too_few", "futile"],
)
def test_hosts_pause_during_a_step_unless_the_next_can_use_their_groups(
    store, monkeypatch, groups, max_staleness, paused
):
    upload(store, *useful(groups), group([0, 0]))
    stop, update = Script(store), Learner.update

    def in_the_first_step(*args):
        since = time.time()  # the step is in the ledger by now
        status_once(store, lambda s: s.time > since and (s.activity, s.backlog_full) == ("training", paused))
        stop.set()
        return update(*args)

    monkeypatch.setattr(Learner, "update", in_the_first_step)
    trainer(store, 9, stop, groups_per_step=2, max_staleness=max_staleness).train()
    assert saved(store)[-1] == (1, 0)


def test_a_waiting_trainer_says_so_never_pauses_hosts_and_stops_with_a_checkpoint(store):
    upload(store, *useful(3))

    def while_waiting():
        if trained(store):
            status = status_once(store, lambda s: (s.step, s.activity) == (1, "waiting for 1 more groups"))
            assert not status.backlog_full
            stop.set()

    stop = Script(store, while_waiting)
    trainer(store, 2, stop, groups_per_step=2).train()
    assert saved(store) == [(0, 0), (1, 0)]
    assert status_once(store, bool).activity == STOPPED


def test_no_pin_is_left_for_a_host_that_has_just_finished(store):
    def finish_just_before_the_second_pin(method, key):
        if (method, key) == ("create", layout.pin(0)) and pinned(store):
            evaluate(store, 0)

    stop = Script(store, lambda: pytest.fail("the trainer waits for a host that has left"))
    trainer(Watched(store, finish_just_before_the_second_pin), 0, stop).train()
    assert not pinned(store)
