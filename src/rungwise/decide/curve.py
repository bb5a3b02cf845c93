"""Fit a law to a few loss curves of one model, and predict other schedules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.records import Record
from rungwise.core.runs import Floats
from rungwise.decide.curve_files import Curve
from rungwise.decide.curve_law import LAWS, PRIORS, History
from rungwise.decide.fitting import Problem, with_slopes
from rungwise.decide.summary import curve_summary
from rungwise.fit.loss.trust import NORMAL_QUANTILE

FEWEST_ROWS = 10
MAX_CURVES = 50
VISIBLE_DECAY = 0.2  # a fall of this share of the peak shows what a decay gains
POOR_FIT = 0.01
_POINTS = 160  # per curve; longer logs are averaged down to these
_INDEPENDENT_POINTS = 30  # per curve: the form's error is shared by neighbouring rows
_FORM_ERROR = 2e-4  # of the loss, inside the fitted curves
_USUAL_ERROR = 7e-4  # of the loss, on a run that was not fitted
_EARLY_AREA = 0.1  # the start of a run follows no power law, and counts for less
_HELD_OUT_CURVES = 4
_CHUNK = 5000


class HeldOutCurve(Record):
    name: str
    mean_error: float  # absolute, in the loss's unit
    final_error: float  # predicted less measured


class PredictedCurve(Record):
    step: list[int]
    loss: list[float]
    low: list[float]
    high: list[float]
    caveats: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class CurveFit(Shown):
    law: str
    curves: tuple[Curve, ...]  # as fitted: after the warm-up, and averaged down
    peak_lr: float
    unit_area: float
    unit_loss: float
    theta: Floats
    covariance: Floats
    mean_error: float  # on the fitted rows
    backtest: tuple[HeldOutCurve, ...] = ()
    caveats: tuple[str, ...] = ()

    @property
    def coefficients(self) -> dict[str, float]:
        named = dict(zip(PRIORS[self.law], self.theta.round(6).tolist(), strict=True))
        units = {"peak_lr": self.peak_lr, "unit_area": self.unit_area, "unit_loss": self.unit_loss}
        return named | units

    @property
    def longest(self) -> Curve:
        return max(self.curves, key=lambda one: len(one.rates))

    @property
    def has_seen_decay(self) -> bool:
        return max(map(deepest_fall, self.curves)) >= VISIBLE_DECAY

    def loss_and_slopes(self, run: Curve) -> tuple[Floats, Floats]:
        """The loss at each of the run's rows, and its slopes [coefficient, row]."""
        parts = []
        for first in range(0, len(run.steps), _CHUNK):
            steps = run.steps[first : first + _CHUNK]
            history = History.of(run.rates / self.peak_lr, steps, self.unit_area)
            parts.append(with_slopes(partial(history.loss, self.law), self.theta[None]))
        loss, slopes = (np.concatenate(part, axis=-1)[0] for part in zip(*parts, strict=True))
        return self.unit_loss * loss, self.unit_loss * slopes

    def variance(self, slopes: Floats) -> Floats:
        return np.asarray(((self.covariance @ slopes) * slopes).sum(axis=0))

    def predict(self, run: Curve) -> PredictedCurve:
        if deepest_fall(run) >= VISIBLE_DECAY and not self.has_seen_decay:
            raise InputError(
                "No fitted curve lowers its rate, so the gain of a decay is unknown. Add a branch "
                f"that decays from {self.peak_lr:.3g} to a tenth of it over "
                f"{max(len(curve.rates) for curve in self.curves) // 10:,} steps."
            )
        loss, slopes = self.loss_and_slopes(run)
        errors = [test.mean_error for test in self.backtest] or [2 * self.mean_error]
        unseen = np.hypot(_USUAL_ERROR * self.unit_loss, np.median(errors))
        margin = NORMAL_QUANTILE * np.sqrt(self.variance(slopes) + unseen**2)
        return PredictedCurve(
            step=run.steps.tolist(),
            loss=loss.tolist(),
            low=np.maximum(loss - margin, 0).tolist(),
            high=(loss + margin).tolist(),
            caveats=tuple(self._caveats_for(run)),
        )

    def _caveats_for(self, run: Curve) -> list[str]:
        caveats, peaks = [], [curve.rates.max() for curve in self.curves]
        if not min(peaks) / 1.2 <= run.rates.max() <= max(peaks) * 1.2:
            caveats.append(
                f"The peak rate, {run.rates.max():.3g}, is outside those fitted. The law does not "
                "know where training turns unstable, and the interval does not cover that. Add a "
                "curve at this rate."
            )
        if (reach := len(run.rates) / max(len(curve.rates) for curve in self.curves)) > 4:
            caveats.append(f"The run is {reach:.0f} times as long as the longest fitted curve.")
        if run.steps.min() < run.warmup_steps:
            caveats.append("The law is not fitted inside the warm-up: do not rely on those steps.")
        return caveats

    def parts(self) -> list[Part]:
        return [*curve_summary(self, None, None, None), *listed("Caveats", self.caveats)]


def fit_curves(curves: Sequence[Curve], *, law: str = "default") -> CurveFit:
    """Fit curves of one model, batch and data set, and test the law on curves left out."""
    if law not in LAWS:
        raise InputError(f"{law!r} is not a curve law. Choose from: {', '.join(LAWS)}.")
    if not 1 <= len(curves) <= MAX_CURVES:
        raise InputError(f"Give 1 to {MAX_CURVES} curves, not {len(curves)}.")
    usable = tuple(map(_usable, curves))
    fit, tests, caveats = _fit(usable, law), [], []
    for held in usable[-_HELD_OUT_CURVES:]:
        kept = tuple(curve for curve in usable if curve is not held)
        if kept and (max(map(deepest_fall, kept)) >= VISIBLE_DECAY or not deepest_fall(held)):
            tests.append(_test(_fit(kept, law), held))
    if not tests:
        caveats.append(
            "No curve can be held out, so the intervals rest on the usual error of the law. "
            "Add a curve under another schedule."
        )
    noise = max(_noise(curve.loss) for curve in usable)
    if fit.mean_error > max(POOR_FIT * fit.unit_loss, 1.5 * noise):
        caveats.append(
            f"The curves lie {fit.mean_error:.3g} from the law on average. Check that they share "
            "a model, a batch and a data set, and that none has a spike."
        )
    return replace(fit, backtest=tuple(tests), caveats=tuple(caveats))


def deepest_fall(curve: Curve) -> float:
    """The largest fall of the rate, as a share of the peak."""
    rates = curve.rates[: curve.steps.max() + 1]
    return float((np.maximum.accumulate(rates) - rates).max() / curve.rates.max())


def _usable(curve: Curve) -> Curve:
    rows = np.flatnonzero(np.isfinite(curve.loss) & (curve.steps >= max(curve.warmup_steps, 1)))
    if len(rows) < FEWEST_ROWS:
        raise InputError(
            f"{curve.name} has {len(rows)} losses after the warm-up, and a fit needs "
            f"{FEWEST_ROWS}. Log the loss more often, or train for longer."
        )
    rows = rows[np.argsort(curve.steps[rows], kind="stable")]
    steps, loss = curve.steps[rows], curve.loss[rows]
    tenth = max(len(rows) // 10, 1)
    if np.median(loss[-tenth:]) > 1.05 * np.median(loss[:tenth]):
        raise InputError(f"The loss of {curve.name} rises: it diverged. Leave it out.")
    if len(rows) >= 2 * _POINTS:
        parts = np.array_split(np.arange(len(rows)), _POINTS)
        steps = np.array([round(steps[part].mean()) for part in parts])
        loss = np.array([loss[part].mean() for part in parts])
    return replace(curve, steps=steps, loss=loss)


def _fit(curves: tuple[Curve, ...], law: str) -> CurveFit:
    peak = max(float(curve.rates.max()) for curve in curves)
    unit_area = max(float(curve.rates.sum()) for curve in curves) / peak
    unit_loss = min(float(np.median(curve.loss[-5:])) for curve in curves)
    histories = [History.of(curve.rates / peak, curve.steps, unit_area) for curve in curves]
    observed = np.concatenate([curve.loss for curve in curves]) / unit_loss
    area = np.concatenate([history.area for history in histories])
    noise = np.concatenate([np.full(len(c.loss), _noise(c.loss) / unit_loss) for c in curves])
    shared = np.concatenate([np.full(len(c.loss), len(c.loss)) for c in curves])
    leverage = np.maximum(shared / _INDEPENDENT_POINTS, 1) * (1 + (_EARLY_AREA / area) ** 2)

    def problem(form_error: float) -> Problem:
        return Problem(
            lambda theta: np.hstack([history.loss(law, theta) for history in histories]),
            observed,
            np.sqrt(noise**2 + leverage * form_error**2),
            np.array(list(PRIORS[law].values())),
        )

    first = problem(_FORM_ERROR)
    theta = first.fit(first.prior[:, 0])
    excess = (1.48 * np.median(np.abs(first.residuals(theta)))) ** 2 - np.median(noise) ** 2
    final = problem(float(np.sqrt(max(excess, _FORM_ERROR**2))))
    theta = final.fit(theta)
    return CurveFit(
        law=law,
        curves=curves,
        peak_lr=peak,
        unit_area=unit_area,
        unit_loss=unit_loss,
        theta=theta,
        covariance=final.covariance(theta),
        mean_error=unit_loss * float(np.abs(final.residuals(theta)).mean()),
    )


def _noise(loss: Floats) -> float:
    """From second differences, which a smooth trend hardly moves."""
    return float(1.48 * np.median(np.abs(np.diff(loss, 2))) / np.sqrt(6))


def _test(fit: CurveFit, held: Curve) -> HeldOutCurve:
    errors = fit.loss_and_slopes(held)[0] - held.loss
    return HeldOutCurve(name=held.name, mean_error=np.abs(errors).mean(), final_error=errors[-1])
