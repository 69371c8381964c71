import json

from swe17_jax.commands.flags import parse
from swe17_jax.run.planning import PlanConfig, describe, plan


def main(title: str, argv: list[str]) -> None:
    config = parse(f"{title} It takes the flags of `swe17 train` too.", argv, PlanConfig())
    result = plan(config)
    print(json.dumps(result) if config.json else describe(result))
