"""How initialization, rates and multipliers follow width and depth.

A rule says how large a layer's effective weight (multiplier x stored weight) starts, and what
share of it is multiplier. Each optimizer's rate follows from asking that an update change the
layer's output equally at every size. Weight decay is independent: lr x decay does not move with
width.
"""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from rungwise.core.counts import Count
from rungwise.core.errors import InputError
from rungwise.core.records import Record

Role = Literal["embedding", "hidden", "router", "head", "block_gain", "final_gain"]
# A router is a hidden matrix that Muon leaves to AdamW; a vector is a gain, a bias or a scalar.
LayerRole = Literal["embedding", "hidden", "router", "head", "vector"]
Optimizer = Literal["adamw", "muon", "lion", "sgd"]
MuonScaling = Literal["rms", "original", "spectral"]


@dataclass(frozen=True)
class Rule:
    """Exponents of the width ratio, then of the depth ratio. The defaults are muP."""

    source: str
    scales_width: bool = True
    embedding_multiplier: float = 0.0
    head_multiplier: float = -1.0
    head_size_exponent: float = -1.0  # of the scale on q . k
    effective_head_init: float = -1.0
    spectral_init: bool = False  # a matrix whose fan-in outgrows its fan-out starts smaller
    branch_multiplier: float = 0.0
    block_lr: float = 0.0


RULES = {
    "standard": Rule("the model as it is", scales_width=False, head_size_exponent=-0.5),
    "mup": Rule("arXiv:2203.03466, Table 8"),
    "mup-table3": Rule("arXiv:2203.03466, Table 3", head_multiplier=0),
    "mup-table9": Rule("arXiv:2203.03466, Table 9", embedding_multiplier=0.5, head_multiplier=-0.5),
    "spectral": Rule("arXiv:2310.17813", head_multiplier=0, spectral_init=True),
    "minicpm": Rule("arXiv:2404.06395", head_size_exponent=-0.5, branch_multiplier=-0.5),
    "depth-mup": Rule("arXiv:2310.02244", branch_multiplier=-0.5, block_lr=-0.5),
    "completep": Rule("arXiv:2505.01618", branch_multiplier=-1),
    "everett": Rule(
        "arXiv:2407.05872, standard with full alignment",
        head_multiplier=0,
        effective_head_init=-0.5,
    ),
}


def rule_named(name: str) -> Rule:
    if (rule := RULES.get(name.strip().lower().replace("_", "-"))) is None:
        raise InputError(f"{name!r} is not a parametrization. Choose from {', '.join(RULES)}.")
    return rule


class Parametrization(Record):
    kind: Literal["standard", "mup", "completep"] = "standard"
    base_width: Count | None = None
    base_depth: Count | None = None  # completep only
    base_head_size: Count | None = None  # None: the head size does not grow

    @model_validator(mode="after")
    def _has_base(self) -> Self:
        if self.kind != "standard" and self.base_width is None:
            raise ValueError(f"{self.kind} needs base_width, the width that the recipe is for.")
        if self.kind == "completep" and self.base_depth is None:
            raise ValueError("completep needs base_depth, the depth that the recipe is for.")
        return self


@dataclass(frozen=True)
class GroupFactors:
    """Factors on the recipe's base values, for the parameters of one role."""

    init_std: float = 1.0
    lr: float = 1.0
    weight_decay: float = 1.0
    epsilon: float = 1.0
    multiplier: float = 1.0  # on the layer's output, its bias aside


@dataclass(frozen=True)
class Scaling:
    groups: dict[Role, GroupFactors]
    logit_multiplier: float
    branch_multiplier: float  # on the output of each residual branch
    attention_scale: float  # on q . k


@dataclass(frozen=True)
class Growth:
    """One parameter's sizes over the base model's."""

    fan_in: float = 1.0
    fan_out: float = 1.0
    depth: float = 1.0  # 1 outside the residual blocks
    base_aspect: float = 1.0  # fan-out over fan-in at the base, which Muon's scalings depend on


def muon_factor(scaling: MuonScaling, *, fan_in: float, fan_out: float) -> float:
    """What Muon multiplies an orthogonalized update by."""
    if scaling == "rms":
        return float(0.2 * max(fan_in, fan_out) ** 0.5)
    return float(max(fan_out / fan_in, 1 if scaling == "original" else 0) ** 0.5)


def factors_for(
    rule: Rule,
    role: LayerRole,
    growth: Growth,
    optimizer: Optimizer = "adamw",
    muon_scaling: MuonScaling = "rms",
) -> GroupFactors:
    """The factors for one parameter. Vectors are never decayed.

    >>> factors_for(RULES["mup"], "hidden", Growth(4, 4), "muon").lr
    0.5
    """
    decayed = float(role != "vector")
    if not rule.scales_width:
        return GroupFactors(weight_decay=decayed)
    fan_in, fan_out = growth.fan_in, growth.fan_out
    multiplier, init = 1.0, fan_in**-0.5
    if role == "head":
        multiplier, init = fan_in**rule.head_multiplier, fan_in**rule.effective_head_init
    elif role == "embedding":
        multiplier = fan_out**rule.embedding_multiplier
    elif rule.spectral_init:
        init *= min(1, fan_out / fan_in) ** 0.5
    # Gradients come back through the head, so its size sets theirs.
    branch, slower = growth.depth**rule.branch_multiplier, growth.depth**rule.block_lr
    gradient = multiplier * branch / fan_out**-rule.effective_head_init
    lr = 1 / (fan_in * multiplier)
    if optimizer == "sgd":
        lr /= gradient
    elif optimizer == "muon" and role == "hidden":
        aspect = growth.base_aspect
        at_base = muon_factor(muon_scaling, fan_in=1, fan_out=aspect)
        here = muon_factor(muon_scaling, fan_in=fan_in, fan_out=aspect * fan_out)
        lr = (fan_out / fan_in) ** 0.5 * at_base / here
    # Epsilon follows the gradient, so that it stays equally negligible.
    return GroupFactors(init / multiplier, lr * slower, decayed / lr, gradient, multiplier)


def scaling_for(
    rule: Parametrization,
    *,
    width: int,
    depth: int,
    head_size: int,
    optimizer: Optimizer = "adamw",
    muon_scaling: MuonScaling = "rms",
    routed: bool = False,
) -> Scaling:
    """The factors for a transformer whose widths all grow together.

    >>> mup = scaling_for(
    ...     Parametrization(kind="mup", base_width=32), width=256, depth=2, head_size=16
    ... )
    >>> mup.groups["hidden"].lr, mup.groups["hidden"].weight_decay, mup.logit_multiplier
    (0.125, 8.0, 0.125)
    """
    exponents = RULES[rule.kind]
    wider, deeper = width / (rule.base_width or width), depth / (rule.base_depth or depth)
    base_head_size = (exponents.scales_width and rule.base_head_size) or head_size
    layers: dict[Role, tuple[LayerRole, Growth]] = {
        "embedding": ("embedding", Growth(1, wider)),
        "hidden": ("hidden", Growth(wider, wider, deeper)),
        "head": ("head", Growth(wider, 1)),
        "block_gain": ("vector", Growth(1, wider, deeper)),
        "final_gain": ("vector", Growth(1, wider)),
    }
    if routed:
        layers["router"] = "router", Growth(wider, 1, deeper)
    groups = {
        role: factors_for(exponents, *layer, optimizer, muon_scaling)
        for role, layer in layers.items()
    }
    return Scaling(
        groups=groups,
        logit_multiplier=groups["head"].multiplier,
        branch_multiplier=deeper**exponents.branch_multiplier,
        attention_scale=base_head_size**0.5 / head_size,
    )
