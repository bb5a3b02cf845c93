"""How initialization, rates and multipliers follow width and depth, for AdamW.

muP is Table 8 of arXiv:2203.03466, the form that allows tied embeddings. CompleteP
(arXiv:2505.01618) adds depth. Weight decay is independent: lr x decay does not move with width.
"""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from rungwise.core.counts import Count
from rungwise.core.records import Record

Role = Literal["embedding", "hidden", "head", "block_gain", "final_gain"]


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


@dataclass(frozen=True)
class Scaling:
    groups: dict[Role, GroupFactors]
    logit_multiplier: float
    branch_multiplier: float  # on the output of each residual branch
    attention_scale: float  # on q . k


def scaling_for(rule: Parametrization, *, width: int, depth: int, head_size: int) -> Scaling:
    """The factors for one shape. Norm gains are never decayed.

    >>> mup = scaling_for(
    ...     Parametrization(kind="mup", base_width=32), width=256, depth=2, head_size=16
    ... )
    >>> mup.groups["hidden"].lr, mup.groups["hidden"].weight_decay, mup.logit_multiplier
    (0.125, 8.0, 0.125)
    """
    scaled = rule.kind != "standard"
    wider = width / rule.base_width if scaled and rule.base_width else 1.0
    deeper = depth / rule.base_depth if rule.kind == "completep" and rule.base_depth else 1.0
    base_head_size = rule.base_head_size if scaled and rule.base_head_size else head_size
    # Epsilon follows each group's gradient, so that it stays equally negligible.
    outside, inside = 1 / wider, 1 / (wider * deeper)
    return Scaling(
        groups={
            "embedding": GroupFactors(epsilon=outside),
            "hidden": GroupFactors(wider**-0.5, 1 / wider, wider, inside),
            "head": GroupFactors(epsilon=outside),
            "block_gain": GroupFactors(weight_decay=0.0, epsilon=inside),
            "final_gain": GroupFactors(weight_decay=0.0, epsilon=outside),
        },
        logit_multiplier=1 / wider,
        branch_multiplier=1 / deeper,
        attention_scale=base_head_size**0.5 / head_size,
    )
