"""The pages of a model with recurrent layers, whose contexts also hold a state each.

A state stands for one position only, and cannot be wound back. So a prefix can be shared only where a state
was kept: at the last full page of each new prompt, and where a prompt leaves the pages that are cached. A
context does not copy such a state. It reads it, and writes the next to a cell of its own.
"""

import collections

import numpy as np

from swe17_jax.engine.native.pages import NO_CELL, Context, PagePool


class RecurrentPool(PagePool):
    """Hands out the cells that hold states, beside the pages. A state is named as its last page is."""

    def __init__(self, pages: int, page_size: int, routing_shape: tuple[int, ...], cells: int) -> None:
        super().__init__(pages, page_size, routing_shape)
        self._cells = cells
        self._readers: collections.Counter[int] = collections.Counter()  # of each cell
        self._states: dict[bytes, int] = {}  # their cells, the least recently used first
        self._unwritten: set[bytes] = set()  # until the pass that is being planned has run

    def begin_pass(self) -> None:
        """The last pass has written its states."""
        self._unwritten.clear()

    def open(self, tokens: np.ndarray) -> Context | None:
        """Starts a context at the last kept state of its prefix. None if that is still being made."""
        context = self._open(tokens)
        cached = context.fed
        while context.names and context.names[-1] not in self._states:
            context.names.pop()
        context.fed = len(context.names) * self._size
        if context.names and context.names[-1] in self._unwritten:
            self.shrink(context, 0)
            return None
        super().shrink(context, context.fed)
        if context.names:
            name = context.names[-1]
            context.cell = self._states[name] = self._states.pop(name)
            self._readers[context.cell] += 1
        last = (len(tokens) - 1) // self._size * self._size
        context.stops = sorted(stop for stop in {cached, last} if stop > context.fed)
        return context

    def borrow_last_page(self, context: Context) -> None:
        """No state is kept inside a page."""

    def claim_cell(self, context: Context) -> bool:
        """Gives the context a cell that only it will write, unless every cell is in use.

        The old one may be given away at once, since each layer reads all its states before it writes any.
        """
        if self._readers[context.cell] == 1 and context.cell not in self._states.values():
            return True
        named = {cell: name for name, cell in self._states.items()}
        self._drop_cell(context)
        free = (cell for cell in range(self._cells) if cell not in named)
        cell = next((cell for cell in (*free, *named) if not self._readers[cell]), None)
        if cell is None:
            return False
        self._states.pop(named.get(cell, b""), None)
        context.cell = cell
        self._readers[cell] += 1
        return True

    def publish(self, context: Context, end: int, prompt: int) -> None:
        """At one of the context's stops, others may find its state too."""
        super().publish(context, end, prompt)
        if context.stops and end == context.stops[0]:
            del context.stops[0]
            if context.epoch == self._epoch and (name := context.names[-1]) not in self._states:
                self._states[name] = context.cell
                self._unwritten.add(name)

    def shrink(self, context: Context, length: int) -> None:
        """A context that keeps no page keeps no state."""
        super().shrink(context, length)
        if not length:
            self._drop_cell(context)

    def forget(self) -> None:
        """Empties the prefix cache, states included."""
        super().forget()
        self._states.clear()

    def _drop_cell(self, context: Context) -> None:
        if context.cell != NO_CELL:
            self._readers[context.cell] -= 1
            context.cell = NO_CELL
