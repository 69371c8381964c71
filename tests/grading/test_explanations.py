"""What a grade says about why, and who gets to see it."""

import dataclasses

import pytest

from swe17_jax.grading.verifier import grade
from swe17_jax.records import DETAIL_CHARACTERS, Case, Group
from swe17_jax.report.episodes import transcript
from swe17_jax.report.page import render_episode
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.store.groups import decode_group, encode_group
from tests.agent.scripted import BROKEN, FIXED, SUBMIT, TASK, TOKENIZER, play

SANDBOX = SandboxConfig(timeout_s=60)
TESTS = """import pytest
from calc import add
def test_zero():
    assert add(0, 0) == 0
@pytest.mark.parametrize("n", range(1, COUNT))
def test_sum(n):
    assert add(n, 2) == n + 2, "secret " * 500
"""


def with_tests(count):
    return dataclasses.replace(TASK, cases=(), tests={"test_calc.py": TESTS.replace("COUNT", str(count + 1))})


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ("return a * b", "FAILED calc:add(1, 2) returned 2, not 3"),
        ("return a / 0", "FAILED calc:add(1, 2): ZeroDivisionError: division by zero"),
        ("return object()", "FAILED calc:add(1, 2): TypeError: not a plain value"),
        ("return 7 ** 9000", "FAILED calc:add(1, 2) returned <a long integer>, not 3"),
        ("return 'x' * 20000", "FAILED calc:add(1, 2) returned something else, not 3"),
        ("return a + b", ""),
    ],
)
def test_a_case_that_fails_is_named_with_what_happened(body, detail):
    found = grade(TASK, {"calc.py": f"def add(a, b):\n    {body}\n"}, SANDBOX)
    assert found.detail == detail and found.diff.endswith(f"-    return a - b\n+    {body}\n")


def test_failing_tests_are_named_and_the_graders_own_are_not():
    detail = grade(with_tests(1), {"calc.py": BROKEN + "# no fix\n"}, SANDBOX).detail
    assert detail.startswith("FAILED test_calc.py::test_sum[1]: AssertionError: secret")
    assert "test_zero" not in detail and "1 failed, 1 passed" in detail


def test_a_file_that_cannot_be_imported_says_why():
    detail = grade(with_tests(1), {"calc.py": "raise KeyError('early')"}, SANDBOX).detail
    assert "KeyError: 'early'" in detail.partition("\n")[0] and "NOT RUN test_calc.py::test_zero" in detail


def test_a_command_gives_the_end_of_its_output():
    task = dataclasses.replace(TASK, cases=(), command="seq 100000; grep -q + calc.py")
    detail = grade(task, {"calc.py": "no"}, SANDBOX).detail
    assert detail.endswith("99999\n100000") and len(detail) <= DETAIL_CHARACTERS


def test_detail_and_diff_are_bounded():
    changes = {f"f{n}.txt": "line\n" * 5000 for n in range(30)} | {"calc.py": BROKEN + "#" * 50_000}
    found = grade(with_tests(200), changes, SANDBOX)
    assert "and 192 more" in found.detail and len(found.detail) <= DETAIL_CHARACTERS
    assert found.diff.endswith("[cut]") and len(found.diff) <= 8000


def test_a_stored_episode_shows_both_to_people_and_neither_to_the_agent():
    task = dataclasses.replace(TASK, cases=(Case("calc:add", ("<b>", "\x1b"), "hidden"),))
    played = play(f"```edit calc.py\n{FIXED}```", SUBMIT, task=task)
    (episode,) = decode_group(encode_group(Group("add", (played.episode,))), "key").episodes
    text, page = "\n".join(transcript(episode, TOKENIZER)), render_episode("title", episode, TOKENIZER)
    for shown in (text, page):
        assert "+    return a + b" in shown and "hidden" in shown
    assert "<b>" not in page and "\x1b" not in text
    assert "hidden" not in TOKENIZER.decode(episode.segments[0].tokens) + str(episode.messages)
