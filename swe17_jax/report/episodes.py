"""Shows episodes as text, for the terminal and for the report."""

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from swe17_jax.records import Episode, Segment
from swe17_jax.tokenizer.text import Tokenizer

# A terminal would obey these, and a model or its tools may have written them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Escapes the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _versions(versions: np.ndarray) -> str:
    low, high = versions.min(), versions.max()
    return f"version {low}" if low == high else f"versions {low} to {high}"


def headline(episode: Episode, reward: float | None = None) -> str:
    """One line that sums an episode up. `reward` is what it was trained with, if it was."""
    score = "left out" if episode.score is None else f"score {episode.score:g}"
    penalty = f", {reward:g} after the length penalty" if reward not in (None, episode.score) else ""
    if not episode.segments:
        return plain(f"{score} ({episode.reason}); no tokens")
    versions = np.concatenate([segment.samples.versions for segment in episode.segments])
    breaks = f"{episode.rewrites} rewrites" if episode.rewrites else f"{episode.compactions} compactions"
    return plain(
        f"{score} ({episode.reason}){penalty}; stop: {episode.stop}; {episode.turns} turns, "
        f"{episode.length} tokens, {episode.tool_s:.2f} s in tools, {breaks}; "
        f"{_versions(versions)}"
    )


def verdict(episode: Episode) -> list[tuple[str, str]]:
    """What the agent changed and what the grader saw, each with its title."""
    return [(title, text) for title, text in (("Diff", episode.diff), ("Detail", episode.detail)) if text]


def _replies(segment: Segment) -> list[np.ndarray]:
    """For each reply, its indices among the segment's sampled tokens."""
    return np.split(np.arange(len(segment.positions)), np.flatnonzero(np.diff(segment.positions) > 1) + 1)


class Passage(NamedTuple):
    """A run of given tokens, or of sampled ones."""

    kind: str  # "prompt", "observation", "turn" or "summary"
    title: str
    span: slice  # of its segment's tokens
    sampled: np.ndarray  # its indices among the segment's sampled tokens


def contexts(episode: Episode) -> Iterator[tuple[str, Segment, list[Passage]]]:
    """For each context of an episode: a title, its segment, and its passages in order."""
    turn = 0
    for number, segment in enumerate(episode.segments, 1):
        replies = _replies(segment)
        passages = []
        end = 0
        for reply in replies:
            first, last = segment.positions[reply[[0, -1]]]
            given = "observation" if end else "prompt"
            passages.append(Passage(given, given.title(), slice(end, first), reply[:0]))
            is_summary = episode.summary_tokens and reply is replies[-1] and number < len(episode.segments)
            if is_summary:
                kind, title = "summary", "Summary"
            else:
                turn += 1
                kind, title = "turn", f"Turn {turn}"
            end = last + 1
            title += f" ({len(reply)} tokens, {_versions(segment.samples.versions[reply])})"
            passages.append(Passage(kind, title, slice(first, end), reply))
        yield f"Context {number} of {len(episode.segments)}: {len(segment.tokens)} tokens", segment, passages


def transcript(episode: Episode, tokenizer: Tokenizer) -> Iterator[str]:
    """Every token of every context. Text is set off by a margin, so that it cannot pass for a heading."""
    for title, segment, passages in contexts(episode):
        yield title
        for passage in passages:
            text = plain(tokenizer.decode(segment.tokens[passage.span])).strip("\n")
            margin = "  > " if len(passage.sampled) else "  | "
            yield f"  {passage.title}\n" + textwrap.indent(text, margin, bool)
    for title, text in verdict(episode):
        yield f"{title}\n" + textwrap.indent(plain(text).strip("\n"), "  | ", bool)
