"""Rotary positions and causal attention. Tensors are (batch, heads, positions, head size)."""

import torch
from torch import Tensor
from torch.nn import functional

# On a CPU, plain products beat the fused kernel until the scores outgrow the cache.
PLAIN_ATTENTION_MAX_POSITIONS = 512


def rope_angles(seq_len: int, head_size: int, theta: float) -> Tensor:
    frequencies = theta ** (-torch.arange(0, head_size, 2) / head_size)
    return torch.outer(torch.arange(seq_len), frequencies)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    batch, heads, positions, _ = q.shape
    if q.is_cuda or positions > PLAIN_ATTENTION_MAX_POSITIONS:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=k.shape[1] != heads
        )
    weights = causal_scores(q, k, scale).softmax(-1).to(v.dtype)
    return (weights.view(batch, k.shape[1], -1, positions) @ v).view(q.shape)


def causal_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    batch, heads, positions, head_size = q.shape
    # The query heads that share a key head become more rows of one product.
    scores = q.reshape(batch, k.shape[1], -1, head_size) @ k.mT
    position = torch.arange(positions, device=q.device)
    scores = scores.view(batch, heads, positions, positions).float() * scale
    return torch.where(position <= position[:, None], scores, -torch.inf)
