import collections
import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swe17_jax.errors import InputError
from swe17_jax.recipe import Objective
from swe17_jax.records import Group
from swe17_jax.train.packing import Example, from_demonstration, from_segment, pack
from swe17_jax.train.step import make_examples
from tests.support.groups import episode, segment

# Three token ids, so that sequences often begin alike or contain each other.
SEQUENCES = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), min_size=2, max_size=17)


def unpack(batch):
    """Each target as the model would see it, by the step's own rule for what a token sees."""
    found = []
    for index in np.ndindex(batch.rows.tokens.shape[:2]):
        row = type(batch.rows)(*(array[index] for array in batch.rows))
        for n in np.flatnonzero(row.sources >= 0):
            assert index[0] < batch.microbatches
            seen = [s for s in range(row.sources[n] + 1) if row.sources[n] < row.ends[s]]
            assert row.positions[seen].tolist() == list(range(len(seen)))
            kept = row.kept_ids[(row.kept_owners == n) & (row.kept_ids >= 0)]
            found.append(
                (tuple(row.tokens[seen]), row.targets[n], row.advantages[n], row.logprobs[n], tuple(kept))
            )
    return collections.Counter(found)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(SEQUENCES, max_size=30), st.sampled_from([16, 24, 64]), st.integers(1, 3))
def test_every_target_is_packed_once_with_exactly_its_own_context(sequences, length, rows):
    examples, expected = [], []
    for number, sequence in enumerate(sequences):
        tokens, sizes = np.array(sequence, np.int32).T
        positions = np.flatnonzero(sizes[1:] > 3) + 1
        sets = [np.arange(sizes[p]) + p for p in positions]
        kept_ids = np.concatenate([np.zeros(0, int), *sets])
        examples.append(Example(tokens, positions, number, -positions / 4, sizes[positions], kept_ids))
        expected += [
            (tuple(tokens[:p]), tokens[p], number, -p / 4, tuple(kept))
            for p, kept in zip(positions, sets, strict=True)
        ]
    assert unpack(pack(examples, 1, length, rows)) == collections.Counter(expected)


def test_a_groups_prompt_is_packed_once():
    examples = [from_demonstration(range(1, 101), [200 + i, 7, 8]) for i in range(8)]
    batch = pack(examples, 24, 128, 1)
    assert batch.microbatches == 1
    assert np.count_nonzero(batch.rows.tokens) == 100 + 8 * 2


def test_a_sequence_longer_than_a_row_is_refused():
    with pytest.raises(InputError, match="does not fit"):
        pack([from_demonstration(range(16), [1, 2])], 2, 16, 1)


def test_singletons_are_left_out_only_under_replay():
    made = segment(np.random.default_rng(0), 20)
    several = made.samples.kept_sizes > 1
    assert not several.all()
    assert from_segment(made, 1, replay=True).positions.tolist() == made.positions[several].tolist()
    assert from_segment(made, 1, replay=False).positions.tolist() == made.positions.tolist()


def advantages_of(*episodes):
    rng = np.random.default_rng(0)
    made = Group("t", tuple(episode(score, *(segment(rng, n) for n in sizes)) for score, sizes in episodes))
    examples, sampled_tokens = make_examples(
        [made], [[e.score for e in made.scored]], Objective(), replay=True
    )
    return [example.advantage for example in examples], sampled_tokens


def test_an_episode_counts_once_however_many_segments_it_has():
    assert advantages_of((1, [10, 10, 10]), (0, [30])) == ([0.5, 0.5, 0.5, -0.5], 60)


def test_the_baseline_is_weighted_by_sampled_tokens():
    assert advantages_of((1, [10]), (0, [30])) == ([0.75, -0.25], 40)


def test_an_episode_whose_grader_broke_is_left_out():
    assert advantages_of((1, [10]), (0, [10]), (None, [10])) == ([0.5, -0.5], 20)


def test_a_prefix_is_shared_only_as_far_as_its_routing_is():
    examples = []
    for number in range(8):
        routing = np.zeros((101, 2, 1), np.int16)
        routing[3, 1] = number % 2  # as when a group's prompt was prefilled under two versions
        examples.append(dataclasses.replace(from_demonstration(range(100), [number, 0]), routing=routing))
    rows = pack(examples, 16, 256, 1, (2, 1)).rows
    assert (rows.positions >= 0).sum() == 3 + 2 * 97 + 8
    row = jax.tree.map(lambda x: x[0, 0], rows)
    for source in np.flatnonzero(row.positions == 100):
        seen = (np.arange(256) <= source) & (source < row.ends)
        np.testing.assert_array_equal(row.routing[seen], examples[row.tokens[source]].routing)
