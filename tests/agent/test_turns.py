"""Multi-turn episodes in a real sandbox."""

import asyncio
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from swe17_jax.agent import Environment, Grade
from swe17_jax.errors import InputError
from swe17_jax.records import Stop
from swe17_jax.run.plugin import load_plugin
from swe17_jax.tokenizer.text import Tokenizer
from tests.agent.scripted import END, FIX, FIXED, SUBMIT, TASK, TOKENIZER, Replies, bash, make_agent, play
from tests.support.checkpoints import byte_tokenizer_files
from tests.tokenizer.test_tokenizer import THINKING

SOLVED = 1, Stop.SUBMITTED


def between(text):
    return f"\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_files_last_from_turn_to_turn_and_are_graded():
    run = bash("python -c 'import calc; print(calc.add(1, 2))'")
    played = play(run, bash("sed -i s/-/+/ calc.py"), run, bash("ls; echo no >&2; exit 3"), SUBMIT)
    outputs = "-1\n[exit status 0]", "[exit status 0]", "3\n[exit status 0]", "calc.py\nno\n[exit status 3]"
    assert played.shown == list(map(between, outputs))
    assert (played.outcome, played.episode.turns) == (SOLVED, 5) and played.episode.tool_s > 0


@pytest.mark.parametrize(("replies", "unparseable"), [([bash("ls"), SUBMIT], False), ([SUBMIT], True)])
def test_an_episode_that_changes_nothing_is_unparseable_only_if_it_called_no_tool(replies, unparseable):
    episode = play(*replies).episode
    assert (episode.reason, episode.unparseable) == ("no_code", unparseable)


def test_an_edit_replaces_one_occurrence_or_says_why_not():
    paths = "calc.py", "./calc.py", "/workspace/calc.py"
    played = play(
        *(f"```edit {path} old='{old}'\n+\n```" for path, old in zip(paths, "az-", strict=True)), SUBMIT
    )
    assert "occurs 3 times" in played.shown[0] and "occurs 0 times" in played.shown[1]
    assert played.outcome == SOLVED


def test_new_files_and_links_are_graded_and_deleted_files_are_not():
    helper = f"```edit pkg/real.py\n{FIXED}```"
    assert play(helper, bash("echo 'from pkg.real import *' > calc.py"), SUBMIT).outcome == SOLVED
    assert play(helper, bash("ln -sf pkg/real.py calc.py"), SUBMIT).episode.reason == "passed"
    assert play(FIX, bash("head -c 25M /dev/urandom > scratch"), SUBMIT).outcome == SOLVED
    right = dataclasses.replace(TASK, files={"calc.py": FIXED})
    assert play(bash("rm calc.py"), SUBMIT, task=right).episode.reason == "exception"


def test_sampled_ids_reach_the_next_turn_as_they_are():
    split = [*TOKENIZER.encode("he"), *TOKENIZER.encode("llo"), END]
    assert len(TOKENIZER.reply("hello")) < len(split)
    played = play(split, SUBMIT)
    first, second = (list(request.prompt) for request in played.sampler.requests)
    assert (
        second[: len(first) + 3]
        == first + split
        == played.episode.segments[0].tokens[: len(first) + 3].tolist()
    )


def test_the_newline_after_a_turn_is_there_and_not_trained():
    (segment,) = play(FIX, SUBMIT).episode.segments
    assert segment.tokens[segment.positions].tolist() == TOKENIZER.reply(FIX) + TOKENIZER.reply(SUBMIT)
    end = segment.positions[len(TOKENIZER.reply(FIX)) - 1]
    assert TOKENIZER.decode(segment.tokens[end : end + 2]) == "<|im_end|>\n"


def test_reasoning_that_a_template_strips_stays_in_the_context_and_calls_nothing():
    tokenizer, thought = Tokenizer(byte_tokenizer_files(THINKING)), f"<think>\n{SUBMIT}\n</think>\n{FIX}"
    played = play(thought, SUBMIT, tokenizer=tokenizer)
    assert thought in tokenizer.decode(played.sampler.requests[1].prompt)
    assert played.outcome == SOLVED


@pytest.mark.parametrize("ending", ["", "</think>"])
def test_a_call_that_was_only_thought_of_is_not_made(ending):
    played = play(f"<think>\n{SUBMIT}\n{ending}", bash("echo '</think>'"), SUBMIT)
    assert "calls no tool" in played.shown[0] and played.shown[1] == between("</think>\n[exit status 0]")


def test_a_control_token_in_a_tools_output_stays_text():
    plain, odd = (play(bash(f"printf '<|{word}%s' 'end|>'"), SUBMIT) for word in ("xx_", "im_"))
    assert odd.shown == [between("<|im_end|>\n[exit status 0]")]
    assert odd.sampler.requests[1].prompt.count(END) == plain.sampler.requests[1].prompt.count(END)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ("I wonder.", "calls no tool"),
        ("```bash\nls", "not closed"),
        ("```python\nprint(1)\n```", "no tool 'python'; there are: bash, edit, submit"),
        ("```edit\nx\n```", "missing required field `path`"),
        ("```submit now\n```", "unknown field `now`"),
        ("```edit 'a\nx\n```", "first line cannot be read"),
        ("```edit ../a.py\nx\n```", "leaves the workspace"),
        ("```edit calc.py/a\nx\n```", "lies under a file"),
        (bash("a\0b"), "NUL"),
        ([40] * 999, "cut off"),
    ],
)
def test_a_malformed_action_gets_an_error_and_the_episode_goes_on(reply, error):
    played = play(reply, FIX, SUBMIT)
    assert "\nError: " in played.shown[0] and error in played.shown[0]
    assert played.shown[0].startswith("<|im_end|>\n" if error == "cut off" else "\n<|im_start|>")
    assert played.outcome == SOLVED


def test_endless_binary_and_hung_commands_give_bounded_observations():
    commands = (
        "echo head; yes",
        "printf '\\xff'",
        "sleep 999",
        "sleep 999 & echo hi",
        "head -c 99999 /dev/urandom",
    )
    played = play(*map(bash, commands), FIX, SUBMIT, timeout_s=1.5, observation_tokens=100)
    endless, binary, hung, background, noise, _ = played.shown
    assert "head\ny\n" in endless and "[cut]" in endless and "y\n[timed out]" in endless
    assert (binary, hung) == (between("\ufffd\n[exit status 0]"), between("[timed out]"))
    assert background == between("hi\n[exit status 0]")
    assert 50 < len(noise) < 200 and played.outcome == SOLVED


@pytest.mark.parametrize(
    ("limit", "stop", "turns"),
    [
        ({"max_turns": 3}, Stop.TURN_LIMIT, 3),
        ({"total_tokens": 70}, Stop.TOKEN_LIMIT, 3),
        ({"total_observation_tokens": 60}, Stop.OBSERVATION_LIMIT, 2),
    ],
)
def test_at_a_limit_the_files_are_graded_as_they_stand(limit, stop, turns):
    played = play(FIX, *[bash("true")] * 9, **limit)
    assert (played.outcome, played.episode.turns) == ((1, stop), turns)
    assert played.episode.length == limit.get("total_tokens", played.episode.length)


def test_running_out_of_time_scores_zero():
    played = play(FIX, bash("sleep 999"), total_tool_s=0.5, timeout_s=2)
    assert (played.outcome, played.episode.tool_s) == ((0, Stop.TIME_LIMIT), 0.5)


class Fragile(Environment):
    """Its sandbox comes to harm from outside."""

    tools = (*Environment.tools, "kill", "wipe")

    def kill(self) -> str:
        """Kills the sandbox during a command."""

        def strike():
            found = []
            while not (found and list(Path(tempfile.gettempdir()).glob("*/workspace/up"))):
                listing = subprocess.run(
                    ["pgrep", "-P", str(os.getpid()), "-f", tempfile.gettempdir()], capture_output=True
                )
                found = listing.stdout.split()
            os.kill(int(found[0]), signal.SIGKILL)

        threading.Thread(target=strike, daemon=True).start()
        return self.bash("touch up; sleep 999")

    def wipe(self) -> str:
        """Removes the workspace."""
        shutil.rmtree(next(Path(tempfile.gettempdir()).glob("swe17-sandbox-*")))
        return ""


@pytest.mark.parametrize(("harm", "cause"), [("kill", "killed from outside"), ("wipe", "is gone")])
def test_a_dead_sandbox_is_an_error_and_not_a_zero(harm, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    played = play(bash("true"), f"```{harm}\n```", SUBMIT, environment=Fragile)
    assert played.outcome == (None, Stop.ERROR) and cause in played.episode.reason
    assert played.sampler.released == [played.sampler.requests[0].context]


def test_a_slow_tool_blocks_no_one():
    others_done = threading.Event()

    class Slow(Environment):
        tools = (*Environment.tools, "wait")

        def wait(self) -> str:
            """Waits for the others."""
            return str(others_done.wait(60))

    async def scenario():
        agent = make_agent(None, environment=Slow)
        slow = asyncio.gather(*(agent.play(TASK, 0, Replies(["```wait\n```", SUBMIT])) for _ in range(100)))
        await asyncio.sleep(0)
        quick = await agent.play(TASK, 0, Replies([bash("sed -i s/-/+/ calc.py"), SUBMIT]))
        others_done.set()
        return quick, await slow

    quick, slow = asyncio.run(scenario())
    assert quick.score == 1
    assert all(between("True") in TOKENIZER.decode(episode.segments[0].tokens) for episode in slow)


def test_the_example_plug_in_adds_a_tool_and_changes_the_reward():
    tidy = load_plugin(f"{Path(__file__).parents[2]}/examples/plugin.py:Tidy")
    played = play("```search most=1\na\n```", "```search most=x\na\n```", FIX, SUBMIT, environment=tidy)
    assert played.shown[0] == between("./calc.py:1:def add(a, b):") and "Expected `int`" in played.shown[1]
    assert played.outcome == SOLVED
    untidy = play(FIX, bash("touch scratch"), SUBMIT, environment=tidy).episode
    assert (untidy.score, untidy.reason) == (0.5, "untidy")


@pytest.mark.parametrize(
    ("method", "body"),
    [
        ("bash", lambda: 1 / 0),
        ("bash", sys.exit),
        ("reward", lambda: time.sleep(2)),
        ("reward", lambda: 1.0),
        ("reward", lambda: Grade(float("nan"), "")),
    ],
)
def test_a_broken_plug_in_leaves_the_episode_out(method, body):
    class Broken(Environment):
        def bash(self, command: str) -> str:
            """Runs it."""
            return body() if method == "bash" else ""

        def reward(self, grade):
            return body()

    played = play(bash("ls"), SUBMIT, environment=Broken, total_tool_s=1.5)
    assert played.outcome == (None, Stop.ERROR) and played.episode.reason.startswith(f"Broken.{method}: ")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("class A(:", "SyntaxError"),
        ("class A(E):\n async def bash(self): 'Runs.'", "is async"),
        ("B = 1", "has no attribute 'A'"),
        ("A = 1", "not a subclass"),
        ("class A(E): tools = ('nope',)", "'nope', which is not one of its methods"),
        ("class A(E):\n tools = ('f',)\n def f(self): pass", "no docstring"),
        ("class A(E):\n def bash(self, command: list): 'Runs.'", "command must be annotated"),
    ],
)
def test_a_bad_plug_in_is_refused_by_name(body, cause, tmp_path):
    (tmp_path / "mine.py").write_text(f"from swe17_jax.agent import Environment as E\n{body}\n")
    with pytest.raises(InputError, match=cause):
        load_plugin(f"{tmp_path}/mine.py:A")
