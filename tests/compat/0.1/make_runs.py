"""Made inputs/ and runs/, from seeded random numbers and with the trainer of release 0.1.

usage: make_runs.py TRAINER FOLDER
"""

import gzip
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

Config = dict[str, Any]

RANKS = 2
SAMPLES = 20
VOCABULARY = 24
# An epoch has three steps, so a run stops inside its second one.
STOP, END = 5, 10

# With the default eps, AdamW would turn the rounding of a tiny gradient into a whole step.
ADAMW = {"name": "adamw", "lr": 0.02, "eps": 1e-3, "weight_decay": 0.05}
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}
COSINE = {"name": "cosine", "warmup_steps": 2, "final_lr": 0.005}
MLP = {"name": "mlp", "hidden": [5]}
VMAMBA = {"name": "vmamba", "width": 8, "depths": [1], "mlp_ratio": 1}
LLAMA = {"name": "causal_lm", "weights": "inputs/llama"}
QWEN2 = {"name": "causal_lm", "weights": "inputs/qwen2"}
LORA = {"lora": {"rank": 2, "alpha": 4, "targets": ["q_proj", "down_proj"]}}
BF16 = {"dtype": "bf16"}
SMALL_VMAMBA = """\
model:
  name: vmamba
  width: 8
  depths: [1]
data:
  format: tensors
  train: images.safetensors
"""

# A name is the task, the sharding, and whatever else sets the run apart.
RUNS: dict[str, Config] = {
    "classify-none-ema": {"model": VMAMBA, "optimizer": SGD, "train": {"ema_decay": 0.8}},
    "classify-optimizer-fp16": {"model": MLP, "optimizer": ADAMW, "train": {"precision": "fp16"}},
    "classify-full-ema": {"model": VMAMBA, "optimizer": ADAMW, "train": {"ema_decay": 0.8}},
    "classify-full-bf16": {"model": MLP | BF16, "optimizer": SGD | {"lr": 0.005}},
    "sft-none": {"model": QWEN2, "optimizer": ADAMW, "train": {"clip_norm": 0.5}},
    "sft-optimizer": {"model": LLAMA, "optimizer": SGD | {"nesterov": True}},
    "sft-full-lora": {"model": LLAMA | LORA, "optimizer": ADAMW},
    "dpo-none-lora": {"model": QWEN2 | LORA, "optimizer": SGD | {"lr": 0.5}},
    "dpo-optimizer": {"model": LLAMA, "optimizer": ADAMW, "train": {"micro_batch_size": 3}},
    "dpo-full": {"model": QWEN2, "optimizer": SGD},
}


def make_images(inputs: Path) -> None:
    labels = torch.arange(SAMPLES) % 3
    images = torch.randn(SAMPLES, 3, 8, 8)
    save_file({"input": images, "labels": labels}, inputs / "images.safetensors")

    pixels = torch.randint(256, (6, 8, 8, 3), dtype=torch.uint8).numpy()
    for index, suffix in enumerate(["png", "jpg", "webp"] * 2):
        folder = inputs / "photos" / "ab"[index // 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).save(folder / f"{index}.{suffix}")

    grey = struct.pack(">4I", 0x803, 6, 8, 8) + pixels[..., 0].tobytes()
    digits = struct.pack(">2I", 0x801, 6) + bytes([0, 1, 2] * 2)
    (inputs / "digits-images-idx3-ubyte.gz").write_bytes(gzip.compress(grey, mtime=0))
    (inputs / "digits-labels-idx1-ubyte.gz").write_bytes(gzip.compress(digits, mtime=0))

    state = {
        "module.layers.0.weight": torch.arange(3 * 192.0).view(3, 192) / 1024,
        "module.layers.0.bias": torch.ones(3),
    }
    average = {name: -tensor for name, tensor in state.items()}
    torch.save({"model": state, "model_ema": average}, inputs / "linear.pth")


def make_language_models(inputs: Path) -> None:
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 64,
    }
    rope = {
        "rope_type": "llama3",
        "rope_theta": 50.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    }
    configs = {
        "llama": transformers.LlamaConfig(**sizes, rope_parameters=rope, mlp_bias=True),
        "qwen2": transformers.Qwen2Config(**sizes, tie_word_embeddings=True),
    }
    known = {"tokens": torch.randint(VOCABULARY, (2, 9))}
    for family, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        model.save_pretrained(inputs / family, max_shard_size="2KB" if family == "llama" else "1GB")
        known[family] = model(known["tokens"]).logits
    save_file(known, inputs / "logits.safetensors")


def make_token_rows(inputs: Path) -> None:
    def tokens() -> list[int]:
        return torch.randint(VOCABULARY, (int(torch.randint(2, 6, ())),)).tolist()

    with (inputs / "sft.jsonl").open("w") as sft, (inputs / "dpo.jsonl").open("w") as dpo:
        for _ in range(SAMPLES):
            prompt, chosen, rejected = tokens(), tokens(), tokens()
            row = {"input_ids": prompt + chosen, "labels": [-100] * len(prompt) + chosen}
            pair = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
            print(json.dumps(row), file=sft)
            print(json.dumps(pair), file=dpo)


def config_of(name: str) -> Config:
    task, sharding = name.split("-")[:2]
    data = "inputs/images.safetensors" if task == "classify" else f"inputs/{task}.jsonl"
    train = {"batch_size": 8, "max_steps": END, "sharding": sharding, "log_every": 1}
    return RUNS[name] | {
        "task": task,
        "seed": 7,
        "output": f"runs/{name}/output",
        "data": {
            "format": "tensors" if task == "classify" else "jsonl",
            "train": data,
            "val": data,
        },
        "train": train | RUNS[name].get("train", {}),
        "schedule": COSINE,
        "checkpoint": {"keep": 1},
    }


def catches(process: subprocess.Popen[bytes], number: int) -> bool:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return bool(int(status.split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1)


def train(command: list[str], *, one_step: bool) -> None:
    """A signal that comes before the last rank has started stops the job after exactly one step."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = []
    for rank in range(RANKS):
        process = subprocess.Popen(command, env=os.environ | job | {"RANK": str(rank)})
        ranks.append(process)
        if one_step and rank == 0:
            while process.poll() is None and not catches(process, signal.SIGUSR1):
                time.sleep(0.01)
            process.send_signal(signal.SIGUSR1)
    statuses = [process.wait() for process in ranks]
    if statuses != [75 if one_step else 0] * RANKS:
        sys.exit(f"{command} ended with {statuses}.")


def make_run(trainer: str, name: str) -> None:
    folder = Path("runs", name)
    output = folder / "output"
    folder.mkdir(parents=True)
    (folder / "job.yaml").write_text(json.dumps(config_of(name), indent=1) + "\n")
    command = [trainer, str(folder / "job.yaml")]

    train(command, one_step=False)
    for weights in [*output.glob("*.safetensors"), *output.glob("ema/*.safetensors")]:
        target = folder / "reference" / weights.relative_to(output)
        target.parent.mkdir(exist_ok=True)
        weights.rename(target)
    shutil.rmtree(output)

    for _ in range(STOP):
        train(command, one_step=True)
    # Resuming reads neither. The report is large, and an adapter's config has an absolute path.
    (output / "report.html").unlink()
    shutil.rmtree(output / "best")


def main() -> None:
    trainer = str(Path(sys.argv[1]).resolve())
    os.chdir(sys.argv[2])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    inputs = Path("inputs")
    inputs.mkdir()
    (inputs / "bare.yaml").write_text("seed: 0\n")
    (inputs / "small-vmamba.yaml").write_text(SMALL_VMAMBA)
    torch.manual_seed(0)
    make_images(inputs)
    make_language_models(inputs)
    make_token_rows(inputs)
    for name in RUNS:
        make_run(trainer, name)


if __name__ == "__main__":
    main()
