"""Python PyTorch's side of each benchmark, tuned as a careful user would.

usage: peer.py step MODEL FOLDER STEPS_PER_BLOCK [compile] [graphs] [autocast]
       peer.py sft FOLDER ROWS_PER_RANK WARM_UP_STEPS
       peer.py all-reduce | loader FOLDER | fsdp FOLDER | crops FOLDER RECIPE
       peer.py generate MODEL NEW_TOKENS PROMPT_LENGTH…
       peer.py lora MODEL DATA ROWS_PER_RANK STEPS_PER_BLOCK
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peer_language import generate, lora
from peer_timing import DEVICE, RANK, milliseconds, result


def step(name: str, folder: str, steps: str, *flags: str) -> None:
    from peer_models import keep_scans_out_of_graphs, make_model

    if name == "vmamba-kernel":
        from measure import BUILD

        torch.ops.load_library(BUILD / "lib/liblockstep_ops.so")
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    torch.backends.cudnn.benchmark = True
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    weights, data = torch.load(Path(folder, "peer.pt"))
    model = make_model(name)
    model.load_state_dict(weights)
    del weights
    inputs, labels = (data[key][:, RANK].to(DEVICE) for key in ("input", "labels"))
    batches = list(zip(inputs, labels, strict=True))
    if inputs.dim() == 5:
        model.to(memory_format=torch.channels_last)
        batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
    model = torch.nn.parallel.DistributedDataParallel(
        model.to(DEVICE), gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if "compile" in flags and DEVICE.type == "cuda":
        mode = "reduce-overhead" if "graphs" in flags else None
        tracer = os.environ.get("PEER_COMPILER")
        how = {"backend": tracer} if tracer else {"mode": mode}
        model = torch.compile(model, dynamic=False, **how)
    elif "compile" in flags:
        keep_scans_out_of_graphs()
        # It fails with our Clang.
        model = torch.compile(model, dynamic=False, options={"cpp.cxx": ("g++",)})
    numbers = count()
    losses = [torch.zeros(())]

    def one_step() -> None:
        x, y = batches[next(numbers) % len(batches)]
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled="autocast" in flags):
            losses[0] = torch.nn.functional.cross_entropy(model(x), y)
        losses[0].backward()
        optimizer.step()

    one_step()
    result("first_step", 1)
    result("step_ms", milliseconds(int(steps), one_step))
    result("loss", losses[0].item())
    if DEVICE.type == "cuda":
        result("peak_mib", torch.cuda.max_memory_reserved() >> 20)


def sft(folder: str, rows_per_rank: str, warm_up: str) -> None:
    """FSDP2 on GPUs. Like the trainer, it reads each step's loss."""
    from peer_llama import Llama
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.nn.utils.rnn import pad_sequence

    torch.cuda.set_device(DEVICE)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each length.
    dist.init_process_group("nccl", device_id=DEVICE)
    model = Llama()
    model.load_state_dict(torch.load(Path(folder, "peer.pt")))
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)
    lines = Path(folder, "data.jsonl").read_text().splitlines()
    rows = [torch.tensor(json.loads(line)["input_ids"]) for line in lines]
    share, ranks = int(rows_per_rank), dist.get_world_size()
    seconds = []
    for first in range(0, len(rows), share * ranks):
        start = time.perf_counter()
        batch = rows[first : first + share * ranks]
        own = pad_sequence(batch[RANK * share :][:share], batch_first=True, padding_value=-100)
        labels = own.pin_memory().to(DEVICE, non_blocking=True)
        logits = model(labels.clamp_min(0))[:, :-1].flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(
            logits.float(), labels[:, 1:].flatten(), reduction="sum"
        ) / sum(len(row) - 1 for row in batch)
        del logits
        (loss * ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        result("loss", loss.item())
        seconds.append(time.perf_counter() - start)
    result("step_ms", 1000 * statistics.mean(seconds[int(warm_up) :]))
    result("peak_mib", torch.cuda.max_memory_reserved() >> 20)


def all_reduce() -> None:
    from functools import partial

    dist.init_process_group("gloo")
    for kibibytes in (4, 1024, 25 * 1024):
        work = partial(dist.all_reduce, torch.zeros(kibibytes * 256))
        result(f"gloo_{kibibytes}", milliseconds(max(5, 400 // kibibytes), work))


def loader(folder: str) -> None:
    import timm.data
    import torchvision

    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    basic = {"is_training": True, "color_jitter": None}
    settings: dict[str, dict[str, Any]] = {"none": {}, "basic": basic, "imagenet": basic | recipe}
    for name, options in settings.items():
        transform = timm.data.create_transform(224, interpolation="bicubic", **options)
        # In this process: a worker would add the cost of passing batches between processes.
        epoch = torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(folder, transform), 32)

        def endless(epoch: Any = epoch) -> Iterator[Any]:
            while True:
                yield from epoch

        result(name, 32_000 / milliseconds(4, endless().__next__))


def crops(folder: str, recipe: str) -> None:
    """torchvision's transforms for a recipe, on bytes for as long as they can be."""
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    fill = {tv_tensors.Image: 0, tv_tensors.Mask: 255}
    steps = [
        v2.Resize((256, 256)),
        v2.RandomVerticalFlip(),
        v2.RandomRotation(180, v2.InterpolationMode.BILINEAR, fill=fill),
    ]
    if recipe == "ade20k-upernet":
        steps = [
            v2.RandomResize(256, 1024),
            v2.RandomCrop(512, pad_if_needed=True, fill=fill),
            v2.RandomPhotometricDistort(),
        ]
    to_floats = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], inplace=True)
    transform = v2.Compose([*steps, v2.RandomHorizontalFlip(), to_floats, normalize])
    paths = cycle(sorted(Path(folder, "images").iterdir()))

    def sample(path: Path) -> Any:
        mask = io.decode_image(f"{folder}/masks/{path.stem}.png")
        return transform(tv_tensors.Image(io.decode_image(str(path))), tv_tensors.Mask(mask))

    def batch() -> Any:
        return torch.utils.data.default_collate([sample(next(paths)) for _ in range(16)])

    result("per_second", 16_000 / milliseconds(2, batch))


def fsdp(folder: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = AutoModelForCausalLM.from_pretrained(Path(folder, "base")).train()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)
    lines = Path(folder, "data.jsonl").read_text().splitlines()
    rows = iter(
        torch.tensor([json.loads(line)["input_ids"] for line in lines[RANK :: mesh.size()]])
    )
    losses = []

    def one_step() -> None:
        ids = next(rows)[None]
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    result("step_ms", milliseconds(1, one_step))
    dist.all_reduce(losses[-1])
    result("loss", losses[-1].item() / mesh.size())


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {
        "step": step,
        "all-reduce": all_reduce,
        "loader": loader,
        "crops": crops,
        "generate": generate,
        "lora": lora,
        "fsdp": fsdp,
        "sft": sft,
    }
    commands[sys.argv[1]](*sys.argv[2:])
    if dist.is_initialized():
        dist.destroy_process_group()
