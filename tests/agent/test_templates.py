"""Tool calls in real chat templates, against transformers.

`make test` fetches Qwen's and Llama's from TRL. SWE17_CHAT_TEMPLATES may name a folder with more, such as
llama.cpp's Kimi-K2-*.jinja.
"""

import json
import os
import random
import sys
from pathlib import Path

import jinja2.sandbox
import pytest
import tokenizers

from swe17_jax.agent import Environment, ToolError, tool_calls
from swe17_jax.agent.chat import ToolChat
from swe17_jax.agent.messages import as_message_call
from swe17_jax.agent.tools import Call, tools_of
from swe17_jax.tokenizer.text import Tokenizer
from tests.agent.scripted import FIX, SUBMIT, TASK, play
from tests.support.checkpoints import byte_tokenizer_files

FROM_TRL = Path(sys.prefix) / "share/trl/trl/chat_templates"
MORE = sorted(Path(folder).glob("*.jinja")) if (folder := os.environ.get("SWE17_CHAT_TEMPLATES")) else []
KIMI_STYLE = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_system|>{{ m.name or m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>"
    "{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_system|>assistant<|im_middle|>{% endif %}"
)
NATIVE = [
    "kimi-style",
    *(FROM_TRL / f"{n}.jinja" for n in ("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think")),
    *MORE,
]
LLAMA = FROM_TRL / "llama3_1.jinja"
MARKUP = [
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<|im_system|>",
    "<|im_user|>",
    "<|im_assistant|>",
    "<|im_middle|>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_call_argument_begin|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
SCHEMAS = [tool.schema for tool in tools_of(Environment).values()]
CALLS = [
    Call("bash", {"command": "printf '%s\\n' \"é😀 {x} <b>\"\necho 2"}, "functions.bash:0"),
    Call("edit", {"path": "calc.py", "text": "+", "old": "-"}, "functions.edit:1"),
]


def files_with(template, **named):
    files = byte_tokenizer_files(template, **named)
    vocabulary = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    vocabulary.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in MARKUP])
    return files | {"tokenizer.json": vocabulary.to_str().encode()}


def tokenizer_of(name):
    """With one of TRL's templates."""
    if not (source := FROM_TRL / f"{name}.jinja").exists():
        pytest.skip(f"{source} is missing; `make test` fetches it")
    return Tokenizer(files_with(source.read_text()))


@pytest.fixture
def both(request, tmp_path, monkeypatch):
    """Our tokenizer, and transformers' rendering of messages."""
    transformers, source = pytest.importorskip("transformers"), request.param
    if source != "kimi-style" and not source.exists():
        pytest.skip(f"{source} is missing; `make test` fetches it")
    # llama.cpp's Kimi templates append to a list, which transformers would refuse.
    unfrozen = "transformers.utils.chat_template_utils.ImmutableSandboxedEnvironment"
    monkeypatch.setattr(unfrozen, jinja2.sandbox.SandboxedEnvironment)
    named = {"eos_token": "<|eot_id|>", "bos_token": "<|begin_of_text|>"} if source == LLAMA else {}
    files = files_with(KIMI_STYLE if source == "kimi-style" else source.read_text(), **named)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)

    def render(messages, tools=SCHEMAS, reply_next=True):
        options = {"tools": tools, "add_generation_prompt": reply_next, "enable_thinking": False}
        return theirs.apply_chat_template(messages, **options)["input_ids"]

    return Tokenizer(files), render


def each(sources):
    return pytest.mark.parametrize("both", sources, indirect=True, ids=lambda path: Path(path).stem)


FIRST = [{"role": "user", "content": Environment.prompt(TASK)}]


def calling(calls):
    return {
        "role": "assistant",
        "content": "Next.",
        "tool_calls": list(map(as_message_call, calls)),
    }


def written(both, calls):
    """The reply that makes these calls, as transformers renders it."""
    ours, render = both
    text = ours.decode(render([*FIRST, calling(calls)], reply_next=False))
    return "Next." + text.partition("Next.")[2].partition("<|im_end|>")[0]


@each(NATIVE)
def test_the_first_prompt_equals_transformers(both):
    ours, render = both
    assert ToolChat(ours, Environment).start(TASK) == render(FIRST)


@each(NATIVE)
def test_rendered_calls_parse_back(both):
    calls = ToolChat(both[0], Environment).calls(TASK, written(both, CALLS), ended=True)
    assert [(c.name, c.arguments) for c in calls] == [(c.name, c.arguments) for c in CALLS]


@each(NATIVE)
def test_results_follow_as_transformers_renders_them(both):
    ours, render = both
    played = play(
        written(both, CALLS), written(both, [Call("submit", {}, "functions.submit:2")]), tokenizer=ours
    )
    outputs = "é😀 {x} <b>\n2\n[exit status 0]", "Wrote calc.py."
    results = [
        {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": text}
        for call, text in zip(CALLS, outputs, strict=True)
    ]
    expected = ours.decode(render([*FIRST, calling(CALLS), *results]))
    assert played.shown == [expected.partition("Next.")[2].partition("<|im_end|>")[2]]
    assert played.episode.score == 1


@each(NATIVE)
def test_bad_native_calls_get_errors_and_a_full_context_a_summary(both):
    unknown, flood = (
        Call("nope", {}, "functions.nope:0"),
        Call("bash", {"command": "seq 9999"}, "functions.bash:0"),
    )
    replies = written(both, [unknown]), written(both, CALLS)[:-45], *[written(both, [flood] * 2)] * 10
    played = play(*replies, tokenizer=both[0], max_turns=12, observation_tokens=120, context=4000)
    assert "no tool 'nope'" in played.shown[0] and "a tool call has no <" in played.shown[1]
    assert played.shown[2].count("[cut]") == 2 and len(played.episode.segments) > 1
    assert all(len(r.prompt) + r.max_tokens <= 4000 for r in played.sampler.requests)


@each(NATIVE)
def test_calls_whose_results_could_not_be_shown_are_not_run(both):
    calls = [Call("bash", {"command": "sed -i s/-/+/ calc.py"}, "functions.bash:0")] * 30
    limits = {"max_turns": 2, "observation_tokens": 60, "max_tokens": 4000, "context": 9000}
    played = play(written(both, calls), "", tokenizer=both[0], **limits)
    assert "too many tools" in played.shown[0] and played.episode.reason == "no_code"


@each([LLAMA])
def test_a_format_that_we_cannot_read_gets_fenced_commands(both):
    ours, render = both
    played = play(FIX, SUBMIT, tokenizer=ours)
    request = {
        "role": "user",
        "content": f"{tool_calls.fenced_manual(tools_of(Environment))}\n\n{FIRST[0]['content']}",
    }
    turn = [{"role": "assistant", "content": FIX}, {"role": "user", "content": "Wrote calc.py."}]
    first, second = (list(r.prompt) for r in played.sampler.requests)
    assert first == render([request], None)
    assert ours.decode(second) == ours.decode(render([request, *turn], None))


def test_a_closing_tag_inside_a_qwen_argument_is_text():
    call = {"name": "bash", "arguments": {"command": "echo\n</tool_call>"}}
    assert tool_calls.qwen(f"<tool_call>\n{json.dumps(call)}\n</tool_call>") == [Call(**call)]


def test_any_text_parses_or_raises_a_tool_error():
    pieces = [
        *MARKUP[:2],
        *MARKUP[10:13],
        "<function=",
        "</function>",
        "<parameter=",
        "</parameter>",
        ">",
        "\n",
    ]
    pieces += ["```", "bash", "edit", " ", "'", "=", "{", "}", '"name":', '"arguments":', "[]", "{}", "f:0"]
    rng, tools, parsed = random.Random(0), tools_of(Environment), 0
    for _ in range(20_000):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        for parser in (
            tool_calls.qwen,
            tool_calls.qwen_coder,
            tool_calls.kimi,
            lambda t: tool_calls.fenced(tools, t),
        ):
            try:
                parsed += len([tools["bash"].check(call.arguments) for call in parser(text)])
            except ToolError:
                parsed += 1
    assert parsed > 1000
