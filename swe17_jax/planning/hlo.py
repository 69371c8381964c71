"""Reads the text of a compiled program (XLA's HLO): which instructions run on a device, and how often.

XLA's own `cost_analysis` counts a loop's body once, and the layers of a model are a loop.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[^ ]+) .*\{")
_INSTRUCTION = re.compile(
    r" +(?:ROOT )?%(?P<name>[^ ]+) = (?P<type>.*?) (?P<opcode>[a-z][a-z0-9-]*)\((?P<operands>.*?)\)"
    r"(?P<attributes>, .*|)"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_CALLED = re.compile(
    r"\b(?:body|calls|to_apply|true_computation|false_computation|branch_computations)=(%[^ ,]+|\{[^}]*\})"
)
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_NAME = re.compile(r"%([^ ,}]+)")


class Array(NamedTuple):
    """The type of an operand or a result."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    """One line of a program, and where it runs."""

    opcode: str
    results: list[Array]
    operands: list[Array]
    attributes: str
    # The trips of each loop around it, from the outermost. None where the data decide them.
    loops: tuple[int | None, ...]
    fused: bool  # it is part of a kernel, so its results are not buffers in the device's memory

    @property
    def runs(self) -> int:
        """How often it runs in one call, if each loop whose length the data decide has one trip."""
        return math.prod(1 if trips is None else trips for trips in self.loops)


def instructions(text: str) -> Iterator[Instruction]:
    """Yields every instruction that the program can reach. All the branches of a conditional count."""
    computations: dict[str, list[re.Match[str]]] = {}
    entry = current = ""
    for line in text.splitlines():
        if header := _COMPUTATION.fullmatch(line):
            current = header["name"]
            computations[current] = []
            entry = current if header["entry"] else entry
        elif current and (found := _INSTRUCTION.fullmatch(line)):
            computations[current].append(found)

    def visit(computation: str, loops: tuple[int | None, ...], fused: bool) -> Iterator[Instruction]:
        results = {line["name"]: _arrays(line["type"]) for line in computations[computation]}
        for line in computations[computation]:
            opcode, attributes = line["opcode"], line["attributes"]
            operands = [x for name in _NAME.findall(line["operands"]) for x in results.get(name, ())]
            yield Instruction(opcode, results[line["name"]], operands, attributes, loops, fused)
            inner = (*loops, _trips(attributes)) if opcode == "while" else loops
            if opcode in ("while", "conditional", "call", "fusion", "async-start"):
                for called in _NAME.findall(" ".join(_CALLED.findall(attributes))):
                    yield from visit(called, inner, fused or opcode == "fusion")

    return visit(entry, (), False)


def _arrays(type_text: str) -> list[Array]:
    return [
        Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
        for dtype, sizes in _ARRAY.findall(type_text)
    ]


def _trips(attributes: str) -> int | None:
    known = _TRIPS.search(attributes)
    return int(known[1]) if known else None


def kernel_name(instruction: Instruction) -> str | None:
    """Names what runs a matrix product or a hand-written kernel. Other instructions have no name."""
    if instruction.opcode == "custom-call":
        target = re.search(r'custom_call_target="([^"]*)"', instruction.attributes)
        return target[1] if target else None
    if instruction.opcode in ("dot", "ragged-dot", "convolution"):
        return "generated matmul"  # by XLA, where no library is called
    return None


def first_group(instruction: Instruction, devices: int) -> list[int]:
    """Returns one group of the devices that a collective joins, as places in the flattened mesh."""
    text = instruction.attributes
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", text):
        return _numbers(listed[1])
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", text):
        return _iota(counted[2])[: int(counted[1])].tolist()
    if named := re.search(r"replica_groups=mesh\[(.*?)\](?:,? device_ids=\((.*?)\))? \{(.*?)\}", text):
        return _group_of_axes(*named.groups())
    return list(range(devices))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(text: str) -> np.ndarray:
    """`[8,2]T(1,0)` is the numbers from 0 to 15, laid out as 8 × 2, transposed and then flattened."""
    sizes, _, order = text.partition("T")
    grid = np.arange(math.prod(_numbers(sizes))).reshape(_numbers(sizes))
    return (grid.transpose(_numbers(order)) if order else grid).ravel()


def _group_of_axes(mesh: str, device_ids: str | None, axes: str) -> list[int]:
    """`mesh['a'=4,'b'=2] {'a'}` joins the devices along a, and `'a':(2)2` is a's second factor of 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    group = [0]
    for name, before, part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", axes):
        size = int(part or sizes[name])
        stride = math.prod([*sizes.values()][[*sizes].index(name) :]) // int(before or 1) // size
        group = [start + stride * step for start in group for step in range(size)]
    if device_ids:
        ids = _iota(device_ids) if device_ids.startswith("[") else np.array(_numbers(device_ids))
        return ids[group].tolist()
    return group
