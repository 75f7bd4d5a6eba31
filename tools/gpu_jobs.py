"""The trainer's jobs on the GPUs, each against the same job on the CPU. For tools/gpu-check.

usage: gpu_jobs.py COMMAND…    COMMAND starts `trainer` on the GPUs
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hollow import hollow_model, token_rows
from inputs import fill_randomly

ROOT = Path(__file__).resolve().parents[1]
ON_GPUS = sys.argv[1:]
ON_CPU = ["trainer"]


def lines_of(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))


def trainer(command: list[str], output: Path, *job: object) -> Path:
    backend = "shm" if command is ON_CPU else "nccl"
    arguments = [*job, f"distributed.backend={backend}", f"output={output}"]
    subprocess.run([*command, *map(str, arguments)], check=True)
    return output


def expect(title: str, holds: bool, *found: object) -> None:
    print(f"{title}:", *found, flush=True)
    if not holds:
        raise SystemExit(f"{title}: that is wrong.")


def the_default_job_learns_and_resumes(folder: Path) -> None:
    for steps in (40, 60):
        trainer(ON_GPUS, folder / "default", f"train.max_steps={steps}")
    last = lines_of(folder / "default/metrics.jsonl")[-1]
    expect("the default job", last["step"] == 60 and last["accuracy"] >= 0.7, last)


def training_agrees(folder: Path, title: str, *job: object) -> None:
    """In fp32 for three steps, and in bf16 for one. A new model's loss says little about its
    layers, so the gradient's norm is compared too."""
    settings = ["train.max_steps=3", "train.log_every=1", "train.clip_norm=1", "data.val=null"]

    def figures(command: list[str], precision: str) -> list[float]:
        output = Path(tempfile.mkdtemp(dir=folder))
        trainer(
            command, output, *job, *settings, "optimizer.lr=1e-5", f"train.precision={precision}"
        )
        lines = lines_of(output / "metrics.jsonl")
        return [lines[0]["grad_norm"], *(line["loss"] for line in lines)]

    on_cpu, wide, narrow = (
        figures(ON_CPU, "fp32"),
        figures(ON_GPUS, "fp32"),
        figures(ON_GPUS, "bf16"),
    )
    close = [math.isclose(*pair, rel_tol=1e-4) for pair in zip(on_cpu, wide, strict=True)]
    close += [math.isclose(on_cpu[0], narrow[0], rel_tol=3e-2)]
    close += [math.isclose(on_cpu[1], narrow[1], rel_tol=5e-3)]
    expect(title, all(close), "the CPU has", on_cpu, "the GPUs", wide, "and in bf16", narrow)


def graphs_change_no_bit(folder: Path, title: str, *job: object) -> None:
    """The validation in between ends one capture, and another follows."""
    settings = ["train.max_steps=16", "train.val_every_steps=6", "train.precision=bf16"]
    settings += ["train.deterministic=true"]
    outputs = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(2)]
    for output, graphs in zip(outputs, ("false", "true"), strict=True):
        trainer(ON_GPUS, output, *job, *settings, f"train.cuda_graphs={graphs}")
    plain, graphed = ((output / "model.safetensors").read_bytes() for output in outputs)
    expect(f"{title} with CUDA graphs", plain == graphed, "the same weights:", plain == graphed)


def generation_agrees(folder: Path, model: Path) -> None:
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(f'{{"prompt_ids": {[*range(1, n)]}}}\n' for n in (4, 30, 11)))
    job = ["generate", f"model={{weights: {model}, dtype: fp32}}", "generate.max_new_tokens=12"]
    job += [f"data={{format: jsonl, val: {prompts}}}"]
    on_cpu, on_gpus = (
        lines_of(trainer(command, folder / name, *job) / "generations.jsonl")
        for name, command in {"said-on-cpu": ON_CPU, "said-on-gpus": ON_GPUS}.items()
    )
    expect("generation", on_gpus == on_cpu, "the CPU has", on_cpu, "and the GPUs", on_gpus)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        the_default_job_learns_and_resumes(folder)
        graphs_change_no_bit(folder, "the default job", "model.drop_path=0.2")
        graphs_change_no_bit(folder, "segmentation", ROOT / "configs/shapes.yaml")
        vmamba_t = "model:={name: vmamba_tiny_s1l8, drop_path: 0}"
        training_agrees(folder, "VMamba-T", vmamba_t, "train.batch_size=8")
        training_agrees(folder, "segmentation", ROOT / "configs/shapes.yaml", "model.d_state=16")
        model = fill_randomly(hollow_model(folder / "model", 300, 256, 384, 2, (4, 2)))
        rows = token_rows(folder / "rows.jsonl", range(5, 300, 12))
        sft = [
            f"model={{weights: {model}, dtype: fp32}}",
            f"data.train={rows}",
            "train.batch_size=8",
        ]
        training_agrees(folder, "SFT", ROOT / "configs/sft.yaml", *sft)
        generation_agrees(folder, model)


if __name__ == "__main__":
    main()
