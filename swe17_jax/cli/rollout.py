from swe17_jax.cli.flags import parse
from swe17_jax.run.hosting import HostConfig, await_run, rollout


def main(title: str, argv: list[str]) -> None:
    title += " --engine.* and --devices.dtype default to the run's."
    # Bad flags are refused before the wait; after it, they are laid over the run's defaults.
    defaults = await_run(parse(title, argv, HostConfig()))
    rollout(parse(title, argv, defaults))
