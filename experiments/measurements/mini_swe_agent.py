"""Trains SmolLM2-135M-Instruct through mini-swe-agent, as PyPI has it and with its own default prompts.

pip install --target PACKAGES mini-swe-agent
python -m experiments.measurements.mini_swe_agent experiments/results/mini_swe_agent.json PACKAGES FOLDER

The model is far too small for a repair, so each task asks for one file to be made. The run is in lockstep, so
its staleness is 0, and is then replayed. It resumes if FOLDER holds it.
"""

import json
import subprocess
import sys
from pathlib import Path

from swe17_jax.records import Task
from swe17_jax.run import preset, run
from swe17_jax.tasks.files import dump_tasks

COMMAND = (
    "MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True "
    'python -P -m minisweagent --yolo --exit-immediately --model=openai/policy --task="$SWE17_PROMPT"'
)
SETTINGS = {
    "steps": 2,
    "lockstep": True,
    "agent.max_turns": 3,
    "agent.context": 2048,
    "agent.max_tokens": 96,
    "engine.slots": 8,
    "train.groups_per_step": 1,
    "rollout.eval_samples": 2,
}


def task(name: str) -> Task:
    prompt = f"The file {name} is missing. Create it with the bash command `touch {name}`."
    return Task(name, prompt, {"README": ""}, {name: ""}, command=f"test -f {name}")


def main(out: str, packages: str, folder: str) -> None:
    Path(folder).mkdir(exist_ok=True)
    paths = {"tasks": Path(folder, "train.jsonl"), "eval_tasks": Path(folder, "held_out.jsonl")}
    paths["tasks"].write_bytes(dump_tasks(map(task, ("newfile.py", "notes.txt", "hello.py"))))
    paths["eval_tasks"].write_bytes(dump_tasks(map(task, ("main.py", "todo.txt"))))
    own = {"run_dir": f"{folder}/run", "harness": COMMAND, "sandbox.packages": packages}
    rows = run(preset(**SETTINGS, **paths, **own))
    replay = [sys.executable, "-m", "swe17_jax", "replay", f"--run_dir={own['run_dir']}", "--json"]
    result = {
        "harness": next(Path(packages).glob("mini_swe_agent-*")).stem,
        "steps": rows[1:],
        "replay": json.loads(subprocess.run(replay, stdout=subprocess.PIPE).stdout),
    }
    Path(out).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
