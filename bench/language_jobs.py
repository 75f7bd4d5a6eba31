"""The configs for large language models, at their real shapes on simulated GPUs of 24,000 MiB."""

import json
import subprocess
from pathlib import Path
from typing import Any

from hollow import IMAGE_TOKEN, hollow_model
from measure import HERE, Setup, table

MISTRAL = {
    "vocabulary": 32000,
    "hidden": 4096,
    "intermediate": 14336,
    "layers": 32,
    "heads": (32, 8),
}
QWEN_3B = {
    "vocabulary": 151936,
    "hidden": 2048,
    "intermediate": 11008,
    "layers": 36,
    "heads": (16, 2),
}
TEXT = [7] * 2048
PICTURED = [IMAGE_TOKEN, *TEXT]
# The GPUs, the model, and a row that reaches the config's limits.
JOBS: dict[str, tuple[int, dict[str, Any], dict[str, Any]]] = {
    "qwen2.5-7b-lora": (2, {}, {"input_ids": TEXT, "labels": TEXT}),
    "mistral-7b-dpo": (
        8,
        {**MISTRAL, "family": "mistral"},
        {"prompt_ids": [7], "chosen_ids": TEXT, "rejected_ids": TEXT},
    ),
    "qwen2.5-vl-7b-lora": (
        2,
        {"family": "qwen2_5_vl"},
        {"input_ids": PICTURED, "labels": [-100, *TEXT], "images": ["a.png"]},
    ),
    "qwen2.5-vl-3b-grpo": (
        2,
        {**QWEN_3B, "family": "qwen2_5_vl", "tied": True},
        {"prompt_ids": PICTURED[:250], "images": ["a.png"], "answer": 7},
    ),
}


def job_row(folder: Path, name: str) -> dict[str, object]:
    """Two steps, since the optimizer's state is there only in the second."""
    from PIL import Image

    gpus, model, row = JOBS[name]
    folder.mkdir()
    Image.new("RGB", (1600, 1280)).save(folder / "a.png")
    (folder / "rows.jsonl").write_text(32 * (json.dumps(row) + "\n"))
    options = [f"--gpus={gpus}", "--shapes-only", "--memory-mib=24000", f"--report={folder}/report"]
    job: list[object] = [
        HERE.parent / f"configs/{name}.yaml",
        f"model.weights={hollow_model(folder / 'base', **model)}",
    ]
    job += [
        f"data={{format: jsonl, train: {folder}/rows.jsonl}}",
        "train.max_steps=2",
        f"output={folder}/output",
    ]
    command = [HERE.parent / "run", "simulate", *options, "trainer", *job]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr[-3000:])
    peak = max(rank["peak_bytes"] for rank in json.loads((folder / "report").read_text()))
    return {"config": f"`{name}.yaml`", "GPUs": gpus, "peak MiB": peak >> 20}


def language_jobs(setup: Setup) -> str:
    return table([job_row(setup.scratch / name, name) for name in JOBS])
