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
    """By the model's names. A base that is trained, or on the meta device, has no draw to show."""
    if any(weight.is_meta for weight in base.weights.values()) or _base_is_trained(base, model):
        if not hasattr(base.model, "from_pretrained") or not hasattr(base.model, "post_init"):
            return _inferred_spreads(base, model)
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            base = Anatomy(type(base.model)(copy.deepcopy(base.model.config)))
    measured = {name: _spread(weight) for name, weight in base.weights.items()}
    return {name: measured[base.counterpart(name)] for name in model.weights}


def _is_torch_default(model: Anatomy, name: str) -> bool:
    """Uniform within 1/sqrt(fan-in)."""
    weight, bound = model.weights[name], model.fans(_matrix_of(name))[0] ** -0.5
    rms = _spread(weight).rms
    bounded = rms > 0 and bool(weight.detach().abs().max() <= 1.01 * bound)
    return bounded and _alike(rms * math.sqrt(3) / bound, weight.numel())


def _matrix_of(name: str) -> str:
    return f"{parent_of(name)}.weight" if last_part(name) == "bias" else name


def _shows_training(model: Anatomy) -> bool:
    return any(
        getattr(weight, "_is_hf_initialized", False)  # set by from_pretrained
        or (model.is_gain(name) and _spread(weight).constant is None)
        for name, weight in model.weights.items()
    )


def _base_is_trained(base: Anatomy, model: Anatomy) -> bool:
    if _shows_training(base):
        return True
    # With no gains to go by: it has left torch's default draw, which the model still has.
    name = next((name for name in model.weights if not model.is_vector(name)), None)
    if name is None or model.weights[name].is_meta or model.weights[name].numel() < 256:
        return False
    return _is_torch_default(model, name) and not _is_torch_default(base, base.counterpart(name))


def _inferred_spreads(base: Anatomy, model: Anatomy) -> dict[str, Spread]:
    """Tell from the model's own weights whether its code draws by fan-in or with a constant."""
    if any(weight.is_meta for weight in model.weights.values()):
        raise InputError(
            "The model is on the meta device, and its base is too or has been trained, so nothing "
            "shows how they are initialized. Build a new base on the CPU."
        )
    spreads = {name: _spread(weight) for name, weight in model.weights.items()}
    custom = {}
    for name, own in dict(spreads).items():
        matrix = _matrix_of(name)
        if own.constant is not None or matrix not in spreads or model.is_vector(matrix):
            continue
        fan_in, base_fan_in = model.fans(matrix)[0], base.fans(base.counterpart(matrix))[0]
        if _is_torch_default(model, name):
            in_base = Spread(own.rms * math.sqrt(fan_in / base_fan_in), own.size)
            spreads[name] = spreads[model.first_names[name]] = in_base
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
            f"The base is trained or on the meta device, and the spread of {name}, "
            f"{custom[name].rms:.3g}, does not show how it depends on width. Build a new base on "
            "the CPU, or pass init=False to keep loaded weights."
        )
    return spreads


def looks_loaded(model: Anatomy, spreads: dict[str, Spread], folded: Container[str]) -> bool:
    """Whether the weights came from from_pretrained, or gains and biases have left their start."""
    if _shows_training(model):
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
    factors, drawn = _factors(model, parts, rule), {}
    for name in factors:
        layer = parts.get(_matrix_of(name), parts[name])
        grew = (layer.growth.fan_in, layer.growth.fan_out, layer.growth.depth) != (1, 1, 1)
        if grew and layer.role != "vector" and spreads[name].constant is None:
            drawn[name] = _spread(model.weights[name]), layer.growth
    ratios = {name: own.rms / spreads[name].rms for name, (own, _) in drawn.items() if own.rms}
    ignores_fan_in = any(
        parts[name].growth.fan_in != 1 and _alike(ratio, spreads[name].size)
        for name, ratio in ratios.items()
    )
    for name, ratio in ratios.items():
        own, growth = drawn[name]
        # The base is a small sample: take the exact ratio where a usual scheme explains it. If
        # width and depth grew alike, two schemes do, and the first is taken.
        by_width = [1.0, growth.fan_in**-0.5]
        if not ignores_fan_in or _is_torch_default(model, name):
            by_width.reverse()
        schemes = [(wide, deep) for wide in by_width for deep in (1, growth.depth**-0.5)]
        wide, deep = min(schemes, key=lambda scheme: abs(math.log(ratio / math.prod(scheme))))
        exact = _alike(ratio / (wide * deep), spreads[name].size, own.size)
        # GPT-2 shrinks some matrices with depth. That stays unless the rule has its own way.
        undone = wide * (deep if rule.branch_multiplier else 1) if exact else ratio
        with torch.no_grad():
            model.weights[name].mul_(factors[name] / undone)


def draw(model: Anatomy, spreads: dict[str, Spread], parts: dict[str, Part], rule: Rule) -> None:
    """Fill a model that to_empty has left with no values."""
    own_init = getattr(model.model, "_init_weights", None)
    with torch.no_grad():
        for module in model.modules.values():  # for buffers, such as rotary frequencies
            if next(module.buffers(recurse=False), None) is not None:
                if hasattr(module, "reset_parameters"):
                    module.reset_parameters()
                if own_init:
                    own_init(module)
        for name, factor in _factors(model, parts, rule).items():
            if (constant := spreads[name].constant) is not None:
                model.weights[name].fill_(constant)
            else:
                model.weights[name].normal_(std=spreads[name].rms * factor)
