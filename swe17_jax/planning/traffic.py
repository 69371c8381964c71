"""The bytes that a chip sends in a program's collectives, and the least time that they take."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from swe17_jax.distributed.chips import Chip
from swe17_jax.distributed.topology import Topology
from swe17_jax.planning import hlo

_KINDS = (
    "all-gather",
    "reduce-scatter",
    "all-reduce",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
)


class Collective(NamedTuple):
    """One exchange among a group of chips."""

    kind: str
    operand_bytes: float  # on one chip, over all the times that it runs
    group: int  # how many chips it joins
    near: int  # how many of those are in one machine or slice

    @property
    def sent_bytes(self) -> float:
        """What each chip sends, by the usual ring algorithms."""
        if self.kind == "collective-permute":
            return self.operand_bytes
        others = self.group - 1
        if self.kind == "all-gather":
            return self.operand_bytes * others
        return self.operand_bytes * others / self.group * (2 if self.kind == "all-reduce" else 1)

    def seconds(self, chip: Chip) -> float:
        """The least time that it takes, at the links' peak rates."""
        if self.near == self.group:
            return self.sent_bytes / chip.link_bandwidth
        if self.kind.endswith("all-to-all"):  # each chip sends to far ones through its own network card
            return self.operand_bytes * (1 - self.near / self.group) / chip.network_bandwidth
        # Rings can leave a machine through the network cards of all their members in it.
        return self.sent_bytes / min(chip.link_bandwidth, self.near * chip.network_bandwidth)


def compiled_collectives(program: Iterable[hlo.Instruction], topology: Topology) -> Iterator[Collective]:
    """A ragged exchange counts as its whole buffer, which is the most that it can send."""
    for instruction in program:
        kind = instruction.opcode.removesuffix("-start")
        if kind in _KINDS:
            sent = instruction.operands[:1] if kind == "ragged-all-to-all" else instruction.operands
            group = hlo.first_group(instruction, topology.size)
            islands = [place // topology.island_size for place in group]
            size = instruction.runs * sum(array.bytes for array in sent)
            yield Collective(kind, size, len(group), islands.count(islands[0]))


def bytes_by_kind(collectives: Iterable[Collective]) -> dict[str, int]:
    """Adds up what each chip sends, for each kind of collective."""
    totals: collections.Counter[str] = collections.Counter()
    for collective in collectives:
        totals[collective.kind] += round(collective.sent_bytes)
    return {kind: size for kind, size in sorted(totals.items()) if size}
