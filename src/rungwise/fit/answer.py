"""A fit put to its questions: the targets, and a budget to split."""

from dataclasses import dataclass
from typing import Any

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.runs import RunTable
from rungwise.fit.loss import Allocation
from rungwise.fit.result import Fit, Prediction
from rungwise.fit.text import law_parts, prediction_part, split_part

CAUSES_LISTED = 4


@dataclass(frozen=True)
class Answer(Shown):
    fit: Fit
    predictions: tuple[Prediction, ...]  # the targets in order, then the compute-optimal run
    compute_optimal: Allocation | None
    caveats: tuple[str, ...]  # of the fit and of every prediction

    def summary(self) -> dict[str, Any]:
        """Ready for JSON. The saved fit holds the rest."""
        optima, loss = self.fit.optima, self.fit.loss
        powers = optima.power_laws() if optima else {}
        return {
            "predictions": [_fields(prediction) for prediction in self.predictions],
            "compute_optimal": _fields(self.compute_optimal),
            "laws": {
                **{name: _fields(powers.get(name)) for name in ("lr", "batch_tokens", "timescale")},
                "loss": _fields(loss, "law", "coefficients", "noise"),
                "critical_batch": _fields(self.fit.critical_batch),
            },
            "optima": _fields(optima, "method", "prior", "weights", "noise", "unstable_runs"),
            "backtests": {
                "optima": [_fields(test) for test in optima.backtests] if optima else [],
                "loss": [_fields(test) for test in loss.backtest] if loss else [],
            },
            **self.fit.model_dump(
                include={"data_digest", "params_convention", "optimizer", "fitted_range"}
            ),
            "caveats": list(self.caveats),
        }

    def parts(self) -> list[Part]:
        counted = self.fit.params_convention
        return [
            *([split_part(self.compute_optimal)] if self.compute_optimal else []),
            *(prediction_part(prediction, counted) for prediction in self.predictions),
            *law_parts(self.fit),
            *listed("Caveats", self.caveats),
        ]


def answer(
    fit: Fit,
    targets: RunTable | None = None,
    *,
    flops: float | None = None,
    batch_tokens: float | None = None,
    unique_tokens: float | None = None,
) -> Answer:
    """Refuses if something was asked and nothing at all can be said."""
    if unique_tokens is not None and (flops is not None or not targets):
        raise InputError(
            "--unique-tokens needs a target: --params and --tokens, or --targets. "
            "The split of --flops assumes fresh data, so ask for it separately."
        )
    scales = list(zip(targets.params, targets.tokens, strict=True)) if targets else []
    caveats, allocation = [], None
    if flops is not None:
        if allocation := fit.loss.compute_optimal(flops) if fit.loss else None:
            scales.append((allocation.params.value, allocation.tokens.value))
        else:
            caveats.append(f"These runs cannot tell the best split of {format_count(flops)} FLOPs.")
    predictions = tuple(
        fit.predict(*scale, batch_tokens=batch_tokens, unique_tokens=unique_tokens)
        for scale in scales
    )
    caveats += [caveat for prediction in predictions for caveat in prediction.caveats]
    said = any(isinstance(field, Estimate) for run in predictions for _, field in run)
    distinct = tuple(dict.fromkeys([*caveats, *fit.caveats]))
    if (targets or flops) and not said:
        raise InputError(" ".join(distinct[:CAUSES_LISTED]))
    return Answer(fit, predictions, allocation, distinct)


def _fields(record: Record | None, *names: str) -> dict[str, Any] | None:
    return record.model_dump(mode="json", include=set(names) or None) if record else None
