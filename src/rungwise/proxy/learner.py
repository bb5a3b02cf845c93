"""A model with its optimizer: tokens in, one update out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rungwise.core.trial import Trial
from rungwise.proxy.optimizer import FlatOptimizer

MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
_FEWEST_TO_HALVE = 4  # sequences: a micro-batch of one would be compiled anew


class Learner(ABC):
    """`sequences` are (count, seq_len + 1) ids: each position predicts the next.

    `shares` are each target's share of the batch's loss, and 0 for padding.
    """

    model: nn.Module
    optimizer: FlatOptimizer

    def __init__(
        self, trial: Trial, device: torch.device, pad_id: int | None, micro_batch_tokens: int | None
    ) -> None:
        self.trial, self.device = trial, device
        self.dtype = torch.bfloat16 if trial.precision == "bf16" else torch.float32
        self._pad_id = -1 if pad_id is None else pad_id
        micro_batch_tokens = micro_batch_tokens or MICRO_BATCH_TOKENS[device.type]
        self.micro_batch_sequences = max(1, micro_batch_tokens // trial.seq_len)

    @abstractmethod
    def add_gradient(self, sequences: Tensor, shares: Tensor) -> Tensor:
        """Add one micro-batch's gradient to the optimizer's, and return its part of the loss."""

    @abstractmethod
    def loss(self, sequences: Tensor, shares: Tensor) -> Tensor: ...

    def begin_step(self, step: int) -> None:  # noqa: B027 (most models need nothing)
        """Set whatever randomness the step has."""

    def accumulate(self, sequences: Tensor) -> Tensor:
        """Add the gradient of the mean loss per counted token, and return that loss."""
        parts = self._split(sequences, self.micro_batch_sequences)
        return torch.stack([self.add_gradient(*part) for part in parts]).sum()

    def accumulate_with_noise(self, sequences: Tensor) -> tuple[Tensor, Tensor | None]:
        """The same, and a `NoiseSample`'s four numbers if the batch can be split in two."""
        size = self.micro_batch_sequences
        if _FEWEST_TO_HALVE <= len(sequences) <= size:
            size = (len(sequences) + 1) // 2
        if len(sequences) <= size:
            return self.accumulate(sequences), None
        gradient, losses = self.optimizer.gradient, []
        part_squares, share_squares = gradient.new_zeros(()), gradient.new_zeros(())
        for part, shares in self._split(sequences, size):
            before = gradient.clone()
            losses.append(self.add_gradient(part, shares))
            part_squares += before.sub_(gradient).dot(before)
            share_squares += shares.sum().square()
        # 1 / sum of squared shares is the number of parts, also where they are unequal.
        batch_tokens = gradient.new_tensor(sequences[:, 1:].numel())
        sample = batch_tokens, 1 / share_squares, part_squares, gradient.dot(gradient)
        return torch.stack(losses).sum(), torch.stack(sample)

    def apply(self, lr_factor: float) -> None:
        self.optimizer.step(lr_factor)
        self.optimizer.refresh()

    def evaluate(self, sequences: Tensor) -> float:
        self.model.eval()
        parts = self._split(sequences, self.micro_batch_sequences)
        return sum(self.loss(*part).item() for part in parts)

    def weights(self) -> dict[str, Tensor]:
        """In fp32, frozen ones included."""
        named = self.model.named_parameters()
        return {name: self.optimizer.masters.get(w, w).detach().float() for name, w in named}

    def restore(self, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]) -> None:
        for name, weight in self.model.named_parameters():
            if weight in self.optimizer.masters:
                self.optimizer.masters[weight].copy_(weights[name])
        self.optimizer.refresh()
        self.optimizer.restore(optimizer_state)

    def _split(self, sequences: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        sequences = sequences.to(self.device, non_blocking=True)
        counted = sequences[:, 1:] != self._pad_id
        shares = counted / counted.sum().clamp(min=1)
        return list(zip(sequences.split(size), shares.split(size), strict=True))
