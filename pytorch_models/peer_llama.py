"""A Llama in plain PyTorch, for machines without transformers. It has the same tensor names."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, HIDDEN, INTERMEDIATE, LAYERS = 32000, 1024, 4096, 16
HEADS, KEY_VALUE_HEADS, HEAD = 16, 4, 64
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_VALUE_HEADS,
    "max_position_embeddings": 2048,
}


def linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        square, narrow = (HIDDEN, HIDDEN), (HIDDEN, KEY_VALUE_HEADS * HEAD)
        self.self_attn = linears(q_proj=square, k_proj=narrow, v_proj=narrow, o_proj=square)
        wide = (HIDDEN, INTERMEDIATE)
        self.mlp = linears(gate_proj=wide, up_proj=wide, down_proj=(INTERMEDIATE, HIDDEN))
        self.input_layernorm = nn.RMSNorm(HIDDEN, 1e-6)
        self.post_attention_layernorm = nn.RMSNorm(HIDDEN, 1e-6)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.input_layernorm(x)
        q, k, v = (
            self.self_attn[f"{name}_proj"](normed).unflatten(2, (-1, HEAD)).transpose(1, 2)
            for name in "qkv"
        )
        mixed = F.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = x + self.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(F.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.model.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.model.norm = nn.RMSNorm(HIDDEN, 1e-6)
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.model.embed_tokens(tokens)
        speeds = 10000 ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
        angles = torch.arange(tokens.size(1), device=x.device)[:, None] * speeds
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.model.layers:
            x = layer(x, cos, sin)
        return self.lm_head(self.model.norm(x))
