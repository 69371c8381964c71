from swe17_jax.commands.flags import parse
from swe17_jax.distributed.processes import joined
from swe17_jax.run.hosting import HostConfig, await_run, rollout


def main(title: str, argv: list[str]) -> None:
    title += " --engine.slots, --engine.steps_per_call and --devices.dtype default to the run's."
    # Bad flags are refused before the wait; after it, they are laid over the run's defaults.
    config = parse(title, argv, HostConfig())
    with joined(config.world):
        rollout(parse(title, argv, await_run(config)))
