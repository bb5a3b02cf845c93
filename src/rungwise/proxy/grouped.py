"""Sorting tokens by expert, and one matrix product per expert on the sorted rows.

These are custom operators: the compiler sees only their sizes, which do not depend on the routing.
No count is read back to the host here; on a GPU without a grouped kernel, torch does that itself.
"""

import torch
from torch import Tensor
from torch.library import custom_op
from torch.nn import functional

# Each expert's rows are padded to a multiple. oneDNN generates code for every new size of product.
TILE_ROWS = 32
_ALIGNMENT = 8  # grouped_mm takes rows that start at multiples of 16 bytes


@custom_op("rungwise::sort_by_expert", mutates_args=())
def sort_by_expert(
    chosen: Tensor, gates: Tensor, experts: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One row per choice, for `chosen` and `gates` of (tokens, top k).

    Returns each choice's row, each row's token and gate, and where each expert's rows end.
    Padding repeats the first token with a gate of 0, and so adds to no gradient.
    """
    ordered, order = chosen.flatten().to(torch.int32).sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=chosen.device))
    padded = (bounds.diff() // TILE_ROWS + 1) * TILE_ROWS
    ends = padded.cumsum(0)
    shifts = (ends - padded - bounds[:-1]).index_select(0, ordered)
    rows = shifts + torch.arange(len(order), device=chosen.device)
    places = torch.empty_like(rows).scatter_(0, order, rows)
    size = len(order) + experts * TILE_ROWS
    tokens = order.new_zeros(size).scatter_(0, rows, order // chosen.shape[1])
    row_gates = gates.new_zeros(size).scatter_(0, places, gates.flatten())
    return places.view(chosen.shape), tokens, row_gates, ends.to(torch.int32)


@sort_by_expert.register_fake
def _(chosen: Tensor, gates: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    size, ends = chosen.numel() + experts * TILE_ROWS, chosen.new_empty(experts, dtype=torch.int32)
    return chosen.new_empty(chosen.shape), chosen.new_empty(size), gates.new_empty(size), ends


@custom_op("rungwise::grouped_product", mutates_args=())
def grouped_product(rows: Tensor, stacked: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """Each expert's rows times its matrix in `stacked`. Rows past the last end are not written."""
    matrices = _aligned(stacked).unflatten(0, (len(ends), -1))
    matrices = matrices.mT if transposed else matrices
    return functional.grouped_mm(_aligned(rows), matrices, offs=ends).contiguous()


@grouped_product.register_fake
def _(rows: Tensor, stacked: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    columns = stacked.shape[0] // ends.shape[0] if transposed else stacked.shape[1]
    return rows.new_empty(rows.shape[0], columns)


@custom_op("rungwise::grouped_gradient", mutates_args=())
def grouped_gradient(upstream: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """`upstream.T @ rows` over each expert's rows, stacked."""
    products = functional.grouped_mm(_aligned(upstream).T, _aligned(rows), offs=ends)
    return products.flatten(0, 1).contiguous()


@grouped_gradient.register_fake
def _(upstream: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0] * upstream.shape[1], rows.shape[1])


def _aligned(matrix: Tensor) -> Tensor:
    columns = matrix.shape[1]
    if missing := -columns % _ALIGNMENT:
        return functional.pad(matrix, (0, missing))[:, :columns]
    return matrix
