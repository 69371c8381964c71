"""The settings of `swe17 plan`."""

import dataclasses

from swe17_jax.config import RunConfig
from swe17_jax.errors import require
from swe17_jax.options import option


@dataclasses.dataclass(frozen=True)
class PlanConfig(RunConfig):
    """The flags of a run, and the hardware to plan it for."""

    model: str = option("", "A hub id, a folder, or a config.json of any name. No weights are read.")
    topology: str = option(
        "", "GPUs, such as h100:8 or h200:64, or a TPU slice, such as v5p:8x8x16 or v6e:2x4."
    )
    slices: int = option(1, "How many such TPU slices make the one mesh.")
    seq_len: int = option(0, "Tokens in a context. 0: as --agent.context says.")
    role: str = option("both", "Whose programs to compile.", choices=("both", "train", "rollout"))
    kept_per_token: int = option(
        0, "Room for kept-sets: their mean size over a row's tokens. 0: as in a run."
    )
    hlo: str = option("", "A folder in which to write the text of each compiled program.")
    json: bool = option(False, "Print one JSON object.")

    def __post_init__(self) -> None:
        require(self.slices >= 1, "slices must be at least 1")
        require(min(self.seq_len, self.kept_per_token) >= 0, "seq_len and kept_per_token must be at least 0")
