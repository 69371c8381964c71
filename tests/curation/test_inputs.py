import ast
import random
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from swe17_jax.curation.inputs import derive
from swe17_jax.curation.preconditions import Hints, find_hints, resembles


def derived(known, prompt="", code=""):
    return derive(known, find_hints(prompt, [ast.parse(code)], "f"), 80, random.Random(0))


@pytest.mark.parametrize(
    ("known", "holds"),
    [
        ([([1, 4, 9], 3), ([2, 3], 2)], lambda a, n: a == sorted(a) and n == len(a) > 0 and min(a) > 0),
        ([([9, 4, 1],), ([3, 0],)], lambda a: a == sorted(a, reverse=True) and min(a) >= 0),
        ([([5, 1, 7], 2), ([8, 2], 0)], lambda a, i: 0 <= i < len(a)),
        ([([3, 1], [4, 2]), ([1, 7, 2], [5, 1, 6])], lambda a, b: len(a) == len(b)),
        ([([[1, 2, 3], [6, 5, 4]],), ([[2], [1]],)], lambda rows: len(set(map(len, rows))) == 1),
        ([([[1, 2], [4, 3]], 2), ([[7]], 1)], lambda rows, n: {n} == {len(rows), *map(len, rows)}),
        ([(-3, 2.5), (-8, 1.0)], lambda a, b: type(a) is int and a < 0 and type(b) is float and b > 0),
        ([(2, 9), (4, 4)], lambda low, high: low <= high),
        ([("0110",), ("101101",)], lambda bits: set(bits) <= {"0", "1"}),
        ([(101100,), (1011,)], lambda n: set(str(n)) <= {"0", "1"}),
        ([("2020-01-13",), ("1999-12-02",)], lambda date: re.fullmatch(r"\d+-\d+-\d+", date)),
        ([("hello", "l"), ("abc", "a")], lambda text, letter: len(letter) == 1 and letter in text),
        (
            [([("Bo", 3), ("Al", 1)],), ([("Cy", 2)],)],
            lambda rows: all(type(row) is tuple and list(map(type, row)) == [str, int] for row in rows),
        ),
        ([({"a": 1, "b": 2}, {1, 2}), ({"c": 3}, {5})], lambda d, s: type(d) is dict and type(s) is set),
    ],
)
def test_new_inputs_keep_the_preconditions(known, holds):
    before = repr(known)
    found = derived(known)
    assert len(set(map(repr, found))) == len(found) >= 15
    assert [args for args in found if not holds(*args) or repr(args) in before] == []
    assert repr(known) == before and found == derived(known)


def test_items_stay_distinct_only_if_the_prompt_says_so():
    known = [([3, 1, 2],), ([5, 9, 4, 7],)]
    assert any(len(set(a)) < len(a) for [a] in derived(known))
    assert all(len(set(a)) == len(a) for [a] in derived(known, "Of these distinct numbers..."))


def test_numbers_stay_small_but_reach_those_that_the_code_names():
    assert {n for [n] in derived([(3,), (7,)], code="n < 500") if n > 51} == {499, 500, 501}


def test_a_base_case_of_the_solution_may_be_zero():
    found = derived([(3, 4), (5, 2)], code="def f(a, b): return b == 0 or a % 2 == 0")
    assert [min(column) for column in zip(*found, strict=True)] == [1, 0]


ATOMS = st.sampled_from([None, True, 0, 3, -7, 10**400, 1.5, float("inf"), float("nan"), 1j, b"x", "", "a-b"])
VALUES = st.recursive(
    ATOMS | st.sets(ATOMS, max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner, max_size=2)
    ),
    max_leaves=6,
)


@settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.lists(VALUES, max_size=3).map(tuple), min_size=1, max_size=3))
def test_any_plain_arguments_keep_their_types(known):
    types = {(len(args), i, type(arg)) for args in known for i, arg in enumerate(args)}
    for args in derive(known, Hints(), 10, random.Random(0)):
        assert {(len(args), i, type(arg)) for i, arg in enumerate(args)} <= types


def test_an_answer_unlike_the_known_ones_is_refused():
    assert resembles(4.5, [3, 8]) and resembles(-1, [3, -1]) and resembles([], [[1]])
    for answer in (None, -1, "none", 10**9, 1e-17, float("nan")):
        assert not resembles(answer, [3, 8])
    assert not resembles([0] * 500, [[1]])
