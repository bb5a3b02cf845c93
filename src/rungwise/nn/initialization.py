"""Initial weights: the base model's spread, times the rule's factor."""

import copy
import math
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from rungwise.core.errors import InputError
from rungwise.core.parametrization import Rule, factors_for
from rungwise.nn.anatomy import Anatomy, Part, last_part, parent_of


@dataclass(frozen=True)
class Spread:
    """How one parameter of the base model starts."""

    rms: float
    size: int
    constant: float | None = None


def _spread(weight: Tensor) -> Spread:
    values = weight.detach()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if hasattr(values, "full_tensor"):  # sharded by FSDP2
        values = values.full_tensor()
    norm, low, high = float(values.norm()), float(values.min()), float(values.max())
    same = low == high and (values.numel() > 1 or low in (0, 1))
    return Spread(norm / math.sqrt(values.numel()), values.numel(), low if same else None)


def _alike(ratio: float, *sizes: int) -> bool:
    """Whether a ratio of two samples' spreads is 1 but for chance (and a zeroed padding row)."""
    return abs(math.log(ratio)) < 0.005 + 4.5 * math.sqrt(sum(0.5 / size for size in sizes))


def base_spreads(base: Anatomy, model: Anatomy) -> dict[str, Spread]:
    """By the model's names. A base on the meta device has no values to measure."""
    if any(weight.is_meta for weight in base.weights.values()):
        if not hasattr(base.model, "from_pretrained") or not hasattr(base.model, "post_init"):
            return _inferred_spreads(base, model)
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            base = Anatomy(type(base.model)(copy.deepcopy(base.model.config)))
    measured = {name: _spread(weight) for name, weight in base.weights.items()}
    return {name: measured[base.counterpart(name)] for name in model.weights}


def _inferred_spreads(base: Anatomy, model: Anatomy) -> dict[str, Spread]:
    """Tell from the model's own weights whether its code draws by fan-in or with a constant."""
    if any(weight.is_meta for weight in model.weights.values()):
        raise InputError(
            "The model and its base are both on the meta device, so nothing shows how they are "
            "initialized. Build the base on the CPU."
        )
    spreads = {name: _spread(weight) for name, weight in model.weights.items()}
    custom = {}
    for name, own in dict(spreads).items():
        matrix = f"{parent_of(name)}.weight" if last_part(name) == "bias" else name
        if own.constant is not None or matrix not in spreads or model.is_vector(matrix):
            continue
        fan_in, base_fan_in = model.fans(matrix)[0], base.fans(base.counterpart(matrix))[0]
        bounded = model.weights[name].detach().abs().max() <= 1.01 / math.sqrt(fan_in)
        if bounded and _alike(own.rms * math.sqrt(3 * fan_in), own.size):  # torch's default
            spreads[name] = Spread(own.rms * math.sqrt(fan_in / base_fan_in), own.size)
        elif fan_in != base_fan_in:
            custom[name] = own
    # A constant is a round number, such as 0.02. Only large matrices are measured well enough.
    least = max((own.size for own in custom.values()), default=0) / 2
    if custom and not any(
        own.size >= least
        and _alike(own.rms / float(f"{own.rms:.1g}"), own.size)
        and not _alike(own.rms * math.sqrt(model.fans(name)[0]), own.size)
        for name, own in custom.items()
    ):
        name = next(iter(custom))
        raise InputError(
            f"The base is on the meta device, and the spread of {name} ({custom[name].rms:.3g}) "
            "does not show how it depends on width. Build the base on the CPU."
        )
    return spreads


def looks_loaded(model: Anatomy, spreads: dict[str, Spread], folded: Container[str]) -> bool:
    """Whether the weights came from from_pretrained, or gains and biases have left their start."""
    if any(getattr(weight, "_is_hf_initialized", False) for weight in model.weights.values()):
        return True
    starts = {
        name: spread.constant for name, spread in spreads.items() if spread.constant is not None
    }
    now = {name: _spread(model.weights[name]).constant for name in starts}
    return any(now[name] is None or (name in folded and now[name] != starts[name]) for name in now)


def _factors(model: Anatomy, parts: dict[str, Part], rule: Rule) -> dict[str, float]:
    return {
        name: factors_for(rule, part.role, part.growth).init_std
        for name, part in parts.items()
        if model.first_names[name] == name
    }


def rescale(model: Anatomy, spreads: dict[str, Spread], parts: dict[str, Part], rule: Rule) -> None:
    """Scale the model's own draw, which keeps its kind of distribution and its seed."""
    for name, factor in _factors(model, parts, rule).items():
        base, layer = spreads[name], parts.get(f"{parent_of(name)}.weight", parts[name])
        is_bias = last_part(name) == "bias" and layer.role != "vector"
        if base.constant is not None or (parts[name].role == "vector" and not is_bias):
            continue
        growth, own = layer.growth, _spread(model.weights[name])
        if own.rms == 0 or (growth.fan_in == growth.fan_out == growth.depth == 1):
            continue
        # The base is a small sample: take the exact ratio where a usual scheme explains it.
        ratio = own.rms / base.rms
        by_depth = (1, growth.depth**-0.5)
        schemes = [(wide * deep, deep) for wide in (1, growth.fan_in**-0.5) for deep in by_depth]
        exact, deep = min(schemes, key=lambda scheme: abs(math.log(ratio / scheme[0])))
        if _alike(ratio / exact, base.size, own.size):
            # GPT-2 shrinks some matrices with depth. That stays unless the rule has its own way.
            kept = not rule.branch_multiplier and not _drawn_by_fan_in(model.weights[name], own)
            ratio = exact / deep if kept else exact
        with torch.no_grad():
            model.weights[name].mul_(factor / ratio)


def _drawn_by_fan_in(weight: Tensor, spread: Spread) -> bool:
    """torch's default is uniform, and schemes that follow depth are normal."""
    return bool(weight.detach().abs().max() < 1.9 * spread.rms)


def draw(model: Anatomy, spreads: dict[str, Spread], parts: dict[str, Part], rule: Rule) -> None:
    """Fill a model that to_empty has left with no values."""
    own_init = getattr(model.model, "_init_weights", None)
    with torch.no_grad():
        for module in model.modules.values():  # for buffers, such as rotary frequencies
            if next(module.buffers(recurse=False), None) is not None:
                if hasattr(module, "reset_parameters"):
                    module.reset_parameters()  # type: ignore[operator]
                if own_init:
                    own_init(module)
        for name, factor in _factors(model, parts, rule).items():
            if (constant := spreads[name].constant) is not None:
                model.weights[name].fill_(constant)
            else:
                model.weights[name].normal_(std=spreads[name].rms * factor)
