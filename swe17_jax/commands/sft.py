from swe17_jax.commands.flags import parse
from swe17_jax.config import with_preset
from swe17_jax.run.supervised import SftConfig, sft


def main(title: str, argv: list[str]) -> None:
    result = sft(parse(title, argv, SftConfig(), lambda given: with_preset(SftConfig(), given)))
    print(
        "Wrote {out} after {steps} steps; the loss went from {first_loss:.3f} to {last_loss:.3f}".format(
            **result
        )
    )
