"""`swe17 report`: a run's metrics as a table or JSON, or an HTML page about several runs."""

import dataclasses
import json
import os
from pathlib import Path

from swe17_jax.commands.flags import parse
from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.progress import say
from swe17_jax.report.metrics import Row, read_metrics
from swe17_jax.store.backends import RUN_DIR_HELP, open_store
from swe17_jax.store.outputs import check_output, write_whole
from swe17_jax.store.results import read_run
from swe17_jax.tokenizer.text import Tokenizer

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
    """The flags of `swe17 report`."""

    run_dir: str = option("", f"{RUN_DIR_HELP} With --out, several with commas between are overlaid.")
    out: str = option("", "Write the report to this HTML file, which needs nothing else.")
    json: bool = option(
        False, "Print every metric as JSON Lines, a row a step, instead of a table of the main ones."
    )


def write_report(run_dirs: str, out: str) -> None:
    """Writes the HTML report of one run, or of several with commas between."""
    # Matplotlib and JAX are slow to import, and the table needs neither.
    from swe17_jax.report import charts, page
    from swe17_jax.report.gather import gather
    from swe17_jax.run.load import read_model_files

    check_output(out)
    # A slip must not replace a task file, or a run's own object.
    require(out.lower().endswith((".html", ".htm")), f"--out={out} must end in .html")
    parts = [run_dirs] if os.path.isdir(os.path.expanduser(run_dirs)) else run_dirs.split(",")
    stores = {name: open_store(name) for name in [part.strip() for part in parts if part.strip()] or [""]}
    require(len(stores) <= len(charts.COLOURS), f"a report overlays at most {len(charts.COLOURS)} runs")
    records = {name: read_run(store) for name, store in stores.items()}
    parents = {name.rstrip("/").rpartition("/")[0] for name in stores}
    shared = len(parents.pop()) + 1 if len(parents) == 1 and parents != {""} else 0  # left out of their names
    runs = []
    for name, store in stores.items():
        tokenizer = Tokenizer(read_model_files(store, records[name]))
        runs.append(gather(name[shared:], store, tokenizer, page.EPISODE_BYTES // len(stores)))
    write_whole(out, page.render(runs).encode(errors="backslashreplace"))
    say(f"Wrote {Path(out).expanduser().resolve()}")


def _print_table(rows: list[Row]) -> None:
    print("  ".join(f"{name:>9}" for name in _COLUMNS))
    for row in rows:
        cells = {name: "" if row.get(name) is None else f"{row[name]:.4g}" for name in _COLUMNS}
        print("  ".join(cell.rjust(max(len(name), 9)) for name, cell in cells.items()))


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    config = parse(title, argv, ReportConfig())
    if config.out:
        require(not config.json, "--out and --json exclude each other")
        write_report(config.run_dir, config.out)
        return
    store = open_store(config.run_dir)
    read_run(store)
    if config.json:
        for row in read_metrics(store):
            print(json.dumps(row))
    else:
        _print_table(read_metrics(store))
