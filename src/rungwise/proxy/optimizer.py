"""AdamW over flat buffers: a handful of long passes per step, however many layers there are."""

import torch
from torch import Tensor, nn

from rungwise.core.parametrization import Role
from rungwise.core.recipe import Recipe
from rungwise.proxy.model import Decoder, role_of

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdamW:
    """Takes over the model's weights.

    Each role has one fp32 master buffer, of which the model's parameters are views. The hidden
    matrices are views of a working copy in `dtype` instead, refreshed once per step.
    """

    def __init__(self, model: Decoder, recipe: Recipe, dtype: torch.dtype) -> None:
        self._recipe = recipe
        by_role: dict[Role, list[nn.Parameter]] = {}
        for name, weight in model.named_parameters():
            by_role.setdefault(role_of(name), []).append(weight)
        self._masters = {
            role: nn.utils.parameters_to_vector(weights).detach()
            for role, weights in by_role.items()
        }
        self._working = self._masters["hidden"].to(dtype)
        sizes = [len(master) for master in self._masters.values()]
        self._gradient = model.embedding.new_zeros(sum(sizes))
        self.gradients: dict[Tensor, Tensor] = {}  # parameter -> where its gradient adds up, fp32
        groups = []
        for (role, master), gradient in zip(
            self._masters.items(), self._gradient.split(sizes), strict=True
        ):
            master.grad = gradient
            self._adopt(by_role[role], self._working if role == "hidden" else master, gradient)
            factors = model.scaling.groups[role]
            groups.append(
                {
                    "params": [master],
                    "peak_lr": recipe.lr * factors.lr,
                    "weight_decay": recipe.weight_decay * factors.weight_decay,
                    "eps": recipe.epsilon * factors.epsilon,
                }
            )
        self._adamw = torch.optim.AdamW(groups, betas=(recipe.beta1, recipe.beta2), fused=True)

    def _adopt(self, weights: list[nn.Parameter], values: Tensor, gradient: Tensor) -> None:
        sizes = [weight.numel() for weight in weights]
        for weight, own_values, own_gradient in zip(
            weights, values.split(sizes), gradient.split(sizes), strict=True
        ):
            weight.data = own_values.view(weight.shape)
            self.gradients[weight] = own_gradient.view(weight.shape)

    def step(self, lr_factor: float) -> None:
        """Clip, update, and clear the gradients."""
        if self._recipe.clip_norm:
            norm = self._gradient.dot(self._gradient).sqrt()
            self._gradient.mul_((self._recipe.clip_norm / (norm + 1e-6)).clamp(max=1))
        for group in self._adamw.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self._adamw.step()
        self._working.copy_(self._masters["hidden"])
        self._gradient.zero_()

    def state(self) -> dict[str, Tensor]:
        tensors = {}
        for role, master in self._masters.items():
            tensors[f"{role}.weights"] = master
            tensors |= {f"{role}.{name}": self._adamw.state[master][name] for name in _MOMENTS}
        return tensors

    def restore(self, tensors: dict[str, Tensor], step: int) -> None:
        for role, master in self._masters.items():
            master.copy_(tensors[f"{role}.weights"])
            moments = {name: tensors[f"{role}.{name}"].to(master, copy=True) for name in _MOMENTS}
            self._adamw.state[master] = {"step": master.new_tensor(step), **moments}
        self._working.copy_(self._masters["hidden"])
