"""The two compiled pieces of a step: one block, which every layer reuses, and the softmax.

Only the number of rows is dynamic, so one compilation serves every batch size, rate and trial of
a shape.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from rungwise.proxy.loss import unnormalized_softmax
from rungwise.proxy.model import Block

COMPILE_OPTIONS: dict[str, Any] = {
    # It would swap the plain attention for the fused kernel, which is slower here.
    "pattern_matcher": False,
    "size_asserts": False,
    "cpp.vec_isa_ok": True,  # spares a trial compilation per instruction set
    "cpp.enable_floating_point_contract_flag": "fast",
}
_LONGEST_TO_DOUBLE = 128  # positions: a lone sequence would be compiled anew, which takes longer


@dataclass(frozen=True)
class Kernels:
    block: Callable[..., Tensor] = Block.forward
    softmax: Callable[..., tuple[Tensor, Tensor, Tensor]] = unnormalized_softmax


@cache
def compiled_kernels() -> Kernels:
    torch._dynamo.config.recompile_limit = 256  # a worker meets every width of a ladder
    block = torch.compile(Block.forward, dynamic=False, fullgraph=True, options=COMPILE_OPTIONS)
    softmax = torch.compile(
        unnormalized_softmax, dynamic=False, fullgraph=True, options=COMPILE_OPTIONS
    )

    def run_block(
        module: Block, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, balance: Tensor | None
    ) -> Tensor:
        if len(x) == 1 and x.shape[1] <= _LONGEST_TO_DOUBLE:
            unweighted = None if balance is None else torch.cat([balance, 0 * balance])
            return run_block(module, torch.cat([x, x]), cos, sin, mask, unweighted)[:1]
        torch._dynamo.maybe_mark_dynamic(x, 0)
        if balance is not None:
            torch._dynamo.maybe_mark_dynamic(balance, 0)
        return block(module, x, cos, sin, mask, balance)

    def run_softmax(logits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        torch._dynamo.maybe_mark_dynamic(logits, 0)
        return softmax(logits, dtype)

    return Kernels(run_block, run_softmax)


@contextmanager
def rough_exponentials() -> Iterator[None]:
    """What is compiled within uses ATen's inline exp, whose error of 1e-4 is lost in bf16."""
    from torch._inductor.codegen.cpp import CppVecOverrides

    def exp(x: object) -> str:
        return f"{x}.fexp_u20()"

    def sigmoid(x: object) -> str:
        return f"decltype({x})(1) / (decltype({x})(1) + {exp(f'{x}.neg()')})"

    with (
        patch.multiple(CppVecOverrides, exp=staticmethod(exp), sigmoid=staticmethod(sigmoid)),
        torch.compiler.config.patch(cache_key_tag="rough exponentials"),  # type: ignore[attr-defined]
    ):
        yield
