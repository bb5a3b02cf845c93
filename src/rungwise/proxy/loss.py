"""The head and the cross-entropy together, a few rows at a time.

The logits of a whole batch would be the largest tensor of a step. Here each chunk's logits become
their own gradient while they are still in the cache, and are never stored.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK_ROWS = {"cpu": 512, "cuda": 8192}


def softmax_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, z_loss: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's weighted cross-entropy, and the gradient of that plus the z-loss."""
    exact = logits.float()
    top = exact.amax(-1, keepdim=True)
    exponentials = (exact - top).exp()
    total = exponentials.sum(-1, keepdim=True)
    log_total = top + total.log()
    weights, targets = weights[:, None], targets[:, None]
    is_target = torch.arange(logits.shape[1], device=logits.device).int() == targets.int()
    gradient = exponentials * (weights * (1 + 2 * z_loss * log_total) / total)
    gradient = torch.where(is_target, gradient - weights, gradient)
    return (log_total - exact.gather(1, targets)) * weights, gradient.to(logits.dtype)


@dataclass(frozen=True)
class HeadLoss:
    """`weights` holds each token's share of the loss: 0 for padding."""

    dtype: torch.dtype
    z_loss: Tensor
    kernel: Callable[..., tuple[Tensor, Tensor]] = softmax_gradient

    def value(self, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        chunks = self._chunks(hidden, head.detach().to(self.dtype), targets, weights)
        return torch.cat([losses for _, losses, _ in chunks]).sum()

    def with_gradient(
        self,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        head_gradient: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The loss and its gradient by `hidden`. The head's is added to `head_gradient`, if any."""
        head = head.detach().to(self.dtype)
        losses, hidden_gradients = [], []
        for rows, row_losses, gradient in self._chunks(hidden, head, targets, weights):
            losses.append(row_losses)
            hidden_gradients.append(gradient @ head)
            if head_gradient is not None:
                head_gradient.add_(gradient.T @ rows)
        return torch.cat(losses).sum(), torch.cat(hidden_gradients).view(hidden.shape).float()

    def _chunks(
        self, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        columns = hidden.detach().to(self.dtype).flatten(0, 1), targets.flatten(), weights.flatten()
        chunks = (column.split(CHUNK_ROWS[hidden.device.type]) for column in columns)
        for rows, row_targets, row_weights in zip(*chunks, strict=True):
            yield rows, *self.kernel(rows @ head.T, row_targets, row_weights, self.z_loss)
