"""What each kernel costs in the sm_90 code of the CUDA build, and what bounds it on an H100."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from measure import HERE, Setup, table
from sass import Kernel, read_kernels, waits_for_loads

# An H100's rates, in a second, and its warp schedulers.
BYTES, INSTRUCTIONS, SPECIAL_FUNCTIONS, SCHEDULERS = 3e12, 33e12, 4.2e12, 528


@dataclass
class Work:
    """What a thread does in one turn of its kernel's main loop, or in all if it has none."""

    workload: str
    elements: int
    # For each element, if every access misses the caches. An atomic addition reads and writes.
    bytes_moved: float
    # Those of the loop inside the main one.
    turns: int = 1
    has_loop: bool = True


# The variants that run under bf16, each with a workload of bench-kernels that launches it.
WORK = {
    "add_norm<float, Bf16, float>": Work("vmamba-128", 16, 12, has_loop=False),
    "add_norm_backward<float, Bf16, float>": Work("vmamba-128", 8, 16),
    "add_norm<Bf16, Bf16, Bf16>": Work("7b-4096", 16, 8, has_loop=False),
    "add_norm_backward<Bf16, Bf16, Bf16>": Work("7b-4096", 8, 8),
    "scan<Bf16, OneState>": Work("vmamba-128", 32, 12.5),
    "scan_backward<Bf16, OneStateBackward>": Work("vmamba-128", 16, 19),
    "scan_summary<Bf16, OneState>": Work("vmamba-8", 32, 5),
    "scan_summary_backward<Bf16, OneState>": Work("vmamba-8", 32, 7),
    "scan<Bf16, ManyStates>": Work("vm-unet-32", 16, 17, turns=16),
    "scan_backward<Bf16, ManyStates>": Work("vm-unet-32", 16, 27, turns=16),
    "scan_summary<Bf16, ManyStates>": Work("vm-unet-2", 16, 5, turns=16),
    "scan_summary_backward<Bf16, ManyStates>": Work("vm-unet-2", 16, 7, turns=16),
    "scan_carry": Work("vmamba-8", 32, 12),
    "scan_carry_backward": Work("vmamba-8", 32, 12),
    "conv_silu<Bf16>": Work("vmamba-128", 16, 4),
    "conv_silu_backward<Bf16>": Work("vmamba-128", 8, 6),
    "bias_gelu<Bf16>": Work("vmamba-128", 32, 4),
    "bias_gelu_backward<Bf16>": Work("vmamba-128", 16, 6),
    "swiglu<Bf16>": Work("7b-4096", 16, 6, has_loop=False),
    "swiglu_backward<Bf16>": Work("7b-4096", 16, 10, has_loop=False),
    "rope<Bf16, Bf16>": Work("7b-4096", 32, 4, has_loop=False),
    "shifted_exp<Bf16>": Work("7b-4096", 16, 6),
    "dropout<Bf16>": Work("7b-4096", 16, 4, has_loop=False),
    "dropout_mask<float>": Work("7b-4096", 1, 4, has_loop=False),
    "column_sums": Work("vmamba-128", 32, 4),
}


@dataclass
class Cost:
    """The first two are for one element."""

    instructions: float
    special_functions: float
    waits: int


def cost_of(kernel: Kernel, work: Work) -> Cost:
    """It counts every branch as taken."""
    loops = kernel.loops()
    body = loops[0] if work.has_loop else kernel.code
    # The loop over the states is the longest but one.
    executed = body + (loops[1] * (work.turns - 1) if work.turns > 1 else [])
    special = sum("MUFU" in each.text for each in executed)
    return Cost(len(executed) / work.elements, special / work.elements, waits_for_loads(body))


def bound_of(cost: Cost, work: Work, warps: int) -> str:
    seconds = {
        "memory": work.bytes_moved / BYTES,
        "instructions": cost.instructions / INSTRUCTIONS,
        "special functions": cost.special_functions / SPECIAL_FUNCTIONS,
    }
    return "latency" if warps < SCHEDULERS else max(seconds, key=seconds.__getitem__)


def warps_in(workload: str, build: Path, report: Path) -> dict[str, int]:
    simulate = [build / "bin/lockstep-simulate", "--gpus=1", "--shapes-only", f"--report={report}"]
    command = [*simulate, build / "bin/bench-kernels", workload]
    subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return {
        each["name"]: each["most_warps"] for each in json.loads(report.read_text())[0]["kernels"]
    }


def kernel_code(setup: Setup) -> str:
    root = HERE.parent
    build = root / "build-cuda"
    in_cuda = os.environ | {"LOCKSTEP_ENV": "cuda", "LOCKSTEP_BUILD": str(build)}
    targets = ["bench-kernels", "lockstep-simulate"]
    subprocess.run([str(root / "run"), "build", *targets], env=in_cuda, check=True)
    kernels = read_kernels(build / "lib/liblockstep_ops.so", root / ".env/cuda/bin")
    workloads = {work.workload for work in WORK.values()}
    warps = {each: warps_in(each, build, setup.scratch / "report.json") for each in workloads}
    rows = []
    for name, work in WORK.items():
        cost = cost_of(kernels[name], work)
        rows.append(
            {
                "kernel": f"`{name}`",
                "registers": kernels[name].registers,
                "instructions an element": f"{cost.instructions:.1f}",
                "waits for loads": cost.waits,
                "workload": work.workload,
                "warps": warps[work.workload][name],
                "bound by": bound_of(cost, work, warps[work.workload][name]),
            }
        )
    return (
        f"{table(rows)}\nThe {len(kernels)} kernels for all dtypes take at most "
        f"{max(each.registers for each in kernels.values())} registers, and spill "
        f"{sum(each.spilled_bytes for each in kernels.values())} bytes.\n"
    )
