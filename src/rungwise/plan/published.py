"""Rate, batch, decay and loss from published laws, with intervals that own up to their distance.

No law publishes an interval that holds in another laboratory. Each half-width here adds three
things in quadrature: the gap between laboratories, the reach past the law's data, and the farthest
that a rival law lies on that side.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.parametrization import Optimizer
from rungwise.core.recipe import weight_decay_for
from rungwise.laws import optimizer
from rungwise.laws.catalogue import Law, all_laws, get_law
from rungwise.laws.sizes import RunSize
from rungwise.plan.batch import around, useful_batch

DEFAULT_LAW = "step-law"
RIVALS = ("step-law", "deepseek", "porian", "bjorck", "power-lines")
LARGEST_DECAY = 1.0  # the timescale asks for more only far outside its data
USUAL_WARMUP_STEPS = 2000
LONGEST_WARMUP_SHARE = 0.1
_FIXED_BATCH = ("bjorck", "kaplan", "ludziejewski")  # their batch is a condition, not an optimum
_HOLD_PEAK = ("deepseek", "porian", "ludziejewski")  # fitted with a long stretch at the peak rate
_LOSS_RIVALS = ("chinchilla", "gadre-c4", "gadre-redpajama", "gadre-refinedweb", "muennighoff")
_BETWEEN_LABS = math.log(2.5)  # Marin's tuned rates are about this far from Step Law's
_EXPONENT_DOUBT = 0.15
_LOSS_BETWEEN_LABS = 0.15
_LOSS_EXPONENT_DOUBT = 0.015


def _interval(value: float, rivals: Iterable[float], *doubts: float) -> Estimate:
    gaps = [0.0, *(math.log(rival / value) for rival in rivals)]
    return around(value, math.hypot(min(gaps), *doubts), math.hypot(max(gaps), *doubts))


def _log_reach(law: Law, run: RunSize) -> float:
    return sum(abs(math.log(ratio)) for ratio in law.reach(run).values())


def _moved(lr: float, batch: float, new_batch: float, tokens: float) -> float:
    """The square-root rule. Rounding by 1% or less leaves the published rate as it is."""
    ratio = useful_batch(new_batch, tokens) / useful_batch(batch, tokens)
    return lr if abs(ratio - 1) <= 0.01 else optimizer.lr_at_batch(lr, ratio)


@dataclass(frozen=True, kw_only=True)
class LawOpinion:
    name: str
    lr: float | None  # at the law's own batch
    batch_tokens: float
    lr_at_plan_batch: float | None
    reach: str


def opinions(run: RunSize, batch_tokens: float) -> list[LawOpinion]:
    found = []
    for name in RIVALS:
        law = all_laws()[name]
        values = law.predict(run)
        lr, batch = values.get("lr"), values["batch_tokens"]
        moved = lr and _moved(lr, batch, batch_tokens, run.tokens)
        reach = law.describe_reach(run)
        found.append(
            LawOpinion(name=name, lr=lr, batch_tokens=batch, lr_at_plan_batch=moved, reach=reach)
        )
    return found


def loss_law(run: RunSize) -> Law:
    """The law whose data is most like the run's."""
    if math.isfinite(run.unique_tokens):
        return all_laws()["muennighoff"]
    return all_laws()["ludziejewski" if run.model.experts > 1 else "chinchilla"]


def usual_warmup_steps(active_params: float, batch_tokens: int, steps: int) -> float:
    return min(max(USUAL_WARMUP_STEPS, active_params / batch_tokens), LONGEST_WARMUP_SHARE * steps)


def timescale_decay(run: RunSize, lr: float, batch_tokens: float) -> float:
    timescale = optimizer.power_lines_timescale(run.tokens / run.model.params)
    steps = run.tokens / useful_batch(batch_tokens, run.tokens)
    return min(LARGEST_DECAY, weight_decay_for(timescale=timescale, lr=lr, steps=steps))


@dataclass(frozen=True)
class PublishedLaws:
    """One law's rate and batch. A law that gives only a part leaves the rest to the default."""

    name: str | None = None  # None: the default law, with its rate held to the tested ones
    holds_peak: bool = False  # whether the plan's schedule stays at the peak for long

    @property
    def optimizer(self) -> Optimizer:
        return "adamw"

    @property
    def law(self) -> Law:
        return get_law(self.name or DEFAULT_LAW)

    def _values(self, run: RunSize) -> dict[str, float]:
        values = self.law.predict(run)
        if not values.keys() & {"lr", "batch_tokens", "weight_decay"}:
            raise InputError(
                f"The law {self.law.name} gives no rate, batch or decay. Plan with "
                f"{', '.join(RIVALS)}, or see its values: rungwise laws {self.law.name}"
            )
        return values

    def _rate_law(self, run: RunSize) -> Law:
        return self.law if "lr" in self._values(run) else get_law(DEFAULT_LAW)

    def _halves_rate(self, run: RunSize) -> bool:
        return self.holds_peak and self._rate_law(run).name not in _HOLD_PEAK

    def _doubts(self, run: RunSize) -> tuple[float, float]:
        law = self.law if self.law.evidence != "unverified" else get_law(DEFAULT_LAW)
        return _BETWEEN_LABS, _EXPONENT_DOUBT * _log_reach(law, run)

    def batch(self, run: RunSize) -> Estimate:
        value = self._values(run).get("batch_tokens") or optimizer.step_law_batch(run.tokens)
        rivals = [
            rival.batch_tokens for rival in opinions(run, value) if rival.name not in _FIXED_BATCH
        ]
        return _interval(value, rivals, *self._doubts(run))

    def _raw_lr(self, run: RunSize, batch_tokens: float) -> float:
        values = self._rate_law(run).predict(run)
        own_batch = values.get("batch_tokens") or optimizer.step_law_batch(run.tokens)
        return _moved(values["lr"], own_batch, batch_tokens, run.tokens)

    def lr(self, run: RunSize, batch_tokens: int) -> Estimate:
        raw = self._raw_lr(run, batch_tokens)
        value = raw if self.name else min(raw, optimizer.STEP_LAW_HIGHEST_BEST_LR)
        rivals = [o.lr_at_plan_batch for o in opinions(run, batch_tokens) if o.lr_at_plan_batch]
        return _interval(value / (2 if self._halves_rate(run) else 1), rivals, *self._doubts(run))

    def weight_decay(self, run: RunSize, batch_tokens: int, lr: float) -> Estimate:
        by_timescale = timescale_decay(run, lr, batch_tokens)
        reach = _EXPONENT_DOUBT * _log_reach(get_law("power-lines"), run)
        value = self._values(run).get("weight_decay", by_timescale)
        return _interval(
            value, [by_timescale, 0.1], _BETWEEN_LABS, reach
        )  # 0.1: nearly every lab's

    def loss(self, run: RunSize) -> Estimate:
        law = loss_law(run)
        rivals = [all_laws()[name].predict(run)["loss"] for name in _LOSS_RIVALS]
        reach = _LOSS_EXPONENT_DOUBT * _log_reach(law, run)
        return _interval(self.loss_value(run), rivals, _LOSS_BETWEEN_LABS, reach)

    def loss_value(self, run: RunSize) -> float:
        return loss_law(run).predict(run)["loss"]

    def final_lr_share(self, lr: float) -> float:
        """Where a cosine ends in the law's own runs."""
        if self.law.name == DEFAULT_LAW:
            return float(f"{min(0.1, optimizer.STEP_LAW_FINAL_LR / lr):.4g}")
        return 0.1

    def sources(self, run: RunSize) -> dict[str, str]:
        values, rate, loss = self._values(run), self._rate_law(run), loss_law(run)
        batch = self.law if "batch_tokens" in values else get_law(DEFAULT_LAW)
        decay = self.law if "weight_decay" in values else get_law("power-lines")
        halved = ", halved for a schedule that holds its peak (haegele)" * self._halves_rate(run)
        return {
            "lr": f"{rate.name} ({rate.source}): AdamW's peak rate without muP, moved to the "
            f"plan's batch by the square-root rule{halved}",
            "batch_tokens": f"{batch.name}: tokens per optimizer step, over all GPUs",
            "weight_decay": f"{decay.name} ({decay.source}): at this rate and batch, up to 1; "
            "weights shrink by rate x decay per step",
            "loss": f"{loss.name} ({loss.source}): nats per token on that paper's data",
        }

    def rate_caveats(self, run: RunSize, batch_tokens: int) -> list[str]:
        found = []
        if self.law.evidence == "unverified":
            found.append(
                f"{self.law.name} is unverified: no data supports it. {self.law.conventions}"
            )
        law = self._rate_law(run)
        if _log_reach(law, run) > 0.1:
            found.append(
                f"This run lies beyond the data of {law.name} ({law.fitted_range}): "
                f"{law.describe_reach(run)}. The extrapolation widens the intervals."
            )
        if (raw := self._raw_lr(run, batch_tokens)) > optimizer.STEP_LAW_HIGHEST_BEST_LR:
            action = "It may diverge" if self.name else "The plan goes no higher than that"
            found.append(
                f"The law gives a rate of {raw:.3g}, and no cell of Step Law's grid did best above "
                f"{optimizer.STEP_LAW_HIGHEST_BEST_LR:g}. {action}."
            )
        return [*found, _disagreement(run, batch_tokens)]

    def caveats(self, run: RunSize, batch_tokens: int) -> list[str]:
        law = loss_law(run)
        return [
            *self.rate_caveats(run, batch_tokens),
            f"The loss is that of another laboratory's data and tokenizer ({law.name}; this run "
            f"against its data: {law.describe_reach(run)}). It ranks plans, and yours will differ.",
        ]


def _disagreement(run: RunSize, batch_tokens: int) -> str:
    views = opinions(run, batch_tokens)
    rates = [view.lr_at_plan_batch for view in views if view.lr_at_plan_batch]
    batches = [view.batch_tokens for view in views if view.name not in _FIXED_BATCH]
    return (
        f"The published laws disagree by {max(rates) / min(rates):.1f}x on the rate and "
        f"{max(batches) / min(batches):.1f}x on the batch, and none has seen your model or data. "
        "The intervals are built from that spread and the reach, not from runs of yours."
    )
