import dataclasses
import json

from swe17_jax.commands.flags import parse
from swe17_jax.distributed import world
from swe17_jax.distributed.processes import joined
from swe17_jax.errors import Error
from swe17_jax.run.replaying import ReplayConfig, replay
from swe17_jax.train.audit import Audit


def main(title: str, argv: list[str]) -> None:
    config = parse(title, argv, ReplayConfig())
    with joined(config.world):
        result = replay(config)
        world.follow()
        _show(result, config.json)


def _show(result: Audit, as_json: bool) -> None:
    verdict = "matches what was published" if result.matches else "no match"
    text = f"From step {result.from_step} to step {result.to_step}: digest {result.digest}, {verdict}"
    print(json.dumps(dataclasses.asdict(result)) if as_json else text)
    if not result.matches:
        unlike = f". Unlike in the run: {', '.join(result.differences)}" if result.differences else ""
        raise Error("; ".join(result.problems[:4]) + unlike)
