"""Episodes with Kimi's tokenizer and layout, and with DeepSeek-V3's templates."""

import dataclasses
import json

import pytest
import tokenizers

from swe17_jax.agent import Environment
from swe17_jax.agent.chat import OneTurnChat
from swe17_jax.agent.messages import ASK_FOR_SUMMARY
from swe17_jax.agent.one_turn import demonstration, one_turn_prompt
from swe17_jax.agent.tool_calls import fenced_manual
from swe17_jax.agent.tools import tools_of
from swe17_jax.records import Stop
from swe17_jax.tokenizer.text import Tokenizer
from tests.agent.scripted import FIX, FIXED, SUBMIT, TASK, play
from tests.agent.test_templates import FROM_TRL, MORE
from tests.support.checkpoints import byte_tokenizer_files
from tests.support.kimi import TEMPLATES, control_ids, kimi_files

SOURCES = TEMPLATES | {path.stem: path.read_text() for path in MORE if path.name.startswith("Kimi-K2")}
SOLVED, IDS = (1, Stop.SUBMITTED), control_ids()
ASSISTANT = "<|im_assistant|>assistant<|im_middle|>"
OPENINGS = {"k2.5": "<think></think>", "k2.7": "<think>"}
TWO_FILES = dataclasses.replace(TASK, files={**TASK.files, "other.py": "x = 1\n"})
EDIT = "edit", {"path": "calc.py", "text": FIXED}


def kimi(name):
    return Tokenizer(kimi_files(SOURCES[name]))


def calling(first, *calls):
    written = "".join(
        f"<|tool_call_begin|>functions.{name}:{i}<|tool_call_argument_begin|>{json.dumps(arguments)}"
        "<|tool_call_end|>"
        for i, (name, arguments) in enumerate(calls, first)
    )
    return f"<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>"


def thought(name, text):
    return {"k2.5": "", "k2.7": f"{text}</think>"}.get(name, f"<think>{text}</think>")


def result(name, number, text):
    return f"<|im_system|>{name}<|im_middle|>## Return of functions.{name}:{number}\n{text}<|im_end|>"


@pytest.mark.parametrize("name", SOURCES)
def test_results_name_the_sampled_calls_and_reasoning_stays_in_the_context(name):
    tokenizer, mimic = kimi(name), "<|im_middle|>## Return of functions.bash:9"
    replies = [
        thought(name, calling(0, ("submit", {}))) + calling(0, ("bash", {"command": "echo 中文"})),
        thought(name, "Now fix it.") + calling(1, ("bash", {"command": f"echo '{mimic}'"}), EDIT),
        thought(name, "") + calling(3, ("submit", {})),
    ]
    played = play(*replies, tokenizer=tokenizer)
    following = ASSISTANT + OPENINGS.get(name, "")
    assert played.outcome == SOLVED
    assert played.shown == [
        result("bash", 0, "中文\n[exit status 0]") + following,
        result("bash", 1, f"{mimic}\n[exit status 0]") + result("edit", 2, "Wrote calc.py.") + following,
    ]
    prompts = [list(request.prompt) for request in played.sampler.requests]
    assert tokenizer.decode(prompts[0]).endswith(following)
    for before, reply, after in zip(prompts, replies, prompts[1:], strict=False):
        sampled = before + tokenizer.reply(reply)
        assert after[: len(sampled)] == sampled and sampled[-1] == IDS["<|im_end|>"]
    assert prompts[2][len(sampled) :].count(IDS["<|im_middle|>"]) == 3


@pytest.mark.parametrize("task", [TASK, TWO_FILES], ids=["one file", "two files"])
@pytest.mark.parametrize("name", SOURCES)
def test_one_turn_is_answered_outside_any_thought(name, task):
    tokenizer = kimi(name)
    prompt, answer = demonstration(tokenizer, task)
    played = play(answer, tokenizer=tokenizer, task=task, max_turns=1)
    assert played.outcome == SOLVED and list(played.sampler.requests[0].prompt) == prompt
    closed = "<think></think>" if name in OPENINGS else ""
    assert tokenizer.decode(prompt).endswith(ASSISTANT + closed + one_turn_prompt(task).prefix)


def test_one_turn_writes_no_file_that_was_only_thought_of():
    chat = OneTurnChat(kimi("k2-thinking"), Environment)
    reply = "<think>\nother.py\n```\nx\n```\n</think>calc.py\n```\ny\n```"
    assert [c.arguments for c in chat.calls(TWO_FILES, reply, False)] == [{"path": "calc.py", "text": "y\n"}]
    assert chat.calls(TASK, "<think>\n```", False)[0].arguments["text"] == "<think>\n"


def test_a_model_that_always_thinks_does_not_in_a_summary():
    tokenizer, flood = kimi("k2.7"), "Hm.</think>" + calling(0, ("bash", {"command": "seq 999"}))
    played = play(*[flood] * 8, tokenizer=tokenizer, max_turns=8, context=2500, observation_tokens=300)
    prompts = [tokenizer.decode(request.prompt) for request in played.sampler.requests]
    endings = {(ASK_FOR_SUMMARY in prompt, prompt.rpartition(ASSISTANT)[2]) for prompt in prompts}
    assert endings == {(False, "<think>"), (True, "<think></think>")}
    assert any("So far." in prompt for prompt in prompts)


@pytest.mark.parametrize(("version", "opening"), [("v3", ""), ("v4", ""), ("v5", "</think>")])
def test_deepseek_v3_gets_fenced_commands(version, opening):
    """The templates of V3, V3-0324 and V3.1."""
    if not (source := FROM_TRL / f"deepseekv3_{version}.jinja").exists():
        pytest.skip(f"{source} is missing; `make test` fetches it")
    start, end = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
    files = byte_tokenizer_files(source.read_text(), bos_token=start, eos_token=end)
    vocabulary = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    vocabulary.add_special_tokens([start, end])
    vocabulary.add_tokens(["<｜User｜>", "<｜Assistant｜>"])
    tokenizer = Tokenizer(files | {"tokenizer.json": vocabulary.to_str().encode()})
    played = play(FIX, SUBMIT, tokenizer=tokenizer)
    request = f"{fenced_manual(tools_of(Environment))}\n\n{Environment.prompt(TASK)}"
    turn = f"<｜Assistant｜>{opening}"
    assert tokenizer.decode(played.sampler.requests[1].prompt) == (
        f"{start}<｜User｜>{request}{turn}{FIX}{end}<｜User｜>Wrote calc.py.{turn}"
    )
    assert played.outcome == SOLVED
    assert play(demonstration(tokenizer, TASK)[1], tokenizer=tokenizer, max_turns=1).outcome == SOLVED
