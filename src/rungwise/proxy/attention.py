"""Rotary positions and causal attention. Tensors are (batch, heads, positions, head size)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rungwise.proxy.loss import unnormalized_softmax

# On a CPU, plain products beat the fused kernel until the scores outgrow the cache.
PLAIN_ATTENTION_MAX_POSITIONS = 512


def rope_angles(seq_len: int, head_size: int, theta: float) -> Tensor:
    frequencies = theta ** (-torch.arange(0, head_size, 2) / head_size)
    return torch.outer(torch.arange(seq_len), frequencies)


def causal_mask(seq_len: int) -> Tensor:
    """Added to the scores. A mask computed in the kernel would make its loops scalar."""
    return torch.full((seq_len, seq_len), -torch.inf).triu(1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return torch.cat([half.to(dtype) for half in halves], dim=-1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    if q.is_cuda or q.shape[2] > PLAIN_ATTENTION_MAX_POSITIONS:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )
    mixed: Tensor = _PlainAttention.apply(q, k, v, mask, scale)  # type: ignore[no-untyped-call]
    return mixed


class _PlainAttention(torch.autograd.Function):
    """Autograd's own backward would keep the scores in fp32, and exponentiate them again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
        weights, _, total = unnormalized_softmax(attention_scores(q, k, mask, scale), v.dtype)
        mixed = ((_by_key_head(weights, k) @ v).view(q.shape) / total).to(v.dtype)
        ctx.save_for_backward(q, k, v, weights, total, mixed)
        ctx.scale = scale
        return mixed

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights, total, mixed = ctx.saved_tensors
        upstream = upstream / total
        mean = _by_key_head((upstream * mixed).sum(-1, keepdim=True), k)
        upstream, weights = _by_key_head(upstream.to(v.dtype), k), _by_key_head(weights, k)
        by_scores = ((upstream @ v.mT - mean) * ctx.scale * weights).to(v.dtype)
        by_q, by_k = (by_scores @ k).view(q.shape), by_scores.mT @ _by_key_head(q, k)
        return by_q, by_k, weights.mT @ upstream, None, None


def _by_key_head(x: Tensor, k: Tensor) -> Tensor:
    """The query heads that share a key head become more rows of one product."""
    return x.reshape(len(x), k.shape[1], -1, x.shape[-1])


def attention_scores(q: Tensor, k: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (_by_key_head(q, k) @ k.mT).view(*q.shape[:3], -1).float() * scale + mask
