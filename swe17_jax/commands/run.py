from collections.abc import Callable
from typing import Any

from swe17_jax.commands.flags import parse
from swe17_jax.config import RunConfig, preset
from swe17_jax.distributed import world
from swe17_jax.distributed.config import WorldConfig
from swe17_jax.distributed.processes import joined
from swe17_jax.report.metrics import Row, describe_evaluation
from swe17_jax.run.local import run
from swe17_jax.run.stored import stored_config
from swe17_jax.store import documents, layout
from swe17_jax.store.backends import open_store
from swe17_jax.store.results import RunRecord


def _defaults(given: dict[str, Any]) -> RunConfig:
    """--run_dir alone is enough to resume. With --preset, the flags must say the whole config again."""
    if "run_dir" in given and "preset" not in given:
        record = documents.read(open_store(given["run_dir"]), layout.RUN, RunRecord)
        if record:
            return stored_config(record, given["run_dir"])
    return preset(given.get("preset", "default"))


def main(title: str, argv: list[str], command: Callable[[RunConfig], list[Row]] = run) -> None:
    config = parse(title, argv, RunConfig(), _defaults)
    with joined(WorldConfig() if command is run else config.world):
        for row in command(config):
            if "eval/errors" in row and not world.rank():
                print(describe_evaluation(row))
