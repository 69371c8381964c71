"""The trainer and hosts as processes of their own, on an emulated bucket."""

import pytest

from tests.support.soak import LINK_FAULTS, Soak

STEPS = 30


@pytest.mark.slow
def test_a_trainer_and_three_hosts_learn_through_faults_and_the_replay_matches(bucket, tmp_path):
    faults = [*LINK_FAULTS] * 2 + ["kill trainer", "kill host", "rival"]
    soak = Soak(bucket, tmp_path, seed=0)
    soak.run(faults, STEPS, "--rollout.eval_every=0")
    assert sorted(soak.fired.values()) == sorted(faults)
    soak.check(STEPS)
    first, *_, last = soak.cluster.ask("report")
    assert last["eval/pass@1"] - first["eval/pass@1"] >= 0.10
    assert last["eval/gain/low"] > 0
