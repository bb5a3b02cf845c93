"""The reports of `rungwise fit` and `rungwise sweep`. What the runs cannot support is left out."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from rungwise.core.counts import format_count
from rungwise.core.plan import Plan
from rungwise.core.runs import RunTable
from rungwise.fit.cells import AXES
from rungwise.fit.result import Fit, Prediction
from rungwise.report import findings, landscape, trends
from rungwise.report.curves import curves_figure
from rungwise.report.page import Block, Bullets, Figures, Highlight, Highlights, Section, write_page
from rungwise.report.scene import MOST_SIZES, PARAMS_WORDS, QUANTITIES, Scene, Target, spread
from rungwise.report.training import TARGET, Curve, Spend

MOST_CAVEATS = 40


def write_fit_report(
    path: str | Path, fit: Fit, table: RunTable, predictions: Sequence[Prediction]
) -> None:
    """The figures lead to the largest target that has an answer."""
    answered = [p for p in predictions if any(getattr(p, name) for name in QUANTITIES)]
    largest = max(answered, key=lambda p: p.params * p.tokens, default=None)
    scene = Scene(fit, table, largest and Target(largest.params, largest.tokens, largest))
    title, recipe = f"Scaling laws from {len(table):,} runs", list[Block]()
    if largest:
        title = f"Recipe for {findings.describe_scale(fit, largest.params, largest.tokens)}"
        recipe += [
            Highlights(findings.recipe_cards(largest)),
            findings.recipe_table(largest, findings.fitted_sources(fit), largest),
        ]
    if len(predictions) > bool(largest):
        recipe.append(findings.targets_table(fit, predictions))
    caveats = [caveat for prediction in predictions for caveat in prediction.caveats]
    sections = [
        Section("Recipe", recipe),
        *_evidence(scene),
        _compute_optimal(scene),
        Section("Tested on held-out runs", findings.backtests(fit)),
        _caveats([*fit.caveats, *caveats]),
    ]
    write_page(path, title, _describe_runs(scene), sections)


def write_sweep_report(
    path: str | Path,
    fit: Fit,
    table: RunTable,
    plan: Plan,
    *,
    spend: Sequence[Spend],
    curves: Sequence[Curve],
    verified: float | None,
) -> None:
    """`verified` is the target's measured loss; a diverged target shows in `spend`."""
    scene, target = sweep_scene(fit, table, plan, verified), plan.target
    params = _params_of(plan, fit)
    cards = findings.recipe_cards(plan.recipe)
    if verified is not None:
        cards.append(findings.verdict(plan.recipe.loss, verified))
    elif any(part.label == TARGET and part.diverged for part in spend):
        cards.append(Highlight("Measured loss", "Diverged", "do not use this recipe", "bad"))
    prediction = fit.predict(params, target.tokens, batch_tokens=plan.settings.batch_tokens)
    recipe: list[Block] = [
        Highlights(cards),
        findings.recipe_table(plan.recipe, plan.sources, prediction),
        findings.settings_table(plan),
    ]
    drawn = [curve for curve in curves if len(curve.tokens)]
    caption = (
        "The best run of each rung. Shorter runs leave the shared trunk where their decay starts. "
        "The opening steps are not shown."
    )
    sections = [
        Section("Recipe", recipe),
        *_evidence(scene),
        Section("Tested on held-out runs", findings.backtests(fit)),
        Section("Training curves", _figures([curves_figure(drawn)] if drawn else [], caption)),
        Section("Compute spent", findings.compute_spent(spend, plan)),
        _caveats([*plan.caveats, *fit.caveats]),
    ]
    size = f"width {target.shape.width:,}" if target.shape else f"{format_count(params)} parameters"
    title = f"Recipe for {size} on {format_count(target.tokens)} tokens"
    goal = f"The target has {findings.describe_scale(fit, params, target.tokens)}."
    write_page(path, title, f"{goal} {_describe_runs(scene)}", sections)


def sweep_scene(fit: Fit, table: RunTable, plan: Plan, verified: float | None = None) -> Scene:
    """What a figure of a sweep takes, as in `overview_figure(scene).savefig("ladder.png")`."""
    labels = {"loss": "validation loss (nats per token)"}
    if plan.settings.parametrization.kind != "standard":
        labels |= {"lr": "base learning rate", "weight_decay": "base weight decay"}
    target = Target(_params_of(plan, fit), plan.target.tokens, plan.recipe, verified)
    return Scene(fit, table, target, labels)


def _params_of(plan: Plan, fit: Fit) -> float:
    return float(getattr(plan.target, fit.params_convention))


def _describe_runs(scene: Scene) -> str:
    def extent(low: float, high: float) -> str:
        return " to ".join(dict.fromkeys(map(format_count, (low, high))))

    fit, diverged = scene.fit, int((~scene.cells.finished).sum())
    return (
        f"Fitted to {fit.runs:,} runs with {extent(*fit.fitted_range.params)} "
        f"{PARAMS_WORDS[fit.params_convention]} (N) and {extent(*fit.fitted_range.tokens)} tokens "
        f"(D), of which {diverged or 'none':{',' if diverged else ''}} diverged. A cell is one size "
        "at one length."
    )


def _evidence(scene: Scene) -> list[Section]:
    rungs = landscape.cells_varying(scene, "lr")
    swept = [name for name in AXES if landscape.cells_varying(scene, name)]
    profiles = _figures(
        [landscape.rung_figure(scene, cells) for cells in rungs],
        "One line per length in tokens, through the best run at each rate. Rings mark the lowest "
        "loss, faint dots other settings or seeds, and crosses the rates at which a run diverged."
        + _thinning_note(scene),
    )
    profiles += _figures(
        [landscape.transfer_figure(scene, name) for name in swept],
        "Each size at its longest length. Weight decay is compared at one rate and batch."
        + " The shaded band is the 90% interval of the target's optimum." * bool(scene.target),
    )
    maps = _figures(
        [landscape.map_figure(scene, cell) for cell in _mapped_cells(scene)],
        "Loss above the cell's best, in percent: darker is better. The best run is outlined, "
        "crosses diverged, and blanks were not tried.",
    )
    extrapolation = _figures(
        [trends.trend_figure(scene, name) for name in QUANTITIES if trends.has_trend(scene, name)],
        "Dots are what each cell's runs show, and lines what the fit gives for a size. The band is "
        "the 90% interval."
        + " A recommended setting leans to the safe side of its optimum."
        * bool(scene.fit.optima),
    )
    return [
        Section("Loss against each setting", profiles),
        Section("Rate and batch together", maps),
        Section("Extrapolation", extrapolation + findings.laws(scene.fit)),
    ]


def _thinning_note(scene: Scene) -> str:
    shown = sum(map(len, landscape.cells_varying(scene, "lr")))
    return f" {shown} of {len(scene.cells):,} cells are drawn." * (shown < len(scene.cells))


def _mapped_cells(scene: Scene) -> list[int]:
    """The longest of each size, or every length where there are few sizes."""
    by_size = landscape.cells_varying(scene, "lr", "batch_tokens")
    if len(by_size) >= 3:
        return [cells[-1] for cells in by_size]
    return spread([cell for cells in by_size for cell in cells], MOST_SIZES)


def _compute_optimal(scene: Scene) -> Section:
    figures = trends.frontier_figures(scene)
    caption = "Dots are the best run of each cell. Bands are 90% intervals."
    if isoflop := trends.isoflop_figure(scene):
        figures.append(isoflop)
        caption += " At equal FLOPs, lines are the fitted law and diamonds its best sizes."
    return Section("Splitting a budget", _figures(figures, caption))


def _figures(figures: Sequence[Figure], caption: str) -> list[Block]:
    return [Figures(figures, caption)] if figures else []


def _caveats(caveats: Iterable[str]) -> Section:
    distinct = list(dict.fromkeys(caveats))
    if more := len(distinct[MOST_CAVEATS:]):
        distinct[MOST_CAVEATS:] = [f"There are {more:,} more, which `--json` lists."]
    return Section("Caveats", [Bullets(distinct)] if distinct else [])
