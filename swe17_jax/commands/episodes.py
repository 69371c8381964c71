from typing import Any

from swe17_jax.commands.flags import parse
from swe17_jax.run.reading import EpisodesConfig, read_episodes


def _defaults(given: dict[str, Any]) -> EpisodesConfig:
    return EpisodesConfig(count=0) if given.get("json") else EpisodesConfig()


def main(title: str, argv: list[str]) -> None:
    for text in read_episodes(parse(title, argv, EpisodesConfig(), _defaults)):
        print(text)
