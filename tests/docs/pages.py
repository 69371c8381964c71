"""Finds the manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
# In the order of reading: each uses the files that the earlier ones made.
GUIDES = (
    "first-run.md",
    "guides/tasks.md",
    "guides/agent.md",
    "guides/harness.md",
    "guides/repository.md",
    "guides/ablation.md",
    "guides/many-machines.md",
    "guides/benchmark.md",
)
FENCED = re.compile(r"^(`{3,})(\w*)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def lines(self):
        """A shell block's commands, with continued lines joined."""
        return self.text.replace("\\\n", "").splitlines()


def blocks_of(page):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return [Block(page, language, body) for _, language, body in FENCED.findall(text)]
