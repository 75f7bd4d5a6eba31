"""Made inputs/ and runs/, from seeded random numbers and with the trainer of commit 07dc78f.

usage: make_runs.py TRAINER FOLDER
"""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.numpy import load_file, save_file

Config = dict[str, Any]

RANKS = 2
# A run stops between its first two validations.
STOP, END, VALIDATE_EVERY = 5, 10, 3
SHARED = "../0.1/inputs"

# With the default eps, AdamW would turn the rounding of a tiny gradient into a whole step.
ADAMW = {"name": "adamw", "eps": 1e-3, "weight_decay": 0.05}
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}
QWEN2 = {"name": "causal_lm", "weights": f"{SHARED}/qwen2"}
SCENES = {"train": "inputs/scenes", "val_fraction": 0.2, "image_size": 16, "classes": list("abc")}
STAGES = {"width": 4, "depths": [1, 1], "d_state": 1, "drop_path": 0}
REWARDS = """\
def odd(completion_ids, bonus, **_):
    return [more + sum(x % 2 for x in ids) for ids, more in zip(completion_ids, bonus)]
"""

# No run has dropout or mixing, whose random numbers differ in later releases. Keys whose defaults
# differ there are left unset, since a resumed run has to keep its own.
RUNS: dict[str, Config] = {
    "classify-optimizer-photos": {
        "model": {"name": "mlp", "hidden": [4]},
        "data": {
            "train": f"{SHARED}/photos",
            "val_fraction": 0.34,
            "image_size": 8,
            "augment": "basic",
        },
        "train": {"batch_size": 3, "ema_decay": 0.8},
        "optimizer": SGD | {"lr": 0.01},
        "schedule": {"name": "cosine", "warmup_steps": 2},
    },
    "segment-full-vm_unet": {
        "model": STAGES | {"name": "vm_unet", "decoder_depths": [1, 1]},
        "data": SCENES | {"augment": "basic", "rotation": 20},
        "segment": {"dice_weight": 1},
        "train": {"batch_size": 4},
        "optimizer": SGD | {"lr": 0.01},
    },
    "segment-none-upernet": {
        "model": STAGES | {"name": "upernet", "mlp_ratio": 0, "head_channels": 2, "dropout": 0},
        "data": SCENES,
        "train": {"batch_size": 4},
        "optimizer": SGD | {"lr": 0.01},
        "schedule": {"name": "polynomial"},
    },
    "sft-optimizer-packed": {
        "model": {"name": "causal_lm", "weights": f"{SHARED}/llama"},
        "data": {
            "train": f"{SHARED}/sft.jsonl",
            "val_fraction": 0.25,
            "max_length": 16,
            "packing": True,
        },
        "train": {"batch_size": 3},
        "optimizer": ADAMW,
    },
    "dpo-full": {
        "model": QWEN2,
        "data": {"train": f"{SHARED}/dpo.jsonl", "val_fraction": 0.25},
        "train": {"batch_size": 6},
        "optimizer": ADAMW,
    },
    "grpo-none-lora": {
        # Unless it is merged, an adapter names its base by an absolute path.
        "model": QWEN2 | {"lora": {"rank": 2, "merge": True}},
        "data": {"train": "inputs/prompts.jsonl", "val_fraction": 0.25},
        "grpo": {
            "rewards": ["inputs/rewards.py:odd"],
            "num_generations": 4,
            "max_new_tokens": 5,
            "beta": 0.04,
        },
        "train": {"batch_size": 3},
        "optimizer": ADAMW | {"lr": 0.02},
    },
}


def make_inputs(inputs: Path) -> None:
    draw = random.Random(0)
    for kind in ("images", "masks"):
        (inputs / "scenes" / kind).mkdir(parents=True)
    for index in range(10):
        labels = bytes(draw.randrange(3) for _ in range(16))
        colours = bytes(80 * label + draw.randrange(90) for label in labels for _ in range(3))
        for kind, mode, cells in [("images", "RGB", colours), ("masks", "L", labels)]:
            image = Image.frombytes(mode, (4, 4), cells).resize((16, 16), Image.Resampling.NEAREST)
            image.save(inputs / "scenes" / kind / f"{index}.png")

    with (inputs / "prompts.jsonl").open("w") as file:
        for index in range(8):
            prompt = [draw.randrange(24) for _ in range(2 + index % 3)]
            print(json.dumps({"prompt_ids": prompt, "bonus": index}), file=file)
    (inputs / "rewards.py").write_text(REWARDS)


def config_of(name: str) -> Config:
    task, sharding = name.split("-")[:2]
    train = {"max_steps": END, "val_every_steps": VALIDATE_EVERY, "log_every": 1}
    return RUNS[name] | {
        "task": task,
        "seed": 7,
        "output": f"runs/{name}/output",
        "train": RUNS[name]["train"] | train | {"sharding": sharding},
        "checkpoint": {"keep": 1},
    }


def catches(process: subprocess.Popen[bytes], number: int) -> bool:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return bool(int(status.split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1)


def train(
    command: list[str], *, one_step: bool = False, until: Callable[[], bool] | None = None
) -> None:
    """A signal that comes before the last rank has started stops the job after exactly one step."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}

    def start(rank: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, env=os.environ | job | {"RANK": str(rank)})

    def stop_when(condition: Callable[[], bool]) -> None:
        while first.poll() is None and not condition():
            time.sleep(0.0002)
        first.send_signal(signal.SIGUSR1)

    first = start(0)
    if one_step:
        stop_when(lambda: catches(first, signal.SIGUSR1))
    others = [start(rank) for rank in range(1, RANKS)]
    if until:
        stop_when(until)
    statuses = {process.wait() for process in [first, *others]}
    if not statuses <= {0, 75}:
        sys.exit(f"{command} ended with {statuses}.")


def stop_midway(command: list[str], output: Path) -> None:
    """A signal also ends a validation, so the run has to get past that first. It may overshoot."""
    log = output / "metrics.jsonl"

    def step() -> int:
        return int(json.loads((output / "run.json").read_text())["step"])

    while step() > STOP:
        shutil.rmtree(output)
        train(command, until=lambda: log.exists() and '"val"' in log.read_text())
    while step() < STOP:
        train(command, one_step=True)


def has_absolute_path(folder: Path) -> bool:
    here = bytes(Path.cwd().parent)
    return any(here in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def make_run(trainer: str, name: str) -> None:
    folder = Path("runs", name)
    output, reference = folder / "output", folder / "reference"
    reference.mkdir(parents=True)
    (folder / "job.yaml").write_text(json.dumps(config_of(name), indent=1) + "\n")
    command = [trainer, str(folder / "job.yaml")]

    train(command)
    for weights in [*output.glob("*.safetensors"), *output.glob("ema/*.safetensors")]:
        target = reference / weights.relative_to(output)
        target.parent.mkdir(exist_ok=True)
        save_file(load_file(weights), target)  # The metadata may have an absolute path.
    (output / "metrics.jsonl").rename(reference / "metrics.jsonl")

    stop_midway(command, output)
    # Resuming reads none of these. The first two are large, and weights may name their reference.
    (output / "report.html").unlink()
    for older in sorted(output.glob("checkpoints/step-*"))[:-1]:
        shutil.rmtree(older)
    if has_absolute_path(output / "best"):
        shutil.rmtree(output / "best")
    if has_absolute_path(folder):
        sys.exit(f"{folder} holds an absolute path.")


def main() -> None:
    trainer = str(Path(sys.argv[1]).resolve())
    os.chdir(sys.argv[2])
    os.environ |= {
        "CUDA_VISIBLE_DEVICES": "",
        "LOCKSTEP_PYTHON": sys.executable,
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    make_inputs(Path("inputs"))
    for name in RUNS:
        make_run(trainer, name)


if __name__ == "__main__":
    main()
