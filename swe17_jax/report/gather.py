"""Gathers what the report shows: every metric and ledger entry, and a sample of the episodes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from swe17_jax.errors import InputError
from swe17_jax.parallel import in_threads
from swe17_jax.progress import bar, say
from swe17_jax.protocols import Store
from swe17_jax.records import CHEAT, Episode
from swe17_jax.report import charts, page
from swe17_jax.report.episodes import plain
from swe17_jax.report.metrics import Row, read_metrics
from swe17_jax.report.status import warn_if_collapsed
from swe17_jax.report.step_episodes import episodes_of, groups_of
from swe17_jax.store import documents, layout
from swe17_jax.store.ledger import Entry, count_steps
from swe17_jax.store.results import read_run
from swe17_jax.tokenizer.text import Tokenizer

_STEPS, _CHEATING_STEPS = 6, 4  # whose episodes are shown
_GROUPS, _CHEATS = 2, 3  # of each


def gather(name: str, store: Store, flags: dict[str, Any], tokenizer: Tokenizer, room: int) -> page.Run:
    """Reads the run that has these flags for the report, with as many episodes as fit in `room` bytes."""
    say(f"Reading {plain(name)}")
    record, rows, steps = read_run(store), read_metrics(store), count_steps(store)
    keys = map(layout.ledger, range(1, steps + 1))
    read = in_threads(lambda key: documents.read_or_skip(store, key, Entry), keys)
    with bar("Reading the ledger", steps, iterable=filter(None, read), leave=False, delay=2) as entries:
        taken = (
            (e.step, e.epoch, [layout.host_of(k) for k in e.keys if layout.is_group(k)]) for e in entries
        )
        timeline = charts.timeline(steps, taken) if steps else ""
    shown: list[tuple[int, Markup]] = []
    for step, title, episode in _sample(store, rows, record.forked_at, steps):
        rendered = page.render_episode(title, episode, tokenizer)
        if (size := len(rendered.encode(errors="replace"))) <= room:
            shown.append((step, rendered))
            room -= size
    episodes = [rendered for _, rendered in sorted(shown, key=lambda pair: pair[0])]
    classes = {flag: record.fingerprints.get(flag, "") for flag in ("plugin", "objective")}
    warning = warn_if_collapsed(store, rows)
    return page.Run(name, flags | classes, rows, timeline, episodes, warning, record.parent, record.forked_at)


def _sample(store: Store, rows: list[Row], forked_at: int, steps: int) -> Iterator[tuple[int, str, Episode]]:
    """Those that matter most come first, since the page may fill up."""
    # A fork has the ledger of the steps that it shares with its parent, but not their groups.
    rows = [row for row in rows if row["step"] > forked_at]
    first, last = (forked_at + 1, steps) if steps > forked_at else (0, 0)
    cheating = sorted(
        (row["episode/cheat_frac"], row["step"]) for row in rows if row.get("episode/cheat_frac")
    )
    searched = [step for _, step in cheating[::-1][:_CHEATING_STEPS]]
    spread = np.linspace(first, last, _STEPS).astype(int).tolist()
    for step in dict.fromkeys([*searched, last, *spread]):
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
