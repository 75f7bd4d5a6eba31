"""Steps on all GPUs of the machine, in bf16, beside PyTorch's."""

import json
import math
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import inputs
from measure import Command, Figures, Setup, number, ours, peer, run, table, times
from steps import GPUS

SFT_ROWS, SFT_STEPS, SFT_WARM_UP = 4, 60, 30
LORA_ROWS, LORA_LAYERS, LORA_BLOCK = 2, 8, 10


def peer_if_it_fits(command: Command) -> Figures:
    try:
        figures = run(command)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        figures = {}
    print("PyTorch:", figures, flush=True)  # in case a later run fails
    return figures


def comparison(
    title: str, own: dict[str, Figures], peers: dict[str, Command], tolerance: float = 5e-2
) -> str:
    """A loss that is further from our first than `tolerance` is marked."""
    print(f"{title}:", own, flush=True)
    theirs = {name: peer_if_it_fits(command) for name, command in peers.items()}
    best = min((figures["step_ms"] for figures in theirs.values() if figures), default=math.nan)
    rows = []
    for name, figures in (own | theirs).items():
        if not figures:
            rows.append({title: name, "ms a step": "does not fit"})
            continue
        # Shown and not raised, so that the other figures of a rare run are not lost.
        agrees = math.isclose(own["lockstep"]["loss"], figures["loss"], rel_tol=tolerance)
        rows.append(
            {
                title: name,
                "ms a step": number(figures["step_ms"]),
                "against the best peer": times(best / figures["step_ms"]) if name in own else "",
                "peak MiB": number(figures["peak_mib"]),
                "loss": f"{figures['loss']:.3f}" + ("" if agrees else " **differs**"),
            }
        )
    return table(rows)


def images(title: str, name: str, batch: int, steps_per_block: int, setup: Setup) -> str:
    folder = inputs.classifier(setup.scratch, name, batch, GPUS)
    job = [name, folder, steps_per_block, "autocast"]
    peers = {"PyTorch DDP": peer(GPUS, "step", *job)}
    if setup.compiles:
        peers["with torch.compile"] = peer(GPUS, "step", *job, "compile")
        peers["with torch.compile and CUDA graphs"] = peer(GPUS, "step", *job, "compile", "graphs")
    own = {
        "lockstep": run(ours(GPUS, "bench-step", *job, "steps-only")),
        "lockstep with CUDA graphs": run(ours(GPUS, "bench-step", *job, "steps-only", "graphs")),
    }
    text = comparison(f"{title}, {batch} images a GPU", own, peers)
    shutil.rmtree(folder)
    return text


def train(folder: Path, *settings: str) -> list[dict[str, float]]:
    job = [folder / "job.yaml", f"output={folder}/output", "model.dtype=bf16", *settings]
    run(ours(GPUS, "trainer", *job))
    return list(map(json.loads, (folder / "output/metrics.jsonl").read_text().splitlines()))


def mean_step(lines: list[dict[str, float]]) -> float:
    return statistics.mean(line["step_ms"] for line in lines)


def sft(setup: Setup) -> str:
    folder = inputs.varied_rows(setup.scratch / "sft", SFT_ROWS * GPUS * SFT_STEPS)
    lines = train(folder, f"train.batch_size={SFT_ROWS * GPUS}", "train.sharding=full")
    own = {
        "step_ms": mean_step(lines[SFT_WARM_UP:]),
        "peak_mib": lines[-1]["peak_gpu_mib"],
        "loss": lines[-1]["loss"],
    }
    theirs = peer(GPUS, "sft", folder, SFT_ROWS, SFT_WARM_UP)
    title = "SFT of 310 M, fully sharded, 256 to 2,048 tokens"
    return comparison(title, {"lockstep": own}, {"FSDP2": theirs})


def lora(setup: Setup) -> str:
    """The losses are those of the first step, since each side draws its own adapters."""
    folder = inputs.wide_model(
        setup.scratch / "lora", LORA_LAYERS, 6 * LORA_BLOCK * LORA_ROWS * GPUS
    )
    adapters = "model.lora={rank: 16, alpha: 32}"
    lines = train(folder, f"train.batch_size={LORA_ROWS * GPUS}", adapters)
    blocks = [lines[first:][:LORA_BLOCK] for first in range(LORA_BLOCK, len(lines), LORA_BLOCK)]
    own = {
        "step_ms": statistics.median(map(mean_step, blocks)),
        "peak_mib": lines[-1]["peak_gpu_mib"],
        "loss": lines[0]["loss"],
    }
    theirs = peer(GPUS, "lora", folder / "base", folder / "data.jsonl", LORA_ROWS, LORA_BLOCK)
    title = f"LoRA on {LORA_LAYERS} layers of Qwen2.5-7B, 512 to 2,048 tokens"
    text = comparison(title, {"lockstep": own}, {"PEFT under DDP": theirs}, tolerance=5e-4)
    shutil.rmtree(folder)
    return text


ON_GPUS: dict[str, Callable[[Setup], str]] = {
    "gpu-vmamba": partial(images, "VMamba-T", "vmamba", 128, 5),
    "gpu-vm-unet": partial(images, "VM-UNet at 256²", "vm-unet", 32, 5),
    "gpu-lora": lora,
    "gpu-small-batch": partial(images, "VMamba-T", "vmamba", 8, 10),
    "gpu-resnet": partial(images, "ResNet-50", "resnet50", 128, 5),
    "gpu-sft": sft,
}
