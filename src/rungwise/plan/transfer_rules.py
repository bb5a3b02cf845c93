"""The factor by which each setting follows the batch, the tokens and the size."""

import math
from dataclasses import dataclass
from typing import Literal

from rungwise.core.counts import Count
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.laws import optimizer
from rungwise.plan.hardware import Hardware

_HORIZON_EXPONENTS = {"bjorck": optimizer.BJORCK_HORIZON_EXPONENT, "completedp": -0.5, "none": 0}


class Rules(Record):
    """How to transfer. The three counts override the target's file."""

    tokens: Count | None = None
    batch_tokens: Count | None = None
    seq_len: Count | None = None
    batch_rule: Literal["sqrt", "linear"] = "sqrt"
    horizon: Literal["bjorck", "completedp", "none"] = "bjorck"
    exact_betas: bool = False  # otherwise they stop at 0.9 and 0.95, or at the proxy's if lower
    hardware: Hardware = Hardware()  # rounds a batch that is not given


@dataclass(frozen=True)
class Factor:
    setting: str
    factor: float
    rule: str


def best_batch(tuned: Recipe, tokens: float) -> float:
    return tuned.batch_tokens * math.pow(
        tokens / tuned.tokens, optimizer.POWER_LINES_BATCH_EXPONENT
    )


def factors_for(
    tuned: Recipe, ratios: dict[str, float], rules: Rules, useful_batch: float
) -> list[Factor]:
    larger, longer = ratios["batch"], ratios["tokens"]
    useful, capped = min(larger, max(1, useful_batch / tuned.batch_tokens)), ""
    if useful < larger:
        capped = f", counted as x {useful:.3g} up to the critical batch"
    by_batch = optimizer.lr_at_batch(1, useful, linear=rules.batch_rule == "linear")
    exponent = _HORIZON_EXPONENTS[rules.horizon]
    by_horizon = math.pow(longer, exponent)
    density = longer / ratios["params"]
    timescale = optimizer.power_lines_timescale(density) / optimizer.power_lines_timescale(1)
    noise, cause = larger, f"batch x {larger:.3g} (malladi)"
    if rules.horizon == "completedp":
        timescale, noise = 1.0, larger / longer
        cause = f"batch / tokens x {noise:.3g} (completedp)"
    held = (
        "held (completedp)"
        if rules.horizon == "completedp"
        else "to the power -0.527 (power-lines)"
    )
    return [
        Factor("lr", by_batch, f"batch x {larger:.3g}{capped}: the {rules.batch_rule} rule"),
        Factor(
            "lr", by_horizon, f"tokens x {longer:.4g}, to the power {exponent:g} ({rules.horizon})"
        ),
        Factor("timescale", timescale, f"tokens per parameter x {density:.3g}, {held}"),
        Factor(
            "weight_decay",
            useful / (longer * by_batch * by_horizon * timescale),
            "batch / (rate x tokens x timescale)",
        ),
        _beta_factor("beta1", tuned.beta1, 0.9, noise, cause, rules),
        _beta_factor("beta2", tuned.beta2, 0.95, noise, cause, rules),
        Factor("epsilon", optimizer.epsilon_at_batch(1, noise), f"1 / sqrt of {cause}"),
        Factor(
            "warm-up tokens",
            max(1, ratios["params"]),
            "grow with the parameters (porian); at least what `plan` gives and at most a tenth of "
            "the run, unless the proxy's share lies outside those",
        ),
    ]


def _beta_factor(
    name: str, beta: float, usual: float, ratio: float, cause: str, rules: Rules
) -> Factor:
    least = min(beta, usual)
    if rules.exact_betas or 1 - ratio * (1 - beta) >= least:
        moved = optimizer.beta_at_batch(beta, ratio)
        return Factor(f"1 - {name}", (1 - moved) / (1 - beta), cause)
    return Factor(f"1 - {name}", (1 - least) / (1 - beta), f"{cause}, stopped at {least:g}")
