"""Speculative decoding with no second model: a draft is what followed the same tokens earlier in the context.

An edit mostly copies code that the agent has already read, so such drafts are often right. A draft is fed in
one pass, and a token is sampled after each of its tokens as usual. Since a draw depends only on the seed, the
position and the logits, every sample up to the first that differs from the draft is the one that plain
decoding gives. So drafts change the speed, and nothing that is recorded.
"""

from collections.abc import Sequence

import numpy as np

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8


def propose(tokens: np.ndarray, most: int) -> list[int]:
    """Returns what followed the latest of the longest earlier matches of the context's end.

    A short match is weak evidence, so the draft is at most twice as long as the match, unless that is long.
    """
    if most <= 0:
        return []
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while matched < min(_LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _SHORTEST_MATCH:
        return []
    size = most if matched == _LONGEST_MATCH else min(most, 2 * matched)
    return tokens[ends[-1] + 1 :][:size].tolist()


def count_valid(draft: Sequence[int], sampled: Sequence[int]) -> int:
    """How many samples hold: one, and one more for each leading token of the draft that was also sampled."""
    wrong = (number for number, token in enumerate(draft) if token != sampled[number])
    return 1 + next(wrong, len(draft))
