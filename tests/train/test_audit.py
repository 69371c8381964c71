"""Replaying a run from its ledger."""

import dataclasses
import shutil

import pytest

from swe17_jax.errors import InputError
from swe17_jax.store import layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.ledger import Entry, read_entry
from swe17_jax.store.versions import Manifest
from swe17_jax.train.audit import audit
from tests.train.script import (
    alter,
    lose_checkpoint,
    method,
    trained,
    trainer,
    upload,
    useful,
    versions,
)


@pytest.fixture(scope="module")
def _run(tmp_path_factory):
    store = FolderStore(tmp_path_factory.mktemp("run"))
    upload(store, *useful(4))
    trainer(store, 2).train()
    trainer(store, 4, baseline="mean").train()
    return store


@pytest.fixture
def run(_run, store):
    """Four steps, with a restart under other settings after the second."""
    shutil.copytree(_run.url(""), store.url(""))
    return store


def replay(store, from_step=None):
    return audit(store, from_step, lambda settings: method(4, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "first"), [(None, 0), (2, 2)])
def test_a_clean_run_matches_across_a_restart(run, asked, first):
    found = replay(run, asked)
    assert (found.matches, found.problems, found.differences) == (True, [], [])
    assert (found.from_step, found.to_step, found.digest) == (first, 4, versions(run)[4].digest)


def test_settings_that_cannot_be_had_are_named(run):
    found = audit(run, None, lambda _: method(4))
    assert (found.matches, found.differences) == (False, ["baseline was 'mean' and is 'length'"])


def test_a_step_redone_under_other_settings_is_named(run):
    lose_checkpoint(run, 4)
    trainer(run, 4).train()
    assert "redid step 4 with another result" in replay(run).problems[-1]


def with_rewards(store, step, rewards):
    (group,) = read_entry(store, step).trained
    alter(store, layout.ledger(step), Entry, trained=[dataclasses.replace(group, rewards=rewards)])


def test_an_altered_reward_is_a_mismatch(run):
    with_rewards(run, 2, [1, 0.5, 0])
    found = replay(run)
    assert (found.matches, found.problems) == (
        False,
        [
            "3 steps give other weights than were published, first 2",
            "the rewards of step 2 do not follow from its scores and the budgets",
        ],
    )


def test_an_entry_with_too_few_rewards_is_named(run):
    with_rewards(run, 2, [1, 0])
    with pytest.raises(InputError, match="ledger/00000002 is damaged"):
        replay(run)


@pytest.mark.parametrize("version", [0, 3])
def test_an_altered_digest_is_a_mismatch(run, version):
    alter(run, layout.manifest(version), Manifest, digest="0" * 32)
    found = replay(run)
    assert found.problems == [f"1 steps give other weights than were published, first {version}"]
    assert not found.matches


def test_a_group_trained_twice_is_reported_even_if_the_weights_match(run):
    alter(run, layout.ledger(4), Entry, trained=read_entry(run, 1).trained)
    alter(run, layout.manifest(4), Manifest, digest=replay(run).digest)
    found = replay(run)
    assert (found.matches, found.problems) == (False, [f"{trained(run)[0]} was trained on 2 times"])


def test_replaying_no_step_is_not_a_match(run):
    found = replay(run, 4)
    assert not found.matches and "none was replayed" in found.problems[0]
    with pytest.raises(InputError, match=r"no checkpoint of step 3; there are: \[0, 2, 4\]"):
        replay(run, 3)
