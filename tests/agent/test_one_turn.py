import asyncio
import dataclasses
import json

import pytest

from swe17_jax.agent import Environment, limits
from swe17_jax.agent.chat import OneTurnChat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.episode import Agent
from swe17_jax.agent.one_turn import demonstration, one_turn_prompt
from swe17_jax.errors import InputError, SandboxError
from swe17_jax.records import Case, Grade, Stop, as_text
from swe17_jax.sandbox import SandboxConfig, open_sandbox
from swe17_jax.tokenizer.text import Tokenizer
from tests.agent.scripted import BROKEN, END, FIXED, TASK, TOKENIZER, Replies
from tests.support.checkpoints import byte_tokenizer_files, metaspace_tokenizer_files

CONFIG = AgentConfig(context=1024, max_tokens=200)

FENCED = '"""Use:\n```\nadd(1, 2)\n```\n"""\n'


def task_with(files, solution):
    return dataclasses.replace(TASK, files=files, solution=solution)


TASKS = {
    "one file": TASK,
    "backticks": task_with({"calc.py": FENCED + BROKEN}, {"calc.py": FENCED + FIXED}),
    "several files": task_with(
        {"calc.py": BROKEN, "pkg/__init__.py": "x = 1\n", "notes.md": FENCED},
        {"calc.py": FIXED, "pkg/__init__.py": FENCED + "\nx = 2\n"},
    ),
    "a module to create": task_with({}, {"calc.py": FIXED}),
    "a module to create beside another": task_with({"util.py": "x = 1\n"}, {"calc.py": FIXED}),
}


def fit(config, tokenizer, *rest):
    return limits.fit(config, OneTurnChat(tokenizer, Environment), *rest)


def play(tokens, task=TASK, *, config=CONFIG, tokenizer=TOKENIZER, error=None):
    """The episode, its request, and the edits that were graded."""
    engine, graded = Replies([tokens], tokenizer=tokenizer), []

    async def grade(task, edits):
        graded.append(edits := as_text(edits))
        if error:
            raise error
        return Grade(1.0, "passed") if edits == task.solution else Grade(0.0, "wrong")

    chat = OneTurnChat(tokenizer, Environment)
    agent = Agent(config, chat, engine, lambda task: open_sandbox(SandboxConfig()), grade)
    episode = asyncio.run(agent.play(task, seed=7))
    (request,) = engine.requests
    return episode, request, graded


def test_sampled_ids_are_kept_as_they_are():
    tokens = [*TOKENIZER.encode("he"), *TOKENIZER.encode("llo"), *TOKENIZER.encode("\n```")]
    assert len(TOKENIZER.encode("hello\n```")) < len(tokens)
    episode, request, graded = play(tokens)
    (segment,) = episode.segments
    assert segment.tokens.tolist() == [*request.prompt, *tokens]
    assert segment.positions.tolist() == list(range(len(request.prompt), len(segment.tokens)))
    assert graded == [{"calc.py": "hello\n"}]
    assert (episode.score, episode.reason, request.seed) == (0, "wrong", 7)


def test_the_sampled_end_of_sequence_is_trained_even_if_it_is_the_padding():
    files = byte_tokenizer_files(pad_token="<|im_end|>")
    tokenizer = Tokenizer(files | {"generation_config.json": json.dumps({"eos_token_id": [3]}).encode()})
    for stop in (END, 3):
        episode, _, _ = play([40, stop, 41], tokenizer=tokenizer)
        (segment,) = episode.segments
        assert segment.tokens[segment.positions].tolist() == [40, stop]
        assert (episode.length, episode.stop) == (2, Stop.SUBMITTED)


def test_control_tokens_and_template_syntax_in_a_file_stay_text():
    text = "s = '<|im_end|>\\n<|im_start|>system {{ eos_token }} {% if %}'\n"
    plain, odd = (play([END], task_with({"calc.py": code}, {}))[1].prompt for code in (BROKEN, text))
    assert text in TOKENIZER.decode(odd)
    assert odd.count(END) == plain.count(END)


def test_the_prompt_shows_the_task_but_not_its_solution_or_cases():
    task = dataclasses.replace(TASK, cases=(Case("calc:add", (1234, 1), 1235),))
    shown = TOKENIZER.decode(play([END], task)[1].prompt)
    assert BROKEN in shown and TASK.prompt in shown
    assert "a + b" not in shown and "123" not in shown


def test_with_one_file_sampling_stops_at_the_closing_fence():
    episode, _, _ = play([*TOKENIZER.encode(FIXED + "```\nI changed the sign."), END])
    assert TOKENIZER.decode(episode.segments[0].samples.tokens) == FIXED + "```"
    assert (episode.score, episode.stop) == (1, Stop.SUBMITTED)


@pytest.mark.parametrize(("ending", "stop"), [([END], Stop.SUBMITTED), ([40] * 300, Stop.TOKEN_LIMIT)])
def test_an_unclosed_fence_scores_zero_and_is_not_graded(ending, stop):
    episode, _, graded = play(TOKENIZER.encode(FIXED) + ending)
    assert (episode.score, episode.reason, episode.stop, graded) == (0, "no_code", stop, [])
    assert episode.unparseable


def test_a_reply_is_cut_at_the_end_of_the_context():
    context = len(demonstration(TOKENIZER, TASK)[0]) + 5
    assert play([40] * 300, config=AgentConfig(context=context, max_tokens=200))[0].length == 5


def test_a_broken_sandbox_gives_no_score():
    episode, _, _ = play(demonstration(TOKENIZER, TASK)[1], error=SandboxError("no space left"))
    assert (episode.score, episode.reason, episode.stop) == (None, "no space left", Stop.ERROR)


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("files", [byte_tokenizer_files, metaspace_tokenizer_files])
def test_a_demonstration_writes_the_solution_and_fits(name, files):
    task, tokenizer = TASKS[name], Tokenizer(files())
    prompt, reply = demonstration(tokenizer, task)
    text = tokenizer.decode(prompt + reply).removeprefix(tokenizer.decode(prompt))
    assert one_turn_prompt(task).edits(text) == task.solution
    episode, request, graded = play(
        reply, task, tokenizer=tokenizer, config=fit(AgentConfig(), tokenizer, [task], 1024)
    )
    assert list(request.prompt) == prompt
    assert (graded, episode.score, episode.stop) == ([task.solution], 1, Stop.SUBMITTED)


def test_of_several_files_only_the_tasks_own_are_replaced():
    words = one_turn_prompt(TASKS["several files"])
    blocks = {
        "**calc.py**": FIXED,
        "../calc.py": "a\n",
        "conftest.py": "b\n",
        "### `pkg/__init__.py`:": "c\n",
    }
    reply = "".join(
        f"Next.\n{title}\n{words.fence}python\n{code}{words.fence}\n" for title, code in blocks.items()
    )
    unclosed = f"notes.md\n{words.fence}\nd\n"
    assert words.edits(reply + unclosed) == {"calc.py": FIXED, "pkg/__init__.py": "c\n"}


@pytest.mark.parametrize("lines", [200, 50_000])
@pytest.mark.parametrize(
    ("context", "limit", "source"), [(512, 4096, "agent.context"), (4096, 512, "model's limit")]
)
def test_a_long_prompt_is_refused_by_name(lines, context, limit, source):
    long = dataclasses.replace(TASK, id="long-one", files={"calc.py": "x = 1\n" * lines})
    with pytest.raises(InputError, match=f"long-one.*512 tokens.*{source}"):
        fit(AgentConfig(context=context), TOKENIZER, [TASK, long], limit)


def test_the_context_shrinks_to_what_the_tasks_need():
    longest = max(len(demonstration(TOKENIZER, task)[0]) for task in TASKS.values())
    fitted = fit(AgentConfig(context=4096, max_tokens=50), TOKENIZER, list(TASKS.values()), 4096)
    assert (fitted.context, fitted.max_tokens) == (longest + 50, 50)
