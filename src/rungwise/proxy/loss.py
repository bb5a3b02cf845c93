"""The head and the cross-entropy together, a few rows at a time.

The logits of a whole batch would be the largest tensor of a step. Here each chunk's logits become
their own gradient while they are still in the cache, and are never stored.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK_ROWS = {"cpu": 512, "cuda": 8192}


def unnormalized_softmax(logits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logits - top), each row's top, and each row's total.

    The division by the total is left to the next product's result, which is much smaller.
    """
    exact = logits.float()
    top = exact.detach().amax(-1, keepdim=True)
    exponentials = (exact - top).exp()
    return exponentials.to(dtype), top, exponentials.sum(-1, keepdim=True)


@dataclass(frozen=True)
class HeadLoss:
    dtype: torch.dtype
    z_loss: float
    softmax: Callable[..., tuple[Tensor, Tensor, Tensor]] = unnormalized_softmax

    def __call__(
        self,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        shares: Tensor,
        *,
        backward: bool = False,
        head_gradient: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The cross-entropy and, with `backward`, the gradient by `hidden` of that plus the z-loss.

        `shares` holds each token's share of the loss. The head's gradient is added to
        `head_gradient`, if there is one.
        """
        head, size = head.detach().to(self.dtype), CHUNK_ROWS[hidden.device.type]
        row_starts = torch.arange(targets.numel(), device=hidden.device) % size * len(head)
        places = (row_starts + targets.flatten())[:, None]  # of the targets in their chunks
        columns = hidden.detach().to(self.dtype).flatten(0, 1), places, shares.reshape(-1, 1)
        losses, hidden_gradients = [], []
        for rows, place, share in zip(*(column.split(size) for column in columns), strict=True):
            logits = rows @ head.T
            exponentials, top, total = self.softmax(logits, self.dtype)
            log_total, own_logit = top + total.log(), logits.take(place)
            losses.append((log_total - own_logit) * share)
            if backward:
                pull = 1 + 2 * self.z_loss * log_total if self.z_loss else 1.0
                # With the target's term in its place, a row is its gradient up to one factor.
                exponentials.put_(place, ((own_logit - top).exp() - total / pull).to(self.dtype))
                factor = share * pull / total
                hidden_gradients.append((exponentials @ head) * factor)
                if head_gradient is not None:
                    head_gradient.add_(exponentials.T @ (rows * factor).to(self.dtype))
        loss = torch.cat(losses).sum()
        return loss, torch.cat(hidden_gradients).view(hidden.shape) if backward else None
