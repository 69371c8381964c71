"""One shard's pages: which contexts hold each, and which can be found again by their tokens.

A page is free, held or cached. A cached page is held by no context, but still has the keys and values of a
prefix that a new context may start with. It is reused only when no page is free.
"""

import collections
import dataclasses

import numpy as np
import xxhash

NO_CELL = -1


@dataclasses.dataclass(eq=False)
class Context:
    """A sequence of tokens, and the pages that hold their keys and values."""

    tokens: np.ndarray  # int32
    epoch: int  # of the prefix cache when it began
    fed: int = 0  # how many of the tokens have been through the model
    pages: list[int] = dataclasses.field(default_factory=list)
    names: list[bytes] = dataclasses.field(default_factory=list)  # of its first pages, which are full
    # Only for a model with recurrent layers:
    cell: int = NO_CELL  # holds the state after the `fed` tokens
    stops: list[int] = dataclasses.field(default_factory=list)  # positions whose states are to be kept
    seen: int = 0  # may be past `fed`, by accepted drafts that the state has yet to take in


class PagePool:
    """Hands out pages, and is the prefix cache over them.

    A page's name is a hash of every token up to its end. A full page is shared, and is never written again.
    The page in which a prompt ends has a name too, but its context goes on writing to it, so others copy it.
    """

    def __init__(self, pages: int, page_size: int, routing_shape: tuple[int, ...]) -> None:
        self._size = page_size
        self._free = list(reversed(range(pages)))
        self._holders: collections.Counter[int] = collections.Counter()
        self._cached: dict[int, None] = {}  # the least recently used first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, list[bytes]] = {}
        self._epoch = 0
        # The experts that each cached token chose: a context that shares a page must record those too.
        self._routing = np.zeros((pages, page_size, *routing_shape), np.int16)

    @property
    def available(self) -> int:
        """The number of pages that no context holds."""
        return len(self._free) + len(self._cached)

    def begin_pass(self) -> None:
        """Is called before each pass is planned."""

    def claim_cell(self, context: Context) -> bool:
        """Readies a context to be fed. Pages alone need nothing for that."""
        return True

    def open(self, tokens: np.ndarray) -> Context | None:
        """Starts a context with the cached full pages of its prefix. Its last token is left to feed."""
        return self._open(tokens)

    def _open(self, tokens: np.ndarray) -> Context:
        context = Context(tokens, self._epoch)
        while (end := context.fed + self._size) < len(tokens):
            name = self._name(context, end)
            if name not in self._by_name:
                break
            context.pages.append(self._hold(self._by_name[name]))
            context.names.append(name)
            context.fed = end
        return context

    def borrow_last_page(self, context: Context) -> int | None:
        """Finds a page that ends a new context, but for its last token. It is held until `copied`."""
        end = len(context.tokens) - 1
        if not 0 < end - context.fed < self._size or not self.available:
            return None
        page = self._by_name.get(self._name(context, end))
        return None if page is None else self._hold(page)

    def copied(self, source: int, target: int) -> None:
        """Notes that the device has copied a borrowed page."""
        self._routing[target] = self._routing[source]
        self.let_go(source)

    def grow(self, context: Context, length: int) -> bool:
        """Gives a context the pages for `length` tokens, unless too few are available."""
        missing = -(-length // self._size) - len(context.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self._free:
                self._evict(next(iter(self._cached)))
            context.pages.append(self._hold(self._free.pop()))
        return True

    def shrink(self, context: Context, length: int) -> None:
        """Takes back the pages beyond `length` tokens. The last go first, so a prefix is cached longest."""
        while len(context.pages) > -(-length // self._size):
            self.let_go(context.pages.pop())

    def let_go(self, page: int) -> None:
        """Ends one hold on a page."""
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if page in self._names:
                self._cached[page] = None
            else:
                self._free.append(page)

    def publish(self, context: Context, end: int, prompt: int) -> None:
        """Lets others find the pages that a pass fills, as it feeds a context up to `end`.

        They may do so in the same pass, since each layer writes before it attends. `prompt` is the length of
        the request's prompt.
        """
        if context.epoch != self._epoch:
            return
        if context.fed < prompt - 1 <= end:
            self._publish_full(context, prompt - 1)
            if (prompt - 1) % self._size:
                self._add_name(self._name(context, prompt - 1), context.pages[len(context.names)])
        self._publish_full(context, end)

    def forget(self) -> None:
        """Empties the prefix cache. The contexts that exist keep their pages, but publish no more."""
        self._epoch += 1
        self._free += self._cached
        self._cached, self._by_name, self._names = {}, {}, {}

    def record_routing(self, context: Context, routing: np.ndarray) -> None:
        """Stores the experts of the tokens that come after the `fed` ones."""
        if routing.size:
            self._routing[self._places(context, context.fed, context.fed + len(routing))] = routing

    def routing(self, context: Context, start: int) -> np.ndarray:
        """Returns the experts of the tokens that have been fed, from position `start`."""
        return self._routing[self._places(context, start, max(context.fed, context.seen))]

    def _places(self, context: Context, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        first = start // self._size
        columns, offsets = np.divmod(np.arange(start, end), self._size)
        return np.array(context.pages[first:], int)[columns - first], offsets

    def _name(self, context: Context, end: int) -> bytes:
        """The name of the page after those already named, if it holds the tokens up to `end`."""
        before = context.names[-1] if context.names else bytes(16)
        return xxhash.xxh3_128_digest(
            before + context.tokens[len(context.names) * self._size : end].tobytes()
        )

    def _publish_full(self, context: Context, end: int) -> None:
        for column in range(len(context.names), end // self._size):
            context.names.append(self._name(context, (column + 1) * self._size))
            self._add_name(context.names[-1], context.pages[column])

    def _add_name(self, name: bytes, page: int) -> None:
        if name not in self._by_name:  # two contexts may have sampled the same tokens
            self._by_name[name] = page
            self._names.setdefault(page, []).append(name)

    def _hold(self, page: int) -> int:
        self._cached.pop(page, None)
        self._holders[page] += 1
        return page

    def _evict(self, page: int) -> None:
        del self._cached[page]
        for name in self._names.pop(page):
            del self._by_name[name]
        self._free.append(page)
