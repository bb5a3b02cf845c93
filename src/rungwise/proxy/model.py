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
from rungwise.proxy.experts import Experts
from rungwise.proxy.linear_attention import LinearAttention, decay_rates

NORM_EPSILON = 1e-6


def rms_norm(x: Tensor, gain: Tensor | float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + NORM_EPSILON) * gain


def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()  # torch's own would take two exps in the backward pass


class Block(nn.Module):
    """Matrices are stored (out, in). Q, K and V share one, as do the gate and the up projection.

    Beside routed experts, `gate_up` and `mlp_out` are the shared ones, as one wider MLP.
    """

    largest_logits: Tensor | None  # per head, since QK-clip last read them

    def __init__(
        self, shape: Shape, scaling: Scaling, layer: int, seq_len: int, watch_logits: bool
    ) -> None:
        super().__init__()
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attention_scale = scaling.attention_scale
        self.branch_multiplier = scaling.branch_multiplier
        width = shape.width
        self.attention_gain = nn.Parameter(torch.ones(width))
        self.qkv = nn.Parameter(torch.empty(sum(self.head_counts) * shape.head_size, width))
        self.qk_gains = nn.Parameter(torch.ones(2, shape.head_size)) if shape.qk_norm else None
        self.attention_out = nn.Parameter(torch.empty(width, width))
        self.linear = None
        if shape.is_linear(layer):
            self.linear = LinearAttention(decay_rates(shape.heads), seq_len, self.attention_scale)
            self.output_gate = nn.Parameter(torch.empty(width, width))
        self.mlp_gain = nn.Parameter(torch.ones(width))
        self.experts = Experts(shape) if shape.experts > 1 else None
        self.dense_width = shape.mlp_width * (shape.shared_experts if self.experts else 1)
        if self.dense_width:
            self.gate_up = nn.Parameter(torch.empty(2 * self.dense_width, width))
            self.mlp_out = nn.Parameter(torch.empty(width, self.dense_width))
        watched = torch.zeros(shape.heads) if watch_logits and not self.linear else None
        self.register_buffer("largest_logits", watched, persistent=False)

    def row_splits(self) -> dict[Tensor, list[int]]:
        """The parameters that stack several matrices, and each matrix's rows."""
        head_size = len(self.qkv) // sum(self.head_counts)
        splits = self.experts.row_splits() if self.experts else {}
        splits[self.qkv] = [count * head_size for count in self.head_counts]
        if self.dense_width:
            splits[self.gate_up] = [self.dense_width] * 2
        return splits

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, balance: Tensor | None = None
    ) -> Tensor:
        return self.add_mlp(self._add_attention(x, cos, sin, mask), balance)

    def _add_attention(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        dtype = self.qkv.dtype
        normed = rms_norm(x, self.attention_gain).to(dtype)
        qkv = functional.linear(normed, self.qkv)
        if self.linear is not None:
            qkv = _silu(qkv)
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
        if self.linear is None:
            mixed = causal_attention(q, k, v, mask, self.attention_scale).transpose(1, 2).flatten(2)
        else:
            mixed = rms_norm(self.linear(q, k, v).transpose(1, 2).flatten(2), 1.0)
            mixed = (mixed * functional.linear(normed, self.output_gate).sigmoid()).to(dtype)
        return x + functional.linear(mixed, self.attention_out) * self.branch_multiplier

    def add_mlp(self, x: Tensor, balance: Tensor | None) -> Tensor:
        normed = rms_norm(x, self.mlp_gain)
        if self.dense_width:
            gate, up = functional.linear(normed.to(self.qkv.dtype), self.gate_up).chunk(2, dim=-1)
            x = x + functional.linear(_silu(gate) * up, self.mlp_out) * self.branch_multiplier
        if self.experts is not None:
            x = x + self.experts(normed, balance) * self.branch_multiplier
        return x


class Decoder(nn.Module):
    cos: Tensor
    sin: Tensor
    mask: Tensor

    def __init__(self, shape: Shape, scaling: Scaling, seq_len: int, watch_logits: bool) -> None:
        super().__init__()
        self.shape, self.scaling = shape, scaling
        self.embedding = nn.Parameter(torch.empty(shape.vocab, shape.width))
        self.blocks = nn.ModuleList(
            Block(shape, scaling, layer, seq_len, watch_logits) for layer in range(shape.depth)
        )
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

    def forward(
        self,
        tokens: Tensor,
        run_block: Callable[..., Tensor] = Block.forward,
        balance_weights: Tensor | None = None,
    ) -> Tensor:
        """What the head multiplies: logits are this times `head.T`, and are left to the loss.

        `balance_weights` holds each token's weight in the experts' balancing loss.
        """
        x, balance = functional.embedding(tokens, self.embedding), None
        if self.shape.experts > 1:
            weights = x.new_zeros(tokens.shape) if balance_weights is None else balance_weights
            balance = weights * self.scaling.branch_multiplier  # as the router's other gradient
        for block in self.blocks:
            x = run_block(block, x, self.cos, self.sin, self.mask, balance)
        return rms_norm(x, self.final_gain * self.scaling.logit_multiplier)


def role_of(parameter_name: str) -> Role:
    if parameter_name.endswith(".router"):
        return "router"
    if parameter_name.startswith("blocks."):
        return "block_gain" if "gain" in parameter_name else "hidden"
    outside: dict[str, Role] = {"embedding": "embedding", "head": "head"}
    return outside.get(parameter_name, "final_gain")
