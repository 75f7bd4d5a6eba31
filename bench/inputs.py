"""The weights and data that both sides of a benchmark start from."""

import ctypes
import json
import struct
from pathlib import Path

import peer_llama
import torch
from hollow import hollow_model
from peer_models import make_model

SAMPLES = {
    "transformer": (64, 32),
    "mlp-small": (784,),
    "mlp-large": (784,),
    "resnet18": (3, 64, 64),
    "resnet50": (3, 224, 224),
    "vmamba": (3, 224, 224),
    "vm-unet": (3, 256, 256) if torch.cuda.device_count() else (3, 128, 128),
}


def save_safetensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """A GPU machine may have nothing but PyTorch, so this does without the library."""
    header, body = {}, bytearray()
    for name, tensor in tensors.items():
        dense = tensor.contiguous()
        raw = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        dtype = "F32" if tensor.is_floating_point() else "I64"
        header[name] = {
            "dtype": dtype,
            "shape": tensor.shape,
            "data_offsets": [len(body), len(body) + len(raw)],
        }
        body += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def classifier(scratch: Path, name: str, batch: int, ranks: int) -> Path:
    folder = scratch / f"{name}-{batch}"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    weights = make_model(name).state_dict()
    data = {
        "input": torch.randn(2, ranks, batch, *SAMPLES[name]),
        "labels": torch.randint(10, (2, ranks, batch, *SAMPLES[name][1:] * (name == "vm-unet"))),
    }
    torch.save((weights, data), folder / "peer.pt")
    save_safetensors(weights, folder / "model.safetensors")
    save_safetensors(data, folder / "data.safetensors")
    return folder


def photographs(folder: Path) -> Path:
    """JPEGs of ImageNet's usual size, 500 by 375 pixels and about 100 kB."""
    import skimage.data
    from PIL import Image

    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        (folder / name).mkdir(parents=True)
        photo = Image.fromarray(getattr(skimage.data, name)())
        for index in range(64):
            view = photo.crop((index, 0, photo.width, photo.height)).resize((500, 375))
            view.save(folder / name / f"{index}.jpg", quality=96, subsampling=0)
    return folder


def million_files(folder: Path) -> Path:
    for label in range(1000):
        (folder / str(label)).mkdir(parents=True)
        (first := folder / f"{label}/0.jpg").touch()
        for index in range(1, 1000):
            first.with_name(f"{index}.jpg").hardlink_to(first)
    return folder


def language_model(folder: Path) -> Path:
    """A random Llama of 101 M parameters, rows of 128 tokens, and a config that trains it."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=14,
        num_attention_heads=12,
        num_key_value_heads=4,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    return sft_job(folder, torch.randint(8192, (12, 128)).tolist())


def varied_rows(folder: Path, count: int) -> Path:
    """A random Llama of 310 M parameters, and rows of which hardly two are equally long."""
    torch.manual_seed(0)
    (folder / "base").mkdir(parents=True)
    (folder / "base/config.json").write_text(json.dumps(peer_llama.CONFIG))
    weights = peer_llama.Llama().state_dict()
    torch.save(weights, folder / "peer.pt")
    save_safetensors(weights, folder / "base/model.safetensors")
    lengths = torch.randint(256, 2049, (count,)).tolist()
    return sft_job(folder, [torch.randint(peer_llama.VOCABULARY, (n,)).tolist() for n in lengths])


def fill_randomly(model: Path) -> Path:
    """Gives a hollow model weights. A few million random numbers repeat throughout."""
    torch.manual_seed(0)
    numbers = (0.02 * torch.randn(4_000_037)).bfloat16()
    noise = ctypes.string_at(numbers.data_ptr(), numbers.nbytes)
    with (model / "model.safetensors").open("r+b") as file:
        header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            if name.endswith("norm.weight"):
                file.write(b"\x80\x3f" * ((end - begin) // 2))  # ones
                continue
            while begin < end:
                begin += file.write(memoryview(noise)[begin % len(noise) :][: end - begin])
    return model


def wide_model(folder: Path, layers: int, count: int) -> Path:
    """Some layers of a random Qwen2.5-7B, and rows of varied length."""
    folder.mkdir()
    fill_randomly(hollow_model(folder / "base", layers=layers))
    lengths = torch.randint(512, 2049, (count,)).tolist()
    return sft_job(folder, [torch.randint(1, 150_000, (n,)).tolist() for n in lengths])


def sft_job(folder: Path, rows: list[list[int]]) -> Path:
    (folder / "data.jsonl").write_text(
        "".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows)
    )
    (folder / "job.yaml").write_text(
        "task: sft\nmodel: {name: causal_lm, weights: base}\n"
        "data: {train: data.jsonl, shuffle: false}\n"
        "train: {log_every: 1, clip_norm: null}\n"
        "optimizer: {lr: 1e-5}\nschedule: {name: constant}\n"
    )
    return folder
