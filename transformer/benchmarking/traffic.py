"""Counts the kernels of a program that was compiled for a GPU, and the bytes that they move, from its HLO text.

A kernel is taken to read each operand and write each result once, as if the card had no cache. Transfers between
devices and the branches of conditionals aren't counted.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

LAUNCHED = {"fusion", "custom-call", "copy", "sort", "scatter", "dot"}  # The other operations only name memory.
IN_PLACE = ("scatter", "dynamic_update")  # XLA names a fusion after what it ends in.

COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) .*\{$")
INSTRUCTION = re.compile(
    r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<operation>[a-z][a-z\d-]*)\((?P<operands>[^)]*)\)(?P<rest>.*)"
)
ARRAY = re.compile(r"(?P<element>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sizes>[\d,]*)\]")
CALLED = re.compile(r"(?:body|to_apply)=%([^\s,]+)")
TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Kernel(NamedTuple):
    name: str
    bytes: int  # In one run.
    runs: int  # A loop whose length the compiler doesn't know counts once.


class Instruction(NamedTuple):
    name: str
    operation: str
    arrays: list[re.Match[str]]  # That it gives.
    operands: list[str]
    attributes: str


Computation = dict[str, Instruction]


def kernels_of(text: str) -> list[Kernel]:
    computations, entry = _parsed(text)

    def walk(computation: Computation, runs: int) -> Iterator[Kernel]:
        for each in computation.values():
            if each.operation in LAUNCHED:
                yield Kernel(each.name, _moved(each, computation), runs)
            elif each.operation in ("while", "call"):
                (called,), trips = CALLED.findall(each.attributes), TRIPS.search(each.attributes)
                yield from walk(computations[called], runs * int(trips[1]) if trips else runs)

    return list(walk(computations[entry], 1))


def traffic(kernels: list[Kernel]) -> int:
    return sum(kernel.bytes * kernel.runs for kernel in kernels)


def _parsed(text: str) -> tuple[dict[str, Computation], str]:
    """The computations by name, and the name of the one that is run."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if found := INSTRUCTION.match(line):
            arrays, operands = list(ARRAY.finditer(found["type"])), re.findall(r"%([^\s,]+)", found["operands"])
            current[found["name"]] = Instruction(found["name"], found["operation"], arrays, operands, found["rest"])
        elif found := COMPUTATION.match(line):
            current = computations[found["name"]] = {}
            entry = found["name"] if found["entry"] else entry
    return computations, entry


def _moved(kernel: Instruction, computation: Computation) -> int:
    read = sorted(_bytes(computation[operand].arrays) for operand in kernel.operands)
    if any(kind in kernel.name for kind in IN_PLACE):
        return 2 * sum(read[:-1])  # The updates are read and written. The rest of the largest operand stays put.
    written = kernel.arrays
    if kernel.operation == "custom-call" and len(written) > 1 and _is_workspace(written[-1]):
        written = written[:-1]
    return sum(read) + _bytes(written)


def _is_workspace(array: re.Match[str]) -> bool:
    """cuBLAS and cuDNN are given theirs as a last result, a plain run of bytes."""
    return array["element"] in ("s8", "u8") and array["sizes"].isdigit()


def _bytes(arrays: list[re.Match[str]]) -> int:
    def bits(array: re.Match[str]) -> int:
        return int(array["bits"] or 8) * math.prod(int(size) for size in array["sizes"].split(",") if size)

    return sum(map(bits, arrays)) // 8
