"""From the laws to one recipe: the settings with the lowest expected loss at a target."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown, listed
from rungwise.core.estimates import Estimate, Estimates
from rungwise.core.records import Record
from rungwise.core.runs import Floats
from rungwise.fit.cells import BATCH, DECAY, LR
from rungwise.fit.cliff import cliff_risk
from rungwise.fit.optima import OptimaLaw, log_estimate
from rungwise.fit.regressions import PUBLISHED_METHODS
from rungwise.fit.support import Support, assess
from rungwise.fit.surface import form_variance
from rungwise.fit.text import prediction_part
from rungwise.fit.valley import Valley

NEAR_OPTIMAL = 0.0025
NOTABLE_RISK = 0.1
FEWEST_STEPS = 50
_LINE = np.linspace(-2, 2, 201)  # moves in ln units
_NODES = np.array(list(product((-np.sqrt(3), 0, np.sqrt(3)), repeat=3)))  # Gauss-Hermite
_NODE_WEIGHTS = np.prod(list(product((1 / 6, 2 / 3, 1 / 6), repeat=3)), axis=1)


class Region(Record):
    """Per setting, the range within `tolerance` of the best loss, the others being retuned."""

    tolerance: float = NEAR_OPTIMAL
    lr: tuple[float, float] | None = None  # at the recommended batch
    batch_tokens: tuple[float, float] | None = None
    weight_decay: tuple[float, float] | None = None


class Prediction(Shown, Estimates):
    """`value` is the setting to use. `low` and `high` bound where the optimum lies."""

    params: float
    tokens: float
    at_batch_tokens: float | None = None  # the batch for which the rate and the decay hold
    near_optimal: Region | None = None
    expected_regret: float | None = None  # share of the loss above the best settings', if stable
    cliff_risk: float | None = None  # the chance that this rate is past the stable range
    critical_batch_tokens: Estimate | None = None  # where a run takes twice the least tokens
    caveats: tuple[str, ...] = ()

    def parts(self) -> list[Part]:
        return [prediction_part(self), *listed("Caveats", self.caveats)]


@dataclass(frozen=True)
class _Outlook:
    """What is believed about one target."""

    law: OptimaLaw
    valley: Valley
    at: Floats
    covariance: Floats  # of the target's shift from the laws

    @classmethod
    def of(cls, law: OptimaLaw, params: float, tokens: float) -> "_Outlook":
        at, valley = law.at(params, tokens), law.valley
        blocks = np.reshape(law.covariance, (3, 3, 3, 3))
        along_ridge = np.eye(3)
        along_ridge[LR, BATCH] = -law.ridge[0]
        covariance = along_ridge @ np.einsum("i,aibj,j->ab", at, blocks, at) @ along_ridge.T
        form = form_variance(at[1:]) * np.square(law.scatter)
        # Past the edge of a grid, only the assumed shape says where the optimum is.
        form += (0.35 * np.abs(law.unbracketed) + np.array(law.overshoot) / 2) ** 2
        return cls(law, valley, at, covariance + np.diag(form * law.swept + 1e-12))

    def on_ridge(self, log_batch: float) -> Floats:
        """The likeliest best settings at a given batch."""
        shift = np.zeros(3)
        shift[BATCH] = log_batch - self.valley.optimum(self.at)[BATCH]
        return self.valley.optimum(self.at, shift)

    def line(self, settings: Floats, axis: int) -> Floats:
        """Settings that move along one axis. The rate follows a moving batch."""
        moved: Floats = settings + np.outer(_LINE, np.eye(3)[axis])
        if axis == BATCH:
            offset = settings[BATCH] - self.valley.optimum(self.at)[BATCH]
            moved[:, LR] += self.valley.ridge(offset + _LINE) - self.valley.ridge(offset)
        return moved

    def regret(self, settings: Floats) -> Floats:
        shifts = _NODES @ np.linalg.cholesky(self.covariance).T
        return np.asarray(self.valley.excess(self.at, settings[:, None], shifts) @ _NODE_WEIGHTS)

    def risk(self, settings: Floats) -> Floats:
        offset = settings[:, BATCH] - self.valley.optimum(self.at)[BATCH]
        risk = cliff_risk(self.law.cliff_belief, self.at, offset, settings[:, LR])
        return risk if self.law.swept[LR] else np.zeros_like(risk)

    def safest(self, settings: Floats, axes: list[int]) -> Floats:
        # A fall costs more where the loss is more sensitive to the rate.
        fall = np.clip(4 * self.valley.curvature(self.at)[LR], 0.04, 0.25)
        for axis in axes * 2:
            line = self.line(settings, axis)
            settings = line[np.argmin(self.regret(line) + fall * self.risk(line))]
        return settings

    def near_optimal(self, settings: Floats, axis: int) -> tuple[float, float]:
        line = self.line(settings, axis)
        excess = self.valley.excess(self.at, line, np.zeros(3))
        excess[self.risk(line) > max(0.5, self.risk(settings[None])[0])] = np.inf
        inside = _LINE[excess <= excess.min() + NEAR_OPTIMAL]
        return min(inside[0], 0), max(inside[-1], 0)


def recommend(
    law: OptimaLaw, params: float, tokens: float, batch_tokens: float | None = None
) -> Prediction:
    """With `batch_tokens`, the best rate and decay at that batch."""
    outlook, support = _Outlook.of(law, params, tokens), assess(law, params, tokens)
    batch = batch_tokens or support.fallback_batch_tokens
    centre = outlook.valley.optimum(outlook.at)
    has_batch = any(cell.best_batch_tokens for cell in law.cells)
    start = outlook.on_ridge(np.log(batch)) if batch and has_batch else centre
    free = [axis for axis in (LR, BATCH, DECAY) if law.swept[axis] and (axis != BATCH or not batch)]
    chosen = start if law.method in PUBLISHED_METHODS else outlook.safest(start, free)
    estimates, region = _estimates(outlook, support, start, chosen, np.log(tokens), bool(batch))
    at_batch = (batch or round(np.exp(chosen[BATCH]))) if has_batch and estimates else None
    if at_batch and (best := estimates.get("batch_tokens")):
        low, high = min(best.low, at_batch), max(best.high, at_batch)
        estimates["batch_tokens"] = Estimate(value=at_batch, low=low, high=high)
    risk = float(outlook.risk(chosen[None])[0]) if "lr" in estimates else None
    complete = support.answers == law.swept
    return Prediction(
        params=params,
        tokens=tokens,
        **estimates,
        at_batch_tokens=at_batch,
        near_optimal=region,
        expected_regret=float(outlook.regret(chosen[None])[0]) if complete else None,
        cliff_risk=risk,
        caveats=(*support.caveats, *_warnings(law, tokens, at_batch, risk, batch_tokens)),
    )


def _estimates(
    outlook: _Outlook,
    support: Support,
    start: Floats,
    chosen: Floats,
    log_tokens: float,
    batch_is_given: bool,
) -> tuple[dict[str, Estimate], Region | None]:
    slope, covariance = outlook.law.ridge[0], outlook.covariance
    rate = np.array([1, 0 if batch_is_given else slope, 0])
    variances = [rate @ covariance @ rate, covariance[BATCH, BATCH], covariance[DECAY, DECAY]]
    centres = [start[LR], outlook.valley.optimum(outlook.at)[BATCH], start[DECAY]]
    if batch_is_given:  # the ridge's own slope is in doubt
        variances[LR] += (
            (0.1 if outlook.law.swept[BATCH] else 0.25) * (start[BATCH] - centres[BATCH])
        ) ** 2
    to_decay = np.array([0, 0, chosen[BATCH] - chosen[LR] - log_tokens])
    estimates, ranges = {}, {}
    for axis, name in enumerate(("lr", "batch_tokens", "weight_decay")):
        if support.answers[axis]:
            value, centre = chosen[axis] + to_decay[axis], centres[axis] + to_decay[axis]
            estimates[name] = log_estimate(value, centre, np.sqrt(variances[axis]))
            ranges[name] = np.exp(value + np.array(outlook.near_optimal(chosen, axis))).tolist()
    return estimates, Region(**ranges) if ranges else None


def _warnings(
    law: OptimaLaw, tokens: float, batch: float | None, risk: float | None, asked: float | None
) -> list[str]:
    warnings = []
    if risk and risk > NOTABLE_RISK:
        warnings.append(
            f"The rate is close to where runs become unstable (a chance of {risk:.0%} that it is "
            "past that point). Watch the start of the run, or lower the rate by a third."
        )
    if batch and tokens / batch < FEWEST_STEPS:
        warnings.append(
            f"A batch of {format_count(batch)} tokens leaves fewer than {FEWEST_STEPS} steps, "
            "where these laws do not hold. Check the target's tokens."
        )
    if asked and batch and not law.swept[BATCH]:
        warnings.append(
            "The runs do not compare batches, so the rate was moved to this batch by Adam's "
            "square-root rule, levelling off, and not by the data."
        )
    return warnings
