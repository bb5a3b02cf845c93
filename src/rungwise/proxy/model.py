"""A Llama-style decoder. The residual stream is fp32; products take the matrices' precision."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from rungwise.core.parametrization import Role, Scaling
from rungwise.core.shape import Shape
from rungwise.proxy.attention import (
    PLAIN_ATTENTION_MAX_POSITIONS,
    attention_scores,
    causal_attention,
    causal_mask,
    rope_angles,
    rotate,
)

NORM_EPSILON = 1e-6


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + NORM_EPSILON) * gain


class Block(nn.Module):
    """Matrices are stored (out, in). Q, K and V share one, as do the gate and the up projection."""

    largest_logits: Tensor | None  # per head, since QK-clip last read them

    def __init__(self, shape: Shape, scaling: Scaling, watch_logits: bool) -> None:
        super().__init__()
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attention_scale = scaling.attention_scale
        self.branch_multiplier = scaling.branch_multiplier
        width = shape.width
        self.attention_gain = nn.Parameter(torch.ones(width))
        self.qkv = nn.Parameter(torch.empty(sum(self.head_counts) * shape.head_size, width))
        self.qk_gains = nn.Parameter(torch.ones(2, shape.head_size)) if shape.qk_norm else None
        self.attention_out = nn.Parameter(torch.empty(width, width))
        self.mlp_gain = nn.Parameter(torch.ones(width))
        self.gate_up = nn.Parameter(torch.empty(2 * shape.mlp_width, width))
        self.mlp_out = nn.Parameter(torch.empty(width, shape.mlp_width))
        watched = torch.zeros(shape.heads) if watch_logits else None
        self.register_buffer("largest_logits", watched, persistent=False)

    def row_splits(self) -> dict[Tensor, list[int]]:
        """The parameters that stack several matrices, and each matrix's rows."""
        head_size = len(self.qkv) // sum(self.head_counts)
        return {
            self.qkv: [count * head_size for count in self.head_counts],
            self.gate_up: [len(self.gate_up) // 2] * 2,
        }

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        dtype = self.qkv.dtype
        qkv = functional.linear(rms_norm(x, self.attention_gain).to(dtype), self.qkv)
        heads = qkv.unflatten(-1, (sum(self.head_counts), -1)).transpose(1, 2)
        q, k, v = heads.split(self.head_counts, dim=1)
        if self.qk_gains is not None:
            # Their gradient is then two short sums; one long sum is recompiled per batch size.
            gains = self.qk_gains[:, None].expand(-1, x.shape[1], -1)
            q, k = rms_norm(q, gains[0]), rms_norm(k, gains[1])
        q, k = rotate(q, cos, sin, dtype), rotate(k, cos, sin, dtype)
        if self.largest_logits is not None:
            scores = attention_scores(q.detach(), k.detach(), mask, self.attention_scale)
            self.largest_logits.copy_(self.largest_logits.maximum(scores.amax((0, 2, 3))))
        mixed = causal_attention(q, k, v, mask, self.attention_scale).transpose(1, 2).flatten(2)
        x = x + functional.linear(mixed, self.attention_out) * self.branch_multiplier
        gate_up = functional.linear(rms_norm(x, self.mlp_gain).to(dtype), self.gate_up)
        gate, up = gate_up.chunk(2, dim=-1)
        gated = gate * gate.sigmoid() * up  # silu's backward would take two exps
        return x + functional.linear(gated, self.mlp_out) * self.branch_multiplier


class Decoder(nn.Module):
    cos: Tensor
    sin: Tensor
    mask: Tensor

    def __init__(self, shape: Shape, scaling: Scaling, seq_len: int, watch_logits: bool) -> None:
        super().__init__()
        self.shape, self.scaling = shape, scaling
        self.embedding = nn.Parameter(torch.empty(shape.vocab, shape.width))
        self.blocks = nn.ModuleList(Block(shape, scaling, watch_logits) for _ in range(shape.depth))
        self.final_gain = nn.Parameter(torch.ones(shape.width))
        tied = shape.tied_embeddings
        self.head = self.embedding if tied else nn.Parameter(torch.empty_like(self.embedding))
        angles = rope_angles(seq_len, shape.head_size, shape.rope_theta)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        masked = seq_len if watch_logits or seq_len <= PLAIN_ATTENTION_MAX_POSITIONS else 0
        self.register_buffer("mask", causal_mask(masked), persistent=False)

    def initialize(self, init_std: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            role = role_of(name)
            if role not in ("block_gain", "final_gain"):
                std = init_std * self.scaling.groups[role].init_std
                nn.init.normal_(weight, std=std, generator=generator)

    def forward(self, tokens: Tensor, run_block: Callable[..., Tensor] = Block.forward) -> Tensor:
        """What the head multiplies: logits are this times `head.T`, and are left to the loss."""
        x = functional.embedding(tokens, self.embedding)
        for block in self.blocks:
            x = run_block(block, x, self.cos, self.sin, self.mask)
        return rms_norm(x, self.final_gain * self.scaling.logit_multiplier)


def role_of(parameter_name: str) -> Role:
    if parameter_name.startswith("blocks."):
        return "block_gain" if "gain" in parameter_name else "hidden"
    outside: dict[str, Role] = {"embedding": "embedding", "head": "head"}
    return outside.get(parameter_name, "final_gain")
