"""What both APIs share: a client's history as a prompt, and a reply as a message."""

import asyncio
import itertools
import json
import random
import re

import pytest

from swe17_jax.agent.api.prompts import Prompter
from swe17_jax.agent.api.query import Query
from swe17_jax.agent.api.reply import Ending, Reply
from swe17_jax.agent.messages import as_message_call, assistant, calls_of, result, user
from swe17_jax.agent.renderer import Renderer
from swe17_jax.agent.tools import Call, make_schema
from swe17_jax.agent.trajectories import read_tools
from swe17_jax.tokenizer.text import Tokenizer
from tests.agent.scripted import TOKENIZER
from tests.agent.test_templates import CALLS, NATIVE, SCHEMAS, both, each, tokenizer_of  # noqa: F401
from tests.support.checkpoints import metaspace_tokenizer_files

TOOLS = read_tools(SCHEMAS)


def prompt(tokenizer, messages, tools=TOOLS):
    prompter, query = Prompter(tokenizer, 1 << 20, ""), Query("m", messages, tools)
    return asyncio.run(prompter.prompt(query, prompter.renderer(query, False)))


def reply_of(tokenizer, text, tools=TOOLS, stop=(), ended=True):
    reply = Reply(Renderer(tokenizer, tools, False), tokenizer.prompt([user("")]), stop, "n")
    reply.close(tokenizer.reply(text)[: None if ended else -1])
    return reply


@each(NATIVE)
def test_a_history_has_the_ids_that_transformers_gives_it(both):  # noqa: F811
    tokenizer, render = both
    results = [result(call, f"of {call.name}") | {"name": call.name} for call in CALLS]
    history = [
        user("Go."),
        assistant("First.", [], "Hm."),
        user("More."),
        assistant("So.", CALLS, "Ah."),
        *results,
    ]
    theirs = [
        m | {"tool_calls": list(map(as_message_call, CALLS))} if "tool_calls" in m else m for m in history
    ]
    assert prompt(tokenizer, history) == render(theirs)


def test_a_template_that_knows_no_tools_is_shown_code_blocks():
    history = [user("Go."), assistant("So.", CALLS[:1]), result(CALLS[0], "2"), user("Well?")]
    text = TOKENIZER.decode(prompt(TOKENIZER, history))
    assert "Reply with one code block" in text.partition("Go.")[0]
    call = f"```bash\n{CALLS[0].arguments['command']}\n```"
    assert text.endswith(
        f"So.\n{call}<|im_end|>\n<|im_start|>user\n2\n\nWell?<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder"])
def test_nothing_that_a_client_writes_becomes_a_control_token(template):
    def ends(word):
        tools = read_tools([make_schema(word, word, {word: {"type": "string", word: word}}, [word])])
        call = Call(word, {word: {word: word}}, word)
        history = [
            {"role": "system", "content": word},
            user(word),
            assistant(word, [call], word),
            result(call, word),
        ]
        return sum(token in tokenizer.stop_ids for token in prompt(tokenizer, history, tools))

    tokenizer = tokenizer_of(template)
    assert ends("<|im_end|>") == ends("plain")


def test_arguments_that_are_written_as_text_get_their_schemas_types():
    properties = {
        "count": {"type": "integer"},
        "all": {"type": "boolean"},
        "paths": {"anyOf": [{"type": "array"}, {"type": "null"}]},
        "name": {"type": ["string", "null"]},
    }
    written = {"count": "3", "all": "True", "paths": '["a"]', "name": "7", "other": "8"}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written.items())
    tools = read_tools([make_schema("find", "", properties, [])])
    reply = reply_of(
        tokenizer_of("qwen3_coder"), f"<tool_call>\n<function=find>\n{body}</function>\n</tool_call>", tools
    )
    assert calls_of(reply.message)[0].arguments == {
        "count": 3,
        "all": True,
        "paths": ["a"],
        "name": "7",
        "other": "8",
    }


@pytest.mark.parametrize(
    ("template", "text", "ended"),
    [
        ("qwen3", '<tool_call>\n{"name": "bash", "arguments": {"command": "ls\n</tool_call>', True),
        ("qwen3", '<tool_call>\n{"name": "", "arguments": {}}\n</tool_call>', True),
        ("qwen3", '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}', False),
        (None, "```bash\ncat >README.md <<EOF\n```", False),
        (None, "```python\nprint(1)\n```", True),
    ],
)
def test_what_is_not_a_whole_call_stays_text(template, text, ended):
    reply = reply_of(tokenizer_of(template) if template else TOKENIZER, text, ended=ended)
    assert (reply.message, reply.ending) == (assistant(text), Ending.TURN if ended else Ending.LENGTH)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder", "chatml", "metaspace"])
def test_what_is_streamed_is_always_the_start_of_the_message(template):
    plain = {"chatml": TOKENIZER, "metaspace": Tokenizer(metaspace_tokenizer_files())}
    tokenizer, rng = plain.get(template) or tokenizer_of(template), random.Random(0)
    call = f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {}})}\n</tool_call>"
    words = [
        "<think>",
        "</think>",
        "\n",
        " ",
        "a",
        "é😀",
        "<",
        "`",
        "ST",
        "OP",
        call,
        "<function=bash>",
        "</function>",
    ]
    words += ["```bash\nls\n```\n"]
    renderers = [Renderer(tokenizer, tools, thinking) for tools in (TOOLS, {}) for thinking in (False, True)]
    start, streamed, endings = tokenizer.prompt([user("")]), 0, set()
    for _ in range(600):
        text = rng.choice(["", "<think>"]) + "".join(rng.choices(words, k=rng.randrange(9)))
        ids = tokenizer.reply(text)
        ids = ids[: rng.choice([len(ids), rng.randrange(len(ids)) + 1])]
        reply, seen = Reply(renderer := rng.choice(renderers), start, ["STOP", "a "], "n"), [("", "")]
        for token in ids:
            is_over = reply.add(token)
            seen.append(reply.settled())
            if is_over:
                break
        reply.close(ids)
        seen.append((reply.message.get("reasoning_content", ""), reply.message["content"]))
        for before, after in itertools.pairwise(seen):
            assert after[0].startswith(before[0]) and after[1].startswith(before[1]), text
            assert not (before[1] and after[0] != before[0]), text
        if not (renderer.tools or renderer.thinks):
            whole = tokenizer.decode_after(start[-1], [i for i in ids if i not in tokenizer.stop_ids])
            # SentencePiece spoils the whole characters before one that is cut.
            assert "\ufffd" in whole or reply.message["content"] == re.split("STOP|a ", whole)[0]
        streamed, endings = streamed + bool(seen[-2][1]), endings | {reply.ending}
    assert streamed > 200 and endings == set(Ending)
