"""The recipe in a report on runs: its cards and its tables."""

from collections.abc import Sequence

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate, Estimates
from rungwise.fit.recommend import Prediction
from rungwise.fit.result import Fit
from rungwise.report.page import Highlight, Table
from rungwise.report.scene import PARAMS_WORDS, QUANTITIES, Scene

MOST_TARGETS = 30
LAW_NAMES = {
    "lr": "Learning rate",
    "batch_tokens": "Batch in tokens",
    "timescale": "AdamW timescale",
}
UNITS = {
    "lr": "peak rate, in the table's parametrization",
    "batch_tokens": "tokens per optimizer step",
    "weight_decay": "as in the table, at this rate and batch",
    "loss": "of one well-tuned run, in the table's unit",
}


def interval(name: str, estimate: Estimate) -> str:
    return " to ".join(map(QUANTITIES[name].show, (estimate.low, estimate.high)))


def describe_scale(fit: Fit, params: float, tokens: float) -> str:
    counted = PARAMS_WORDS[fit.params_convention]
    return f"{format_count(params)} {counted} and {format_count(tokens)} tokens"


def recipe_cards(recipe: Estimates, scene: Scene) -> list[Highlight]:
    return [
        Highlight(
            "Predicted loss" if name == "loss" else scene.label(name).capitalize(),
            quantity.show(estimate.value),
            f"90%: {interval(name, estimate)}",
        )
        for name, quantity in QUANTITIES.items()
        if (estimate := getattr(recipe, name))
    ]


def recipe_table(recipe: Estimates, sources: dict[str, str], prediction: Prediction) -> Table:
    """`prediction` adds the range of each setting that is nearly as good."""
    region, rows = prediction.near_optimal, []
    for name, quantity in QUANTITIES.items():
        if estimate := getattr(recipe, name):
            near = " to ".join(map(quantity.show, getattr(region, name, None) or ()))
            cells = [
                quantity.show(estimate.value),
                interval(name, estimate),
                *[near] * bool(region),
            ]
            rows.append([quantity.title, *cells, sources.get(name, "")])
    if critical := prediction.critical_batch_tokens:
        cells = [format_count(critical.value), interval("batch_tokens", critical)]
        meaning = "tokens per step at which a loss takes twice the least tokens; from the runs"
        rows.append(["Critical batch", *cells, *[""] * bool(region), meaning])
    near_title = [f"Within {region.tolerance:.2%} of the best loss"] if region else []
    notes = ["A setting's interval bounds where its optimum lies."] if region else []
    if prediction.at_batch_tokens and not recipe.batch_tokens:
        notes.append(
            f"The settings hold at a batch of {format_count(prediction.at_batch_tokens)} tokens."
        )
    if prediction.expected_regret is not None:
        notes.append(
            f"Expect a loss {prediction.expected_regret:.2%} above that of the best settings."
        )
    if absent := [q.title.lower() for name, q in QUANTITIES.items() if not getattr(recipe, name)]:
        notes.append(f"Not given: {', '.join(absent)}. The caveats say why.")
    header = ["", "Value", "90% interval", *near_title, "Unit and source"]
    return Table(header, rows, " ".join(notes), numeric=range(1, len(header) - 1))


def fitted_sources(fit: Fit) -> dict[str, str]:
    sources = {}
    if optima := fit.optima:
        leaning = "" if optima.prior == "none" else ", with published laws as a weak prior"
        origin = f"fitted to sweeps in {len(optima.cells):,} cells{leaning}"
        sources = {name: f"{unit}; {origin}" for name, unit in UNITS.items()}
    if loss := fit.loss:
        sources["loss"] = f"{UNITS['loss']}; {loss.law} law, fitted to {len(loss.cells):,} cells"
    return sources


def targets_table(fit: Fit, predictions: Sequence[Prediction]) -> Table:
    shown = predictions[:MOST_TARGETS]
    names = [name for name in QUANTITIES if any(getattr(p, name) for p in shown)]

    def cell(name: str, estimate: Estimate | None) -> str:
        show = QUANTITIES[name].show
        return f"{show(estimate.value)} ({interval(name, estimate)})" if estimate else "not given"

    rows = [
        [*map(format_count, (p.params, p.tokens)), *(cell(n, getattr(p, n)) for n in names)]
        for p in shown
    ]
    cut = f", the first {len(shown)} of {len(predictions):,}" * (len(predictions) > len(shown))
    header = [PARAMS_WORDS[fit.params_convention].capitalize(), "Tokens"]
    header += [LAW_NAMES.get(name, QUANTITIES[name].title) for name in names]
    return Table(header, rows, f"The targets{cut}, with 90% intervals.", range(1, len(header)))
