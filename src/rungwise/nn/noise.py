"""The gradient noise scale of McCandlish et al. 2018 (arXiv:1812.06162), for any loop."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, distributed

from rungwise.core.estimates import Estimate
from rungwise.laws.noise import NoiseSample, noise_scale


class NoiseMeter:
    """Listens to the backward passes that accumulation or DDP makes anyway.

    Call `step` once per optimizer step, after its last backward pass. It reads gradients as they
    were before clipping, wherever clipping comes. Micro-batches must be equally large, and there
    must be at least two per step over all ranks. Sharded gradients (FSDP) are not supported.
    """

    def __init__(self, parameters: Iterable[Tensor], *, window_steps: int = 500) -> None:
        self._weights = [weight for weight in parameters if weight.requires_grad]
        self._window_steps = window_steps
        self._samples: list[tuple[int, int, Tensor]] = []
        self._part_squares: list[Tensor] = []
        self._passes = Counter[int]()
        self._total_square: Tensor | None = None
        self._is_queued = False
        self._hooks = [
            weight.register_hook(partial(self._hear, number))
            for number, weight in enumerate(self._weights)
        ]

    def step(self, batch_tokens: int) -> None:
        """`batch_tokens` is the whole step's, over all ranks. Every rank must call this."""
        ranks = distributed.get_world_size() if distributed.is_initialized() else 1
        parts = ranks * max(self._passes.values(), default=0)
        if parts > 1 and self._total_square is not None:
            # DDP averages the ranks, so each local gradient counts for 1 / ranks of the total.
            part_squares = torch.stack(self._part_squares).sum() / ranks**2
            if ranks > 1:
                distributed.all_reduce(part_squares)
            squares = torch.stack([part_squares, self._total_square])
            self._samples = [
                *self._samples[1 - self._window_steps :],
                (batch_tokens, parts, squares),
            ]
        self._part_squares, self._total_square = [], None
        self._passes.clear()

    def estimate(self) -> Estimate | None:
        """In tokens, over the latest steps. None until the signal stands out from the noise."""
        return noise_scale(
            [
                NoiseSample(tokens, parts, *squares.tolist())
                for tokens, parts, squares in self._samples
            ]
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _hear(self, number: int, gradient: Tensor) -> None:
        self._passes[number] += 1
        self._part_squares.append(_square(gradient))
        if not self._is_queued:
            self._is_queued = True
            # Queued from within the queue, it runs after DDP has written the averaged gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._read_total))

    def _read_total(self) -> None:
        self._is_queued = False
        squares = [_square(weight.grad) for weight in self._weights if weight.grad is not None]
        self._total_square = torch.stack(squares).sum() if squares else None


def _square(gradient: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(gradient.detach(), dtype=torch.float32)
    return norm.square()
