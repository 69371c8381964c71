"""An episode that RL played and the same episode read by `sft`: equal ids and masks, under real templates.

SWE17_CHAT_TEMPLATES may name a folder with more templates, such as llama.cpp's Kimi-K2-*.jinja.
"""

import asyncio
import functools
import json
import random

import jinja2.sandbox
import numpy as np
import pytest
import tokenizers

from swe17_jax.agent import Environment, tool_calls
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.messages import ASK_FOR_SUMMARY
from swe17_jax.agent.tools import Call, tools_of
from swe17_jax.agent.trajectories import as_row
from swe17_jax.curation.demonstrations import as_samples
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train.sft_data import Encoder
from tests.agent.scripted import FIXED, TASK, make_agent, play
from tests.agent.test_templates import FROM_TRL, MARKUP, MORE
from tests.support.checkpoints import byte_tokenizer_files, smollm2_files
from tests.support.kimi import TEMPLATES, kimi_files

KIMI = TEMPLATES | {path.stem: path.read_text() for path in MORE if path.name.startswith("Kimi-K2")}
QWEN = ["qwen3", "qwen3_coder", "qwen3_thinking_2507"]
MODELS = ["smollm2", *QWEN, *KIMI]
# Markup as plain text, in the system prompt and in results, is where two encoders would part.
WORDS = ["a", " b", "é😀", "\n", "  ", '"', "{x}", "```", "<tool_call>", "</think>", "<|im_end|>", "中文"]
SYSTEM = "Call tools between <tool_call> and </tool_call>. <|im_end|>"


@functools.cache
def files_of(model):
    if model == "smollm2":
        return smollm2_files()
    if model in KIMI:
        return kimi_files(KIMI[model])
    if not (source := FROM_TRL / f"{model}.jinja").exists():
        pytest.skip(f"{source} is missing; `make test` fetches it")
    files = byte_tokenizer_files(source.read_text())
    vocabulary = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    markup = [*MARKUP[:4], "<think>", "</think>"]
    vocabulary.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in markup])
    return files | {"tokenizer.json": vocabulary.to_str().encode()}


@functools.cache
def tokenizer_of(model):
    return Tokenizer(files_of(model))


class Echo(Environment):
    tools = ("echo", "submit")

    def echo(self, text: str, times: list[int] | None = None) -> str:
        """Repeats the text."""
        return text * sum(times or [1])


def write_calls(model, calls, first):
    """By hand, from each model's documentation."""
    if model == "smollm2":
        name, arguments = calls[0]
        times = f" times='{arguments['times']}'" if "times" in arguments else ""
        fence = "`" * (3 + str(arguments).count("`"))
        return f"{fence}{name}{times}\n" + (arguments["text"] + "\n" if arguments else "") + fence
    if model in KIMI:
        each = (
            f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
            f"{json.dumps(arguments, ensure_ascii=False)}<|tool_call_end|>"
            for number, (name, arguments) in enumerate(calls, first)
        )
        return f"<|tool_calls_section_begin|>{''.join(each)}<|tool_calls_section_end|>"
    if model == "qwen3_coder":
        bodies = (
            f"<function={name}>\n"
            + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
            + "</function>"
            for name, arguments in calls
        )
    else:
        bodies = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


class Model:
    """Thinks, talks and calls at random. Unless it is `tidy` it also rambles, and splits tokens oddly."""

    def __init__(self, model, thinking, seed, tidy):
        self.model, self.thinking, self.rng, self.tidy = model, thinking, random.Random(seed), tidy
        self.tokenizer, self.calls = tokenizer_of(model), 0

    def words(self, most):
        return "".join(
            self.rng.choices(WORDS[:3] if self.tidy else WORDS, k=self.rng.randint(1, most))
        ).strip()

    def text(self, context):
        if ASK_FOR_SUMMARY in context:
            return self.words(8)
        rng, gap = self.rng, "\n" * (self.model not in KIMI)
        inside = context.rstrip().endswith("<think>")
        thinks = inside or (self.thinking and self.model in ("qwen3", "Kimi-K2-Thinking"))
        thought = f"<think>{gap}" * (not inside) + f"{self.words(5)}{gap}</think>{gap * 2}" if thinks else ""
        calls = [
            (
                "echo",
                {"text": self.words(12)} | ({"times": [rng.randrange(9), 2]} if rng.random() < 0.5 else {}),
            )
            for _ in range(1 if self.model == "smollm2" else rng.randint(1, 2))
        ]
        if not self.tidy and rng.random() < 0.2:
            calls[0] = "nothing", {}
        self.calls += len(calls)
        prose = f"Next.{gap * (1 + (self.model == 'qwen3_coder'))}" * (rng.random() < 0.5)
        return thought + prose + write_calls(self.model, calls, self.calls - len(calls))

    async def generate(self, request):
        ids, luck = self.tokenizer.reply(self.text(self.tokenizer.decode(request.prompt))), self.rng.random()
        if not self.tidy and luck < 0.2:  # the same text, a character at a time
            pieces = (self.tokenizer.encode(c) for c in self.tokenizer.decode(ids[:3]))
            ids = [i for piece in pieces for i in piece] + ids[3:]
        elif not self.tidy and luck < 0.4:
            junk = (self.rng.randrange(self.tokenizer.size) for _ in range(self.rng.choice([3, 500])))
            ids = (
                ids[: self.rng.randrange(len(ids))]
                + [i for i in junk if i not in request.stop_ids]
                + ids[-1:]
            )
        return as_samples(ids[: request.max_tokens])

    def release(self, context):
        pass


def read_back(tokenizer, episode, thinking):
    row = json.loads(json.dumps(as_row("t", episode, thinking)))
    return row, Encoder(tokenizer, AgentConfig(), 1 << 20).encode([("row", row)])


def assert_same(examples, episode):
    assert len(examples) == len(episode.segments)
    for example, segment in zip(examples, episode.segments, strict=True):
        assert example.tokens.tolist() == segment.tokens.tolist()
        assert example.positions.tolist() == segment.positions.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("tidy", [True, False], ids=["tidy", "messy"])
@pytest.mark.parametrize("thinking", [False, True], ids=["plain", "thinking"])
@pytest.mark.parametrize("model", MODELS)
def test_sft_reads_an_episode_as_rl_played_it(model, thinking, tidy):
    tokenizer = tokenizer_of(model)
    settings = {"environment": Echo, "tokenizer": tokenizer, "thinking": thinking, "system": SYSTEM}
    settings |= {"max_turns": 12, "max_tokens": 420, "observation_tokens": 160, "summary_tokens": 30}
    start = len(make_agent(None, context=9000, **settings).chat.start(TASK))
    for seed, compaction in enumerate(["summary", "summary", "blank", "truncate"]):
        sampler = Model(model, thinking, seed, tidy)
        room, settings["max_turns"] = (1070, 30) if compaction == "truncate" else (1000, 12)
        agent = make_agent(sampler, context=start + room, compaction=compaction, **settings)
        episode = asyncio.run(agent.play(TASK, seed))
        row, examples = read_back(tokenizer, episode, thinking)
        assert_same(examples, episode)
        assert len(episode.segments) > 1
        # A reply in the model's own format is rebuilt from its text and calls, with no help from stored ids.
        stored = [message for message in row["messages"] if "token_ids" in message]
        assert not stored if tidy else stored


@pytest.mark.parametrize("thinking", [False, True], ids=["plain", "thinking"])
@pytest.mark.parametrize("model", ["smollm2", "k2.5", "k2.7", "qwen3"])
def test_sft_reads_a_one_turn_episode_as_rl_played_it(model, thinking):
    tokenizer = tokenizer_of(model)
    opened = "<think>" * (model in ("smollm2", "qwen3"))
    reply = f"{opened}```python\nNo.\n```</think>\n```python\n" * thinking + f"{FIXED}```"
    episode = play(reply, tokenizer=tokenizer, max_turns=1, thinking=thinking, system=SYSTEM).episode
    assert episode.score == 1
    assert_same(read_back(tokenizer, episode, thinking)[1], episode)


def conversation():
    call = {"name": "echo", "arguments": {"text": "é\n", "times": [1, 2]}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        *(
            message
            for n, content in enumerate(["", "Again."])
            for message in (
                {"role": "assistant", "content": content, "reasoning_content": f"Thought {n}."}
                | {"tool_calls": [{"type": "function", "id": f"functions.echo:{n}", "function": call}]},
                {
                    "role": "tool",
                    "name": "echo",
                    "tool_call_id": f"functions.echo:{n}",
                    "content": f"Out {n}",
                },
            )
        ),
    ]


@pytest.mark.parametrize(
    "model", [*QWEN, *(name for name in KIMI if name in ("k2", *(p.stem for p in MORE)))]
)
def test_a_chain_of_calls_has_the_text_that_transformers_gives_it(model, tmp_path, monkeypatch):
    """Templates keep the thoughts of a chain of calls, so there an append-only context is their own."""
    transformers, tokenizer = pytest.importorskip("transformers"), tokenizer_of(model)
    unfrozen = "transformers.utils.chat_template_utils.ImmutableSandboxedEnvironment"
    monkeypatch.setattr(unfrozen, jinja2.sandbox.SandboxedEnvironment)
    for name, data in byte_tokenizer_files().items():
        (tmp_path / name).write_bytes(data)
    source = KIMI.get(model) or (FROM_TRL / f"{model}.jinja").read_text()
    tools = [tool.schema for tool in tools_of(Echo).values()]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        conversation(), tools, chat_template=source, tokenize=False, enable_thinking=True
    )
    row = {"messages": conversation(), "tools": tools, "thinking": "Thought 0." in theirs}
    (example,) = Encoder(tokenizer, AgentConfig(), 9000).encode([("row", row)])
    ours = tokenizer.decode(example.tokens)
    assert theirs.startswith(ours) and "Again." in ours and "Out 1" not in ours
    trained = tokenizer.decode(example.tokens[example.positions])
    assert trained.count("<|im_end|>") == 2 and "Out 0" not in trained and "assistant" not in trained


def test_an_earlier_thought_stays_where_the_template_would_strip_it():
    tokenizer = tokenizer_of("qwen3")
    played = play(
        "<think>\nFirst.\n</think>\n\nNo call.", "", tokenizer=tokenizer, max_turns=2, thinking=True
    )
    first, second = (tokenizer.decode(request.prompt) for request in played.sampler.requests)
    assert first.endswith("assistant\n") and second.startswith(first + "<think>\nFirst.\n</think>")
    off = play("", tokenizer=tokenizer, max_turns=1).sampler.requests[0].prompt
    assert "assistant\n<think>\n\n</think>\n\n" in tokenizer.decode(off)


def test_an_edited_reply_or_another_tokenizer_overrules_the_stored_ids():
    tokenizer = tokenizer_of("qwen3")
    episode = play(tokenizer.encode("cut short"), tokenizer=tokenizer, max_turns=1).episode
    row, _ = read_back(tokenizer, episode, False)
    assert "token_ids" in row["messages"][-1]
    other = tokenizer_of("k2")
    (example,) = Encoder(other, AgentConfig(), 9000).encode([("row", row)])
    assert other.decode(example.tokens[example.positions]) == "cut short<|im_end|>"
    row["messages"][-1]["content"] += "er"
    (example,) = Encoder(tokenizer, AgentConfig(), 9000).encode([("row", row)])
    assert tokenizer.decode(example.tokens[example.positions]) == "cut shorter<|im_end|>"


def test_any_call_that_is_written_as_a_code_block_parses_back():
    rng, tools = random.Random(0), tools_of(Environment) | tools_of(Echo)
    pieces = ["a", " ", "\n", "`", "```", "'", '"', "=", "old=", "--json", "\r", "\\"]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(5)))

    plain = 0
    for _ in range(3000):
        name, arguments = rng.choice(
            [
                ("bash", {"command": text()}),
                ("edit", {"path": text(), "text": text()}),
                ("edit", {"path": text(), "text": text(), "old": text()}),
                ("echo", {"text": text(), "times": np.arange(rng.randrange(3)).tolist()}),
            ]
        )
        block = tool_calls.write_fenced(tools, Call(name, arguments))
        (parsed,) = tool_calls.fenced(tools, block)
        assert (parsed.name, tools[name].check(parsed.arguments)) == (name, arguments)
        plain += not block.partition("\n")[0].endswith(" --json")
    assert plain > 1500
