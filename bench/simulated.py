"""Counts on 2 simulated GPUs: what a steady step launches, and how near `trainer check` comes."""

import json
import re
import subprocess
from pathlib import Path

import inputs
import torch
from hollow import hollow_model, token_rows
from measure import HERE, Setup, table

COUNTS = {"launches": "launches", "collectives": "collectives", "host_syncs": "host waits"}


def simulate(folder: Path, *arguments: object) -> tuple[str, dict[str, int]]:
    """What the trainer printed, and rank 0's report."""
    report = folder / "report.json"
    options = ["--gpus=2", "--shapes-only", f"--report={report}"]
    command = [HERE.parent / "run", "simulate", *options, "trainer", *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr[-3000:])
    return done.stdout, json.loads(report.read_text())[0]


def row(title: str, folder: Path, sharding: str, **config: object) -> dict[str, object]:
    job = folder / "job.yaml"
    job.write_text(json.dumps(config, default=str))
    settings = [job, f"train.sharding={sharding}", "train.clip_norm=1", "train.log_every=100"]
    before, after = (
        simulate(folder, *settings, f"train.max_steps={steps}", f"output={folder}/{steps}")[1]
        for steps in (3, 4)
    )
    estimates, _ = simulate(folder, "check", *settings)
    estimate = int(re.findall(rf"^{sharding} .* (\d+)$", estimates, re.MULTILINE)[0])
    peak = after["peak_bytes"] >> 20
    return {
        "a step, on each GPU": title,
        **{heading: after[name] - before[name] for name, heading in COUNTS.items()},
        "GB through operators": f"{(after['operator_bytes'] - before['operator_bytes']) / 1e9:.1f}",
        "peak MiB": peak,
        "`trainer check`'s estimate": f"{estimate} ({estimate / peak - 1:+.0%})",
    }


def classifier(folder: Path, title: str, batch: int, **model: object) -> dict[str, object]:
    folder.mkdir()
    samples = {"input": torch.zeros(2 * batch, 3, 224, 224), "labels": torch.arange(2 * batch)}
    inputs.save_safetensors(samples, folder / "data.safetensors")
    return row(
        f"{title}, {batch} images",
        folder,
        "none",
        model={"num_classes": 1000, **model},
        data={"format": "tensors", "train": "data.safetensors"},
        train={"batch_size": 2 * batch, "precision": "bf16"},
    )


def lora(folder: Path) -> dict[str, object]:
    folder.mkdir()
    base = hollow_model(folder / "base")
    return row(
        "LoRA on Qwen2.5-7B's shapes, 2 rows of 2,048 tokens",
        folder,
        "full",
        task="sft",
        model={"name": "causal_lm", "weights": base, "dtype": "bf16", "lora": {"rank": 16}},
        data={"format": "jsonl", "train": token_rows(folder / "data.jsonl", [2048] * 16)},
        train={"batch_size": 4, "activation_checkpointing": True},
    )


def simulated(setup: Setup) -> str:
    vmamba = "vmamba_tiny_s1l8"
    return table(
        [
            classifier(setup.scratch / "vmamba-8", "VMamba-T", 8, name=vmamba),
            classifier(setup.scratch / "vmamba-32", "VMamba-T", 32, name=vmamba),
            classifier(setup.scratch / "vmamba-128", "VMamba-T", 128, name=vmamba),
            classifier(setup.scratch / "resnet", "ResNet-50 with SyncBN", 128, name="resnet50"),
            classifier(setup.scratch / "synced", "ResNet-18 with SyncBN", 32, name="resnet18"),
            lora(setup.scratch / "lora"),
        ]
    )
