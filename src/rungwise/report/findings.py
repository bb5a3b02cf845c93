"""The words and tables of a report on runs."""

from collections.abc import Sequence

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate, Estimates
from rungwise.core.plan import Plan
from rungwise.core.recipe import OPTIMIZER_NAMES
from rungwise.fit.recommend import Prediction
from rungwise.fit.result import Fit
from rungwise.report.page import Block, Highlight, Highlights, Table
from rungwise.report.plan_tables import describe_schedule, groups_table
from rungwise.report.scene import PARAMS_WORDS, QUANTITIES, Scene
from rungwise.report.style import plain_number
from rungwise.report.training import TARGET, NoiseScale, Spend

MOST_TARGETS = 30
LAW_NAMES = {
    "lr": "Learning rate",
    "batch_tokens": "Batch in tokens",
    "timescale": "AdamW timescale",
}
LOSS_FORMULAS = {
    "default": "E + ((A / N^alpha)^(1/k) + (B / D^beta)^(1/k))^k",
    "chinchilla": "E + A / N^alpha + B / D^beta",
    "kaplan": "((N_c / N)^(alpha_N / alpha_D) + D_c / D)^alpha_D",
    "overtraining": "E + (a (D/N)^eta + b (D/N)^-eta) (6ND)^-eta",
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


def verdict(predicted: Estimate | None, measured: float) -> Highlight:
    value = QUANTITIES["loss"].show(measured)
    if predicted is None:
        return Highlight("Measured loss", value)
    inside, error = predicted.low <= measured <= predicted.high, measured / predicted.value - 1
    side = "above" if error > 0 else "below"
    detail = f"{abs(error):.1%} {side}, {'inside' if inside else 'outside'} the interval"
    return Highlight("Measured loss", value, detail, "good" if inside else "bad")


def laws(fit: Fit) -> list[Block]:
    return _optima_laws(fit) + _critical_batch(fit) + _loss_law(fit)


def _optima_laws(fit: Fit) -> list[Block]:
    blocks: list[Block] = []
    if powers := fit.optima and fit.optima.power_laws():
        rows = [
            [
                LAW_NAMES[name],
                format_count(law.value) if name == "batch_tokens" else f"{law.value:.3g}",
                _exponent(law.params_exponent),
                _exponent(law.tokens_exponent),
            ]
            for name, law in powers.items()
        ]
        first = next(iter(powers.values()))
        origin = f"At N = {format_count(first.params)}, D = {format_count(first.tokens)}"
        caption = "The optima as power laws in size N and tokens D, with 90% intervals."
        if "timescale" in powers:
            caption += " The timescale is 1 / (rate x weight decay x steps)."
        blocks.append(
            Table(["", origin, "Exponent of N", "Exponent of D"], rows, caption, (1, 2, 3))
        )
    return blocks


def _critical_batch(fit: Fit) -> list[Block]:
    if not (critical := fit.critical_batch):
        return []
    batch, growth = critical.batch_tokens, critical.exponent
    text = (
        f"The critical batch is {format_count(batch.value)} tokens "
        f"({interval('batch_tokens', batch)}) for a run that needs "
        f"{format_count(critical.least_tokens)} tokens at a small batch"
    )
    text += f", and grows with their power {_exponent(growth)}" if growth else ""
    return [f"{text}. There, a run takes twice the least tokens and twice the fewest steps."]


def noise_scales(fit: Fit, measured: Sequence[NoiseScale]) -> list[Block]:
    def cell(estimate: Estimate | None) -> str:
        if estimate is None:
            return "not given"
        return f"{format_count(estimate.value)} ({interval('batch_tokens', estimate)})"

    critical = fit.critical_batch
    rows = [
        [
            run.label,
            format_count(run.tokens),
            cell(run.batch_tokens),
            cell(critical.predict(run.tokens) if critical else None),
        ]
        for run in measured
    ]
    caption = (
        "Two measures, in tokens, of the batch past which more parallelism is wasted. The noise "
        "scale comes from the gradients in the second half of each rung's best run, and ignores "
        "the optimizer, so expect them to agree only in their order of magnitude."
    )
    header = ["", "Tokens", "Gradient noise scale", "Critical batch, from the runs"]
    return [Table(header, rows, caption, (1, 2, 3))] if rows else []


def _exponent(estimate: Estimate) -> str:
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"


def _loss_law(fit: Fit) -> list[Block]:
    if not (fit.loss and fit.loss.coefficients):
        return []
    listed = ", ".join(f"{name} = {value:.4g}" for name, value in fit.loss.coefficients.items())
    formula = f" is {LOSS_FORMULAS[fit.loss.law]}, and" if fit.loss.law in LOSS_FORMULAS else ""
    return [f"The {fit.loss.law} loss law{formula} has {listed}."]


def backtests(fit: Fit) -> list[Block]:
    blocks: list[Block] = []
    if fit.optima and (tests := fit.optima.backtests):
        weights = fit.optima.weights
        header = ["Estimator", "Share in the recipe"]
        header += [
            f"Held out: {t.held_out} ({t.cells} cells, {t.reach:.2g}x the compute)" for t in tests
        ]
        rows = [
            [name, f"{weights[name]:.0%}" if name in weights else ""]
            + [f"{test.regret[name]:.2%}" for test in tests]
            for name in tests[0].regret
        ]
        caption = (
            "Settings. Each estimator saw only the smaller cells. Its score is how far the run "
            "nearest to its choice ended above the best run of a held-out cell, on average."
        )
        blocks.append(Table(header, rows, caption, range(1, len(header))))
    if fit.loss and (held_out := fit.loss.backtest):
        show, errors = QUANTITIES["loss"].show, np.abs([run.error for run in held_out])
        rows = [
            [
                *map(format_count, (run.params, run.tokens)),
                *map(show, (run.predicted, run.measured)),
                f"{run.error:+.2%}",
            ]
            for run in held_out
        ]
        caption = (
            "Loss. The largest runs, as predicted by a law that was fitted without them. The error "
            f"is {errors.mean():.2%} on average and {errors.max():.2%} at worst."
        )
        size = PARAMS_WORDS[fit.params_convention].capitalize()
        blocks.append(
            Table([size, "Tokens", "Predicted", "Measured", "Error"], rows, caption, range(1, 5))
        )
    return blocks


def settings_tables(plan: Plan) -> list[Block]:
    """What the recipe assumes, beside its estimated numbers."""
    settings, shape, rows = plan.settings, plan.target.shape, []
    schedule, rule = settings.schedule, settings.parametrization
    if shape:
        options = ", QK norm" * shape.qk_norm + ", tied embeddings" * shape.tied_embeddings
        model = (
            f"width {shape.width:,}, depth {shape.depth}, {shape.heads} heads of {shape.head_size} "
            f"({shape.kv_heads} KV), MLP {shape.mlp_width:,}, vocabulary {shape.vocab:,}{options}"
        )
        rows.append(["Model", f"{model}; {format_count(shape.params)} parameters in all"])
    sequences = settings.batch_tokens // plan.target.seq_len
    length = (
        f"{settings.steps:,} steps of {sequences:,} sequences of {plan.target.seq_len:,} tokens"
    )
    optimizer = (
        f"{OPTIMIZER_NAMES[settings.optimizer]}, weight decay {settings.weight_decay:.3g}, "
        f"betas {settings.beta1:g} and "
        f"{settings.beta2:g}, epsilon {settings.epsilon:g}, clipping at {settings.clip_norm:g}"
    )
    if settings.optimizer == "muon":
        optimizer += f", {settings.muon_scaling} scaling"
    if settings.qk_clip:
        optimizer += f", QK-clip at {settings.qk_clip:g}"
    base = f", base width {rule.base_width}" if rule.base_width else ""
    base += f", initial standard deviation {settings.init_std:.3g}" if settings.init_std else ""
    rows += [
        ["Length", length],
        [
            "Schedule",
            f"{schedule.warmup_steps:,} warm-up steps, then {describe_schedule(settings)}",
        ],
        ["Optimizer", optimizer + f", z-loss {settings.z_loss:g}" * bool(settings.z_loss)],
        ["Parametrization", rule.kind.replace("mup", "muP") + base],
    ]
    tables: list[Block] = [Table(["Part", "Held fixed or derived"], rows)]
    if rule.kind != "standard":
        title, header, groups = groups_table(plan)
        tables.append(
            Table([name.capitalize() for name in header], groups, f"{title}.", range(1, 5))
        )
    return tables


def compute_spent(spend: Sequence[Spend], plan: Plan) -> list[Block]:
    ladder = [part for part in spend if part.label != TARGET]
    flops, cards = sum(part.flops for part in ladder), []
    if flops:
        shape, trials = plan.target.shape, sum(part.trials for part in ladder)
        cards.append(Highlight("The ladder", plain_number(flops), f"FLOPs, for {trials:,} runs"))
        if shape:
            times = flops / (shape.flops_per_token(plan.target.seq_len) * plan.target.tokens)
            cards.append(
                Highlight("Against the target", f"{times:.3g}x", "the FLOPs of its one run")
            )
        saved = 1 - flops / sum(part.flops_from_scratch for part in ladder)
        cards.append(
            Highlight("Saved by shared trunks", f"{saved:.0%}", "against training each run anew")
        )
    rows = [
        [
            part.label,
            f"{part.trials:,}",
            f"{part.diverged:,}",
            *map(plain_number, (part.flops, part.flops_from_scratch)),
            _duration(part.seconds),
            part.note,
        ]
        for part in spend
    ]
    header = ["", "Runs", "Diverged", "FLOPs", "From scratch", "Worker time", "Note"]
    return [Highlights(cards), Table(header, rows, numeric=range(1, 6))] if rows else []


def _duration(seconds: float) -> str:
    """
    >>> _duration(42.3), _duration(600), _duration(9000)
    ('42 s', '10 min', '2.5 h')
    """
    if seconds < 180:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
