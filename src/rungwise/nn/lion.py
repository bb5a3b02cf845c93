"""Lion, and SGD with decoupled decay, to compare AdamW and Muon with.

In both, as in AdamW, weights shrink by lr x weight_decay per step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


class _OneMoment(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is None:
                        continue
                    state = self.state[weight]
                    if not state:
                        state["momentum_buffer"] = torch.zeros_like(weight)
                    update = self._update(weight.grad, state["momentum_buffer"], group)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update, alpha=group["lr"])
        return loss

    def _update(self, gradient: Tensor, moment: Tensor, group: dict[str, Any]) -> Tensor:
        raise NotImplementedError


class Lion(_OneMoment):
    """Chen et al. 2023 (arXiv:2302.06675)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas})

    def _update(self, gradient: Tensor, moment: Tensor, group: dict[str, Any]) -> Tensor:
        direction = gradient.lerp(moment, group["betas"][0]).sign_()
        moment.lerp_(gradient, 1 - group["betas"][1])
        return direction


class Sgdw(_OneMoment):
    """torch.optim.SGD with momentum, but for its decay, which torch adds to the gradient."""

    def __init__(
        self, params: ParamsT, lr: float = 0.1, weight_decay: float = 0.0, momentum: float = 0.9
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def _update(self, gradient: Tensor, moment: Tensor, group: dict[str, Any]) -> Tensor:
        return moment.mul_(group["momentum"]).add_(gradient)
