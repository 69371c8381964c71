"""What a plug-in can say and see."""

import dataclasses
import json
from typing import Optional

import pytest

from swe17_jax.agent import Environment, Grade, ToolError
from swe17_jax.agent.tools import Tool
from swe17_jax.errors import InputError
from swe17_jax.tasks.files import dump_tasks, parse_tasks
from tests.agent.scripted import FIX, SUBMIT, TASK, TOKENIZER, bash, play
from tests.agent.test_conversation import assert_same, read_back


def pick(self, ids: list[int] | None, names: list[list[str]] = (), most: Optional[float] = None) -> str:  # noqa: UP045
    """Picks."""
    return ""


def test_a_schema_is_the_one_that_transformers_makes():
    transformers = pytest.importorskip("transformers")
    theirs = transformers.utils.chat_template_utils._convert_type_hints_to_json_schema(pick)
    ours = Tool("pick", pick).schema["function"]["parameters"]
    assert ours["required"] == ["ids"]
    assert ours["properties"] == {name: theirs["properties"][name] for name in ("ids", "names", "most")}


@pytest.mark.parametrize(
    ("given", "taken"),
    [([1, 2], [1, 2]), ("[1, 2]", [1, 2]), (["1"], [1]), (None, None), ("null", None), ("None", None)],
)
def test_a_list_may_come_as_json_or_as_text(given, taken):
    assert Tool("pick", pick).check({"ids": given}) == {"ids": taken}


@pytest.mark.parametrize(
    "given", [{"ids": "1, 2"}, {"ids": ["a"]}, {"ids": "[" * 9999}, {}, {"ids": [], "x": 1}]
)
def test_bad_arguments_are_the_models_mistake(given):
    with pytest.raises(ToolError, match="bad arguments for pick"):
        Tool("pick", pick).check(given)


def test_a_prompt_of_messages_begins_every_context_and_is_not_trained():
    opening = [
        ("system", "Own."),
        ("user", "An example."),
        ("assistant", "Its answer."),
        ("user", "Now you."),
    ]

    class Shots(Environment):
        @classmethod
        def prompt(cls, task):
            return [{"role": role, "content": text} for role, text in opening]

    replies = [bash("seq 60")] * 6
    episode = play(*replies, FIX, SUBMIT, environment=Shots, system="Flag.", context=1800).episode
    assert episode.score == 1 and len(episode.segments) > 1
    for segment in episode.segments:
        text = TOKENIZER.decode(segment.tokens[: segment.positions[0]])
        assert text.startswith("<|im_start|>system\nOwn.") and "assistant\nIts answer." in text
        assert "Flag." not in text and "Now you." in text
    assert_same(read_back(TOKENIZER, episode, False)[1], episode)


@pytest.mark.parametrize("prompt", [[], [{"role": "assistant", "content": ""}], ["text"], None])
def test_a_malformed_prompt_is_refused_by_name(prompt):
    class Odd(Environment):
        @classmethod
        def prompt(cls, task):
            return prompt

    with pytest.raises(InputError, match=r"Odd\.prompt must return"):
        play(environment=Odd)


def test_a_reward_can_read_the_transcript_and_the_tasks_own_fields():
    class Thrifty(Environment):
        def reward(self, grade):
            calls = [call["function"]["name"] for m in self.messages for call in m.get("tool_calls", ())]
            self.messages[0]["content"] = "scribbled"
            return Grade(grade.reward + self.task.extra["fees"]["bash"] * calls.count("bash"), "thrifty")

    row = json.loads(dump_tasks([TASK])) | {"fees": {"bash": -0.25}}
    (task,) = parse_tasks(dump_tasks(parse_tasks(json.dumps(row).encode(), "given")), "stored")
    assert task == dataclasses.replace(TASK, extra={"fees": {"bash": -0.25}})
    episode = play(bash("ls"), bash("ls"), FIX, SUBMIT, environment=Thrifty, task=task).episode
    assert (episode.score, episode.reason) == (0.5, "thrifty") and "+    return a + b" in episode.diff
    assert episode.messages[0]["content"].startswith(TASK.prompt)
