"""`swe17 train`: the trainer alone. It takes the flags of `swe17 run`."""

from swe17_jax.commands.flags import parse
from swe17_jax.commands.run import defaults, print_evaluations
from swe17_jax.config import RunConfig
from swe17_jax.distributed.operations import follow
from swe17_jax.distributed.processes import joined
from swe17_jax.presets import PRESETS
from swe17_jax.run.start import start


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    config = parse(title, argv, RunConfig(), defaults)
    with joined(config.world):
        rows = start(config, PRESETS[config.preset], with_host=False)
        follow()  # only the leader prints
        print_evaluations(rows)
