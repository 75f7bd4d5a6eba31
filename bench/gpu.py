"""Steps on all GPUs of the machine, in bf16, and the bandwidth of the scan on one."""

import json
import math
import shutil
import statistics
from pathlib import Path

import inputs
from measure import Command, Figures, Setup, number, ours, peer, run, table, times
from steps import GPUS

# The title, the model, the batch of a GPU, and the steps of a timed block.
CLASSIFIERS = [
    ("VMamba-T, 8 images a GPU", "vmamba", 8, 2),
    ("VMamba-T, 128 images a GPU", "vmamba", 128, 1),
    ("ResNet-50, 128 images a GPU", "resnet50", 128, 3),
]
SFT_ROWS, SFT_STEPS, SFT_WARM_UP = 4, 16, 4


def peer_if_it_fits(command: Command) -> Figures:
    try:
        return run(command)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return {}


def row(title: str, own: Figures, theirs: Figures) -> dict[str, str]:
    def show(name: str) -> str:
        return number(theirs[name]) if theirs else "does not fit"

    print(f"{title}: {own}, and PyTorch: {theirs}", flush=True)  # in case a later row fails
    agree = not theirs or math.isclose(own["loss"], theirs["loss"], rel_tol=5e-2)
    return {
        f"on {GPUS} GPUs": title,
        "lockstep, ms a step": number(own["step_ms"]),
        "PyTorch, ms": show("step_ms"),
        "ratio": times(theirs["step_ms"] / own["step_ms"]) if theirs else "",
        "lockstep, peak MiB": number(own["peak_mib"]),
        "PyTorch, peak MiB": show("peak_mib"),
        # Shown and not raised, so that the other figures of a rare run are not lost.
        "last loss": f"{own['loss']:.3f}, {show('loss')}" + ("" if agree else " **differ**"),
    }


def sft(folder: Path) -> Figures:
    settings = [f"train.batch_size={SFT_ROWS * GPUS}", "train.sharding=full", "model.dtype=bf16"]
    run(ours(GPUS, "trainer", folder / "job.yaml", f"output={folder}/output", *settings))
    lines = list(map(json.loads, (folder / "output/metrics.jsonl").read_text().splitlines()))
    return {
        "step_ms": statistics.mean(line["step_ms"] for line in lines[SFT_WARM_UP:]),
        "peak_mib": lines[-1]["peak_gpu_mib"],
        "loss": math.nan if lines[-1]["loss"] is None else lines[-1]["loss"],
    }


def scan_row(batch: int) -> dict[str, object]:
    figures = run(["bench-scan", batch])
    return {
        "scan of VMamba-T's four stages, batch": batch,
        **{
            f"state {states}, {unit}": number(figures[f"{name}_{states}"])
            for states in (1, 16)
            for name, unit in [("fused_ms", "ms"), ("gb_per_s", "GB/s")]
        },
        "GB/s of a plain copy": number(figures["copy_gb_per_s"]),
    }


def gpu(setup: Setup) -> str:
    if not GPUS:
        raise SystemExit("The benchmark gpu needs a GPU, and a PyTorch with CUDA.")
    rows = []
    for title, name, batch, steps in CLASSIFIERS:
        folder = inputs.classifier(setup.scratch, name, batch, GPUS)
        job = [name, folder, steps, "autocast"]
        own = run(ours(GPUS, "bench-step", *job, "steps-only"))
        rows.append(row(title, own, peer_if_it_fits(peer(GPUS, "step", *job))))
        shutil.rmtree(folder)
    folder = inputs.varied_rows(setup.scratch / "sft", SFT_ROWS * GPUS * SFT_STEPS)
    theirs = peer_if_it_fits(peer(GPUS, "sft", folder, SFT_ROWS, SFT_WARM_UP))
    rows.append(row("SFT of 310 M, fully sharded, 256 to 2,048 tokens", sft(folder), theirs))
    return f"{table(rows)}\n{table([scan_row(8), scan_row(128)])}"
