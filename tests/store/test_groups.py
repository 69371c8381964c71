import contextlib
import dataclasses

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from swe17_jax.errors import InputError
from swe17_jax.records import Group
from swe17_jax.store import documents
from swe17_jax.store.groups import check_group, decode_group, encode_group
from tests.support.groups import episode, group, segment

LIMITS = {"vocab_size": 96, "context": 64, "max_kept": 4}
EPISODES = st.tuples(st.none() | st.floats(-9, 9), st.lists(st.integers(1, 9), min_size=1, max_size=3))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(), st.lists(EPISODES, min_size=1, max_size=4))
def test_round_trip(task_id, episodes):
    rng = np.random.default_rng(0)
    made = Group(
        task_id, tuple(episode(score, *(segment(rng, n) for n in sizes)) for score, sizes in episodes)
    )
    read = decode_group(encode_group(made), "key")
    np.testing.assert_equal(dataclasses.asdict(read), dataclasses.asdict(made))
    check_group(read, **LIMITS)


def test_any_flipped_or_missing_byte_is_noticed():
    data = encode_group(group([1, 0]))
    for i in range(0, len(data), 7):
        for damaged in (data[:i], data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :]):
            with pytest.raises(InputError, match="groups/x is damaged"):
                decode_group(damaged, "groups/x")


def test_a_foreign_object_is_refused():
    body = safetensors.numpy.save({"weights": np.zeros(3)})
    with pytest.raises(InputError, match="not a well-formed group"):
        decode_group(body + documents.content_hash(body).encode(), "key")


def test_another_format_is_refused_by_number(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(documents, "FORMAT", 99)
        data = encode_group(group([1, 0]))
    with pytest.raises(InputError, match="has format 99"):
        decode_group(data, "key")


def _swap_token(s):
    s.samples.tokens[0] = min(set(range(96)) - set(s.samples.kept_ids))


def _repeat_id(s):
    size = s.samples.kept_sizes
    first = np.argmax(size > 2)
    start = size[:first].sum()
    s.samples.kept_ids[start : start + size[first]] = s.samples.tokens[first]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_swap_token, "not in its kept-set"),
        (_repeat_id, "lists a token twice"),
        (lambda s: s.samples.kept_ids.put(0, 96), "outside the vocabulary"),
        (lambda s: s.tokens.put(0, -1), "outside the vocabulary"),
        (lambda s: s.samples.logprobs.put(0, np.nan), "not finite"),
        (lambda s: s.samples.kept_sizes.put(0, 0), "wrong sizes"),
        (lambda s: s.positions.put(0, 0), "do not rise"),
    ],
)
def test_a_group_that_would_train_on_the_wrong_thing_is_refused(spoil, message):
    made = group([1, 0], length=12)
    check_group(made, **LIMITS)
    spoil(made.episodes[1].segments[0])
    with pytest.raises(InputError, match=message):
        check_group(made, **LIMITS)


@pytest.mark.parametrize(
    ("tokens", "choice", "message"),
    [
        (8, [1, 7], ""),
        (7, [1, 7], "shape"),
        (8, [1], "shape"),
        *((8, x, "distinct") for x in ([1, 1], [1, 8], [-1, 2])),
    ],
)
def test_routing_travels_with_its_segment_and_must_name_the_models_experts(tokens, choice, message):
    own = segment(np.random.default_rng(0), 6)
    routing = np.tile(np.int16(choice), (tokens, 3, 1))
    own = dataclasses.replace(own, samples=dataclasses.replace(own.samples, routing=routing))
    arrived = decode_group(encode_group(Group("task", (episode(1, own, own),))), "it")
    np.testing.assert_array_equal(arrived.episodes[0].segments[1].samples.routing, routing)
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        check_group(arrived, **LIMITS, experts=8, routing_shape=(3, 2))
