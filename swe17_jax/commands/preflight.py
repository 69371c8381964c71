from typing import Any

from swe17_jax.commands.flags import parse
from swe17_jax.config import PRESETS
from swe17_jax.options import override
from swe17_jax.run.preflight import PreflightConfig, preflight


def _defaults(given: dict[str, Any]) -> PreflightConfig:
    return override(PreflightConfig(), PRESETS.get(given.get("preset", ""), {}))


def main(title: str, argv: list[str]) -> None:
    title += " It takes the flags of train and of rollout, and uses those that it can check."
    preflight(parse(title, argv, PreflightConfig(), _defaults))
