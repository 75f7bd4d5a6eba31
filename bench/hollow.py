"""Language models and data that have the right shapes, and no meaning."""

import json
import math
import struct
from collections.abc import Iterable
from pathlib import Path

Shapes = dict[str, list[int]]
IMAGE_TOKEN = 151655


def linears(bias: bool, **sizes: tuple[int, int]) -> Shapes:
    """A double underscore in a name stands for a dot."""
    shapes = {f"{name}.weight": [out, inputs] for name, (inputs, out) in sizes.items()}
    shapes |= {f"{name}.bias": [out] for name, (_, out) in sizes.items() if bias}
    return {name.replace("__", "."): shape for name, shape in shapes.items()}


def mlp(hidden: int, intermediate: int, bias: bool) -> Shapes:
    wide = (hidden, intermediate)
    return linears(bias, mlp__gate_proj=wide, mlp__up_proj=wide, mlp__down_proj=wide[::-1])


def vision_encoder(output: int) -> Shapes:
    block = {"norm1.weight": [1280], "norm2.weight": [1280]} | mlp(1280, 3420, True)
    block |= linears(True, attn__qkv=(1280, 3840), attn__proj=(1280, 1280))
    shapes = {f"blocks.{i}.{name}": shape for i in range(32) for name, shape in block.items()}
    shapes |= {"patch_embed.proj.weight": [1280, 3, 2, 14, 14], "merger.ln_q.weight": [1280]}
    shapes |= linears(True, merger__mlp__0=(5120, 5120), merger__mlp__2=(5120, output))
    return {f"visual.{name}": shape for name, shape in shapes.items()}


def hollow_model(
    folder: Path,
    vocabulary: int = 152064,
    hidden: int = 3584,
    intermediate: int = 18944,
    layers: int = 28,
    heads: tuple[int, int] = (28, 4),
    family: str = "qwen2",
    tied: bool = False,
) -> Path:
    """By default the shapes of Qwen2.5-7B. Its weights are zeros, in a file that takes no disk."""
    square, narrow = (hidden, hidden), (hidden, hidden // heads[0] * heads[1])
    layer = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    layer |= linears(
        family != "mistral",
        self_attn__q_proj=square,
        self_attn__k_proj=narrow,
        self_attn__v_proj=narrow,
    )
    layer |= linears(False, self_attn__o_proj=square) | mlp(hidden, intermediate, False)
    shapes = {f"model.layers.{i}.{name}": s for i in range(layers) for name, s in layer.items()}
    shapes |= {"model.embed_tokens.weight": [vocabulary, hidden], "model.norm.weight": [hidden]}
    shapes |= {} if tied else {"lm_head.weight": [vocabulary, hidden]}
    config = {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 32768,
        "tie_word_embeddings": tied,
    }
    if family == "qwen2_5_vl":
        shapes |= vision_encoder(hidden)
        config["vision_config"] = {"hidden_size": 1280}

    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def token_rows(path: Path, lengths: Iterable[int]) -> Path:
    rows = [[(7 * index + length) % 100 for index in range(length)] for length in lengths]
    path.write_text("".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows))
    return path
