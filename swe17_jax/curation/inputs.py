"""New arguments for a function, made by changing known ones within their preconditions."""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from swe17_jax.curation.preconditions import (
    SIZED,
    Args,
    Domain,
    Hints,
    Slot,
    holds,
    is_binary,
    is_descending,
    is_rectangular,
    is_sorted,
    is_square,
    slots,
)
from swe17_jax.tasks.values import literal

_MAX_CHARACTERS = 2000  # a longer input is no start for a small one


def derive(
    known: Sequence[Args], hints: Hints, count: int, rng: random.Random, starts: Sequence[Args] = ()
) -> list[Args]:
    """Up to `count` new argument tuples, made by varying the `known` ones and any `starts`."""
    found: list[Args] = []
    lengths = sorted({len(args) for args in known} - {0})
    for length in lengths:
        alike = [args for args in known if len(args) == length]
        domain = Domain(alike, hints)
        alike += [args for args in starts if len(args) == length]
        pool = [args for args in alike if len(literal(args)) <= _MAX_CHARACTERS]
        varier, given, seen = _Varier(domain, rng), len(pool), set(map(literal, alike))
        for _ in range(4 * count // len(lengths) if pool else 0):
            # One step from a known input is often a near miss, which chance alone seldom finds.
            is_near = rng.random() < 0.4
            args = varier.vary(
                rng.choice(pool[:given] if is_near else pool), 1 if is_near else rng.randint(1, length + 1)
            )
            if (text := literal(args)) not in seen and len(text) <= _MAX_CHARACTERS and domain.allows(args):
                pool.append(args)
            seen.add(text)
            if len(pool) - given >= count / len(lengths):
                break
        found += pool[given:]
    return found


def _resized(items: Any, size: int) -> Any:
    return (items * math.ceil(size / len(items)))[:size] if items else items


class _Varier:
    """Makes random changes to arguments, in keeping with a domain."""

    def __init__(self, domain: Domain, rng: random.Random) -> None:
        self._domain, self._rng = domain, rng
        self._numbers: list[int] = []  # those in the arguments at hand: equal values and sums make edge cases

    def vary(self, args: Args, changes: int) -> Args:
        """Changes some arguments, and then corrects those that depend on them, such as a length."""
        rng, new = self._rng, list(args)
        for i in rng.choices(range(len(new)), k=changes):
            self._numbers = [value for _, value in slots(new, ()) if type(value) is int]
            twins = [other for other in new if type(other) is type(new[i]) and other != new[i]]
            new[i] = rng.choice(twins) if twins and rng.random() < 0.1 else self._vary(new[i], (i,))
            for _, a, b in self._domain.twins:
                if b == i and isinstance(new[a], SIZED) and isinstance(new[b], SIZED):
                    new[a] = self._mended(_resized(new[a], len(new[b])), (a,))
        for size, i, j in self._domain.counts:
            with contextlib.suppress(TypeError, LookupError):
                new[i] = size(new[j])
        return tuple(new)

    def _vary(self, value: Any, slot: Slot) -> Any:
        rng, alike = self._rng, self._domain.alike.get((slot, type(value)))
        if not alike:
            return value
        if isinstance(value, bool):
            return not value
        if isinstance(value, int | float):
            return self._number(value, slot)
        if isinstance(value, str):
            letters = "".join(alike) + self._domain.hints.letters or "a"
            return "".join(
                self._edited(list(value), lambda: rng.choice(letters), lambda _: rng.choice(letters))
            )
        if isinstance(value, dict) and (*slot, "key") in self._domain.values:
            keys, inner = self._domain.values[*slot, "key"], (*slot, "item")
            pairs = self._edited(
                list(value.items()),
                lambda: (rng.choice(keys), self._fresh(inner)),
                lambda pair: (pair[0], self._vary(pair[1], inner)),
            )
            return dict(pairs)
        if isinstance(value, list | tuple | set) and (inner := (*slot, "item")) in self._domain.values:
            items = sorted(value, key=literal) if isinstance(value, set) else list(value)
            items = self._edited(items, lambda: self._fresh(inner), lambda item: self._vary(item, inner))
            with contextlib.suppress(TypeError):  # a set cannot hold all that a list in its place did
                return self._mended(type(value)(items), slot)
        return rng.choice(alike)

    def _fresh(self, slot: Slot) -> Any:
        value = self._rng.choice(self._domain.values[slot])
        new = self._vary(value, slot) if self._rng.random() < 0.6 else value
        return new if all(holds(test, new) for test in self._domain.tests[slot, type(value)]) else value

    def _number(self, value: Any, slot: Slot) -> Any:
        rng, kind = self._rng, type(value)
        low, high = self._domain.bounds(slot, kind)
        if not (math.isfinite(high) if kind is float else high < 10**300):
            return value
        if kind is float:
            return round(
                rng.choice([value + 1, value - 1, value / 2, rng.uniform(low, high)]), rng.randrange(3)
            )
        if is_binary in self._domain.tests[slot, kind]:
            return int(f"{rng.getrandbits(len(str(max(self._domain.alike[slot, kind])))):b}")
        nearby = self._numbers or [value]
        return rng.choice(
            [
                value + rng.choice((-2, -1, 1, 2)),
                rng.randint(max(low, -4), 4),
                rng.randint(max(low, -16), min(high, 16)),
                rng.randint(low, high),
                rng.choice(nearby),
                rng.choice(nearby) + rng.choice((-1, 1)) * rng.choice(nearby),
                rng.choice(self._domain.hints.numbers or nearby),
            ]
        )

    def _edited(self, items: list[Any], fresh: Callable[[], Any], vary: Callable[[Any], Any]) -> list[Any]:
        rng = self._rng
        if not items:
            return [fresh()]
        i, j = rng.choices([0, len(items) - 1, *range(len(items))], k=2)  # bugs gather at the ends
        match rng.randrange(10):
            case 0:
                del items[i]
            case 1:
                items.insert(rng.randint(0, len(items)), fresh())
            case 2:
                items[i] = items[j]
            case 3:
                rng.shuffle(items)
            case 4:
                items = items[min(i, j) : max(i, j) + 1]
            case 5:
                items = [fresh() for _ in range(rng.randint(1, len(items) + 2))]
            case 6:  # with many repeats
                items = rng.choices([items[i], items[j], fresh()], k=rng.randint(1, len(items) + 2))
            case 7:
                items = [fresh() for _ in items]
            case _:
                items[i] = vary(items[i])
        return items

    def _mended(self, items: Any, slot: Slot) -> Any:
        tests, kind = self._domain.tests.get((slot, type(items)), ()), type(items)
        with contextlib.suppress(TypeError, LookupError):
            if is_rectangular in tests:
                width = len(items) if is_square in tests else len(self._rng.choice(items))
                items = kind(_resized(row, width) for row in items)
            if is_sorted in tests or is_descending in tests:
                items = kind(sorted(items, reverse=is_sorted not in tests))
        return items
