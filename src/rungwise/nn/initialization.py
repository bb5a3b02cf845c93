"""Initial weights: the base model's spread, times the rule's factor."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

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
    figures = torch.stack([values.norm(dtype=torch.float32), values.min(), values.max()]).float()
    if hasattr(figures, "full_tensor"):
        figures = figures.full_tensor()
    norm, low, high = figures.tolist()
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
    own = {name: _spread(weight) for name, weight in model.weights.items()}
    drawn = [name for name in own if own[name].constant is None]
    fans = {name: model.fans(name) for name in drawn if not model.is_vector(name)}
    for name, spread in dict(own).items():
        matrix = name if name in fans else f"{parent_of(name)}.weight"
        if name not in drawn or matrix not in fans:
            continue
        fan_in, base_fan_in = fans[matrix][0], base.fans(base.counterpart(matrix))[0]
        if fan_in == base_fan_in or isinstance(model.modules[parent_of(name)], nn.Embedding):
            continue
        largest = float(model.weights[name].detach().abs().max())
        if largest <= 1.01 / math.sqrt(fan_in) and _alike(
            spread.rms * math.sqrt(3 * fan_in), spread.size
        ):  # torch's default
            own[name] = Spread(spread.rms * math.sqrt(fan_in / base_fan_in), spread.size)
        elif not any(
            fans[other][0] != fan_in
            and sum(fans[other]) != sum(fans[matrix])
            and _alike(own[other].rms / spread.rms, spread.size, own[other].size)
            for other in fans
        ):
            raise InputError(
                f"The base is on the meta device, and the spread of {name} ({spread.rms:.3g}) "
                "does not show how it depends on width. Build the base on the CPU."
            )
    return own


def looks_loaded(model: Anatomy, spreads: dict[str, Spread]) -> bool:
    """Whether the weights came from from_pretrained, or gains and biases have left their start."""
    if any(getattr(weight, "_is_hf_initialized", False) for weight in model.weights.values()):
        return True
    return any(
        spreads[name].constant is not None and _spread(weight).constant is None
        for name, weight in model.weights.items()
    )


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
                elif own_init:
                    own_init(module)
        for name, factor in _factors(model, parts, rule).items():
            if (constant := spreads[name].constant) is not None:
                model.weights[name].fill_(constant)
            else:
                model.weights[name].normal_(std=spreads[name].rms * factor)
