"""From a finished ladder to its table of runs, its plan and its report."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate, Estimates
from rungwise.core.files import write_whole
from rungwise.core.plan import Plan
from rungwise.core.recipe import OPTIMIZER_NAMES
from rungwise.core.runs import RunTable
from rungwise.core.shape import Dimensions, OwnShape, Scale
from rungwise.core.trial import Outcome, Trial
from rungwise.decide.downstream import Forecast, forecast_accuracy
from rungwise.fit.result import Fit, fit_runs
from rungwise.report.decide.sections import downstream_section
from rungwise.report.page import Section
from rungwise.report.runs import loss_and_compute, sweep_scene, write_sweep_report
from rungwise.report.training import TARGET, Curve, NoiseScale, Spend
from rungwise.sweep.ladder import MIN_STEPS, Ladder
from rungwise.sweep.result import SweepResult, Verified, best_split, measured_scores
from rungwise.sweep.search import Search
from rungwise.sweep.store import Store
from rungwise.sweep.trunks import Finished, Trunk, run_rows, table_of


def write_plan(store: Store, search: Search) -> tuple[Plan, Fit]:
    """A stored prediction stands: it is never made again once the target may have been seen."""
    fit_path = store.directory / "fit.json"
    if store.plan_path.exists():
        return Plan.load(store.plan_path), Fit.load(fit_path)
    rows = run_rows(search.history)
    write_runs(store.runs_path, rows)
    fit = fit_runs(table_of(rows), prior=search.lattice.ladder.prior)
    fit.save(fit_path)
    plan = _plan(fit, search)
    plan.save(store.plan_path)
    return plan, fit


def write_runs(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    text = io.StringIO()
    columns = dict.fromkeys(column for row in rows for column in row)
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_whole(path, text.getvalue().encode())


def write_result(
    store: Store, search: Search, plan: Plan, fit: Fit, target: Trial, chance: Mapping[str, float]
) -> SweepResult:
    widths = search.lattice.ladder.widths
    by_width = {w: [done for done in search.history if done.trunk.width == w] for w in widths}
    spend = [_spend(f"width {w}", by_width[w], search.reason_to_stop(w)) for w in widths]
    shown = {
        f"width {width}": max(best, key=lambda done: done.trunk.trials[-1].recipe.steps)
        for width in widths
        if (best := [done for done in by_width[width] if done.trunk.point == search.best(width)])
    }
    verified = None
    if store.is_finished(target):
        done = store.finished(Trunk(trials=(target,)))
        spend.append(_spend(TARGET, [done], "trained after the prediction was stored"))
        shown[TARGET] = done
        verified = _verified(plan, done.outcomes[0])
    rows, report = run_rows(search.history), store.directory / "report.html"
    table, sections = table_of(rows), []
    params, tokens = target.shape.params_non_embedding, target.recipe.tokens
    split = forecast = None
    if search.lattice.ladder.study.ladder.layout == "isoflop":
        split = fit.loss.compute_optimal(6 * params * tokens) if fit.loss else None
        drawn = loss_and_compute(sweep_scene(fit, table, plan), by_tokens=False)
        sections.append(replace(drawn, blocks=[*best_split(split), *drawn.blocks]))
    if any(name.startswith("acc_") for name in table.extra):
        try:
            forecast = _forecast(table, search.lattice.ladder, chance)
            drawn = downstream_section(forecast)
        except InputError as refusal:
            drawn = Section("Downstream", [str(refusal)])
        sections.append(replace(drawn, blocks=[*measured_scores(verified), *drawn.blocks]))
    write_sweep_report(
        report,
        fit,
        table,
        plan,
        spend=spend,
        curves=[curve for label, done in shown.items() for curve in _curves(label, done)],
        noise_scales=[
            NoiseScale(label, done.trunk.trials[-1].recipe.tokens, scale)
            for label, done in shown.items()
            if (scale := done.outcomes[-1].noise_scale_tokens)
        ],
        verified=verified.loss if verified else None,
        decisions=sections,
    )
    return SweepResult(
        plan=plan,
        verified=verified,
        runs=len(rows),
        ladder_flops=sum(finished.flops for finished in search.history),
        seed_noise=search.seed_noise(),
        compute_optimal=split,
        downstream=forecast,
        report=report,
    )


def _forecast(table: RunTable, ladder: Ladder, chance: Mapping[str, float]) -> Forecast:
    target = ladder.target_shape
    if ladder.shapes[0].depth != target.depth:
        raise InputError("Shallower rungs cannot predict the target's scores. Sweep at its depth.")
    tokens = ladder.study.target.tokens
    return forecast_accuracy(table, target.params_non_embedding, tokens, chance=chance)


def _plan(fit: Fit, search: Search) -> Plan:
    """What the fit cannot support is copied from the widest rung's best run, with no interval."""
    ladder, copied = search.lattice.ladder, search.best_recipe()
    shape, seq_len = ladder.target_shape, ladder.study.model.seq_len
    size, tokens = shape.params_non_embedding, ladder.study.target.tokens
    batch = fit.predict(size, tokens).batch_tokens
    sequences = round((batch.value if batch else copied.batch_tokens) / seq_len)
    batch_tokens = seq_len * max(1, min(sequences, tokens // seq_len // MIN_STEPS))
    fitted = fit.predict(size, tokens, batch_tokens=batch_tokens)
    lr = fitted.lr.value if fitted.lr else copied.lr
    same_timescale = (
        copied.weight_decay * copied.lr * copied.steps / (lr * (tokens // batch_tokens))
    )
    settings = ladder.recipe(
        lr=lr,
        batch_tokens=batch_tokens,
        weight_decay=fitted.weight_decay.value if fitted.weight_decay else same_timescale,
        tokens=tokens,
        warmup_of=tokens,
    )
    if batch:
        low, high = min(batch.low, batch_tokens), max(batch.high, batch_tokens)
        batch = Estimate(value=batch_tokens, low=low, high=high)
    is_deeper = shape.depth != ladder.shapes[0].depth
    recipe = Estimates(
        lr=fitted.lr,
        batch_tokens=batch,
        weight_decay=fitted.weight_decay,
        loss=None if is_deeper else fitted.loss,
    )
    return Plan(
        target=Scale.of(shape, tokens=settings.tokens, seq_len=seq_len),
        dimensions=Dimensions(width=shape.width, depth=shape.depth, head_size=shape.head_size),
        recipe=recipe,
        settings=settings,
        sources=_sources(ladder),
        caveats=tuple(dict.fromkeys([*fitted.caveats, *_caveats(search, recipe)])),
    )


def _sources(ladder: Ladder) -> dict[str, str]:
    training, rule = ladder.study.training, ladder.parametrization
    origin = f"fitted to the ladder at widths {', '.join(map(str, ladder.widths))}"
    rate, decay = "peak rate", "weights shrink by rate x decay per step"
    if rule.base_width:
        any_recipe = ladder.recipe(lr=1, batch_tokens=1, weight_decay=1, tokens=100, warmup_of=0)
        hidden = any_recipe.scaling(ladder.target_shape).groups["hidden"]
        rate += f" at muP base width {rule.base_width}; hidden matrices take x{hidden.lr:.3g}"
        decay += f"; hidden matrices take x{hidden.weight_decay:.3g}, norm gains none"
    return {
        "lr": f"{OPTIMIZER_NAMES[training.optimizer]} {rate}; {origin}",
        "batch_tokens": f"tokens per optimizer step, in whole sequences; {origin}",
        "weight_decay": f"{decay}; {origin}",
        "loss": f"validation loss in nats per token, for this data and tokenizer; {origin}",
    }


def _caveats(search: Search, recipe: Estimates) -> list[str]:
    ladder = search.lattice.ladder
    caveats = [
        f"Width {width} stopped early: {search.reason_to_stop(width)}."
        for width in ladder.widths
        if not search.is_settled(width)
    ]
    caveats += [
        f"The ladder supports no estimate of {name}: the settings copy the widest rung's best run."
        for name, estimate in recipe
        if estimate is None and name != "loss"
    ]
    if (depth := ladder.shapes[0].depth) != ladder.target_shape.depth:
        caveats.append(
            f"The rungs have depth {depth}. CompleteP carries their settings to the target's "
            "depth, which the intervals do not cover, and they cannot predict its loss. Sweep "
            "at the target's depth for both."
        )
    if isinstance(ladder.target_shape, OwnShape) and ladder.parametrization.base_width:
        caveats.append(
            "The recipe is for the model's own initialization at the base width: apply it with "
            "rungwise.parametrize(model, base=the narrowest rung's model)."
        )
    if noise := search.seed_noise():
        caveats.append(
            f"Another seed moves the loss by about {noise:.2%} (one standard deviation, at width "
            f"{ladder.widths[0]}). Smaller differences between recipes mean little."
        )
    if (epochs := ladder.study.data.max_epochs) > 1:
        caveats.append(
            f"The data may repeat up to {epochs:g} times. A target that repeats it more often "
            "than the rungs did will end above the predicted loss."
        )
    caveats.append(
        "Depth, context length, warm-up share, schedule and betas were held fixed, not tuned: the "
        "recipe is for these values."
    )
    outcomes = [outcome for finished in search.history for outcome in finished.outcomes]
    if rescued := sum(outcome.status == "rescued" for outcome in outcomes):
        caveats.append(
            f"The guard had to step in during {rescued} of the {len(outcomes)} runs. Their "
            "settings count as unstable."
        )
    return caveats + [caveat for outcome in outcomes for caveat in outcome.caveats]


def _verified(plan: Plan, outcome: Outcome) -> Verified:
    predicted, loss = plan.recipe.loss, outcome.loss
    within = predicted is not None and loss is not None and predicted.low <= loss <= predicted.high
    return Verified(status=outcome.status, loss=loss, within_interval=within, scores=outcome.scores)


def _spend(label: str, history: list[Finished], note: str) -> Spend:
    runs = [run for finished in history for run in finished.runs]
    return Spend(
        label=label,
        trials=len(runs),
        diverged=sum(outcome.stable_loss is None for _, outcome in runs),
        flops=sum(finished.flops for finished in history),
        flops_from_scratch=sum(trial.flops for trial, _ in runs),
        seconds=sum(finished.seconds for finished in history),
        note=note,
    )


def _curves(label: str, finished: Finished) -> list[Curve]:
    """The longest run whole, and each shorter one from its fork."""
    curves = []
    for trial, outcome in finished.runs:
        is_longest = trial is finished.trunk.trials[-1]
        start = 0 if is_longest else trial.recipe.tokens_before(trial.fork_step)
        if points := [point for point in outcome.curve if point[0] >= start]:
            curves.append(Curve(label, *zip(*points, strict=True)))
    return curves
