"""Any of the optimizers over flat buffers: a few long passes per step, however deep the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rungwise.core.recipe import Recipe
from rungwise.nn.guard import step_if
from rungwise.nn.lion import Lion, Sgdw
from rungwise.nn.muon import Muon

Group = dict[str, Any]  # a torch parameter group
LONGEST_DOT = 2**30  # cuBLAS counts elements in 32 bits


def squared_norm(flat: Tensor) -> Tensor:
    first, *others = (part.dot(part) for part in flat.split(LONGEST_DOT))
    total: Tensor = sum(others, first)
    return total


class FlatOptimizer:
    """Takes over the parameters of `groups`.

    Each group has one fp32 master buffer, of which its parameters become views. With a
    `working_dtype`, they are views of a copy in that type instead, which `refresh` updates.
    `row_splits` names the parameters that stack several matrices, which Muon takes one by one.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        recipe: Recipe,
        dtype: torch.dtype,
        row_splits: Mapping[Tensor, list[int]] | None = None,
    ) -> None:
        self.groups = groups
        self.masters: dict[Tensor, Tensor] = {}  # parameter -> its fp32 values
        self.gradients: dict[Tensor, Tensor] = {}  # parameter -> where its fp32 gradient adds up
        self._clip_norm, self._row_splits = recipe.clip_norm, row_splits or {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        sizes = [sum(weight.numel() for weight in group["params"]) for group in groups]
        self.gradient = groups[0]["params"][0].new_zeros(sum(sizes))
        flat = [self._adopt(*pair) for pair in zip(groups, self.gradient.split(sizes), strict=True)]
        self._optimizer = _build(flat, recipe, dtype)

    def _adopt(self, group: Group, gradient: Tensor) -> Group:
        weights = group["params"]
        master = nn.utils.parameters_to_vector(weights).detach()
        working = master.to(group.get("working_dtype", master.dtype))
        self._copies.append((working, master))
        sizes = [weight.numel() for weight in weights]
        parts = (buffer.split(sizes) for buffer in (working, master, gradient))
        for weight, *own in zip(weights, *parts, strict=True):
            views = (part.view(weight.shape) for part in own)
            weight.data, self.masters[weight], self.gradients[weight] = views
        pairs = [(master, gradient)]
        if group.get("use_muon"):
            pairs = [pair for weight in weights for pair in self._matrices(weight)]
        for values, own_gradient in pairs:
            values.grad = own_gradient
        return {**group, "params": [values for values, _ in pairs], "peak_lr": group["lr"]}

    def _matrices(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        rows = self._row_splits.get(weight, [len(weight)])
        whole = self.masters[weight], self.gradients[weight]
        return list(zip(*(tensor.split(rows) for tensor in whole), strict=True))

    def step(
        self, lr_factor: float, norm: Tensor | None = None, admitted: bool | Tensor = True
    ) -> None:
        """Clip, update the masters if `admitted`, and clear the gradients."""
        if self._clip_norm:
            norm = squared_norm(self.gradient).sqrt() if norm is None else norm
            self.gradient.mul_((self._clip_norm / (norm + 1e-6)).clamp(max=1))
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        step_if(self._optimizer, admitted)
        self.gradient.zero_()

    def refresh(self) -> None:
        for working, master in self._copies:
            working.copy_(master)

    def state(self) -> dict[str, Tensor]:
        slots = self._optimizer.state_dict()["state"]
        return {f"{index}.{name}": slots[index][name] for index in slots for name in slots[index]}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        slots: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            index, name = key.split(".")
            slots.setdefault(int(index), {})[name] = tensor.clone()
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": slots})


def _build(groups: list[Group], recipe: Recipe, dtype: torch.dtype) -> torch.optim.Optimizer:
    betas = recipe.beta1, recipe.beta2
    match recipe.optimizer:
        case "adamw":
            return torch.optim.AdamW(groups, betas=betas, fused=True)
        case "muon":
            return Muon(groups, betas=betas, muon_scaling=recipe.muon_scaling, dtype=dtype)
        case "lion":
            return Lion(groups, betas=betas)
        case "sgd":
            return Sgdw(groups, momentum=recipe.beta1)
