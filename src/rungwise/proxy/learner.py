"""A model with its optimizer: tokens in, one update out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from rungwise.core.trial import Trial
from rungwise.proxy.kernels import rough_exponentials
from rungwise.proxy.optimizer import FlatOptimizer, squared_norm
from rungwise.proxy.team import Team

MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
_FEWEST_TO_HALVE = 4  # sequences: a micro-batch of one would be compiled anew

State = dict[str, Tensor]  # under weights/ (in fp32), buffers/ and optimizer/


class Learner(ABC):
    """`sequences` are (count, seq_len + 1) ids: each position predicts the next.

    `shares` are each target's share of the batch's loss, and 0 for padding. Every rank of a team is
    given the whole batch and takes its part, so the ranks' gradients need only be added up.
    """

    model: nn.Module
    optimizer: FlatOptimizer

    def __init__(
        self, trial: Trial, device: torch.device, pad_id: int | None, micro_batch_tokens: int | None
    ) -> None:
        self.trial, self.device, self.team = trial, device, Team()
        self.dtype = torch.bfloat16 if trial.precision == "bf16" else torch.float32
        self._pad_id = -1 if pad_id is None else pad_id
        micro_batch_tokens = micro_batch_tokens or MICRO_BATCH_TOKENS[device.type]
        self.micro_batch_sequences = max(1, micro_batch_tokens // trial.seq_len)
        self.replay: Callable[[Tensor, Tensor], Tensor] | None = None  # a faster add_gradient

    @abstractmethod
    def add_gradient(self, sequences: Tensor, shares: Tensor) -> Tensor:
        """Add one micro-batch's gradient to the optimizer's, and return its part of the loss."""

    @abstractmethod
    def loss(self, sequences: Tensor, shares: Tensor) -> Tensor: ...

    @abstractmethod
    def logits(self, tokens: Tensor) -> Tensor:
        """In fp32, for up to seq_len positions, from a pass of its own that leaves no trace."""

    def largest_logits(self, tokens: Tensor) -> dict[str, float]:
        return {"max_output_logit": self.logits(tokens).max().item()}

    def backward(self, sequences: Tensor, shares: Tensor) -> Tensor:
        """`add_gradient`, but into each weight's `.grad`, where FSDP looks for it."""
        return self.add_gradient(sequences, shares)

    def begin_step(self, step: int) -> None:  # noqa: B027 (most models need nothing)
        """Set whatever randomness the step has."""

    def warm_up(self) -> None:
        """Compile on a full micro-batch, so that the kernels never depend on who came first."""
        with rough_exponentials() if self.dtype == torch.bfloat16 else nullcontext():
            self.rehearse()

    def rehearse(self) -> None:
        """One full micro-batch forward and backward, and then as if it had not been."""
        count = self.micro_batch_sequences * self.team.size
        self.accumulate(torch.zeros(count, self.trial.seq_len + 1, dtype=torch.int64))
        self.forget_gradient()

    def forget_gradient(self) -> None:
        self.optimizer.gradient.zero_()

    def accumulate(self, sequences: Tensor) -> Tensor:
        """Add this rank's gradient of the mean loss per counted token, and return its loss."""
        add = self.replay or self.add_gradient
        losses = [add(*part) for part in self._split(sequences, self.micro_batch_sequences)]
        return losses[0] if len(losses) == 1 else torch.stack(losses).sum()

    def combine(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        """After `accumulate`: the whole batch's loss and gradient norm, the same on all ranks."""
        gradient = self.team.add_up(self.optimizer.gradient)
        return self.team.add_up(loss), squared_norm(gradient).sqrt()

    def accumulate_with_noise(self, sequences: Tensor) -> tuple[Tensor, Tensor | None]:
        """`accumulate`, and a `NoiseSample` but for its last number, if the batch has parts."""
        size, own = self.micro_batch_sequences, -(-len(sequences) // self.team.size)
        if not self._ranks_are_parts and _FEWEST_TO_HALVE <= own <= size:
            size = (own + 1) // 2
        if (len(sequences) < 2) if self._ranks_are_parts else (own <= size):
            return self.accumulate(sequences), None
        gradient, losses, part_shares = self.optimizer.gradient, [], []
        part_squares = gradient.new_zeros(())
        for part, shares in self._split(sequences, size):
            before = gradient.clone()
            losses.append((self.replay or self.add_gradient)(part, shares))
            part_squares += squared_norm(before.sub_(gradient))
            part_shares.append(shares.sum())
        if self._ranks_are_parts:
            share_squares = self.team.add_up(torch.stack(part_shares).square().sum())
        else:
            share_squares = self.team.add_up(torch.stack(part_shares)).square().sum()
        # 1 / sum of squared shares is the number of parts, also where they are unequal.
        batch_tokens = gradient.new_full((), sequences[:, 1:].numel())
        sample = batch_tokens, 1 / share_squares, self.team.add_up(part_squares)
        return torch.stack(losses).sum(), torch.stack(sample)

    @property
    def _ranks_are_parts(self) -> bool:
        """Whether a rank sees the gradient of its own sequences alone."""
        return self.team.size > 1

    def apply(
        self, lr_factor: float, norm: Tensor | None = None, admitted: bool | Tensor = True
    ) -> None:
        self.optimizer.step(lr_factor, norm, admitted)
        self.optimizer.refresh()

    def evaluate(self, sequences: Tensor) -> float:
        self.model.eval()
        parts = self._split(sequences, self.micro_batch_sequences)
        return sum(self.team.poll(sum(self.loss(*part).item() for part in parts)))

    def weights(self) -> dict[str, Tensor]:
        """In fp32, frozen ones included."""
        named = self.model.named_parameters()
        return {name: self.optimizer.masters.get(w, w).detach().float() for name, w in named}

    def weight_norms(self) -> dict[str, float]:
        """Per layer, and for each weight outside the layers."""
        layers: dict[str, float] = {}
        for name, square in self._weight_squares().items():
            words = name.split(".")
            end = next((place + 1 for place, word in enumerate(words) if word.isdigit()), None)
            layer = ".".join(words[:end])
            layers[layer] = layers.get(layer, 0.0) + square
        return {layer: square**0.5 for layer, square in layers.items()}

    def _weight_squares(self) -> dict[str, float]:
        weights = self.weights()
        squares = torch.stack(torch._foreach_norm(list(weights.values()))).square()
        return dict(zip(weights, squares.tolist(), strict=True))

    def state(self) -> State:
        """The same whatever the team, so that any other team can go on from it."""
        buffers = {  # the persistent ones, as in a state dict
            name: buffer.clone()
            for path, module in self.model.named_modules()
            for name, buffer in module.named_buffers(path, recurse=False)
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set
        }
        return self._trained_state() | prefixed("buffers/", buffers)

    def restore(self, state: State) -> None:
        for name, stored in under("buffers/", state).items():
            self.model.get_buffer(name).detach().copy_(stored)
        self._restore_trained(state)

    def _trained_state(self) -> State:
        return prefixed("weights/", self.weights()) | prefixed("optimizer/", self.optimizer.state())

    def _restore_trained(self, state: State) -> None:
        for name, weight in self.model.named_parameters():
            if weight in self.optimizer.masters:
                self.optimizer.masters[weight].copy_(state[f"weights/{name}"])
        self.optimizer.refresh()
        self.optimizer.restore(under("optimizer/", state))

    def _split(self, sequences: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        if self.device.type == "cuda":
            # The host runs up to a window ahead, so this batch is staged while earlier ones train.
            sequences = sequences.pin_memory()
        sequences = sequences.to(self.device, non_blocking=True)
        counted = sequences[:, 1:] != self._pad_id
        shares = counted / counted.sum().clamp(min=1)
        if (ranks := self.team.size) > 1:
            # Sequences that count for nothing give all ranks the same number of passes.
            lacking = -len(sequences) % ranks
            sequences = torch.cat([sequences, sequences[:1].expand(lacking, -1)])
            shares = torch.cat([shares, shares.new_zeros(lacking, shares.shape[1])])
            sequences, shares = (rows.chunk(ranks)[self.team.rank] for rows in (sequences, shares))
        return list(zip(sequences.split(size), shares.split(size), strict=True))


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
