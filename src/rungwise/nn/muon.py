"""Muon for the hidden matrices and AdamW for the rest, in one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from rungwise.core.errors import InputError
from rungwise.core.parametrization import MuonScaling, muon_factor

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients
_STACK_ELEMENTS = {"cpu": 2**18}  # larger stacks leave the cache between the products
_STACK_ELEMENTS_ELSEWHERE = 2**27


def orthogonalize(matrices: Tensor, steps: int = 5) -> Tensor:
    """Bring the singular values of each (count, rows <= columns) matrix near 1."""
    a, b, c = NEWTON_SCHULZ
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices / norms.clamp(min=1e-7)
    # The batched kernel is a quarter slower on a lone matrix.
    x, add_product = (x[0], torch.addmm) if len(x) == 1 else (x, torch.baddbmm)
    for _ in range(steps):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(matrices.shape)


class Muon(torch.optim.Optimizer):
    """Groups with `use_muon=True` take Muon, and the others AdamW.

    Matrices are (out, in), or (in, out) in a group with `transposed=True`; leading dimensions, as
    of fused experts, count separate matrices. Weights shrink by lr x weight_decay per step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        *,
        muon_scaling: MuonScaling = "rms",
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._dtype = dtype  # of the Newton-Schulz iteration
        # "fused" makes load_state_dict put the step counts on the weights' device.
        defaults = {
            "use_muon": None,
            "transposed": False,
            "muon_scaling": muon_scaling,
            "fused": True,
        }
        rates = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(
            params, {**defaults, **rates, "momentum": momentum, "betas": betas, "eps": eps}
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if param_group["use_muon"] is None:
            raise InputError(
                "Each group needs use_muon: True for hidden matrices, False for embeddings, head "
                'and vectors. parametrize(...).param_groups(optimizer="muon") sets it.'
            )
        if param_group["use_muon"] and any(weight.ndim < 2 for weight in param_group["params"]):
            raise InputError(
                "Muon takes only matrices. Put vectors in a group with use_muon=False."
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                gradients = {w: w.grad for w in group["params"] if w.grad is not None}
                if gradients:
                    (self._muon_step if group["use_muon"] else self._adamw_step)(gradients, group)
        return loss

    def _muon_step(self, gradients: dict[Tensor, Tensor], group: dict[str, Any]) -> None:
        alike = defaultdict(list)
        for weight in gradients:
            alike[weight.shape, weight.device, weight.dtype].append(weight)
        for (shape, device, _), weights in alike.items():
            most = _STACK_ELEMENTS.get(device.type, _STACK_ELEMENTS_ELSEWHERE)
            count = max(1, most // shape.numel())
            for start in range(0, len(weights), count):
                stack = weights[start : start + count]
                self._update_stack(stack, [gradients[weight] for weight in stack], group)

    def _update_stack(
        self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]
    ) -> None:
        momenta = [self._slot(weight, "momentum_buffer") for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        nesterov = torch.stack(torch._foreach_lerp(gradients, momenta, group["momentum"]))
        rows, columns = weights[0].shape[-2:]
        matrices = nesterov.to(self._dtype).view(-1, rows, columns)
        updates = orthogonalize(matrices) if rows <= columns else orthogonalize(matrices.mT).mT
        fan_in, fan_out = (rows, columns) if group["transposed"] else (columns, rows)
        factor = muon_factor(group["muon_scaling"], fan_in=fan_in, fan_out=fan_out)
        updates = updates.reshape(nesterov.shape).to(nesterov.dtype)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * factor)

    def _adamw_step(self, gradients: dict[Tensor, Tensor], group: dict[str, Any]) -> None:
        weights = list(gradients)
        for weight in weights:
            if "step" not in self.state[weight]:
                self.state[weight]["step"] = weight.new_zeros((), dtype=torch.float32)
        adamw(
            weights,
            list(gradients.values()),
            [self._slot(weight, "exp_avg") for weight in weights],
            [self._slot(weight, "exp_avg_sq") for weight in weights],
            [],
            [self.state[weight]["step"] for weight in weights],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )

    def _slot(self, weight: Tensor, name: str) -> Tensor:
        state: dict[str, Tensor] = self.state[weight]
        if name not in state:
            state[name] = torch.zeros_like(weight)
        return state[name]


def clip_qk(query: Tensor, key: Tensor, largest_logits: Tensor, threshold: float = 100.0) -> None:
    """Kimi K2's QK-clip, in place, after an optimizer step.

    `query` and `key` are the (heads x head size, in) weights, and `largest_logits` each query
    head's largest attention logit in the batch. A key head that several query heads share is left
    alone, and they take the whole factor.
    """
    with torch.no_grad():
        factors = (threshold / largest_logits.clamp(min=threshold))[:, None, None]
        if query.shape == key.shape:
            factors = factors.sqrt()
            key.unflatten(0, (len(factors), -1)).mul_(factors)
        query.unflatten(0, (len(factors), -1)).mul_(factors)
