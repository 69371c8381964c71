from swe17_jax.cli.flags import parse
from swe17_jax.run.reading import EpisodesConfig, read_episodes


def main(title: str, argv: list[str]) -> None:
    for text in read_episodes(parse(title, argv, EpisodesConfig())):
        print(text)
