"""Language models and data that have the right shapes, and no meaning."""

import json
import math
import struct
from collections.abc import Iterable
from pathlib import Path


def hollow_qwen(
    folder: Path,
    vocabulary: int = 152064,
    hidden: int = 3584,
    intermediate: int = 18944,
    layers: int = 28,
    heads: tuple[int, int] = (28, 4),
) -> Path:
    """By default the shapes of Qwen2.5-7B. Its weights are zeros, in a file that takes no disk."""
    key_values = hidden // heads[0] * heads[1]
    layer = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    for name, size in [("q", hidden), ("k", key_values), ("v", key_values)]:
        layer[f"self_attn.{name}_proj.weight"] = [size, hidden]
        layer[f"self_attn.{name}_proj.bias"] = [size]
    layer["self_attn.o_proj.weight"] = [hidden, hidden]
    layer["mlp.gate_proj.weight"] = layer["mlp.up_proj.weight"] = [intermediate, hidden]
    layer["mlp.down_proj.weight"] = [hidden, intermediate]
    shapes = {f"model.layers.{i}.{name}": s for i in range(layers) for name, s in layer.items()}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = [vocabulary, hidden]
    shapes["model.norm.weight"] = [hidden]

    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    config = {
        "model_type": "qwen2",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 32768,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def token_rows(path: Path, lengths: Iterable[int]) -> Path:
    rows = [[(7 * index + length) % 100 for index in range(length)] for length in lengths]
    path.write_text("".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows))
    return path
