"""Routed experts. No token is dropped, so none affects another's output."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rungwise.core.shape import Shape
from rungwise.proxy.grouped import grouped_gradient, grouped_product, sort_by_expert


class Experts(nn.Module):
    """The experts' matrices are stacked by rows, each (out, in)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.count, self.top_k = shape.experts, shape.top_k
        self.router = nn.Parameter(torch.empty(self.count, shape.width))
        self.gate_up = nn.Parameter(torch.empty(self.count * 2 * shape.mlp_width, shape.width))
        self.mlp_out = nn.Parameter(torch.empty(self.count * shape.width, shape.mlp_width))

    def row_splits(self) -> dict[Tensor, list[int]]:
        stacks = (self.gate_up, 2 * self.count), (self.mlp_out, self.count)
        return {weight: [len(weight) // matrices] * matrices for weight, matrices in stacks}

    def forward(self, x: Tensor, balance_weights: Tensor) -> Tensor:
        """`x` is (sequences, positions, width), in fp32.

        The backward pass adds the balancing loss's gradient, with `balance_weights` per token.
        """
        logits = functional.linear(x, self.router)
        chosen = logits.detach().topk(self.top_k, sorted=False).indices
        visits = chosen[..., None] == torch.arange(self.count, device=x.device)
        pull = _balancing_gradient(visits.sum(2), balance_weights)
        probabilities = _AddGradient.apply(logits.softmax(-1), pull)  # type: ignore[no-untyped-call]
        gates = (probabilities[:, :, None] * visits).sum(-1)
        if self.top_k > 1:  # a single gate would become 1, and its router would never learn
            # With a mean of 1, the layer starts as large as a dense one of equal active size.
            gates = gates * (self.top_k / gates.sum(-1, keepdim=True))
        mixed: Tensor = _RoutedMlp.apply(  # type: ignore[no-untyped-call]
            x.flatten(0, 1).to(self.gate_up.dtype),
            gates.flatten(0, 1),
            chosen.flatten(0, 1),
            self.gate_up,
            self.mlp_out,
        )
        return mixed.view(x.shape)


def _balancing_gradient(visits: Tensor, weights: Tensor) -> Tensor:
    """Of experts x sum(share of visits x mean probability), by each token's probabilities.

    Shares are counted per sequence, so that it does not matter how a batch is split.
    """
    load = (visits * (weights[..., None] > 0)).sum(1, keepdim=True)
    return weights[..., None] * (load * load.shape[-1] / load.sum(-1, keepdim=True).clamp(min=1))


class _AddGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream + ctx.saved_tensors[0], None


class _RoutedMlp(torch.autograd.Function):
    """Gathers in both directions: autograd's scatters are slow, and on a GPU not repeatable."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor, chosen: Tensor, first: Tensor, second: Tensor
    ) -> Tensor:
        places, tokens, row_gates, ends = sort_by_expert(chosen, gates, len(second) // x.shape[1])
        row_gates = row_gates[:, None]
        rows = x.index_select(0, tokens)
        gate_up = grouped_product(rows, first, ends, True)
        gate, up = gate_up.float().chunk(2, dim=-1)
        hidden = (gate * gate.sigmoid() * up * row_gates).to(x.dtype)
        ctx.save_for_backward(rows, gate_up, hidden, row_gates, first, second, places, tokens, ends)
        return _collect(grouped_product(hidden, second, ends, True), places)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, gate_up, hidden, row_gates, first, second, places, tokens, ends = ctx.saved_tensors
        upstream = upstream.to(rows.dtype).index_select(0, tokens)
        by_second = grouped_gradient(upstream, hidden, ends)
        by_hidden = grouped_product(upstream, second, ends, False).float()
        gate, up = gate_up.float().chunk(2, dim=-1)
        sigmoid = gate.sigmoid()
        by_up = by_hidden * gate * sigmoid
        by_gate = by_hidden * up * sigmoid * (1 + gate * (1 - sigmoid))
        by_gate_up = torch.cat([(by * row_gates).to(rows.dtype) for by in (by_gate, by_up)], dim=-1)
        by_first = grouped_gradient(by_gate_up, rows, ends)
        by_x = _collect(grouped_product(by_gate_up, first, ends, False), places).to(rows.dtype)
        return by_x, (by_up * up).sum(-1)[places], None, by_first, by_second


def _collect(rows: Tensor, places: Tensor) -> Tensor:
    """The sum of each token's rows."""
    first, *others = (rows.index_select(0, place).float() for place in places.unbind(1))
    return sum(others, first)
