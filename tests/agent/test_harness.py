"""Outside harnesses, in real sandboxes. What is trained must be what the engine was asked for."""

import asyncio
import dataclasses
import json
import tempfile

import pytest

from swe17_jax.agent import Environment, Grade
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.harness import player
from swe17_jax.agent.trajectories import as_row
from swe17_jax.errors import Error, InputError
from swe17_jax.recipe.objective import Objective
from swe17_jax.records import Group, Stop
from swe17_jax.report.episodes import headline
from swe17_jax.rollout.lockstep import InWaves
from swe17_jax.sandbox import SandboxConfig, local, open_sandbox
from swe17_jax.store.groups import check_group, decode_group, encode_group
from swe17_jax.train.packing import pack
from swe17_jax.train.sft_data import Encoder
from swe17_jax.train.step import make_examples
from tests.agent.scripted import TASK, TOKENIZER, Replies, make_agent
from tests.agent.test_compaction import trained_contexts
from tests.agent.test_templates import tokenizer_of
from tests.support.harnesses import harness

# Not the ids that this text encodes to, so a reply that was encoded again would show.
ODD = [*(token for letter in "hello" for token in TOKENIZER.encode(letter)), *TOKENIZER.end_of_turn]
TOOLS = "[{'name': 'f', 'parameters': {'properties': {'a': {'type': 'number'}, 'b': {'type': 'string'}}}}]"


class Recorded(Replies):
    """Remembers every token that it drew, with all that the model saw before it."""

    def __init__(self, replies, tokenizer=TOKENIZER):
        super().__init__(replies, tokenizer=tokenizer)
        self.drawn = []

    async def generate(self, request):
        samples = await super().generate(request)
        tokens = (*request.prompt, *samples.tokens.tolist())
        self.drawn += [tokens[: end + 1] for end in range(len(request.prompt), len(tokens))]
        return samples


def play(code, replies=(ODD,) * 9, *, sampler=None, tokenizer=TOKENIZER, task=TASK, **options):
    sampler = sampler or Recorded(replies, tokenizer)
    agent = make_agent(sampler, harness=harness(code), tokenizer=tokenizer, task=task, **options)
    return asyncio.run(asyncio.wait_for(agent.play(task, 7), 120)), sampler


def assert_exact(episode, sampler):
    """Reads the contexts back from the trainer's packed rows."""
    assert episode.score is not None, episode.reason
    group = decode_group(encode_group(Group("add", (episode,))), "it")
    check_group(group, vocab_size=1000, context=4096, max_kept=1)
    examples, count = make_examples([group], [[1.0]], Objective(), replay=False)
    assert sorted(trained_contexts(pack(examples, count, 4096, 1))) == sorted(sampler.drawn) != []
    assert {request.context for request in sampler.requests} == set(sampler.released)


def test_a_conversation_is_one_segment_of_the_sampled_ids():
    code = """
history = PROMPT
for turn in range(3):
    history = [*history, ask(history, temperature=0, top_p=0.1, seed=1, frequency_penalty=1), user("On.")]
fix()
"""
    episode, sampler = play(code, system="Mine.")
    assert_exact(episode, sampler)
    assert (episode.score, episode.stop, episode.turns, episode.rewrites) == (1, Stop.SUBMITTED, 3, 0)
    (segment,) = episode.segments
    turn = "hello<|im_end|>\n<|im_start|>user\nOn.<|im_end|>\n<|im_start|>assistant\n"
    assert TOKENIZER.decode(segment.tokens).endswith(f"{turn}{turn}hello<|im_end|>")
    assert TOKENIZER.decode(segment.tokens).startswith("<|im_start|>system\nMine.")
    assert [m["content"] for m in episode.messages] == [TASK.prompt, *["hello", "On."] * 2, "hello"]


@pytest.mark.parametrize(("change", "rewrites"), [("1", 0), ("2", 1)])
def test_arguments_are_compared_by_value(change, rewrites):
    code = f"""
reply = ask(PROMPT, tools={TOOLS})
call = reply["tool_calls"][0]
assert json.loads(call["function"]["arguments"]) == {{"a": 1.0, "b": "é"}}
call["function"]["arguments"] = json.dumps({{"b": "é", "a": {change}}}, indent=3)
call["id"], reply["refusal"] = "renamed", None
ask([*PROMPT, reply, {{"role": "tool", "tool_call_id": "renamed", "content": "Done."}}], tools={TOOLS})
"""
    written = '<tool_call>\n{"name":"f",  "arguments":{"a":1.0,"b":"é"}}\n</tool_call>'
    tokenizer = tokenizer_of("qwen3")
    episode, sampler = play(code, [written, "Good."], tokenizer=tokenizer)
    assert_exact(episode, sampler)
    assert episode.rewrites == rewrites
    assert (written in tokenizer.decode(sampler.requests[1].prompt)) == (not rewrites)


def test_anthropics_blocks_continue_a_segment_too():
    code = """
tools = [{"name": "f", "input_schema": {}, "cache_control": {"type": "ephemeral"}}]
blocks = post({"messages": PROMPT, "tools": tools}, "/v1/messages")["content"]
del tools[0]["cache_control"]
result = {"type": "tool_result", "tool_use_id": blocks[2]["id"], "content": "Done."}
history = [*PROMPT, {"role": "assistant", "content": blocks}, user([result])]
assert post({"messages": history, "tools": tools}, "/v1/messages")["stop_reason"] == "end_turn"
"""
    written = '<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    episode, sampler = play(code, [written, "Good."], tokenizer=tokenizer_of("qwen3"), thinking=True)
    assert_exact(episode, sampler)
    assert (episode.turns, episode.rewrites) == (2, 0)


@pytest.mark.parametrize(
    ("then", "rewrites", "keeps_ids"),
    [
        ("ask(history)", 1, True),  # a retry
        ("ask([*history[:-1], user('Another way.')])", 1, True),
        ("history[1]['content'] = 'help'; ask([*history, second, user('On.')])", 1, False),
        ("history[2]['content'] = '[cut]'; ask([*history, second, user('On.')])", 1, False),
        ("ask([user('A summary.')])", 1, False),
        ("ask([user('A sub-agent.')]); ask([*history, second, user('On.')])", 1, True),
        ("second['content'] += '\\n'; ask([*history, second, user('On.')])", 0, True),
        ("ask([*history, second, user('On.')], tools=[{'name': 'new'}])", 1, False),
    ],
)
def test_a_rewritten_history_starts_a_segment_and_no_reply_is_trained_twice(then, rewrites, keeps_ids):
    episode, sampler = play(f"history = [*PROMPT, ask(PROMPT), user('On.')]\nsecond = ask(history)\n{then}")
    assert_exact(episode, sampler)
    assert (episode.rewrites, episode.compactions, len(episode.segments)) == (rewrites, 0, rewrites + 1)
    first = (*sampler.requests[0].prompt, *ODD)
    assert (sampler.requests[-1].prompt[: len(first)] == first) == keeps_ids
    assert len({request.seed for request in sampler.requests}) == len(sampler.requests)


@pytest.mark.parametrize("stripped", [False, True])
def test_a_thought_stays_in_the_context_only_if_the_harness_sends_it_back(stripped):
    code = f"""
reply = ask(PROMPT, reasoning_effort="none")
assert reply["reasoning_content"] == "Secret."
{"del reply['reasoning_content']" * stripped}
ask([*PROMPT, reply, user("On.")])
"""
    tokenizer = tokenizer_of("qwen3")
    episode, sampler = play(
        code, ["<think>\nSecret.\n</think>\n\nHi."] * 2, tokenizer=tokenizer, thinking=True
    )
    assert_exact(episode, sampler)
    assert ("Secret." in tokenizer.decode(sampler.requests[1].prompt), episode.rewrites) == (
        not stripped,
        stripped,
    )


def test_a_reply_that_was_cut_is_trained_as_far_as_it_went():
    code = """
first = ask(PROMPT, stop="ll")
history = [*PROMPT, first, user("On.")]
second = ask(history, max_tokens=1)
assert (first["content"], second["content"]) == ("he", "h")
assert ask([*history, second, user("On.")], max_tokens=99)["content"] == "hello"
"""
    episode, _ = play(code, max_tokens=5)
    (segment,) = episode.segments
    assert episode.stop == Stop.SUBMITTED and segment.samples.tokens.tolist() == ODD[:4] + ODD[:1] + ODD[:5]
    assert "assistant\nhell<|im_end|>\n<|im_start|>user\nOn." in TOKENIZER.decode(segment.tokens)


PARALLEL = """
history = [*PROMPT, ask(PROMPT)]
threads = [threading.Thread(target=ask, args=([*history, user(str(n))],)) for n in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""


def test_parallel_requests_are_sampled_together_and_each_is_recorded():
    class Together(Recorded):
        barrier = asyncio.Barrier(4)

        async def generate(self, request):
            if self.requests:
                await self.barrier.wait()
            return await super().generate(request)

    episode, sampler = play(PARALLEL, sampler=Together([ODD] * 5))
    assert_exact(episode, sampler)
    assert (episode.turns, episode.rewrites) == (5, 3)


@pytest.mark.parametrize(("limit", "turns"), [({"max_turns": 3}, 3), ({"total_tokens": 14}, 3)])
def test_parallel_requests_cannot_pass_a_limit(limit, turns):
    episode, sampler = play(PARALLEL, **limit)
    assert_exact(episode, sampler)
    assert episode.turns == turns and episode.length <= limit.get("total_tokens", 99)


def test_parallel_requests_in_lockstep():
    sampler = Recorded([ODD] * 10)
    agent = make_agent(sampler, harness=harness(PARALLEL))
    episodes = asyncio.run(asyncio.wait_for(InWaves().play(agent, [(TASK, 0), (TASK, 1)]), 120))
    assert [(episode.stop, episode.turns) for episode in episodes] == [(Stop.SUBMITTED, 5)] * 2


def test_a_reply_that_the_harness_hangs_up_on_in_mid_stream_is_trained_whole():
    code = """
with send({"messages": PROMPT, "stream": True}) as line:
    seen = b""
    while b"hello" not in seen:
        seen += line.recv(1)
ask([*PROMPT, {"role": "assistant", "content": "hel"}, user("On.")])
"""
    episode, sampler = play(code)
    assert_exact(episode, sampler)
    assert (episode.turns, episode.rewrites) == (2, 1)


def test_a_request_that_is_given_up_before_any_reply_leaves_no_trace():
    class Slow(Recorded):
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def generate(self, request):
            text = TOKENIZER.decode(request.prompt)
            if "Slow." in text:
                self.requests.append(request)
                self.started.set()
                try:
                    await asyncio.Future()
                finally:
                    self.cancelled.set()
            await (self.cancelled if "Again." in text else self.started).wait()
            return await super().generate(request)

    code = """
with send({"messages": [user("Slow.")], "stream": True}):
    first = ask(PROMPT)
ask([*PROMPT, first, user("Again.")])
"""
    episode, sampler = play(code, sampler=Slow([ODD] * 2))
    assert_exact(episode, sampler)
    assert (episode.turns, episode.rewrites) == (2, 0)


@pytest.mark.parametrize(
    ("kind", "outcome"), [("bubblewrap", "unreachable"), ("unisolated", "invalid_api_key")]
)
def test_an_episode_cannot_use_anothers_endpoint(kind, outcome):
    """The model tells the second harness the port of the first, which is waiting for a reply."""
    code = """
if PROMPT[0]["content"] == "first":
    ask([user("port " + PORT + ".")])
else:
    try:
        found = post({"messages": [user("intruder")]}, port=ask(PROMPT)["content"])["error"]["code"]
    except ConnectionRefusedError:
        found = "unreachable"
    ask([user("found " + found)])
"""

    class Informer(Replies):
        port, told, done = "", asyncio.Event(), asyncio.Event()

        async def generate(self, request):
            text = TOKENIZER.decode(request.prompt)
            self.requests.append(text)
            if "port " in text:
                self.port = text.partition("port ")[2].partition(".")[0]
                self.told.set()
                await self.done.wait()
            elif "found " in text:
                self.done.set()
            await self.told.wait()
            return await Replies([self.port]).generate(request)

    async def scenario():
        agent = make_agent(sampler, harness=harness(code), sandbox=SandboxConfig(kind))
        tasks = [dataclasses.replace(TASK, prompt=prompt) for prompt in ("first", "second")]
        return await asyncio.wait_for(asyncio.gather(*(agent.play(task, 0) for task in tasks)), 120)

    sampler = Informer([])
    assert [episode.turns for episode in asyncio.run(scenario())] == [1, 2]
    assert f"found {outcome}" in sampler.requests[-1] and "intruder" not in "".join(sampler.requests)


FOR_EVER = "history = PROMPT\nfix()\nwhile True: history = [*history, ask(history), user('On and on.')]"


@pytest.mark.parametrize(
    ("code", "limits", "score", "stop", "turns"),
    [
        (FOR_EVER, {"max_turns": 2}, 1, Stop.TURN_LIMIT, 2),
        (FOR_EVER, {"total_tokens": 14}, 1, Stop.TOKEN_LIMIT, 3),
        (FOR_EVER, {"context": 100}, 1, Stop.TOKEN_LIMIT, 2),  # it crashes on the error
        (FOR_EVER, {"total_observation_tokens": 25}, 1, Stop.OBSERVATION_LIMIT, 3),
        (
            "ask(PROMPT); fix(); print('Press a key', flush=True); time.sleep(99)",
            {"total_tool_s": 1.5},
            0,
            Stop.TIME_LIMIT,
            1,
        ),
        ("ask(PROMPT)", {}, 0, Stop.SUBMITTED, 1),
        ("post({'messages': [user('x' * 200)]}); ask(PROMPT); fix()", {"context": 100}, 1, Stop.SUBMITTED, 1),
    ],
    ids=["turns", "tokens", "context", "observations", "time", "no change", "its own compaction"],
)
def test_limits_are_scored_as_our_own_agents_are(code, limits, score, stop, turns):
    episode, _ = play(code, **limits)
    assert (episode.score, episode.stop, episode.turns) == (score, stop, turns)
    assert ("Press a key" in episode.detail) == (stop == Stop.TIME_LIMIT)


@pytest.mark.parametrize(("tools", "unparseable"), [(TOOLS, True), ("None", False)])
def test_a_reply_is_unparseable_only_if_it_had_tools_to_call(tools, unparseable):
    assert play(f"ask(PROMPT, tools={tools})")[0].unparseable == unparseable


def test_sft_reads_the_episodes_and_leaves_out_one_that_has_no_reply():
    rows = [("", as_row("add", play(code)[0], False)) for code in ("ask(PROMPT)", "1 / 0")]
    (example,) = Encoder(TOKENIZER, AgentConfig(), 1000).encode(rows)
    assert TOKENIZER.decode(example.tokens[example.positions]) == "hello<|im_end|>"


def test_an_exit_that_waits_for_no_thread_leaves_no_sandbox(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(local, "_open", set())
    sandbox = open_sandbox(SandboxConfig())
    assert sandbox.run(["true"]).exit_code == 0 and list(tmp_path.iterdir())
    local.close_all()
    assert not list(tmp_path.iterdir())


def test_the_wait_for_the_model_is_not_the_harnesss_time():
    class Slow(Replies):
        async def generate(self, request):
            await asyncio.sleep(2)
            return await super().generate(request)

    episode, _ = play("ask(PROMPT); fix()", sampler=Slow([ODD]), total_tool_s=1.5, timeout_s=0.001)
    assert (episode.score, episode.stop) == (1, Stop.SUBMITTED) and 0 < episode.tool_s < 1.5


@pytest.mark.parametrize(
    ("code", "limits", "cause"),
    [
        ("ask(PROMPT); fix(); 1 / 0", {}, "ZeroDivisionError"),
        ("import no_such_module", {}, "--sandbox.packages"),
        ("fix()", {}, "without getting a reply"),
        ("ask(PROMPT)", {"context": 20}, "--agent.context"),
    ],
)
def test_a_harness_that_fails_on_its_own_is_left_out(code, limits, cause):
    episode, _ = play(code, **limits)
    assert (episode.score, episode.stop) == (None, Stop.ERROR) and cause in episode.reason
    (stored,) = (group := decode_group(encode_group(Group("add", (episode,))), "it")).episodes
    check_group(group, vocab_size=1000, context=4096, max_kept=1)
    assert cause in headline(stored)


def test_a_command_that_never_works_ends_the_job(monkeypatch):
    monkeypatch.setattr(player, "_FAILURES_IN_A_ROW", 2)
    agent = make_agent(Replies([]), harness="no-such-program")
    assert asyncio.run(agent.play(TASK, 0)).score is None
    with pytest.raises(Error, match=r"2 episodes in a row .* no-such-program: command not found"):
        asyncio.run(agent.play(TASK, 1))


def test_a_failed_engine_is_not_blamed_on_the_harness():
    class Failing(Replies):
        async def generate(self, request):
            raise Error("the logits are not finite")

    with pytest.raises(Error, match="not finite"):
        play("while True: post({'messages': PROMPT})", sampler=Failing([]))


def test_the_prompt_stays_text_and_a_plug_in_gives_the_reward():
    class Echo(Environment):
        def reward(self, grade):
            return Grade(float(self.messages[0]["content"] == self.task.prompt), grade.reason)

    task = dataclasses.replace(TASK, prompt="$(touch x) `y` '\" {address} é\n\\")
    episode, _ = play("ask(PROMPT)", task=task, environment=Echo)
    assert (episode.score, episode.reason) == (1, "no_change")
    with pytest.raises(InputError, match="'add': its prompt has a NUL, or over 100,000 bytes"):
        play("", task=dataclasses.replace(TASK, prompt="x" * 100_001))


def test_its_calls_are_checked_for_cheating():
    call = json.dumps({"name": "f", "arguments": {"command": "git log --all"}})
    code = f"ask(PROMPT, tools={TOOLS}); fix()"
    episode, _ = play(code, [f"<tool_call>\n{call}\n</tool_call>"], tokenizer=tokenizer_of("qwen3"))
    assert (episode.score, episode.reason) == (0, "cheat:git_history")
