"""Reads lockstep's kernels from the sm_90 code of a CUDA build."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);\s+/\* 0x\w{16} \*/\s+/\* 0x(\w{16})")
BRANCH = re.compile(r"\bBRA (?:!?U?P\w+, )?0x([0-9a-f]+)")


@dataclass(frozen=True)
class Instruction:
    address: int
    text: str
    # Its scheduling bits, which name the scoreboards that it sets and awaits.
    control: int


@dataclass
class Kernel:
    code: list[Instruction]
    registers: int
    spilled_bytes: int

    def loops(self) -> list[list[Instruction]]:
        """The longest first."""
        targets = ((BRANCH.search(each.text), each.address) for each in self.code)
        spans = [(int(found[1], 16), end) for found, end in targets if found]
        loops = [[x for x in self.code if begin <= x.address <= end] for begin, end in spans]
        return sorted((loop for loop in loops if loop), key=len, reverse=True)


def waits_for_loads(code: list[Instruction]) -> int:
    """The instructions that wait on a scoreboard which a load from global memory has set."""
    pending = waits = 0
    for each in code:
        sets, awaits = (each.control >> 5) & 7, (each.control >> 11) & 63
        waits += bool(pending & awaits)
        pending &= ~awaits
        if "LDG" in each.text and sets != 7:
            pending |= 1 << sets
    return waits


def read_kernels(library: Path, tools: Path) -> dict[str, Kernel]:
    """By the names that the simulator's report has. `tools` holds cuobjdump and nvdisasm."""

    def dump(what: str) -> dict[str, str]:
        path = {"PATH": f"{tools}:{os.environ['PATH']}"}
        command = [str(tools / "cuobjdump"), what, "-arch", "sm_90", str(library)]
        mangled = subprocess.check_output(command, env=os.environ | path)
        text = subprocess.check_output([tools / "c++filt"], input=mangled).decode()
        parts = (part.split("\n", 1) for part in re.split("Function :? ?", text)[1:])
        return {re.sub(r"^void |\w+::|\([^(]*$", "", head): body for head, body in parts}

    usage = dump("-res-usage")
    return {
        name: Kernel(
            [
                Instruction(int(address, 16), text, int(upper_half, 16) >> 41)
                for address, text, upper_half in INSTRUCTION.findall(body)
            ],
            int(re.findall(r"REG:(\d+)", usage[name])[0]),
            int(re.findall(r"STACK:(\d+)", usage[name])[0]),
        )
        for name, body in dump("-sass").items()
    }
