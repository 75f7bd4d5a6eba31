"""Runs lockstep and Python PyTorch side by side, and writes the tables of docs/performance.md."""

import argparse
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

from chats import chats
from gpu import ON_GPUS
from kernel_code import kernel_code
from language import generation, lora
from language_jobs import language_jobs
from measure import HERE, Setup
from network import network
from parts import all_reduce, loader, scan
from python_package import python_steps
from segmentation import crops, scene, vm_unet
from sharding import sharding
from simulated import simulated
from steps import GPUS, data_parallel, footprint, recomputation, steps

DOCS = HERE.parent / "docs"


def machine(_: Setup) -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    flags = cpu.get("flags", "").split()
    vectors = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags]
    return (
        f"The processor is {name}, with {len(os.sched_getaffinity(0))} cores. "
        f"Of the vector extensions that matter here, it has {', '.join(vectors) or 'none'}.\n"
    )


ON_CPU: dict[str, Callable[[Setup], str]] = {
    each.__name__: each
    for each in (
        machine,
        steps,
        data_parallel,
        python_steps,
        all_reduce,
        footprint,
        recomputation,
        scan,
        loader,
        vm_unet,
        crops,
        scene,
        generation,
        lora,
        chats,
        network,
        sharding,
    )
}
BENCHMARKS = ON_CPU | ON_GPUS
BENCHMARKS |= {each.__name__: each for each in (simulated, language_jobs, kernel_code)}


def chart(ratios: dict[str, tuple[float, float]]) -> str:
    scale = 340 / max(map(max, ratios.values()))
    height = 36 * len(ratios)
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{height + 34}" '
    svg += 'font-family="sans-serif" font-size="13">\n'
    svg += '<rect width="100%" height="100%" fill="white"/>\n'
    for row, (title, (ratio, limit)) in enumerate(ratios.items()):
        y = 36 * row + 8
        svg += f'<text x="170" y="{y + 15}" text-anchor="end">{title}</text>'
        for length, colour in [(limit, "#d7e2f1"), (ratio, "#2563b0")]:
            svg += (
                f'<rect x="180" y="{y}" width="{length * scale:.0f}" height="22" fill="{colour}"/>'
            )
        svg += f'<text x="{186 + max(ratio, limit) * scale:.0f}" y="{y + 15}">{ratio:.2f}×</text>\n'
    svg += f'<path d="M{180 + scale:.0f} 2v{height + 4}" stroke="#d1580c" stroke-width="2"/>\n'
    legend = "Speed against PyTorch DDP (orange line). Pale: forward and backward alone."
    return f'{svg}<text x="300" y="{height + 25}" text-anchor="middle">{legend}</text></svg>\n'


def write_section(name: str, text: str) -> None:
    page, marker = DOCS / "performance.md", f"<!-- {name} -->\n"
    before, rest = page.read_text().split(marker)
    page.write_text(before + marker + text + rest[rest.index("<!-- end -->") :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"any of {', '.join(BENCHMARKS)}; gpu means all that start so, and is the default "
        "with a GPU; without one the default is all for the CPU",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--write", action=argparse.BooleanOptionalAction, default=not GPUS, help="the docs"
    )
    arguments = parser.parse_args()
    asked = arguments.names or (["gpu"] if GPUS else list(ON_CPU))
    names = [name for each in asked for name in (ON_GPUS if each == "gpu" else [each])]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if not GPUS and ON_GPUS.keys() & names:
        parser.error("those benchmarks need a GPU, and a PyTorch with CUDA")

    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(Path(scratch), arguments.rounds, arguments.compile)
        for name in dict.fromkeys(["machine", *names] if ON_CPU.keys() & names else names):
            text = BENCHMARKS[name](setup)
            print(f"{name}\n\n{text}", flush=True)
            if arguments.write and name not in ON_GPUS:
                write_section(name, text)
            if arguments.write and name == "steps":
                (DOCS / "performance.svg").write_text(chart(setup.ratios))


if __name__ == "__main__":
    main()
