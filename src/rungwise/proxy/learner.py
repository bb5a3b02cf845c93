"""A model with its optimizer: tokens in, one update out."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rungwise.core.parametrization import scaling_for
from rungwise.core.trial import Trial, default_init_std
from rungwise.proxy.kernels import Kernels
from rungwise.proxy.loss import HeadLoss
from rungwise.proxy.model import Decoder
from rungwise.proxy.optimizer import FlatAdamW

MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}


class Learner:
    """`sequences` are (count, seq_len + 1) ids: each position predicts the next."""

    def __init__(
        self,
        trial: Trial,
        device: torch.device,
        kernels: Kernels,
        *,
        pad_id: int | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        shape, recipe, rule = trial.shape, trial.recipe, trial.recipe.parametrization
        scaling = scaling_for(rule, width=shape.width, depth=shape.depth, head_size=shape.head_size)
        dtype = torch.bfloat16 if trial.precision == "bf16" else torch.float32
        base_width = shape.width if rule.kind == "standard" else rule.base_width or shape.width
        self.model = Decoder(shape, scaling, trial.seq_len)
        self.model.initialize(recipe.init_std or default_init_std(base_width), trial.seed)
        self.optimizer = FlatAdamW(self.model.to(device), recipe, dtype)
        self._loss = HeadLoss(dtype, torch.tensor(recipe.z_loss, device=device), kernels.softmax)
        self._device, self._kernels, self._pad_id = device, kernels, pad_id
        micro_batch_tokens = micro_batch_tokens or MICRO_BATCH_TOKENS[device.type]
        self._micro_batch_sequences = max(1, micro_batch_tokens // trial.seq_len)
        self._seq_len = trial.seq_len
        self._body = [
            weight for name, weight in self.model.named_parameters() if name != "head"
        ]  # the loss itself adds up the head's gradient

    def warm_up(self) -> None:
        """Compile on a full micro-batch, so that the kernels never depend on who came first."""
        shape = self._micro_batch_sequences, self._seq_len + 1
        self.accumulate(torch.zeros(shape, dtype=torch.int64))
        for gradient in self.optimizer.gradients.values():
            gradient.zero_()

    def accumulate(self, sequences: Tensor) -> Tensor:
        """Add the gradient of the mean loss per counted token, and return that loss."""
        gradients, head = self.optimizer.gradients, self.model.head
        total = torch.zeros((), device=self._device)
        for hidden, targets, weights in self._micro_batches(sequences):
            loss, upstream = self._loss.with_gradient(
                hidden, head, targets, weights, gradients[head]
            )
            own_gradients = torch.autograd.grad(hidden, self._body, upstream)
            for weight, gradient in zip(self._body, own_gradients, strict=True):
                gradients[weight].add_(gradient)
            total += loss
        return total

    def update(self, sequences: Tensor, lr_factor: float) -> Tensor:
        loss = self.accumulate(sequences)
        self.optimizer.step(lr_factor)
        return loss

    def evaluate(self, sequences: Tensor) -> float:
        # Autograd stays on: without it, the block would be compiled a second time.
        return sum(
            self._loss.value(hidden, self.model.head, targets, weights).item()
            for hidden, targets, weights in self._micro_batches(sequences)
        )

    def _micro_batches(self, sequences: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        sequences = sequences.to(self._device, non_blocking=True)
        counted = sequences[:, 1:] != (-1 if self._pad_id is None else self._pad_id)
        weights = counted / counted.sum().clamp(min=1)
        size = self._micro_batch_sequences
        for part, part_weights in zip(sequences.split(size), weights.split(size), strict=True):
            yield self.model(part[:, :-1], self._kernels.block), part[:, 1:], part_weights
