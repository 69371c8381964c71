from swe17_jax.commands import run
from swe17_jax.run.local import train


def main(title: str, argv: list[str]) -> None:
    run.main(title, argv, train)
