"""`swe17 report`: a run's metrics as a table or JSON, or an HTML page about several runs."""

import dataclasses
import json
import os
from pathlib import Path

from swe17_jax.commands.flags import parse
from swe17_jax.errors import Error, require
from swe17_jax.options import option
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.report.episodes import plain
from swe17_jax.report.metrics import Row, read_metrics
from swe17_jax.report.status import warn_if_collapsed
from swe17_jax.store.backends import RUN_DIR_HELP, is_bucket, open_store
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
    """Writes the HTML report of one run, or of several with commas between. A fork brings its parent."""
    # Matplotlib and JAX are slow to import, and the table needs neither.
    from swe17_jax.config import RunConfig
    from swe17_jax.report import charts, page
    from swe17_jax.report.gather import gather
    from swe17_jax.run.load import implied_settings, read_model_files, shared_settings

    check_output(out)
    # A slip must not replace a task file, or a run's own object.
    require(out.lower().endswith((".html", ".htm")), f"--out={out} must end in .html")
    parts = [run_dirs] if os.path.isdir(os.path.expanduser(run_dirs)) else run_dirs.split(",")
    stores = {name: open_store(name) for name in [part.strip() for part in parts if part.strip()] or [""]}
    require(len(stores) <= len(charts.COLOURS), f"a report overlays at most {len(charts.COLOURS)} runs")
    parents = _parents(stores, len(charts.COLOURS) - len(stores))
    names = _short_names(stores | parents)

    def read(name: str, store: Store) -> page.Run:
        record = read_run(store)
        tokenizer = Tokenizer(read_model_files(store, record))
        # A record lacks the flags that are newer than it, which would then all seem to differ.
        flags = shared_settings(RunConfig()) | implied_settings(record) | record.config
        return gather(names[name], store, flags, tokenizer, page.EPISODE_BYTES // len(names))

    runs = [read(name, store) for name, store in stores.items()]
    for name, store in parents.items():
        try:
            runs.append(read(name, store))
        except Error as error:
            _leave_out(name, error)
    write_whole(out, page.render(runs).encode(errors="backslashreplace"))
    say(f"Wrote {Path(out).expanduser().resolve()}")


def _parents(named: dict[str, Store], room: int) -> dict[str, Store]:
    """The runs that these were forked from, up to `room` of them, less those that are named already."""
    seen = {_place(store.url("")) for store in named.values()}
    buckets = {name.split("/")[2] for name in named if is_bucket(name)}
    found: dict[str, Store] = {}
    for parent in filter(None, [read_run(store).parent for store in named.values()]):
        try:
            if (place := _place(parent)) in seen:
                continue
            seen.add(place)
            # Whoever wrote the record must not choose where the user's credentials are sent.
            trusted = not is_bucket(parent) or parent.split("/")[2] in buckets
            require(trusted, "it is in a bucket that you did not name. To overlay it, add it to --run_dir")
            require(len(found) < room, "the report has no colour left for it")
            read_run(store := open_store(parent))
            found[parent] = store
        except (Error, OSError, ValueError, RuntimeError) as error:  # pathlib's, for what cannot be a path
            _leave_out(parent, error)
    return found


def _place(run_dir: str) -> str:
    """The same text for every way to write one --run_dir."""
    if is_bucket(run_dir):
        return "gs://" + "/".join(filter(None, run_dir.split("/")[1:]))
    return os.path.realpath(os.path.expanduser(run_dir))


def _leave_out(parent: str, why: Exception) -> None:
    say(plain(f"Leaving out the parent run {parent}: {why}"))


def _short_names(stores: dict[str, Store]) -> dict[str, str]:
    """Runs that are side by side go by the last part of their names."""
    parts = {name: store.url("").rpartition("/") for name, store in stores.items()}
    together = len({folder for folder, _, _ in parts.values()}) == 1
    return {name: last if together else name for name, (_, _, last) in parts.items()}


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
    rows = read_metrics(store)
    if config.json:
        for row in rows:
            print(json.dumps(row))
    else:
        _print_table(rows)
    warn_if_collapsed(store, rows)
