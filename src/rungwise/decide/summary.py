"""Each answer as sentences and tables of text, for terminal, notebook and report alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rungwise.core.counts import format_count
from rungwise.core.display import Part
from rungwise.core.estimates import Estimate
from rungwise.fit.loss.design import describe_run

if TYPE_CHECKING:
    from rungwise.decide.comparison import Comparison, Level, Variant
    from rungwise.decide.curve import CurveFit, PredictedCurve
    from rungwise.decide.decay import DecayAdvice, DecayNow
    from rungwise.decide.downstream import Forecast
    from rungwise.decide.sparsity import SparsityAdvice

Show = Callable[[float], str]
_TIMES: Show = "{:#.3g}".format
_LOSS: Show = "{:.4f}".format
_SHARE: Show = "{:.1%}".format
_ROWS_SHOWN = 10


def comparison_summary(found: Comparison) -> list[Part]:
    outcome = f"{found.winner} wins" if found.winner else "No variant is a clear winner"
    others = found.variants[1:]
    rows = [
        (
            one.name,
            one.verdict + ", under-tuned" * bool(one.under_tuned),
            _range(one.multiplier, _TIMES),
            _range(one.tokens_multiplier, _TIMES),
        )
        for one in others
    ]
    trends = [
        (
            one.name,
            one.trend,
            _range(one.per_tenfold_compute, _TIMES),
            _range(one.per_doubled_tokens_per_param, _TIMES),
        )
        for one in others
    ]
    tests = [
        (one.name, format_count(t.params), _range(t.predicted, _TIMES), _range(t.measured, _TIMES))
        for one in others
        if (t := one.backtest)
    ]
    parts = [
        Part(
            f"{outcome} at {describe_run(found.params, found.tokens)}. To match a variant, "
            f"{found.baseline} needs this many times the variant's compute (90% intervals):",
            ("variant", "verdict", "by size and tokens", "by tokens alone"),
            rows,
        ),
        Part(
            "The factor by which each multiplier changes:",
            ("variant", "with compute", "per 10x compute", "per 2x tokens per parameter"),
            trends,
        ),
        _levels(others, "size", lambda one: one.by_size),
        _levels(others, "tokens per parameter", lambda one: one.by_tokens_per_param),
        Part("The largest size, held out:", ("variant", "size", "predicted", "measured"), tests),
    ]
    return [part for part in parts if part.rows]


def curve_summary(
    fit: CurveFit,
    predicted: PredictedCurve | None,
    advice: DecayAdvice | None,
    now: DecayNow | None,
) -> list[Part]:
    parts = [Part(f"The {fit.law} law fits the curves with a mean error of {fit.mean_error:.4f}.")]
    if predicted:
        last = len(predicted.step) - 1
        shown = sorted({round(last * n / (_ROWS_SHOWN - 1)) for n in range(_ROWS_SHOWN)})
        rows = [
            (f"{p.step[n]:,}", f"{p.loss[n]:.4f} ({p.low[n]:.4f} to {p.high[n]:.4f})")
            for p in [predicted]
            for n in shown
        ]
        parts.append(Part("The predicted curve:", ("step", "loss (90% interval)"), rows))
    header = ("decay steps", "shape", "final loss (90% interval)")
    if advice:
        best = advice.recommended
        text = (
            f"For {advice.steps:,} steps, decay over the last {best.steps:,} "
            f"({best.steps / advice.steps:.0%}), {best.shape}, from {advice.peak_lr:.3g} to "
            f"{advice.final_lr:.3g}. It is the shortest within 0.05% of the best:"
        )
        ranked = sorted(advice.options, key=lambda one: (one.steps, -one.final_loss.value))
        each = {one.steps: one for one in ranked}.values()  # the best shape of each length
        parts.append(
            Part(text, header, [(f"{o.steps:,}", o.shape, _range(o.final_loss)) for o in each])
        )
    if now:
        text = f"If {now.name} decayed now, from step {now.step:,} to a rate of {now.final_lr:.3g}:"
        rows_now = [(f"{o.steps:,}", o.shape, _range(o.final_loss)) for o in now.options]
        parts.append(Part(text, header, rows_now))
    if tests := [(t.name, _LOSS(t.mean_error), f"{t.final_error:+.4f}") for t in fit.backtest]:
        parts.append(Part("Each curve, held out:", ("curve", "mean error", "at its end"), tests))
    return parts


def sparsity_summary(advice: SparsityAdvice) -> list[Part]:
    memory = f" and {format_count(advice.max_params)} parameters" if advice.max_params else ""
    best = [
        ("experts per active one", _range(advice.sparsity, "{:.3g}".format)),
        ("active parameters", _range(advice.active_params, format_count)),
        ("total parameters", _range(advice.total_params, format_count)),
        ("tokens per active parameter", _range(advice.tokens_per_active_param, format_count)),
        ("loss", _range(advice.loss)),
    ]
    options = [
        (
            f"{one.sparsity:.3g}",
            *map(format_count, (one.active_params, one.total_params, one.tokens)),
            _range(one.loss),
        )
        for one in advice.options
    ]
    fading = "Returns do not fade within the sparsities tried."
    if advice.fades_at:
        fading = (
            f"Returns fade past {advice.fades_at:.3g} experts per active one: at this size and "
            "length, a doubling then gains less than half of what the best doubling does."
        )
    parts = [
        Part(
            f"The best model within {format_count(advice.flops)} FLOPs (6 x active x tokens)"
            f"{memory}:",
            ("", "value (90% interval)"),
            best,
        ),
        Part(
            "The best at each sparsity:", ("sparsity", "active", "total", "tokens", "loss"), options
        ),
        Part(fading),
    ]
    if errors := [abs(run.error) for run in advice.backtest]:
        mean = sum(errors) / len(errors)
        text = f"The largest size, held out: {mean:.2%} off on average, {max(errors):.2%} at worst."
        parts.append(Part(text))
    return parts


def downstream_summary(forecast: Forecast) -> list[Part]:
    rows = [
        (
            task.task,
            "fitted" if task.chance is None else _SHARE(task.chance),
            _range(task.accuracy, _SHARE),
            task.metric,
            _range(task.task_loss, "{:.3f}".format),
        )
        for task in forecast.tasks
    ]
    tests = [
        (task.task, format_count(test.params), _SHARE(test.predicted), _SHARE(test.measured))
        for task in forecast.tasks
        if (test := task.backtest)
    ]
    parts = [
        Part(
            f"For {describe_run(forecast.params, forecast.tokens)} (90% intervals):",
            ("task", "chance", "accuracy", "metric", "its value"),
            rows,
        ),
        Part("The largest size, held out:", ("task", "size", "predicted", "measured"), tests),
    ]
    return [part for part in parts if part.rows]


def _levels(
    variants: Sequence[Variant], axis: str, pick: Callable[[Variant], Sequence[Level]]
) -> Part:
    rows = [
        (
            one.name,
            format_count(level.at) if level.at >= 100 else f"{level.at:.3g}",
            _range(level.multiplier, _TIMES),
            _range(level.tokens_multiplier, _TIMES),
        )
        for one in variants
        for level in pick(one)
    ]
    header = ("variant", axis, "by size and tokens", "by tokens alone")
    return Part(
        f"The multipliers at each {axis.replace('tokens', 'number of tokens')}:", header, rows
    )


def _range(estimate: Estimate | None, show: Show = _LOSS) -> str:
    if estimate is None:
        return "unknown"
    return f"{show(estimate.value)} ({show(estimate.low)} to {show(estimate.high)})"
