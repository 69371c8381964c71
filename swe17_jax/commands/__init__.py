"""The `swe17` program. Each command is a module here, with its flags and a `main`."""

import importlib
import logging
import os
import signal
import sys
from typing import NoReturn

import absl.logging

from swe17_jax.caches import keep_compiled_programs
from swe17_jax.distributed import cuda_plugin
from swe17_jax.errors import Error, require
from swe17_jax.sandbox import local

COMMANDS = {
    "run": "Train with RL: the trainer and rollouts on this machine. Resumes if the run exists.",
    "train": "The trainer alone, for rollout hosts to join. Resumes if the run exists.",
    "rollout": "One rollout host. Waits for the run, and leaves when it is done.",
    "plan": "Compile training and decoding for GPUs or TPUs, without any, and say whether they fit.",
    "preflight": "Check the bucket, the devices and the sandbox before a role starts.",
    "sft": "Fine-tune on demonstrations, as a warm start.",
    "eval": "Measure pass@k, with a confidence interval.",
    "tasks": "Build a task set: import, synth, check, harden, calibrate, demonstrate and grade.",
    "export": "Write a run's weights as a Hugging Face folder.",
    "serve": "Serve a model, or a run as it trains, over OpenAI's and Anthropic's APIs.",
    "status": "Say where a run stands.",
    "report": "Write an HTML report of one run or several, or print a run's metrics.",
    "episodes": "Print a step's episodes: turns, summaries, rewards, costs and weight versions.",
    "replay": "Recompute a run from its ledger, and compare the result with what was published.",
}
_RESUMABLE = ("run", "train", "tasks", "eval", "sft")
_USAGE = "\n".join(
    [
        "usage: swe17 COMMAND [--flag=value ...]\n",
        *(f"  {name:10}{text}" for name, text in COMMANDS.items()),
        "\n`swe17 COMMAND --help` lists a command's flags.",
    ]
)


def dispatch(argv: list[str]) -> int:
    """Runs a command, and returns its exit status."""
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_USAGE, file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    try:
        require(argv[0] in COMMANDS, f"unknown command {argv[0]!r}; there are: {', '.join(COMMANDS)}")
        command = importlib.import_module(f"{__name__}.{argv[0]}")
        command.main(f"swe17 {argv[0]}: {COMMANDS[argv[0]]}", argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError) as error:
        print(f"swe17: {error}", file=sys.stderr)
        return 1
    return 0


def _is_not_orbax_failing(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a traceback for a failed save, which we then report in one line."""
    text = logging.Formatter().format(record) if record.levelno >= logging.ERROR else ""
    return not (text and "orbax" in record.pathname + text)


def _report_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """After a failed save, tensorstore's other writes answer to a loop that Orbax has closed."""
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def main() -> NoReturn:
    """The entry point."""
    sys.unraisablehook = _report_unraisable
    keep_compiled_programs()
    for logger in (absl.logging.get_absl_logger(), logging.getLogger("asyncio")):
        logger.addFilter(_is_not_orbax_failing)
    if sys.argv[1:2] != ["plan"]:
        cuda_plugin.hide_if_no_gpu()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        sys.exit(dispatch(sys.argv[1:]))
    except KeyboardInterrupt:
        hint = " The same command resumes." if len(sys.argv) > 1 and sys.argv[1] in _RESUMABLE else ""
        print(f"\nswe17: interrupted.{hint}", file=sys.stderr, flush=True)
        try:
            local.close_all()
        finally:
            os._exit(130)  # after a second interrupt, threads are still at work; every write is atomic
