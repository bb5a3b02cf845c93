"""A fit of loss curves put to its questions: another run's curve, and how to decay."""

from dataclasses import dataclass
from typing import Any

from rungwise.core.display import Part, Shown, listed
from rungwise.core.named_schedules import ScheduleChoice
from rungwise.decide.curve import CurveFit, PredictedCurve
from rungwise.decide.curve_files import Curve, planned_curve
from rungwise.decide.decay import DecayAdvice, DecayNow, decay_now, recommend_decay
from rungwise.decide.summary import curve_summary


@dataclass(frozen=True)
class CurveAnswer(Shown):
    fit: CurveFit
    predicted: PredictedCurve
    decay: DecayAdvice | None
    decay_now: DecayNow | None

    @property
    def caveats(self) -> list[str]:
        return [*self.fit.caveats, *self.predicted.caveats]

    def parts(self) -> list[Part]:
        said = curve_summary(self.fit, self.predicted, self.decay, self.decay_now)
        return [*said, *listed("Caveats", self.caveats)]

    def summary(self) -> dict[str, Any]:
        """Ready for JSON."""
        fit = self.fit
        return {
            **self.predicted.model_dump(),
            "law": {
                "name": fit.law,
                "coefficients": fit.coefficients,
                "mean_error": fit.mean_error,
            },
            "decay": self.decay and self.decay.model_dump(),
            "decay_now": self.decay_now and self.decay_now.model_dump(),
            "backtest": [test.model_dump() for test in fit.backtest],
            "caveats": self.caveats,
        }


def predict_curve(fit: CurveFit, run: Curve | None = None) -> CurveAnswer:
    """Without a `run`, the longest that was fitted."""
    run = run or fit.longest
    return CurveAnswer(fit, fit.predict(run), recommend_decay(fit, run), decay_now(fit))


def curve_like(
    like: Curve, *, steps: int | None = None, lr: float | None = None, **schedule: Any
) -> Curve:
    """A run to predict. The other keywords are those of `ScheduleChoice`, by default WSD."""
    fields = {"name": "wsd", "warmup_steps": like.warmup_steps, **schedule}
    steps = len(like.rates) if steps is None else steps
    built = ScheduleChoice.parse(fields, "The schedule").build(steps)
    return planned_curve(built, float(like.rates.max()) if lr is None else lr, steps)
