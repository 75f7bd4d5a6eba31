"""What the scan's kernels look like in the sm_90 code of the CUDA build."""

import re
import shutil
import subprocess

from measure import HERE, Setup, table

LIBRARY = HERE.parent / "build-cuda/lib/liblockstep_ops.so"
# By the end of the mangled name of `Scan<stage, has one state>`.
KERNELS = {
    "E0ELb0": "summary of a chunk",
    "E1ELb0": "forward",
    "E2ELb0": "summary for backward",
    "E3ELb1": "backward, state 1",
    "E3ELb0": "backward, any state",
}
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?);\s+/\* 0x\w{16} \*/\s+/\* 0x(\w{16})")


def dump(what: str) -> dict[str, str]:
    """cuobjdump's text for each kernel with bf16 inputs."""
    command = ["cuobjdump", what, "-arch", "sm_90", str(LIBRARY)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        title: part
        for part in text.split("Function ")[1:]
        for key, title in KERNELS.items()
        if key in (name := part.splitlines()[0]) and "BFloat16" in name
    }


def waits_for_loads(code: str) -> int:
    """The instructions that wait on a scoreboard which a load from global memory has set."""
    pending = waits = 0
    for instruction, upper_half in INSTRUCTION.findall(code):
        control = int(upper_half, 16) >> 41
        sets, awaits = (control >> 5) & 7, (control >> 11) & 63
        waits += bool(pending & awaits)
        pending &= ~awaits
        if "LDG" in instruction and sets != 7:
            pending |= 1 << sets
    return waits


def kernel_code(_: Setup) -> str:
    if not (shutil.which("cuobjdump") and shutil.which("nvdisasm") and LIBRARY.exists()):
        raise SystemExit(
            "kernel_code needs the CUDA build, which `./run simulate` makes, and CUDA's cuobjdump "
            "and nvdisasm on PATH."
        )
    code, usage = dump("-sass"), dump("-res-usage")
    return table(
        [
            {
                "for 16 pixels": title,
                "instructions": len(INSTRUCTION.findall(code[title])),
                "waits for loads": waits_for_loads(code[title]),
                "registers": re.findall(r"REG:(\d+)", usage[title])[0],
                "bytes spilled": re.findall(r"STACK:(\d+)", usage[title])[0],
            }
            for title in KERNELS.values()
        ]
    )
