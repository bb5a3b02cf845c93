"""From a tuned proxy to a target of another width, depth, batch and length."""

import math
from dataclasses import asdict, dataclass
from typing import Literal

from rungwise.core.counts import Count, format_count
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate, Estimates
from rungwise.core.parametrization import Parametrization
from rungwise.core.plan import Layout, Plan
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.schedules import Schedule, with_steps_moved
from rungwise.core.shape import Scale
from rungwise.core.trial import default_init_std
from rungwise.laws import optimizer
from rungwise.laws.sizes import RunSize
from rungwise.plan import batch
from rungwise.plan.advice import LONGEST_WARMUP_SHARE
from rungwise.plan.described import DescribedRun
from rungwise.plan.hardware import Hardware, choose_layout, largest_micro_batch, round_sequences
from rungwise.plan.published import PublishedLaws
from rungwise.plan.stand_in import StandIn, check_stand_in

_HORIZON_EXPONENTS = {"bjorck": optimizer.BJORCK_HORIZON_EXPONENT, "completedp": -0.5, "none": 0}
# In the rate's exponent on each ratio. The one for tokens is the gap between -0.32 and -0.5.
_DOUBTS = {"width": 0.25, "depth": 0.25, "batch": 0.25, "tokens": 0.18}
_TUNING_DOUBT = math.log(1.5)
_SOURCES = {
    "lr": "the proxy's, times the factors for batch and tokens; under muP, the base shape's rate",
    "batch_tokens": "as given, or the proxy's x (token ratio)^0.383 (power-lines); in tokens",
    "weight_decay": "from the proxy's timescale; under muP, the base shape's, so it is multiplied "
    "by the width ratio only once; weights shrink by rate x decay per step",
}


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


@dataclass(frozen=True)
class Transfer:
    plan: Plan
    factors: list[Factor]
    stand_in: StandIn


def transfer(proxy: DescribedRun, target: DescribedRun, rules: Rules | None = None) -> Transfer:
    rules, tuned = rules or Rules(), proxy.settings
    if tuned is None:
        raise InputError("The proxy has no tuned recipe. Give a plan, or a description with lr.")
    stand_in = check_stand_in(proxy, target)
    scale, batch_tokens = _target_scale(tuned, proxy, target, rules)
    small, large = proxy.model, target.model
    ratios = {
        "width": large.dimensions.width / small.dimensions.width,
        "depth": large.dimensions.depth / small.dimensions.depth,
        "batch": batch_tokens / tuned.batch_tokens,
        "tokens": scale.tokens / tuned.tokens,
        "params": large.counts.params / small.counts.params,
    }
    factors = _factors(tuned, ratios, rules, batch.useful_batch(batch_tokens, scale.tokens))
    settings = _apply(factors, tuned, proxy, target, batch_tokens, scale.tokens // batch_tokens)
    plan = Plan(
        target=scale,
        recipe=_estimates(settings, ratios, tuned),
        settings=settings,
        sources=_SOURCES,
        caveats=(
            *stand_in.caveats,
            *batch.rounding_caveats(rules.batch_tokens or target.batch_tokens, batch_tokens),
            *_caveats(proxy, target, settings, scale, ratios),
        ),
        dimensions=None if large.shape else large.dimensions,
        layout=_layout(rules.hardware, target, scale, batch_tokens),
        details={"factors": [asdict(factor) for factor in factors], "stand_in": asdict(stand_in)},
    )
    return Transfer(plan, factors, stand_in)


def _target_scale(
    tuned: Recipe, proxy: DescribedRun, target: DescribedRun, rules: Rules
) -> tuple[Scale, int]:
    tokens = rules.tokens or target.tokens
    seq_len = rules.seq_len or target.seq_len or proxy.seq_len
    if not (tokens and seq_len):
        raise InputError("The target does not say how long it trains. Add --tokens, such as 100B.")
    if size := rules.batch_tokens or target.batch_tokens:
        size = seq_len * batch.chosen_sequences(size, seq_len, rules.hardware.data_parallel)
    else:
        size = seq_len * round_sequences(_best_batch(tuned, tokens) / seq_len, rules.hardware)
    counts = target.model.counts
    scale = Scale(
        tokens=batch.count_steps(tokens, size) * size,
        seq_len=seq_len,
        params=round(counts.params),
        params_non_embedding=round(counts.non_embedding),
        active_params=round(counts.active) if counts.idle_params else None,
        shape=target.model.shape,
    )
    return scale, size


def _layout(
    hardware: Hardware, target: DescribedRun, scale: Scale, batch_tokens: int
) -> Layout | None:
    if not hardware.gpus:
        return None
    run = RunSize(target.model.counts, scale.tokens, scale.seq_len)
    return choose_layout(
        [batch_tokens // scale.seq_len],
        data_parallel=hardware.data_parallel,
        micro_batch=hardware.micro_batch_sequences,
        most=largest_micro_batch(run, target.model, hardware),
    )


def _best_batch(tuned: Recipe, tokens: float) -> float:
    return tuned.batch_tokens * math.pow(
        tokens / tuned.tokens, optimizer.POWER_LINES_BATCH_EXPONENT
    )


def _factors(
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
            "grow with the parameters (porian), up to a tenth of the run or the proxy's share",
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


def _apply(
    factors: list[Factor],
    tuned: Recipe,
    proxy: DescribedRun,
    target: DescribedRun,
    batch_tokens: int,
    steps: int,
) -> Recipe:
    def by(setting: str) -> float:
        return math.prod(factor.factor for factor in factors if factor.setting == setting)

    rule = _parametrization(tuned.parametrization, proxy, target)
    warmup_tokens = tuned.tokens_before(tuned.schedule.warmup_steps)
    longest = steps * max(LONGEST_WARMUP_SHARE, warmup_tokens / tuned.tokens)
    warmup = round(min(warmup_tokens * by("warm-up tokens") / batch_tokens, longest))
    return tuned.replace(
        parametrization=rule,
        lr=tuned.lr * by("lr"),
        batch_tokens=batch_tokens,
        steps=steps,
        weight_decay=tuned.weight_decay * by("weight_decay"),
        beta1=round(1 - (1 - tuned.beta1) * by("1 - beta1"), 12),
        beta2=round(1 - (1 - tuned.beta2) * by("1 - beta2"), 12),
        epsilon=tuned.epsilon * by("epsilon"),
        init_std=tuned.init_std or (rule.base_width and default_init_std(rule.base_width)),
        schedule=_schedule(tuned, warmup, steps),
        batch_ramp=(),
    )


def _parametrization(
    rule: Parametrization, proxy: DescribedRun, target: DescribedRun
) -> Parametrization:
    """At its own shape a standard model is a muP model, so the proxy becomes the base."""
    small, large = proxy.model.dimensions, target.model.dimensions
    if small == large:
        return rule
    if rule.kind == "standard":
        rule = Parametrization(kind="mup", base_width=small.width)
    if small.depth != large.depth and rule.kind != "completep":
        rule = rule.replace(kind="completep", base_depth=small.depth)
    if small.head_size != large.head_size and rule.base_head_size is None:
        rule = rule.replace(base_head_size=small.head_size)
    return rule


def _schedule(tuned: Recipe, warmup_steps: int, steps: int) -> Schedule:
    """Each phase after the warm-up ends at the same share of the tokens."""

    def move(step: int) -> int:
        return round(steps * tuned.tokens_before(step) / tuned.tokens)

    stretched = with_steps_moved(tuned.schedule, move, tuned.steps)
    if not stretched.pieces:
        return stretched.replace(warmup_steps=min(warmup_steps, steps - stretched.decay_steps))
    first, *later = stretched.pieces
    shared = stretched.warmup_steps + first.steps
    warmup_steps = min(warmup_steps, shared - 1)
    pieces = (first.replace(steps=shared - warmup_steps), *later)
    return stretched.replace(warmup_steps=warmup_steps, pieces=pieces)


def _estimates(settings: Recipe, ratios: dict[str, float], tuned: Recipe) -> Estimates:
    doubts = {name: doubt * math.log(ratios[name]) for name, doubt in _DOUBTS.items()}
    rate = math.hypot(_TUNING_DOUBT, *doubts.values())
    best = batch.around(
        _best_batch(tuned, settings.tokens), math.hypot(_TUNING_DOUBT, doubts["tokens"])
    )
    size = settings.batch_tokens
    return Estimates(
        lr=batch.around(settings.lr, rate),
        batch_tokens=Estimate(value=size, low=min(best.low, size), high=max(best.high, size)),
        weight_decay=batch.around(settings.weight_decay, math.hypot(rate, _TUNING_DOUBT)),
    )


def _second_opinion(target: DescribedRun, settings: Recipe, scale: Scale) -> list[str]:
    """A small proxy carried far can end where no published run has been."""
    run, laws = RunSize(target.model.counts, scale.tokens, scale.seq_len), PublishedLaws()
    width = target.model.dimensions.width
    hidden_lr = settings.lr * (settings.parametrization.base_width or width) / width
    pairs = {
        "batch": (settings.batch_tokens, laws.batch(run)),
        "rate of the hidden matrices": (hidden_lr, laws.lr(run, settings.batch_tokens)),
    }
    return [
        f"The {name}, {value:.3g}, is outside what the published laws allow for this target "
        f"({usual.low:.3g} to {usual.high:.3g}). Compare with `rungwise plan` before you trust it."
        for name, (value, usual) in pairs.items()
        if not usual.low <= value <= usual.high
    ]


def _caveats(
    proxy: DescribedRun,
    target: DescribedRun,
    settings: Recipe,
    scale: Scale,
    ratios: dict[str, float],
) -> list[str]:
    found = batch.oversized_batch_caveats(settings.batch_tokens, scale.tokens)
    found += _second_opinion(target, settings, scale)
    changed = [f"{name} x {ratios[name]:.4g}" for name in _DOUBTS if abs(ratios[name] - 1) > 0.01]
    if len(changed) > 1 or ratios["params"] > 4:
        middle = math.sqrt(proxy.model.counts.params * target.model.counts.params)
        found.append(
            f"Each rule was tested alone, and here they meet: {', '.join(changed)}. Check "
            f"them with a run of about {format_count(middle)} parameters."
        )
    if proxy.seq_len != scale.seq_len:
        found.append(
            f"No rule covers the change from sequences of {proxy.seq_len} to {scale.seq_len}."
        )
    if proxy.assumed:
        found.append(
            f"The proxy's file leaves out {', '.join(proxy.assumed)}, so defaults stand in for "
            "them. Add the values that it trained with."
        )
    if proxy.settings and not proxy.settings.init_std and settings.init_std:
        found.append(
            f"The proxy's init_std is not given and is taken as {settings.init_std:.3g}. muP "
            "scales it, so add the value that the proxy trained with."
        )
    if proxy.settings and proxy.settings.batch_ramp:
        found.append("The proxy's batch ramp does not transfer: the plan has one batch size.")
    used = f" (the proxy has {proxy.dropout:g}, the target {target.dropout:g})"
    return [
        *found,
        f"Dropout{used * bool(proxy.dropout or target.dropout)}, label smoothing and other "
        "regularizers do not transfer, and the plan sets none. Clip norm and z-loss are copied.",
        "The intervals assume a proxy tuned to within 1.5x, and widen with each ratio by a "
        "judged margin. One proxy cannot predict the loss: fit several sizes for that.",
    ]
