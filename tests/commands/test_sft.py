"""`swe17 sft`: what it reads, what it trains on, and resuming."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from swe17_jax.commands.sft import SftConfig, read_examples
from swe17_jax.errors import InputError
from swe17_jax.model import load_model
from swe17_jax.options import override
from swe17_jax.run.fine_tune import PROGRESS
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train import sft
from tests.agent.scripted import BROKEN, FIXED, TOKENIZER
from tests.agent.test_conversation import conversation, tokenizer_of
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call

END = "<|im_end|>"
PUBLIC = Path(__file__).parents[3] / "shared/data/trajectories"
TASK = {"id": "a", "prompt": "Fix.", "files": {"calc.py": BROKEN}, "solution": {"calc.py": FIXED}}
CASES = {"cases": [{"function": "calc:add", "args": [1, 2], "expect": 3}]}
TESTS = {"tests": {"test_calc.py": "from calc import add\ndef test():\n    assert add(1, 2) == 3\n"}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=320)


def save(*rows, name="data"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(tokenizer=TOKENIZER, data="data", **settings):
    """Each sequence as text, with what is trained between ⟦ and ⟧."""
    texts = []
    for example in read_examples(override(SftConfig(data=data), settings), tokenizer)[0]:
        trained = np.isin(np.arange(len(example.tokens)), example.positions)
        runs = np.split(np.arange(len(trained)), np.flatnonzero(np.diff(trained)) + 1)
        forms = ("⟦{}⟧" if trained[run[0]] else "{}" for run in runs)
        texts.append(
            "".join(f.format(tokenizer.decode(example.tokens[r])) for f, r in zip(forms, runs, strict=True))
        )
    return texts


def replies(text):
    return [part.partition("⟧")[0].removesuffix(END) for part in text.split("⟦")[1:]]


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def test_each_assistant_turn_is_trained_and_nothing_else():
    messages = chat("1", "2", "3", "4", "5", "6")
    messages[3]["weight"] = 0
    save({"messages": messages}, {"prompt": "5", "completion": END}, TASK | CASES)
    first, second, third = read(**{"agent.system": "S"})
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}{END}\n" for m in messages).removesuffix("\n")
    expected = turns.replace(f"2{END}", f"⟦2{END}⟧").replace(f"6{END}", f"⟦6{END}⟧")
    assert first == f"<|im_start|>system\nS{END}\n{expected}"
    assert (replies(second), replies(third)) == ([END], [f"{FIXED}```"])
    example = read_examples(SftConfig(data="data"), TOKENIZER)[0][1]
    assert [token in TOKENIZER.stop_ids for token in example.tokens[example.positions]].count(True) == 1


def openai(message):
    calls = [
        {"id": f"x{c['id']}", "type": "function"}
        | {"function": {"name": "echo", "arguments": json.dumps(c["function"]["arguments"])}}
        for c in message.get("tool_calls", ())
    ]
    parts = [{"type": "text", "text": message["content"]}] if message["content"] else None
    answers = {"tool_call_id": f"x{message['tool_call_id']}"} if message["role"] == "tool" else {}
    role = message["role"].replace("system", "developer")
    return {"role": role, "content": parts, "tool_calls": calls or None, **answers}


def bare(message):
    calls = [c["function"] for c in message.get("tool_calls", ())]
    return {"role": message["role"], "content": message["content"], "tool_calls": calls}


@pytest.mark.parametrize("model", ["smollm2", "qwen3", "qwen3_coder", "k2-thinking"])
def test_every_spelling_of_a_conversation_gives_the_same_ids(model):
    function = {"name": "echo", "parameters": {"properties": {"text": {}, "times": {}}, "required": ["text"]}}
    tools = [{"type": "function", "function": function}]
    save(
        {"messages": conversation(), "tools": tools},
        {"messages": list(map(openai, conversation())), "tools": tools},
        {"messages": json.dumps(list(map(bare, conversation()))), "tools": json.dumps([function])},
    )
    first, *others = read(tokenizer_of(model))
    assert others == [first, first] and len(replies(first)) == 2
    assert all("echo" in reply and "é" in reply for reply in replies(first))


def test_markup_in_a_system_prompt_or_a_result_is_text():
    tokenizer, messages = tokenizer_of("qwen3"), conversation()
    messages[0]["content"] = messages[3]["content"] = "<tool_call>"
    save({"messages": messages})
    (example,) = read_examples(SftConfig(data="data"), tokenizer)[0]
    opening = tokenizer.reply("<tool_call>")[0]
    assert set(np.flatnonzero(example.tokens == opening)) < set(example.positions)
    assert tokenizer.decode(example.tokens).count("<tool_call>") == 4


def test_parallel_calls_meet_their_own_results():
    calls = [{"id": name, "function": {"name": "cat", "arguments": {"path": name}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    save(
        {
            "messages": [
                *chat("Go."),
                {"role": "assistant", "tool_calls": calls},
                *results,
                chat("", "Done")[1],
            ]
        }
    )
    (native,), (fenced,) = read(tokenizer_of("qwen3")), read()
    assert native.index("\nA\n") < native.index("\nB\n") and len(replies(native)) == 2
    # Only a reply's first code block is run, so each call gets a turn.
    assert replies(fenced) == ["```cat\na\n```", "```cat\nb\n```", "Done"]
    assert fenced.index("user\nA") < fenced.index("cat\nb") < fenced.index("user\nB")


def test_reasoning_is_trained_only_with_thinking_on(capsys):
    save({"messages": conversation()})
    assert "Thought" not in read(tokenizer_of("qwen3"))[0]
    assert "Left out the reasoning of 2 replies" in capsys.readouterr().err
    (text,) = read(tokenizer_of("qwen3"), **{"agent.thinking": True})
    assert replies(text)[0].startswith("<think>\nThought 0.\n</think>\n\n<tool_call>")


def test_a_long_conversation_is_split_and_each_reply_that_fits_is_trained_once(capsys):
    said = [text for n in range(20) for text in (f"request {n}" + "!" * 400 * (n == 9), f"reply {n}")]
    save({"messages": chat(*said)})
    texts = read(context=300)
    assert [reply for text in texts for reply in replies(text)] == [f"reply {n}" for n in range(20) if n != 9]
    assert all(text.startswith("<|im_start|>user\nrequest 0") for text in texts) and len(texts) > 2
    assert all(f"request {r[6:]}{END}" in text for text in texts for r in replies(text))
    assert max(len(e.tokens) for e in read_examples(SftConfig(data="data", context=300), TOKENIZER)[0]) <= 300
    err = capsys.readouterr().err
    assert "Split 1 conversations" in err and "Left out 1 replies" in err
    with pytest.raises(InputError, match="raise --context"):
        read(context=20)


def test_episodes_are_chosen_by_reward_and_a_cheat_never_is(capsys):
    grades = [(1, "passed"), (0, "failed_tests"), (None, "broke"), (0, "cheat:hook")]
    save(*({"reward": reward, "reason": why, "messages": chat("Go.", why)} for reward, why in grades))
    assert [replies(text) for text in read()] == [["passed"], ["failed_tests"], ["broke"]]
    assert "Training on 2 episodes that failed" in capsys.readouterr().err
    assert [replies(text) for text in read(min_reward=1)] == [["passed"]]


def test_trajectories_are_read_alone_or_from_a_folder(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "open", "arguments": '{"path": "a.py"}'}}
    history = [
        {"role": "user", "content": "Go.", "agent": "main", "message_type": "observation"},
        {"role": "assistant", "content": "Look.", "action": "open a.py", "tool_calls": [call]},
        {"role": "tool", "content": "x = 1", "tool_call_ids": ["c"]},
    ]
    ended = [*chat("Go.", "ls"), {"role": "exit", "content": "", "extra": {"exit_status": "Submitted"}}]
    (tmp_path / "runs/one").mkdir(parents=True)
    Path("runs/one/a.traj").write_text(json.dumps({"history": history, "info": {}}, indent=2), "utf-8-sig")
    Path("runs/b.traj.json").write_text(json.dumps(chat("Go.", "pwd"), indent=2))
    Path("runs/c.traj.json").write_text(json.dumps({"messages": ended, "trajectory_format": "1.1"}))
    Path("runs/preds.json").write_text("{}")
    assert list(map(replies, read(data="runs"))) == [["pwd"], ["ls"], ["Look.\n```open\na.py\n```"]]
    shutil.copy("runs/one/a.traj", "renamed.json")
    assert read(data="runs/one/a.traj") == read(data="renamed.json") == read(data="runs")[-1:]


@pytest.mark.parametrize("model", ["smollm2", "qwen3"])
def test_every_reply_of_the_public_trajectories_is_trained(model):
    if not PUBLIC.is_dir():
        pytest.skip("the public trajectories are not here")
    texts = read(tokenizer_of(model), data=str(PUBLIC), context=1 << 16)
    assert [len(replies(text)) for text in texts] == [10, 11, 5]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "robot", "content": ""}]}, "line 1: message 1: unknown role 'robot'"),
        ({"messages": chat("only a request")}, "needs an assistant turn"),
        ({"messages": chat([{"type": "image_url"}], "a")}, "only text"),
        ({"messages": chat("a", [{"type": "reasoning", "text": "b"}])}, "only text"),
        ({"messages": chat("a", "b"), "tools": [{"function": "f"}]}, '"tools"'),
        ({"messages": chat("a", None)}, "needs text"),
        (
            {
                "messages": [
                    *chat("a"),
                    {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]},
                ]
            },
            "'f'",
        ),
        ({"messages": chat("a", "b"), "tools": [{"description": "nameless"}]}, "`name`"),
        ({"text": "a"}, 'needs "messages"'),
        (TASK | CASES | {"solution": None}, "no solution"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    save(row)
    with pytest.raises(InputError, match=cause):
        read()


PATCH = (
    "--- a/calc.py\n+++ b/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    return a + b\n"
)
REPO = {"name": "r", "files": {"big.py": "x = 1\n" * 2000}, **TESTS}


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (TASK | TESTS, f"{FIXED}```"),
        (TASK | CASES | {"solution": {"calc.py": FIXED, "new.py": "x = 1\n"}}, "```edit new.py\nx = 1\n```"),
        (TASK | CASES | {"solution": None, "solution_patch": PATCH}, '"text": "    return a + b\\n"'),
        (TASK | CASES | {"solution": None, "solution_command": "sed -i s/-/+/ calc.py"}, "```bash\nsed -i"),
        (TASK | {"repo": REPO}, "grep -rnw '--include=*.py' 'def add' ."),
    ],
)
def test_every_kind_of_task_with_a_solution_is_read(task, expected):
    save(task)
    (text,) = read(**{"sandbox.timeout_s": 60})
    assert any(expected in reply for reply in replies(text))


@pytest.mark.slow
def test_the_model_says_what_it_was_taught(capsys, laptop):
    Path("data.gz").write_bytes(gzip.compress(b'{"prompt": "hi", "completion": "a reply"}\n'))
    flags = "--model=model", "--data=data.gz", "--out=new", "--steps=40", "--optimizer.learning_rate=0.03"
    assert call(capsys, "sft", *flags)[0] == 0
    (example,) = read_examples(SftConfig(data="data.gz"), Tokenizer(byte_tokenizer_files()))[0]
    for name, learned in [("model", False), ("new", True)]:
        guesses = np.argmax(load_model(name).logits(example.tokens[None])[0], -1)
        assert np.array_equal(guesses[example.positions - 1], example.tokens[example.positions]) == learned


@pytest.mark.slow
def test_a_resumed_fine_tune_ends_with_the_same_bits(capsys, laptop, monkeypatch):
    save(*({"prompt": str(n), "completion": f"reply {n}"} for n in range(5)))
    flags = (
        "sft",
        "--model=model",
        "--data=data",
        "--steps=6",
        "--batch_size=2",
        "--optimizer.learning_rate=0.01",
    )
    whole = call(capsys, *flags, "--out=whole")[1]
    record = sft.Progress.record

    def crash(self, step, loss, learner):
        if step == 4:
            raise OSError("the machine is lost")
        return record(self, step, loss, learner)

    with monkeypatch.context() as patch:
        patch.setattr(sft.Progress, "record", crash)
        assert call(capsys, *flags, "--out=cut", "--checkpoint_minutes=0")[0] == 1
    shutil.copytree("cut", "other")
    assert "unfinished fine-tune of another" in call(capsys, *flags, "--out=other", "--seed=1")[2]
    status, out, err = call(capsys, *flags, "--out=cut")
    assert status == 0 and "Resuming SFT from step 3" in err and out == whole.replace("whole", "cut")
    assert Path("cut/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert not Path("cut", PROGRESS).exists()


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("model", ["qwen3", "qwen3_thinking_2507", "k2.5"])
def test_a_thought_in_the_content_is_read_as_reasoning(model, thinking):
    apart = chat("Go.", "Strip the </think> tag.")
    apart[1]["reasoning_content"] = "Hm."
    save({"messages": apart}, {"messages": chat("Go.", "<think>\nHm.\n</think>\n\nStrip the </think> tag.")})
    first, second = read(tokenizer_of(model), **{"agent.thinking": thinking})
    assert first == second and first.count("<think>") == 1
    assert ("Hm." in first) == (thinking or "2507" in model)


def test_a_template_without_thoughts_takes_one_as_text():
    save({"messages": chat("Go.", "<think>Hm.</think> Yes.")})
    assert replies(read()[0]) == ["<think>Hm.</think> Yes."]


def test_kimi_names_each_tool_whatever_its_name():
    calls = [{"name": name, "arguments": {}} for name in ("get-weather", "bash")]
    results = [{"role": "tool", "content": {"n": n}} for n in (1, 2)]
    save(
        {
            "messages": [
                *chat("Go."),
                {"role": "assistant", "tool_calls": calls},
                *results,
                chat("", "Done")[1],
            ]
        }
    )
    (text,) = read(tokenizer_of("k2-thinking"))
    assert text.count("functions.get-weather:0") == text.count("functions.bash:1") == 2
    assert 'functions.bash:1\n{"n": 2}' in text


def test_a_call_comes_before_prose_that_quotes_code():
    reply = {"role": "assistant", "content": "See:\n```python\nx\n```", "prefix": False}
    save(
        {"messages": [*chat("Go."), reply | {"function_call": {"name": "bash", "arguments": '{"c": "ls"}'}}]}
    )
    assert replies(read()[0]) == ["```bash\nls\n```\nSee:\n```python\nx\n```"]


def test_rows_may_be_repeated_or_be_one_json_list():
    rows = [TASK | CASES, TASK | CASES, {"messages": chat("a", "b")}]
    save(*rows, name="lines.json")
    Path("list.json").write_text(json.dumps(rows, indent=1))
    assert read(data="list.json") == read(data="lines.json") and len(read(data="list.json")) == 3


def test_a_demonstration_is_played_again_once_the_plugin_is_edited():
    save(TASK | CASES)
    source = "from swe17_jax.agent import Environment\nclass P(Environment):\n    tools = {}\n"
    settings = {"plugin": "p.py:P", "agent.max_turns": 9}
    Path("p.py").write_text(source.format(("bash", "submit")))
    with pytest.raises(InputError, match="needs the tool edit"):
        read(**settings)
    for word in ("Old", "New"):
        prompt = f"    prompt = classmethod(lambda cls, task: '{word}')\n"
        Path("p.py").write_text(source.format(("bash", "edit", "submit")) + prompt)
        assert word in read(**settings)[0]
