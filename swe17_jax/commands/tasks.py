"""`swe17 tasks STEP`: the steps that build a task set."""

import importlib

from swe17_jax.commands.flags import parse
from swe17_jax.errors import require

# Each step's module, config class, function and description. A module is imported only when its step runs.
STEPS = {
    "import": (
        "curation.importing",
        "ImportConfig",
        "import_tasks",
        "Convert a public data set to a task file.",
    ),
    "synth": ("curation.synth", "SynthConfig", "synth", "Plant bugs in a Python repository or in solutions."),
    "check": (
        "curation.check",
        "CheckConfig",
        "check",
        "Keep the tasks that fail, can be solved and leak nothing.",
    ),
    "harden": (
        "curation.harden",
        "HardenConfig",
        "harden",
        "Attack each verifier, and mend it or drop the task.",
    ),
    "calibrate": (
        "commands.calibrate",
        "CalibrateConfig",
        "calibrate",
        "Keep the tasks in a band of solve rates.",
    ),
    "demonstrate": (
        "commands.demonstrate",
        "DemonstrateConfig",
        "write_demonstrations",
        "Have a script solve the tasks with the agent's tools, as data for sft.",
    ),
    "grade": ("curation.submissions", "GradeConfig", "grade_file", "Grade submitted files."),
}


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    if argv[:1] in (["-h"], ["--help"], ["help"]):
        print(title, "", *(f"  {name:13}{step[-1]}" for name, step in STEPS.items()), sep="\n")
        print("\n`swe17 tasks STEP --help` lists a step's flags.")
        return
    require(argv and argv[0] in STEPS, f"`swe17 tasks` takes one of: {', '.join(STEPS)}")
    path, config, function, text = STEPS[argv[0]]
    module = importlib.import_module(f"swe17_jax.{path}")
    base, defaults = getattr(module, config)(), getattr(module, "defaults", None)
    getattr(module, function)(parse(f"swe17 tasks {argv[0]}: {text}", argv[1:], base, defaults))
