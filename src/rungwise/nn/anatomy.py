"""What each parameter of a model is, and how it grew from the base model's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import get_args

from torch import nn

from rungwise.core.errors import InputError
from rungwise.core.parametrization import Growth, LayerRole

_WRAPPER = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_HEAD_NAME = re.compile(r"head|classifier|score|readout|unembed|embed_out|output")
_ROUTER_NAME = re.compile(r"router|(^|[._])gate(\.weight)?$")
_TABLE_NAME = re.compile(r"pos|emb|token|cls|wpe")


def plain_name(name: str) -> str:
    """A name without what torch.compile and activation checkpointing add to it."""
    return _WRAPPER.sub("", name).removeprefix(".")


def any_layer(name: str) -> str:
    """
    >>> any_layer("model.layers.11.mlp.experts.3.w1.weight")
    'model.layers.*.mlp.experts.*.w1.weight'
    """
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def is_norm(module: nn.Module) -> bool:
    """Not a larger layer with the word in its name, as a PreNorm wrapper is."""
    return "Norm" in type(module).__name__ and next(module.children(), None) is None


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own model, inside DDP and torch.compile."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


class Anatomy:
    """A model's parts by name, as they are now. A tied parameter stands under each of its names."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        modules = self.model.named_modules(remove_duplicate=False)
        self.modules = {plain_name(name): module for name, module in modules}
        weights = self.model.named_parameters(remove_duplicate=False)
        self.weights = {plain_name(name): weight for name, weight in weights}

    @cached_property
    def first_names(self) -> dict[str, str]:
        first: dict[int, str] = {}
        return {name: first.setdefault(id(weight), name) for name, weight in self.weights.items()}

    @cached_property
    def stacks(self) -> dict[str, list[str]]:
        """The outermost lists of repeated blocks, with their blocks' names."""
        found: dict[str, list[str]] = {}
        for name, module in self.modules.items():
            if not isinstance(module, nn.ModuleList | nn.Sequential) or not len(module):
                continue
            blocks = {
                f"{name}.{key}".removeprefix("."): block
                for key, block in module.named_children()
                if any(weight.ndim > 1 for part in block.children() for weight in part.parameters())
            }
            outermost = not any(not outer or name.startswith(f"{outer}.") for outer in found)
            if blocks and outermost and not _HEAD_NAME.search(last_part(name)):
                found[name] = list(blocks)
        return found

    @cached_property
    def blocks(self) -> list[str]:
        return [block for blocks in self.stacks.values() for block in blocks]

    def stack_of(self, name: str) -> str | None:
        for stack, blocks in self.stacks.items():
            if name.startswith(tuple(f"{block}." for block in blocks)):
                return stack
        return None

    def depth_ratio(self, name: str, base: "Anatomy") -> float:
        stack = self.stack_of(name)
        if stack is None or stack not in base.stacks:
            return 1.0
        return len(self.stacks[stack]) / len(base.stacks[stack])

    def inside(self, module_name: str) -> list[str]:
        """The names of the parameters under a module."""
        module = self.modules[module_name]
        names = module.named_parameters(module_name, remove_duplicate=False)
        return [plain_name(name) for name, _ in names]

    def counterpart(self, name: str) -> str:
        """This model's name for a parameter of a deeper or wider one."""
        if name in self.weights:
            return name
        if any_layer(name) not in self._by_pattern:
            raise InputError(
                f"The base model has no parameter like {name}. Build both with the same code, "
                "changing only their sizes."
            )
        return self._by_pattern[any_layer(name)]

    @cached_property
    def _by_pattern(self) -> dict[str, str]:
        # The middle layer: in a plain stack, the first and the last are not like the others.
        alike: dict[str, list[str]] = {}
        for name in self.weights:
            alike.setdefault(any_layer(name), []).append(name)
        return {pattern: names[len(names) // 2] for pattern, names in alike.items()}

    def is_transposed(self, name: str) -> bool:
        """Whether a matrix is stored (in, out)."""
        owner = self.modules[parent_of(name)]
        return (
            isinstance(owner, nn.Embedding)
            or type(owner).__name__ == "Conv1D"
            or getattr(owner, "is_transposed", False) is True
        )

    def is_vector(self, name: str) -> bool:
        owner, shape = self.modules[parent_of(name)], self.weights[name].shape
        if len(shape) < 2 or "bias" in last_part(name) or is_norm(owner):
            return True
        return not self.has_known_axes(name) and sum(size > 1 for size in shape) < 2

    def is_gain(self, name: str) -> bool:
        return is_norm(self.modules[parent_of(name)]) and "bias" not in last_part(name)

    def has_known_axes(self, name: str) -> bool:
        owner = self.modules[parent_of(name)]
        layers = nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.RNNBase, *_CONVOLUTIONS
        fused = "expert" in name and self.weights[name].ndim == 3
        return isinstance(owner, layers) or self.is_transposed(name) or fused

    def fans(self, name: str) -> tuple[int, int]:
        """(fan-in, fan-out)."""
        shape = self.weights[name].shape
        if self.is_vector(name):
            return 1, shape.numel()
        if isinstance(self.modules[parent_of(name)], _CONVOLUTIONS):
            return shape[1:].numel(), shape[0]
        return (shape[-2], shape[-1]) if self.is_transposed(name) else (shape[-1], shape[-2])


@dataclass(frozen=True)
class Part:
    role: LayerRole
    growth: Growth
    transposed: bool = False


def classify(model: Anatomy, base: Anatomy, overrides: Mapping[str, LayerRole]) -> dict[str, Part]:
    """Every parameter's role and growth. `overrides` maps names, with * as a wildcard, to roles."""
    chosen = _overridden(model, overrides)
    parts, unknown = {}, {}
    for name, weight in model.weights.items():
        other = base.counterpart(name)
        (fan_in, fan_out), (base_in, base_out) = model.fans(name), base.fans(other)
        in_ratio, out_ratio = fan_in / base_in, fan_out / base_out
        role = chosen.get(name) or _role_of(model, name, base.weights[other], in_ratio, out_ratio)
        if role is None:
            shapes = f"{list(weight.shape)} against {list(base.weights[other].shape)} in the base"
            unknown[any_layer(name)] = f"{any_layer(name)} ({shapes})"
            continue
        if role in ("vector", "embedding") and not model.has_known_axes(name):
            out_ratio = weight.numel() / base.weights[other].numel()
        growth = Growth(
            fan_in=1.0 if role in ("embedding", "vector") else in_ratio,
            fan_out=1.0 if role == "head" else out_ratio,  # a larger vocabulary is no more width
            depth=model.depth_ratio(name, base),
            base_aspect=base_out / base_in,
        )
        parts[name] = Part(role, growth, role == "hidden" and model.is_transposed(name))
    if unknown:
        raise InputError(
            f"Cannot tell the role of {', '.join(unknown.values())}. Name it, as in "
            f'roles={{"{next(iter(unknown))}": "hidden"}}; a matrix is then read as (out, in). '
            f"The roles are {', '.join(get_args(LayerRole))}."
        )
    return parts


def matching(names: list[str], pattern: str, option: str) -> list[str]:
    if not (found := [name for name in names if fnmatchcase(name, pattern)]):
        raise InputError(f"{option}: {pattern!r} matches nothing. Names look like {names[-1]}.")
    return found


def _overridden(model: Anatomy, overrides: Mapping[str, LayerRole]) -> dict[str, LayerRole]:
    chosen: dict[str, LayerRole] = {}
    for pattern, role in overrides.items():
        if role not in get_args(LayerRole):
            known = ", ".join(get_args(LayerRole))
            raise InputError(f"roles: {role!r} for {pattern} is not a role. Choose from {known}.")
        chosen |= dict.fromkeys(matching(list(model.weights), pattern, "roles"), role)
    return chosen


def _role_of(
    model: Anatomy, name: str, in_base: nn.Parameter, in_ratio: float, out_ratio: float
) -> LayerRole | None:
    weight, owner = model.weights[name], model.modules[parent_of(name)]
    if model.is_vector(name):
        return "vector"
    if isinstance(owner, nn.Embedding):
        return "embedding"
    if _ROUTER_NAME.search(name) and out_ratio == 1 and weight.ndim == 2:
        fan_in, fan_out = model.fans(name)
        if fan_out < fan_in or in_ratio != 1:  # a gated MLP may name a wide matrix "gate"
            return "router"
    in_block = model.stack_of(name) is not None
    if not model.has_known_axes(name):
        if weight.ndim == 2 and in_block and in_ratio == out_ratio:
            return "hidden"  # whichever way round it is stored
        if not in_block and _TABLE_NAME.search(name) and not _HEAD_NAME.search(name):
            return "embedding"
        return "vector" if weight.shape == in_base.shape else None
    return _layer_role(model, name, in_ratio != 1, out_ratio != 1)


def _layer_role(model: Anatomy, name: str, in_grows: bool, out_grows: bool) -> LayerRole:
    """Position and names settle what growth cannot, as at the base shape."""
    matrices = [other for other in model.weights if model.weights[other].ndim > 1]
    embeds = any(isinstance(module, nn.Embedding) for module in model.modules.values())
    if name == matrices[0] and not embeds and not in_grows:
        return "embedding"
    if model.stack_of(name) is not None:
        ends_an_mlp = name == matrices[-1] and not embeds and in_grows and not out_grows
        return "head" if ends_an_mlp else "hidden"
    find_head = getattr(model.model, "get_output_embeddings", lambda: None)
    if model.first_names[name] != name or find_head() is model.modules[parent_of(name)]:
        return "head"
    if out_grows:
        return "hidden" if in_grows else "embedding"
    if re.search(r"attn|attention", name):
        return "hidden"  # keys and values of a fixed number of heads
    named = _HEAD_NAME.search(last_part(parent_of(name)))
    return "head" if in_grows or named or name == matrices[-1] else "hidden"
