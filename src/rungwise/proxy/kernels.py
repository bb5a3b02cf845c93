"""The two compiled pieces of a step: one block, which every layer reuses, and the softmax.

Only the number of rows is dynamic, so one compilation serves every batch size, rate and trial of
a shape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rungwise.proxy.loss import softmax_gradient
from rungwise.proxy.model import Block

# The pattern matcher would swap the plain attention for the fused kernel, which is slower here.
_OPTIONS: dict[str, Any] = {"pattern_matcher": False}


@dataclass(frozen=True)
class Kernels:
    block: Callable[..., Tensor] = Block.forward
    softmax: Callable[..., tuple[Tensor, Tensor]] = softmax_gradient


@cache
def compiled_kernels() -> Kernels:
    torch._dynamo.config.recompile_limit = 256  # a worker meets every width of a ladder
    block = torch.compile(Block.forward, dynamic=False, fullgraph=True, options=_OPTIONS)
    softmax = torch.compile(softmax_gradient, dynamic=False, fullgraph=True, options=_OPTIONS)

    def run_block(module: Block, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return block(module, x, cos, sin)

    def run_softmax(
        logits: Tensor, targets: Tensor, weights: Tensor, z_loss: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Detached, they are no longer views, whose bases the compiler would guard on.
        rows = logits, targets.detach(), weights.detach()
        for tensor in rows:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return softmax(*rows, z_loss)

    return Kernels(run_block, run_softmax)
