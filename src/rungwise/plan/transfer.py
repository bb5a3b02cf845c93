"""From a tuned proxy to a target of another width, depth, batch and length."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.parametrization import Parametrization
from rungwise.core.plan import Layout, Plan
from rungwise.core.plan_text import describe_target, groups_table, recipe_table
from rungwise.core.recipe import Recipe
from rungwise.core.schedules import Schedule, with_steps_moved
from rungwise.core.shape import Scale
from rungwise.core.trial import default_init_std
from rungwise.laws.sizes import RunSize
from rungwise.plan import batch
from rungwise.plan.described import DescribedRun, read_described_run
from rungwise.plan.hardware import Hardware, choose_layout, largest_micro_batch, round_sequences
from rungwise.plan.published import LONGEST_WARMUP_SHARE, usual_warmup_steps
from rungwise.plan.stand_in import StandIn, check_stand_in
from rungwise.plan.transfer_doubts import (
    transfer_caveats,
    transfer_estimates,
)
from rungwise.plan.transfer_rules import (
    Factor,
    Rules,
    best_batch,
    factors_for,
)

_SOURCES = {
    "lr": "the proxy's, times the factors for batch and tokens; under muP, the base shape's rate",
    "batch_tokens": "as given, or the proxy's x (token ratio)^0.383 (power-lines); in tokens",
    "weight_decay": "from the proxy's timescale; under muP, the base shape's, so it is multiplied "
    "by the width ratio only once; weights shrink by rate x decay per step",
}


@dataclass(frozen=True)
class Transfer(Shown):
    plan: Plan
    factors: list[Factor]
    stand_in: StandIn

    def parts(self) -> list[Part]:
        rows = [(step.setting, f"x {step.factor:.4g}", step.rule) for step in self.factors]
        return [
            Part(describe_target(self.plan)),
            Part("From the proxy", ("setting", "factor", "why"), rows),
            recipe_table(self.plan),
            groups_table(self.plan),
            *listed("Caveats", self.plan.caveats),
        ]


def transfer(proxy: str | Path | Plan, target: str | Path | Plan, **rules: Any) -> Transfer:
    """Each end is a plan, a description or a config.json. The keywords are those of `Rules`."""
    chosen = Rules.parse(rules, "The options")
    return _transfer(read_described_run(proxy), read_described_run(target), chosen)


def _transfer(proxy: DescribedRun, target: DescribedRun, rules: Rules) -> Transfer:
    tuned = proxy.settings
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
    factors = factors_for(tuned, ratios, rules, batch.useful_batch(batch_tokens, scale.tokens))
    settings = _apply(factors, tuned, proxy, target, batch_tokens, scale.tokens // batch_tokens)
    plan = Plan(
        target=scale,
        recipe=transfer_estimates(settings, ratios, tuned),
        settings=settings,
        sources=_SOURCES,
        caveats=(
            *stand_in.caveats,
            *batch.rounding_caveats(rules.batch_tokens or target.batch_tokens, batch_tokens),
            *transfer_caveats(proxy, target, settings, scale, ratios),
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
        size = seq_len * round_sequences(best_batch(tuned, tokens) / seq_len, rules.hardware)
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
    same_share = steps * warmup_tokens / tuned.tokens
    # A small proxy's warm-up fills only a few of a large run's batches.
    shortest = min(usual_warmup_steps(target.model.counts.active, batch_tokens, steps), same_share)
    longest = max(LONGEST_WARMUP_SHARE * steps, same_share)
    warmup = round(min(max(warmup_tokens * by("warm-up tokens") / batch_tokens, shortest), longest))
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
