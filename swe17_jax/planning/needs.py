"""What one program needs of a chip, whether a compiler said so or a formula."""

from typing import NamedTuple

from swe17_jax.planning.traffic import Collective
from swe17_jax.run.footprint import Spent


class Needs(NamedTuple):
    """A program's memory and traffic on one chip."""

    memory: Spent
    collectives: list[Collective] | None  # None if they are not known
    hlo: str = ""  # the compiled program, if there is one
