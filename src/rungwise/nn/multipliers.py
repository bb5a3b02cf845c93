"""Multipliers as hooks, and their folding into the weights that a model saves.

Nothing here holds a module or a tensor, only names, so it all survives copying, pickling, and
wrappers that replace parameters.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rungwise.core.errors import InputError
from rungwise.nn.anatomy import Anatomy, last_part, parent_of, plain_name

_MARK = "_rungwise_multiplied"


@dataclass(frozen=True)
class Factor:
    """A number, on a whole tensor or on the first `count` of every `period` entries of an axis."""

    value: float
    count: int = 0
    period: int = 0

    def times(self, tensor: Tensor, axis: int = -1, power: int = 1) -> Tensor:
        if not self.period:
            return tensor * self.value**power
        chosen = torch.arange(tensor.shape[axis], device=tensor.device) % self.period < self.count
        factors = torch.where(chosen, self.value**power, 1.0)
        if axis == 0:
            factors = factors.view(-1, *[1] * (tensor.ndim - 1))
        if hasattr(tensor, "device_mesh"):  # sharded by FSDP2
            factors = torch.distributed.tensor.DTensor.from_local(factors, tensor.device_mesh)
        return (tensor * factors).to(tensor.dtype)


@dataclass(frozen=True)
class Multiplier:
    module: str
    factor: Factor
    on_input: bool = False  # leaves a bias alone, and is cheaper than on the logits

    def attach(self, module: nn.Module) -> None:
        if self.on_input:
            module.register_forward_pre_hook(self.scale_input)
        else:
            module.register_forward_hook(self.scale_output, prepend=True)
        setattr(module, _MARK, True)
        # torch.compile does not notice new hooks, and would reuse a graph of the plain model. It
        # does notice a forward that is the instance's own.
        module.forward = module.forward

    def scale_input(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.factor.times(inputs[0]), *inputs[1:]

    def scale_output(self, _: nn.Module, inputs: object, output: Any) -> Any:
        if isinstance(output, tuple):
            return self.factor.times(output[0]), *output[1:]
        return self.factor.times(output)


@dataclass(frozen=True)
class Fold:
    """How a stored weight becomes the one that gives the same function with no multiplier."""

    factor: Factor
    axis: int = -1
    offset: float = 0.0  # 1 for a gain that is applied as 1 + weight

    def apply(self, weight: Tensor, power: int) -> Tensor:
        if self.offset:  # in half precision, a small gain would be lost beside the offset
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
            return self.factor.times(weight + self.offset, self.axis, power) - self.offset
        return self.factor.times(weight, self.axis, power)


@dataclass
class Wiring:
    """All that a rule adds to a model's forward pass."""

    multipliers: list[Multiplier] = field(default_factory=list)
    attributes: dict[str, float] = field(default_factory=dict)  # such as attention.scaling
    folds: dict[str, Fold] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)  # a second name -> the first
    awaits_weights: bool = False

    def install(self, anatomy: Anatomy) -> None:
        for multiplier in self.multipliers:
            multiplier.attach(anatomy.modules[multiplier.module])
        for name, value in self.attributes.items():
            setattr(anatomy.modules[parent_of(name)], last_part(name), value)
        if self.multipliers or self.awaits_weights:
            anatomy.model.register_forward_pre_hook(self.before_forward)
        anatomy.model._register_state_dict_hook(self.fold_state)
        anatomy.model._register_load_state_dict_pre_hook(self.unfold_state)
        anatomy.model.register_load_state_dict_post_hook(self.after_load)

    def before_forward(self, model: nn.Module, _: object) -> None:
        if self.awaits_weights and not next(model.parameters()).is_meta:
            raise InputError(
                "This model was parametrized on the meta device, and has no weights yet. After "
                "to_empty, call initialize() on what parametrize returned, or load a state dict."
            )
        for multiplier in self.multipliers:
            if multiplier.on_input:  # resize_token_embeddings puts a new head in its place
                layer = model.get_submodule(multiplier.module)
                if not any(hasattr(part, _MARK) for part in layer.modules()):
                    multiplier.attach(layer)

    def fold_state(self, _: nn.Module, state: dict[str, Any], prefix: str, __: object) -> None:
        self._convert(state, prefix, power=1)

    def unfold_state(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        self._convert(state, prefix, power=-1)

    def _convert(self, state: dict[str, Any], prefix: str, power: int) -> None:
        shared: dict[tuple[str, Fold], Tensor] = {}  # savers know a tie by its storage
        for key in state:
            name = plain_name(key.removeprefix(prefix))
            if key.startswith(prefix) and (fold := self.folds.get(name)):
                same = self.ties.get(name, name), fold
                if same not in shared:
                    shared[same] = fold.apply(state[key].detach(), power)
                state[key] = shared[same]

    def after_load(self, model: nn.Module, _: object = None) -> None:
        """to_empty and load_state_dict(assign=True) give each name a parameter of its own."""
        anatomy = Anatomy(model)
        for name, first in self.ties.items():
            if anatomy.weights[name] is not anatomy.weights[first]:
                setattr(anatomy.modules[parent_of(name)], last_part(name), anatomy.weights[first])
        self.awaits_weights = False

    def unfold_in_place(self, anatomy: Anatomy) -> None:
        """Change loaded weights so that, with the multipliers, they compute what they did."""
        for name, first in self.ties.items():
            if self.folds.get(name) != self.folds.get(first):
                raise InputError(
                    f"{name} is tied to {first}, and no final norm has a gain that could make up "
                    "for the multiplier. Parametrize a new model, then load the state dict."
                )
        with torch.no_grad():
            for name, fold in self.folds.items():
                if name not in self.ties:
                    anatomy.weights[name].copy_(fold.apply(anatomy.weights[name], power=-1))
