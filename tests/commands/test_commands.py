import json
import os
from pathlib import Path

import huggingface_hub
import pytest

from swe17_jax.agent import Environment
from swe17_jax.agent.chat import OneTurnChat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.limits import fit
from swe17_jax.commands import COMMANDS
from swe17_jax.commands.flags import parse
from swe17_jax.commands.tasks import STEPS
from swe17_jax.config import RunConfig
from swe17_jax.options import flatten
from swe17_jax.tasks.files import load_tasks
from swe17_jax.tokenizer.text import Tokenizer
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call


def task(name, **changes):
    files = {"calc.py": "def add(a, b):\n    return a - b\n"}
    solution = {"calc.py": "def add(a, b):\n    return a + b\n"}
    cases = [{"function": "calc:add", "args": [1, 2], "expect": 3}]
    return json.dumps(
        {"id": name, "prompt": "Fix.", "files": files, "solution": solution, "cases": cases} | changes
    )


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    def no_hub(*args, **kwargs):
        raise OSError("404 Not Found")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", no_hub)
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=320)
    for name, text in {
        "gpt/config.json": '{"model_type": "gpt2"}',
        "later/run.json": '{"format": 2}',
        "foreign/run.json": '{"name": "theirs"}',
        "good": f"{task('a')}\n{task('b')}\n",
        "empty": "",
        "cut": f"{task('a')}\n{task('b')[:-9]}",
        "twice": f"{task('a')}\n{task('a')}",
        "escapes": task("a", files={"../x": ""}),
        "long": f"{task('a')}\n{task('b', prompt='word ' * 900)}",
        "unsolved": f"{task('a', solution={'calc.py': ''})}\n{task('b', solution={'calc.py': ''})}",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "unknown command 'frobnicate'"),
        ("run --tasks=empty", "empty"),
        ("run --tasks=cut", "line 2"),
        ("run --tasks=twice", "'a'"),
        ("run --tasks=escapes", "leaves the workspace"),
        ("run --tasks=absent", "absent"),
        ("run --tasks=long --model=model", "task 'b': its prompt is too long"),
        ("run --tasks=unsolved --model=model", "no training task's solution passes"),
        ("run --model=gpt", "unknown architecture 'gpt2'"),
        ("run --model=no/such", "'no/such' is not a folder, and the hub did not serve its config.json: 404"),
        ("run --model=/no/such", "not a folder or a hub id"),
        ("run --stepz=3", "stepz"),
        ("run --steps=many", "steps"),
        ("run tiny", "unexpected argument"),
        ("run --preset=huge", "unknown preset"),
        ("run --optimizer.name=sgd", "sgd"),
        ("run --sampling.top_p=0", "top_p"),
        ("run --sampling.temperature=0", "temperature"),
        ("run --sync.publish_every=4 --train.max_staleness=2", "max_staleness"),
        ("run --devices.tensor_parallel=3", "does not divide"),
        ("run --run_dir=good", "is a file"),
        ("run --flagfile=absent", "absent"),
        ("run --run_dir=s3://bucket/run", "neither a folder nor gs://"),
        ("train --run_dir=gs://", "not of the form gs://bucket"),
        ("train --tasks=cut", "line 2"),
        ("train --sync.codec=zip", "zip"),
        ("rollout", "--run_dir is required"),
        ("rollout --run_dir=absent --steps=3", "steps"),
        ("rollout --run_dir=absent --cache_dir=good", "--cache_dir cannot be used"),
        ("rollout --run_dir=absent --devices.tensor_parallel=3", "does not divide"),
        ("rollout --run_dir=later", "has format 2, and this swe17 reads format 1"),
        ("train --run_dir=later", "has format 2"),
        ("replay --run_dir=foreign", "run.json was not written by swe17"),
        ("replay --run_dir=absent", "no run"),
        ("status", "--run_dir is required"),
        ("status --run_dir=absent", "no run"),
        ("report --run_dir=model --json", "no run"),
        ("report --run_dir=absent,model --out=new.html", "no run"),
        ("report --out=new.html", "--run_dir is required"),
        ("report --run_dir=model --out=good", "must end in .html"),
        ("report --run_dir=model --out=new.html --json", "exclude each other"),
        ("export --run_dir=absent --out=new", "no run"),
        ("export --run_dir=absent --out=new --version=best", "none is the best"),
        ("export --run_dir=absent --out=new --version=newest", "not a number, latest or best"),
        ("export --run_dir=absent --out=model", "not empty"),
        ("eval --tasks=good", "either --model or --run_dir"),
        ("eval --model=model --tasks=long", "too long"),
        ("eval --model=model --predictions=p --samples=2", "needs --samples=1"),
        ("tasks", "takes one of: import"),
        ("tasks check --tasks=cut --out=new", "line 2"),
        ("tasks calibrate --model=model --tasks=good --out=new --samples=1", "no rate out of --samples=1"),
        ("sft --model=model --data=good", "--out is required"),
        ("sft --model=model --data=good --out=model", "not empty"),
        ("sft --model=model --data=cut --out=new", "cut, line 2"),
        ("sft --model=model --data=model --out=new", "holds no file whose name ends in .traj"),
        ("eval --model=model --tasks=good --episodes=good", "--episodes=good is also the input"),
        ("episodes --run_dir=absent --json --list", "exclude each other"),
        ("tasks demonstrate --tasks=good --out=new", "--model is missing"),
        ("tasks synth --repo=. --out=new --operators=typo", "'typo'"),
        ("run --preset=tiny --warm_start.tasks=3", "needs a --model"),
    ],
)
def test_bad_input_gets_a_short_message_and_writes_nothing(arguments, cause, tmp_path, capsys):
    before = set(tmp_path.rglob("*"))
    status, out, err = call(capsys, *arguments.split())
    message = err.splitlines()[-1]
    assert (status, out) == (1, "")
    assert cause in message
    assert len(message) < 400
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("command", ["train", "rollout", "status", "replay"])
def test_a_missing_bucket_is_named(command, bucket, capsys):
    status, _, err = call(capsys, command, "--run_dir=gs://absent/run")
    assert (status, "gs://absent/run: there is no such bucket" in err) == (1, True)


@pytest.mark.slow
def test_without_bubblewrap_the_message_names_the_flag(monkeypatch, capsys, laptop):
    monkeypatch.setitem(os.environ, "PATH", "")
    status, _, err = call(capsys, "run", "--preset=tiny")
    assert (status, "--sandbox.kind=unisolated" in err) == (1, True)
    evaluate = ["eval", "--model=model", "--tasks=good", "--samples=1", "--agent.max_tokens=2"]
    assert "pass@1: 0.0%" in call(capsys, *evaluate, "--sandbox.kind=unisolated")[1]


@pytest.mark.parametrize("command", [*(c for c in COMMANDS if c != "tasks"), *(f"tasks {s}" for s in STEPS)])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        call(capsys, *command.split(), "--help")
    out = capsys.readouterr().out
    assert "(default: " in out
    assert command != "run" or all(f"--{name} (default" in out for name in flatten(RunConfig()))


@pytest.mark.parametrize("start", ["", "\ufeff", "\ufeff# note\r\n", "\ufeff\r\n"])
def test_a_flag_file_as_windows_saves_it(start, tmp_path):
    (tmp_path / "flags").write_bytes(f"{start}--steps=7\r\n\r\n--noloss.replay\r\n--seed=1\r\n".encode())
    config = parse("", ["--flagfile=flags", "--seed", "2", "--lockstep"], RunConfig())
    assert (config.steps, config.loss.replay, config.seed, config.lockstep) == (7, False, 2, True)


def test_a_solution_that_cannot_fit_a_reply_gets_a_warning(capsys):
    tokenizer, tasks = Tokenizer(byte_tokenizer_files()), load_tasks("good")
    chat = OneTurnChat(tokenizer, Environment)
    roomy = fit(AgentConfig(), chat, tasks, 1024)
    assert capsys.readouterr().err == ""
    fit(AgentConfig(context=roomy.context - roomy.max_tokens + 5), chat, tasks, 1024)
    assert "2 tasks, such as 'a', do not fit a reply (--agent.context)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tpu_vm", "no_replay"])
def test_the_launch_files_parse(name):
    flagfile = Path(__file__).parents[2] / f"launch/{name}.flags"
    assert parse("", [f"--flagfile={flagfile}"], RunConfig()).run_dir != RunConfig().run_dir
