"""Progress on stderr, so that stdout holds only results."""

import functools
import sys
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    """Prints a line without tearing the bars."""
    tqdm.write(message, file=sys.stderr)


say_once = functools.lru_cache(maxsize=256)(say)  # for what a polling loop would repeat


def bar(description: str, total: int, **options: Any) -> tqdm:
    # A log file gets a line now and then, not ten redraws a second.
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(desc=description, total=total, mininterval=interval, maxinterval=2 * interval + 10, **options)
