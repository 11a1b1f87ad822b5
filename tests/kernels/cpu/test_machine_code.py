"""Checks the compiled innermost loops. Sums that spill to the stack give the same results, only slower."""

import re
import shutil
import subprocess

import pytest

from transformer.kernels.cpu.library import load_library

MULTIPLY_ADD = re.compile(r"vpdpbusd|vdpbf16ps|vfmadd\d+ps|vpmaddubsw")
STORE_TO_STACK = re.compile(r"vmov\w+ +%[yz]mm\d+,.*\(%r[sb]p\)")


def innermost_loops(function):
    """Yield the runs of instructions that end in a jump to their own start, and hold no other jump."""
    listing = [(int(address, 16), text) for address, text in re.findall(r"(?m)^ +([0-9a-f]+):\s+(.*)", function)]
    for end, (address, text) in enumerate(listing):
        if (jump := re.match(r"j\w+ +([0-9a-f]+)", text)) and int(jump[1], 16) < address:
            loop = [each for place, each in listing[:end] if place >= int(jump[1], 16)]
            if not any(each.startswith("j") for each in loop):
                yield loop


@pytest.mark.skipif(not shutil.which("objdump"), reason="Needs objdump.")
def test_matmuls_keep_their_sums_in_registers(instructions):
    command = [
        "objdump",
        "--disassemble",
        "--demangle",
        "--no-show-raw-insn",
        load_library(instructions).functions._name,
    ]
    functions = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n\n")
    matmuls = [each for each in functions if re.search(r"Rows<|Gemm<", each.partition("\n")[0])]
    loops = [loop for each in matmuls for loop in innermost_loops(each) if any(map(MULTIPLY_ADD.match, loop))]
    assert len(loops) > 10
    assert [line for loop in loops for line in loop if STORE_TO_STACK.match(line)] == []
