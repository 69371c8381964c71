"""Gathers what the report shows: every metric and ledger entry, and a sample of the episodes."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from markupsafe import Markup

from swe17_jax.errors import InputError, require
from swe17_jax.parallel import in_threads
from swe17_jax.progress import bar, say
from swe17_jax.protocols import Store
from swe17_jax.records import CHEAT, Episode
from swe17_jax.report import charts, page
from swe17_jax.report.metrics import Row, read_metrics
from swe17_jax.run.reading import episodes_of, groups_of
from swe17_jax.run.stored import read_model_files
from swe17_jax.store import documents, layout
from swe17_jax.store.backends import open_store
from swe17_jax.store.ledger import Entry, count_steps
from swe17_jax.store.outputs import check_output, write_whole
from swe17_jax.store.results import read_run
from swe17_jax.tokenizer.text import Tokenizer

_STEPS, _CHEATING_STEPS = 6, 4  # whose episodes are shown
_GROUPS, _CHEATS = 2, 3  # of each


def write_report(run_dirs: str, out: str) -> None:
    check_output(out)
    # A slip must not replace a task file, or a run's own object.
    require(out.lower().endswith((".html", ".htm")), f"--out={out} must end in .html")
    parts = [run_dirs] if os.path.isdir(os.path.expanduser(run_dirs)) else run_dirs.split(",")
    stores = {name: open_store(name) for name in [part.strip() for part in parts if part.strip()] or [""]}
    require(len(stores) <= len(charts.COLOURS), f"a report overlays at most {len(charts.COLOURS)} runs")
    for store in stores.values():
        read_run(store)
    parents = {name.rstrip("/").rpartition("/")[0] for name in stores}
    shared = len(parents.pop()) + 1 if len(parents) == 1 and parents != {""} else 0  # left out of their names
    runs = [
        _gather(name[shared:], store, page.EPISODE_BYTES // len(stores)) for name, store in stores.items()
    ]
    write_whole(out, page.render(runs).encode(errors="backslashreplace"))
    say(f"Wrote {Path(out).expanduser().resolve()}")


def _gather(name: str, store: Store, room: int) -> page.Run:
    say(f"Reading {name}")
    record, rows, steps = read_run(store), read_metrics(store), count_steps(store)
    keys = map(layout.ledger, range(1, steps + 1))
    read = in_threads(lambda key: documents.read_or_skip(store, key, Entry), keys)
    with bar("Reading the ledger", steps, iterable=filter(None, read), leave=False, delay=2) as entries:
        taken = (
            (e.step, e.epoch, [layout.host_of(k) for k in e.keys if layout.is_group(k)]) for e in entries
        )
        timeline = charts.timeline(steps, taken) if steps else ""
    tokenizer, shown = Tokenizer(read_model_files(store, record)), list[tuple[int, Markup]]()
    for step, title, episode in _sample(store, rows, steps):
        rendered = page.render_episode(title, episode, tokenizer)
        if (size := len(rendered.encode(errors="replace"))) <= room:
            shown.append((step, rendered))
            room -= size
    episodes = [rendered for _, rendered in sorted(shown, key=lambda pair: pair[0])]
    classes = {flag: record.fingerprints.get(flag, "") for flag in ("plugin", "objective")}
    return page.Run(name, record.config | classes, rows, timeline, episodes)


def _sample(store: Store, rows: list[Row], steps: int) -> Iterator[tuple[int, str, Episode]]:
    """Those that matter most come first, since the page may fill up."""
    cheating = sorted(
        (row["episode/cheat_frac"], row["step"]) for row in rows if row.get("episode/cheat_frac")
    )
    searched = [step for _, step in cheating[::-1][:_CHEATING_STEPS]]
    spread = np.linspace(min(steps, 1), steps, _STEPS).astype(int).tolist()
    for step in dict.fromkeys([*searched, steps, *spread]):
        wanted = _CHEATS if step in searched else 0
        for number, titled in enumerate(_readable(store, step)):
            cheats = [title for title, episode in titled.items() if episode.reason.startswith(CHEAT)][:wanted]
            ranked = sorted(titled, key=lambda title: titled[title].score or 0) * (number < _GROUPS)
            wanted -= len(cheats)
            for title in dict.fromkeys([*cheats, *ranked[-1:], *ranked[:1]]):
                yield step, title, titled[title]
            if number + 1 >= _GROUPS and not wanted:
                break


def _readable(store: Store, step: int) -> Iterator[dict[str, Episode]]:
    """Each group's episodes, by title. Groups may have been pruned, and anything damaged."""
    failures = []
    try:
        for group in groups_of(store, step):
            try:
                yield {title: episode for title, _, episode in episodes_of(store, step, *group)}
            except InputError as error:
                failures.append(error)
    except InputError as error:
        failures.append(error)
    finally:
        if failures:
            say(f"Leaving out episodes of step {step}: {failures[0]}")
