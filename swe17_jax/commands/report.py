import dataclasses
import json

from swe17_jax.commands.flags import parse
from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.report.metrics import read_metrics
from swe17_jax.store.backends import RUN_DIR_HELP, open_store
from swe17_jax.store.results import read_run

_COLUMNS = (
    "step",
    "eval/pass@1",
    "reward/mean",
    "entropy",
    "mismatch_kl",
    "staleness/mean",
    "sync/delta_frac",
)


@dataclasses.dataclass(frozen=True)
class ReportConfig:
    run_dir: str = option("", f"{RUN_DIR_HELP} With --out, several with commas between are overlaid.")
    out: str = option("", "Write the report to this HTML file, which needs nothing else.")
    json: bool = option(
        False, "Print every metric as JSON Lines, a row a step, instead of a table of the main ones."
    )


def main(title: str, argv: list[str]) -> None:
    config = parse(title, argv, ReportConfig())
    if config.out:
        require(not config.json, "--out and --json exclude each other")
        from swe17_jax.run.reporting import write_report  # Matplotlib and JAX are slow to import

        return write_report(config.run_dir, config.out)
    store = open_store(config.run_dir)
    read_run(store)
    if not config.json:
        print("  ".join(f"{name:>9}" for name in _COLUMNS))
    for row in read_metrics(store):
        cells = (
            ("" if row.get(name) is None else f"{row[name]:.4g}").rjust(max(len(name), 9))
            for name in _COLUMNS
        )
        print(json.dumps(row) if config.json else "  ".join(cells))
