"""Small architectures for the tests and benchmarks: full-size configs, and builder functions."""

import json
import math

import torch
from torch import nn
from torch.nn import functional

# Each family's defaults in transformers are a published full-size model, such as Mixtral 8x7B.
FAMILIES = ("llama", "gpt2", "qwen3", "gemma", "gemma3_text", "gpt_neox", "olmo2", "mixtral")


def write_config(folder, family, **fields):
    path = folder / f"{family}.json"
    path.write_text(json.dumps({"model_type": family, **fields}))
    return path


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.n_head = heads
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.c_attn(x).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(width), SelfAttention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class NanoGpt(nn.Module):
    def __init__(self, width=768, depth=12, head_size=64, vocab=256):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab, width), nn.Embedding(256, width)
        self.h = nn.ModuleList(Block(width, width // head_size) for _ in range(depth))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocab, bias=False)
        self.wte.weight = self.lm_head.weight
        for name, weight in self.named_parameters():
            if name.endswith(("c_proj.weight", "mlp.2.weight")):
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * depth))
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x)), None


class TorchLayers(nn.Module):
    def __init__(self, width, depth=6, head_size=64, vocab=256):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        options = {"dropout": 0, "batch_first": True, "norm_first": True}
        layer = nn.TransformerEncoderLayer(width, width // head_size, 2 * width, **options)
        self.body = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def mlp(width):
    layers = nn.Linear(24, width), nn.Linear(width, 2 * width), nn.Linear(2 * width, 10)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
