"""A JAX profile of chosen steps."""

import dataclasses
import os
import re
from typing import Self

import jax

from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.progress import say


@dataclasses.dataclass(frozen=True)
class ProfileConfig:
    """Which steps to profile, and where the capture goes."""

    steps: str = option("", "A step, such as 5, or a range, such as 5-7, to capture for XProf or Perfetto.")
    dir: str = option("profiles", "The folder on this machine that the capture goes to.")

    def __post_init__(self) -> None:
        require(
            not self.steps or (self.range and self.range.start > 0),
            f"profile.steps is {self.steps!r}, not a step such as 5 or a range such as 5-7",
        )

    @property
    def range(self) -> range:
        """The chosen steps."""
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", self.steps)
        return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


class Profiler:
    """Captures everything that this process does during the chosen steps."""

    def __init__(self, config: ProfileConfig) -> None:
        self._steps, self._folder, self._on = config.range, os.path.expanduser(config.dir), False
        if self._steps:
            os.makedirs(self._folder, exist_ok=True)  # so that a bad folder is refused before any work

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.at(0)

    def at(self, step: int) -> None:
        """Tells the profiler which step is under way, so that it starts or stops. 0 stands for none."""
        if step in self._steps and not self._on:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # which would slow the agents and the scheduler several times
            jax.profiler.start_trace(self._folder, profiler_options=options)
            self._on = True
        elif self._on and step not in self._steps:
            self._on = False
            say(f"Writing the profile to {self._folder}")
            jax.profiler.stop_trace()
