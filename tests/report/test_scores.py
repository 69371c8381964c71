import dataclasses
import itertools

import numpy as np
import pytest
from scipy import stats

from swe17_jax.report.scores import paired_gain, pass_at_k, summarise
from swe17_jax.store.results import Evaluation


def evaluation(scores, families=None):
    scores = [[None if score is None else float(score) for score in own] for own in scores]
    ids = [str(i) for i in range(len(scores))]
    reasons = [[{1: "passed", 0: "no_code", None: "broke"}[score] for score in own] for own in scores]
    return Evaluation(0, 0, ids, ids if families is None else list(map(str, families)), scores, reasons)


def test_pass_at_k_equals_counting_subsets():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([1] * passed + [0] * (6 - passed), k)
        assert pass_at_k(6, passed, k) == pytest.approx(np.mean([any(subset) for subset in subsets]))


def test_a_broken_sandbox_is_not_a_failure():
    summary = summarise(evaluation([[1, None], [0, 1], [None, None]]))
    assert (summary["pass@1"], summary["pass@2"], summary["errors"]) == (0.75, 1, 3)
    assert summary["unparseable_frac"] == pytest.approx(1 / 6)


def test_a_count_of_no_unparseable_episodes_is_believed_over_their_reasons():
    assert summarise(dataclasses.replace(evaluation([[1, 0]]), unparseable=0))["unparseable_frac"] == 0


@pytest.mark.parametrize("passed", [0, 300, 1000])
def test_independent_trials_give_wilsons_interval(passed):
    summary = summarise(evaluation([[i < passed] for i in range(1000)]))
    expected = stats.binomtest(passed, 1000).proportion_ci(method="wilson")
    assert (summary["pass@1/low"], summary["pass@1/high"]) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_gain_that_is_the_same_on_every_task_is_not_certain():
    failed = evaluation(np.zeros((3, 1)))
    gain = paired_gain(failed, failed)
    assert gain["gain/high"] == pytest.approx(stats.beta.ppf(0.95, 1, 3)) == -gain["gain/low"]


def test_the_gain_is_a_paired_t_interval_over_families():
    before, after = np.random.default_rng(0).random((2, 60, 4)) < [[[0.3]], [[0.5]]]
    families = np.arange(60) // 3
    gain = paired_gain(evaluation(before, families), evaluation(after, families))
    expected = stats.ttest_rel(
        after.reshape(20, -1).mean(1), before.reshape(20, -1).mean(1)
    ).confidence_interval()
    assert gain["gain"] == pytest.approx(after.mean() - before.mean())
    assert (gain["gain/low"], gain["gain/high"]) == pytest.approx(tuple(expected))


def test_the_interval_covers_when_a_familys_tasks_go_together():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        rates = np.repeat(rng.beta(0.3, 0.7, 40), 3)
        summary = summarise(evaluation(rng.random((120, 4)) < rates[:, None], np.arange(120) // 3))
        covered += summary["pass@1/low"] <= 0.3 <= summary["pass@1/high"]
    assert 0.92 <= covered / 400 <= 0.98
