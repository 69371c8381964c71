"""`tasks calibrate`: keeps the tasks that a model solves at a rate within a band."""

import dataclasses
from typing import Any

from swe17_jax.commands.playing import PlayConfig, play_tasks, with_run_defaults
from swe17_jax.curation import pipeline
from swe17_jax.curation.calibrate import judge
from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.store.outputs import check_output


@dataclasses.dataclass(frozen=True)
class CalibrateConfig(PlayConfig):
    """The flags of `swe17 tasks calibrate`."""

    tasks: str = option("", "The task file to read.")
    samples: int = option(8, "Episodes of each task.")
    out: str = option("", pipeline.OUT_HELP)
    min_rate: float = option(0.01, "Tasks that are solved less often are dropped.")
    max_rate: float = option(0.5, "Tasks that are solved more often are dropped.")


def defaults(given: dict[str, Any]) -> CalibrateConfig:
    """The settings of the run or the preset among the flags given."""
    return with_run_defaults(CalibrateConfig(), given)


def calibrate(config: CalibrateConfig) -> None:
    """Plays the tasks, and writes those that are kept to --out."""
    require(config.tasks, "--tasks is missing")
    low, high, samples = config.min_rate, config.max_rate, config.samples
    require(
        samples >= 1 and any(low <= solved / samples <= high for solved in range(samples + 1)),
        f"no rate out of --samples={samples} lies from --min_rate={low} to --max_rate={high}",
    )
    check_output(config.out, config.tasks)
    played = play_tasks(config)
    results = zip(played.tasks, played.evaluation.scores, played.evaluation.reasons, strict=True)
    verdicts = [judge(task, scores, reasons, low, high) for task, scores, reasons in results]
    print(f"{pipeline.totals(verdicts)['signal']} of {len(verdicts)} groups had signal")
    # If none is kept, the episodes stay for a try with another band.
    pipeline.conclude(verdicts, config.out, played.journal if any(v.task for v in verdicts) else None)
