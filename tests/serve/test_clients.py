"""The real openai and anthropic clients against the server, whose model is a script."""

import asyncio
import json
import threading

import anthropic
import msgspec
import openai
import pydantic
import pytest
import requests

from swe17_jax.agent import api
from swe17_jax.agent.api import app
from swe17_jax.errors import Error
from tests.agent.scripted import Replies
from tests.agent.test_templates import tokenizer_of
from tests.support.serving import serving

KEY = "a key"
HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks it up."}
OPENAI_TOOLS = [{"type": "function", "function": WEATHER | {"parameters": PARAMETERS}}]
ANTHROPIC_TOOLS = [WEATHER | {"input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]
CALLS = "".join(
    f'\n<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Köln", "Rome")
)
THOUGHTFUL = f"<think>\nTwo cities.\n</think>\n\nI will look.{CALLS}"


class Script:
    """Gives its `reply` a token at a time, as our engine does."""

    def __init__(self, tokenizer):
        self.tokenizer, self.reply, self.requests = tokenizer, "", []
        self.gate = threading.Event()  # holds back the last token
        self.gate.set()
        self.failure = None

    async def generate(self, request):
        self.requests.append(request)
        samples = await Replies([self.reply], tokenizer=self.tokenizer).generate(request)
        for count, token in enumerate(samples.tokens.tolist(), 1):
            await asyncio.sleep(0)
            if count == len(samples.tokens):
                await asyncio.to_thread(self.gate.wait, 120)
                if self.failure:
                    raise self.failure
            if request.watch(token):
                break
        return samples

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)


@pytest.fixture(scope="module")
def site():
    script = Script(tokenizer_of("qwen3"))
    with serving(script, script.tokenizer, KEY, context=2000) as server:
        yield script, server.url


@pytest.fixture
def script(site):
    site[0].__init__(site[0].tokenizer)
    return site[0]


@pytest.fixture
def gpt(site):
    with openai.OpenAI(
        base_url=f"{site[1]}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture
def claude(site):
    with anthropic.Anthropic(
        base_url=site[1], api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def unknown_fields(value):
    """Those that the client's own types do not declare."""
    if isinstance(value, list):
        return set().union(*map(unknown_fields, value))
    if not isinstance(value, pydantic.BaseModel):
        return set()
    return set(value.model_extra or ()) | unknown_fields(list(vars(value).values()))


def complete(gpt, streamed, messages=HELLO, **options):
    """The client itself puts a stream together."""
    if not streamed:
        found = gpt.chat.completions.create(model="m", messages=messages, **options)
        assert unknown_fields(found) <= {"reasoning_content"}
        return found
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in gpt.chat.completions.create(model="m", messages=messages, **options):
        assert unknown_fields(chunk) <= {"reasoning_content"}
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def message(claude, streamed, messages=HELLO, max_tokens=500, **options):
    options |= {"model": "m", "messages": messages, "max_tokens": max_tokens}
    if not streamed:
        found = claude.messages.create(**options)
        assert not unknown_fields(found)
        return found
    assert not unknown_fields(list(claude.messages.create(**options, stream=True)))
    with claude.messages.stream(**options) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


@both_ways
@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "tokens", "finish", "reason"),
    [
        ([], 500, "Hi é😀, you. END x", 22, "stop", "end_turn"),
        (["never", ". EN"], 500, "Hi é😀, you", 18, "stop", "stop_sequence"),
        ([], 5, "Hi é", 5, "length", "max_tokens"),
    ],
)
def test_text_and_how_it_ends(script, gpt, claude, streamed, stop, max_tokens, text, tokens, finish, reason):
    script.reply = "Hi é😀, you. END x"
    found = complete(gpt, streamed, stop=stop, max_completion_tokens=max_tokens)
    prompt = len(script.requests[-1].prompt)
    assert (found.choices[0].message.content, found.choices[0].finish_reason) == (text, finish)
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (prompt, tokens)
    assert found.usage.total_tokens == prompt + tokens

    found = message(claude, streamed, stop_sequences=stop, max_tokens=max_tokens)
    assert ([block.text for block in found.content], found.stop_reason) == ([text], reason)
    assert found.stop_sequence == (". EN" if stop else None)
    assert (found.usage.input_tokens, found.usage.output_tokens) == (prompt, tokens)
    assert claude.messages.count_tokens(model="m", messages=HELLO).input_tokens == prompt


@both_ways
def test_both_apis_give_the_model_one_conversation_of_thoughts_and_tools(script, gpt, claude, streamed):
    script.reply, options = THOUGHTFUL, {"tools": OPENAI_TOOLS, "reasoning_effort": "high"}
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO]
    (choice,) = complete(gpt, streamed, messages, **options).choices
    reply, calls = choice.message, choice.message.tool_calls
    assert (reply.reasoning_content, reply.content, choice.finish_reason) == (
        "Two cities.",
        "I will look.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Köln"}, {"city": "Rome"}]
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": t}
        for c, t in zip(calls, ("Rain", "Sun"), strict=True)
    ]
    script.reply = "Mixed."
    last = complete(gpt, streamed, [*messages, reply, *reversed(results)], **options).choices[0]
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("Mixed.", None, "stop")
    prompt = script.prompt
    assert "Be brief." in prompt and THOUGHTFUL in prompt and prompt.index("Rain") < prompt.index("Sun")

    script.reply = THOUGHTFUL
    options = {"tools": ANTHROPIC_TOOLS, "system": "Be brief.", "thinking": {"type": "adaptive"}}
    found = message(claude, streamed, **options)
    thought, text, *uses = found.content
    assert (thought.thinking, text.text, found.stop_reason) == ("Two cities.", "I will look.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": c}) for c in ("Köln", "Rome")]
    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "Rain"},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": [{"type": "text", "text": "Sun"}]},
    ]
    history = [*HELLO, {"role": "assistant", "content": found.content}, {"role": "user", "content": results}]
    message(claude, streamed, history, **options)
    assert script.prompt == prompt


def test_text_arrives_before_the_reply_has_ended(script, gpt, claude):
    script.reply = "Early"
    script.gate.clear()
    chunks = gpt.chat.completions.create(model="m", messages=HELLO, stream=True)
    assert next(text for chunk in chunks if (text := chunk.choices[0].delta.content)).startswith("E")
    with claude.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream:
        assert next(stream.text_stream).startswith("E")
        script.gate.set()
    chunks.close()


@both_ways
def test_a_client_that_waits_long_is_kept_on_the_line(script, gpt, claude, streamed, monkeypatch):
    monkeypatch.setattr(app, "_QUIET_S", 0)
    script.reply = "At last"
    assert complete(gpt, streamed).choices[0].message.content == "At last"
    assert message(claude, streamed).content[0].text == "At last"


def test_a_failed_engine_is_an_error_and_never_a_short_reply(script, gpt, claude, monkeypatch):
    script.reply, script.failure = "Some words", Error("the logits are not finite")
    for streamed, ours, theirs in [
        (False, openai.InternalServerError, anthropic.InternalServerError),
        (True, openai.APIError, anthropic.APIStatusError),
    ]:
        with pytest.raises(ours, match="not finite"):
            complete(gpt, streamed)
        with pytest.raises(theirs, match="not finite"):
            message(claude, streamed)
    monkeypatch.setattr(app, "_QUIET_S", 0)
    with pytest.raises(openai.APIConnectionError):
        complete(gpt, False)


@both_ways
@pytest.mark.parametrize("characters", [3000, 20_000_000])
def test_a_full_context_gets_the_error_that_clients_look_for(script, gpt, claude, streamed, characters):
    long = [{"role": "user", "content": "x" * characters}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2000 tokens") as caught:
        complete(gpt, streamed, long)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1999 max"
    ) as caught:
        message(claude, streamed, long)
    assert not unknown_fields(anthropic.types.ErrorResponse.model_validate(caught.value.body))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "unknown role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "So"}]}, "the assistant's"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n must be 1"),
        ({"stop": [""]}, "stop"),
        ({"tools": [{"type": "function"}]}, "name"),
        ({"tools": OPENAI_TOOLS, "tool_choice": "required"}, "cannot be forced"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ],
)
def test_a_bad_request_names_its_cause(script, gpt, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        complete(gpt, False, **options)
    assert openai.types.ErrorObject.model_validate(caught.value.body).type == "invalid_request_error"


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"\xff",
        b'{"messages": [{"role": "user", "content": "\\ud83d"}]}',
        b'{"messages": ' + b"[" * 100_000,
        b'{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": '
        b'"{\\"a\\": \\"\\\\ud83d\\"}"}]}, {"role": "user", "content": ""}]}',
    ],
    ids=range(5),
)
@pytest.mark.parametrize("path", ["chat/completions", "messages"])
def test_a_body_that_is_no_request(site, path, body):
    found = requests.post(f"{site[1]}/v1/{path}", body, headers={"x-api-key": KEY})
    assert (found.status_code, found.json()["error"]["type"]) == (400, "invalid_request_error")


def test_keys_sizes_and_paths(script, gpt, claude, site):
    with pytest.raises(openai.AuthenticationError):
        complete(gpt.with_options(api_key="another"), False)
    with pytest.raises(anthropic.AuthenticationError):
        message(claude.with_options(api_key="another"), False)
    assert requests.get(f"{site[1]}/v1/models").status_code == 401
    with pytest.raises(anthropic.RequestTooLargeError, match="32 MB"):
        message(claude, False, [{"role": "user", "content": "x" * (32 << 20)}])
    with pytest.raises(anthropic.BadRequestError, match="image"):
        message(claude, False, [{"role": "user", "content": [{"type": "image", "source": {}}]}])
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        gpt.embeddings.create(model="m", input="x")
    assert not script.requests
    for client in (gpt, claude):
        (model,) = client.models.list()
        assert model.id == client.models.retrieve("the/model").id == "the/model" and not unknown_fields(model)


def test_without_a_key_no_web_page_is_served(script):
    with serving(script, script.tokenizer) as server:
        for headers, status in [
            ({}, 200),
            ({"Origin": "http://localhost:3000"}, 200),
            ({"Origin": "https://example.com"}, 403),
            ({"Origin": "null"}, 403),
            ({"Host": "example.com"}, 403),
        ]:
            assert requests.get(f"{server.url}/v1/models", headers=headers).status_code == status


def test_the_fields_that_we_read_are_the_clients_own():
    def names(struct):
        return {field.name for field in msgspec.structs.fields(struct)}

    theirs = openai.types.chat.completion_create_params.CompletionCreateParamsStreaming.__annotations__
    assert names(api.openai._Body) - theirs.keys() == {"chat_template_kwargs", "top_k", "min_p"}  # vLLM's
    theirs = anthropic.types.message_create_params.MessageCreateParamsStreaming.__annotations__
    # Its newer versions leave these to `extra_body`.
    assert names(api.anthropic._Body) - theirs.keys() <= {"temperature", "top_k", "top_p"}
