"""The reports of `rungwise fit` and `rungwise sweep`. What the runs cannot support is left out."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from rungwise.core.counts import format_count
from rungwise.core.plan import Plan
from rungwise.core.runs import RunTable
from rungwise.fit.cells import AXES
from rungwise.fit.result import Fit, Prediction
from rungwise.report import findings, landscape, sweep_tables, trends
from rungwise.report.curves import curves_figure
from rungwise.report.laws import backtests, law_blocks
from rungwise.report.page import Block, Bullets, Figures, Highlight, Highlights, Section, write_page
from rungwise.report.scene import MOST_SIZES, PARAMS_WORDS, QUANTITIES, Scene, Target, spread
from rungwise.report.style import HALF, THIRD, panel_size
from rungwise.report.training import TARGET, Curve, NoiseScale, Spend

MOST_CAVEATS = 40


def write_fit_report(
    path: str | Path,
    fit: Fit,
    table: RunTable,
    predictions: Sequence[Prediction],
    *,
    caveats: Sequence[str] = (),
) -> None:
    """The figures lead to the largest target that has an answer. `caveats` adds to the fit's."""
    answered = [p for p in predictions if any(getattr(p, name) for name in QUANTITIES)]
    largest = max(answered, key=lambda p: p.params * p.tokens, default=None)
    scene = Scene(fit, table, Target(largest.params, largest.tokens, largest) if largest else None)
    title, heading = f"Scaling laws from {len(table):,} runs", "Laws"
    answer, laws = law_blocks(fit), list[Block]()
    if largest:
        heading = "Recipe" if fit.optima else "Prediction"
        title = f"{heading} for {findings.describe_scale(fit, largest.params, largest.tokens)}"
        recipe = findings.recipe_table(largest, findings.fitted_sources(fit), largest)
        answer, laws = [Highlights(findings.recipe_cards(largest, scene)), recipe], answer
    if len(predictions) > bool(largest):
        answer.append(findings.targets_table(fit, predictions))
    of_targets = [caveat for prediction in predictions for caveat in prediction.caveats]
    sections = [
        Section(heading, answer),
        _profiles(scene),
        _maps(scene),
        Section("Extrapolation", _trends(scene, AXES)),
        loss_and_compute(scene),
        Section("Laws", laws),
        Section("Held-out tests", backtests(fit)),
        _caveats([*caveats, *fit.caveats, *of_targets]),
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
    noise_scales: Sequence[NoiseScale] = (),
    decisions: Sequence[Section] = (),
) -> None:
    """`verified` is the target's measured loss; a diverged target shows in `spend`."""
    scene, target = sweep_scene(fit, table, plan, verified), plan.target
    params = _params_of(plan, fit)
    diverged = any(part.label == TARGET and part.diverged for part in spend)
    drawn = [curve for curve in curves if len(curve.tokens)]
    caption = (
        "The best run of each rung. Shorter runs leave the shared trunk where their decay starts. "
        "Each point is a mean over 5% of the tokens so far. The opening steps are not shown."
    )
    sections = [
        Section("Recipe", _sweep_recipe(scene, plan, verified, diverged=diverged)),
        _profiles(scene),
        _maps(scene),
        Section("Extrapolation", _trends(scene, QUANTITIES) + law_blocks(fit)),
        *decisions,
        Section("Noise scale and critical batch", sweep_tables.noise_scales(fit, noise_scales)),
        Section("Held-out tests", backtests(fit)),
        Section("Training curves", _figures([curves_figure(drawn)] if drawn else [], caption)),
        Section("Compute spent", sweep_tables.compute_spent(spend, plan)),
        Section("All settings", sweep_tables.settings_tables(plan)),
        _caveats([*plan.caveats, *fit.caveats]),
    ]
    size = f"width {target.shape.width:,}" if target.shape else f"{format_count(params)} parameters"
    title = f"Recipe for {size} on {format_count(target.tokens)} tokens"
    goal = f"The target has {format_count(params)} {PARAMS_WORDS[fit.params_convention]}."
    write_page(path, title, f"{goal} {_describe_runs(scene)}", sections)


def sweep_scene(fit: Fit, table: RunTable, plan: Plan, verified: float | None = None) -> Scene:
    """What a figure of a sweep takes, as in `overview_figure(scene).savefig("ladder.png")`."""
    labels = {"loss": "validation loss"}
    if plan.settings.parametrization.kind != "standard":
        labels |= {"lr": "base learning rate", "weight_decay": "base weight decay"}
    target = Target(_params_of(plan, fit), plan.target.tokens, plan.recipe, verified)
    return Scene(fit, table, target, labels)


def _sweep_recipe(
    scene: Scene, plan: Plan, verified: float | None, *, diverged: bool
) -> list[Block]:
    cards = findings.recipe_cards(plan.recipe, scene)
    if verified is not None:
        cards.append(sweep_tables.verdict(plan.recipe.loss, verified))
    elif diverged:
        cards.append(Highlight("Measured loss", "Diverged", "do not use this recipe", "bad"))
    params, batch = _params_of(plan, scene.fit), plan.settings.batch_tokens
    prediction = scene.fit.predict(params, plan.target.tokens, batch_tokens=batch)
    return [
        Highlights(cards),
        findings.recipe_table(plan.recipe, plan.sources, prediction),
    ]


def _params_of(plan: Plan, fit: Fit) -> float:
    return float(getattr(plan.target, fit.params_convention))


def _describe_runs(scene: Scene) -> str:
    def extent(low: float, high: float) -> str:
        return " to ".join(dict.fromkeys(map(format_count, (low, high))))

    fit, diverged = scene.fit, int((~scene.cells.finished).sum())
    return (
        f"Fitted to {fit.runs:,} runs{f' ({diverged:,} diverged)' if diverged else ''} with "
        f"{extent(*fit.fitted_range.params)} {PARAMS_WORDS[fit.params_convention]} (N) and "
        f"{extent(*fit.fitted_range.tokens)} tokens (D). A cell is one size at one length."
    )


def _profiles(scene: Scene) -> Section:
    rungs = landscape.cells_varying(scene, "lr")
    drawn = sum(map(len, rungs))
    by_length = _figures(
        [landscape.rung_figure(scene, cells, panel_size(len(rungs))) for cells in rungs],
        "One line per length in tokens, through the best run at each rate. Rings mark the lowest "
        "loss, and any faint dots are other settings or seeds."
        + f" {drawn} of {len(scene.cells):,} cells are drawn."
        * (drawn < len(scene.cells)),
    )
    swept = [name for name in AXES if landscape.cells_varying(scene, name)]
    by_size = _figures(
        [landscape.transfer_figure(scene, name, panel_size(len(swept))) for name in swept],
        "One line per size, at the longest length that varies the setting."
        + " Weight decays above zero are compared at one rate and batch."
        * ("weight_decay" in swept)
        + " The band is the 90% interval of the target's optimum." * bool(scene.target),
    )
    return Section("Loss by setting", by_length + by_size)


def _maps(scene: Scene) -> Section:
    """The longest run of each size, or every length where there are few sizes."""
    by_size = landscape.cells_varying(scene, "lr", "batch_tokens")
    shown = [cell for cells in by_size for cell in (cells[-1:] if len(by_size) > 2 else cells)]
    figures = landscape.map_figures(scene, spread(shown, MOST_SIZES))
    caption = (
        "Loss above the cell's best, in percent: darker is better. The best run is outlined, "
        "crosses diverged, and blanks were not tried."
    )
    return Section("Rate and batch", _figures(figures, caption))


def _trends(scene: Scene, quantities: Iterable[str]) -> list[Block]:
    names = [name for name in quantities if trends.has_trend(scene, name)]
    count = len(names) + bool(scene.fit.critical_batch)
    sizes = [THIRD] * 3 + [HALF] * 2 if count == 5 else [panel_size(count)] * count
    figures = [trends.trend_figure(scene, *panel) for panel in zip(names, sizes, strict=False)]
    if critical := scene.fit.critical_batch:
        furthest = scene.target.tokens if scene.target else 0
        figures.append(trends.critical_batch_figure(critical, furthest, sizes[-1]))
    return _figures(
        figures,
        "Dots are where the fit places each cell's optimum"
        + ", and for the loss its best run" * ("loss" in names)
        + ". Lines are what it would recommend, which leans to the safe side. Bars and bands are "
        "90% intervals.",
    )


def loss_and_compute(scene: Scene, *, by_tokens: bool = True) -> Section:
    law = scene.fit.loss
    figures = [trends.trend_figure(scene, "loss")] if by_tokens and law and not law.frontier else []
    figures += trends.frontier_figures(scene)
    caption = "Dots are the best run of each cell, lines the fitted law, and bands 90% intervals."
    if isoflop := trends.isoflop_figure(scene):
        figures.append(isoflop)
        caption += " At equal FLOPs, diamonds mark the law's best sizes."
    return Section("Loss and compute", _figures(figures, caption))


def _figures(figures: Sequence[Figure], caption: str) -> list[Block]:
    return [Figures(figures, caption)] if figures else []


def _caveats(caveats: Iterable[str]) -> Section:
    distinct = list(dict.fromkeys(caveats))
    if more := len(distinct[MOST_CAVEATS:]):
        distinct[MOST_CAVEATS:] = [f"There are {more:,} more, which `--json` lists."]
    return Section("Caveats", [Bullets(distinct)] if distinct else [])
