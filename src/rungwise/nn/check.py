"""The coordinate check: does each layer start and learn alike as the model grows?"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from rungwise.core.check import Axis, CheckResult, Trend
from rungwise.core.errors import InputError
from rungwise.core.parametrization import RULES, LayerRole, MuonScaling, Rule, rule_named
from rungwise.nn.anatomy import any_layer
from rungwise.nn.coordinates import Probe, Readings, measure
from rungwise.nn.models import ModelBuilder, model_builder
from rungwise.nn.muon import Muon
from rungwise.nn.parametrize import parametrize
from rungwise.nn.sites import NoBranchesError

Setup = Callable[[nn.Module, nn.Module], torch.optim.Optimizer]

WIDTHS = 64, 128, 256, 512
DEPTHS = 2, 4, 8, 16
_HEAD_SIZE, _VOCAB, _MAX_EXPERTS = 16, 128, 4
# Fewer tokens than the smallest width: an update then has low rank, as it has in the wide limit.
_BATCH = 2, 8
_SEEDS = 3
# Right scaling gives slopes of 0 (or -1/2 at the start), and the mildest fault adds 1/2.
_MARGIN = 0.25

_ATTENTION = " (attention logits)"
_TOO_LARGE = {
    ("table", "initial"): "Embeddings should start, and be multiplied, alike at every width.",
    ("stream", "initial"): "The embeddings are multiplied by something that grows with width.",
    ("matrix", "initial"): "Its initialization does not shrink as 1/sqrt(fan-in).",
    ("vector", "initial"): "Its gain or multiplier grows with width.",
    ("head", "initial"): "The logit scale is wrong: it should shrink as 1/width.",
    ("attention", "initial"): "The attention scale should shrink as 1/head size.",
    ("blocks", "initial"): "The residual branches' multiplier does not shrink with depth.",
    ("matrix", "update"): "Its learning rate does not shrink enough with width.",
    ("head", "update"): "The logit scale, or else the head's rate, should shrink as 1/width.",
    ("blocks", "update"): "The branches' multiplier times their rate should shrink as 1/depth.",
}


@dataclass(frozen=True)
class _Series:
    """Models that differ along one axis. The first is the base."""

    axis: Axis
    sizes: Sequence[int]
    shapes: Sequence[dict[str, int]]


def check(
    model: str | Path | Callable[..., nn.Module],
    rule: str | Rule | None = None,
    *,
    optimizer: str = "adamw",
    muon_scaling: MuonScaling = "rms",
    lr: float = 1e-4,
    roles: Mapping[str, LayerRole] | None = None,
    setup: Setup | None = None,
    widths: Sequence[int] = WIDTHS,
    depths: Sequence[int] | None = None,
    inputs: Tensor | None = None,
) -> CheckResult:
    """Train small copies of a model for three steps, and judge how each layer follows size.

    `model` is what `model_builder` takes. The default rule is CompleteP, which over width is muP.
    To check a set-up of your own, give `setup(model, base)`, which prepares the model and returns
    its optimizer; depth is then checked only if `depths` is given.
    """
    builder = model if isinstance(model, ModelBuilder) else model_builder(model)
    chosen = rule if isinstance(rule, Rule) else rule_named(rule or "completep")
    if optimizer not in ("adamw", "muon"):
        raise InputError(f"The optimizer is {optimizer!r}. The check runs adamw or muon.")

    def by_rule(wide: nn.Module, base: nn.Module) -> torch.optim.Optimizer:
        scaled = parametrize(wide, base, chosen, init=True, roles=roles, verbose=False)
        notes.update(dict.fromkeys(scaled.notes))
        if optimizer == "muon":
            return Muon(
                scaled.param_groups(lr, 0, 1e-12, optimizer="muon", muon_scaling=muon_scaling)
            )
        return torch.optim.AdamW(scaled.param_groups(lr, 0, 1e-12), fused=True)

    notes: dict[str, None] = {}
    scales_depth = chosen.branch_multiplier + chosen.block_lr <= -1 or not chosen.scales_width
    depths = depths or (DEPTHS if scales_depth and not setup else ())
    trends: list[Trend] = []
    for series in _all_series(builder, chosen, widths, depths):
        try:
            trends += _trends(builder, series, setup or by_rule, inputs)
        except NoBranchesError as error:
            if rule is not None:
                raise
            notes[str(error)] = None
    axes, layers = {trend.axis for trend in trends}, [trend.layer for trend in trends]
    if "head_size" in axes and not any(layer.endswith(_ATTENTION) for layer in layers):
        notes["No attention logits were seen, so the attention scale is not checked."] = None
    if not trends:
        raise InputError(
            f"{builder.name} has no layer with parameters that its forward pass calls."
        )
    at_fault = [trend for trend in trends if trend.cause]
    name = next((name for name, known in RULES.items() if known == chosen), chosen.source)
    return CheckResult(
        verdict="fail" if at_fault else "pass",
        model=builder.name,
        parametrization="your own set-up" if setup else name,
        optimizer="your own" if setup else optimizer,
        layers_at_fault=tuple(dict.fromkeys(trend.layer for trend in at_fault)),
        faults=_summary(at_fault),
        caveats=(_coverage(trends), *notes),
        trends=tuple(trends),
    )


def _all_series(
    builder: ModelBuilder, rule: Rule, widths: Sequence[int], depths: Sequence[int]
) -> list[_Series]:
    for name, sizes in (("widths", widths), ("depths", depths or DEPTHS)):
        if len(set(sizes)) < 3 or min(sizes) < 1 or max(sizes) < 4 * min(sizes):
            raise InputError(f"The {name} are {list(sizes)}. Give three or more, spanning 4x.")
    widths, depths = sorted(set(widths)), sorted(set(depths))
    least = {"width": widths[0], "depth": 2, "head_size": _HEAD_SIZE}
    found = [_Series("width", widths, [least | {"width": width} for width in widths])]
    # MiniCPM keeps the head size, and has no rule for it.
    if "head_size" in builder.accepts and rule != RULES["minicpm"]:
        sizes = [_HEAD_SIZE * width // widths[0] for width in widths]
        pairs = zip(widths, sizes, strict=True)
        shapes = [least | {"width": width, "head_size": size} for width, size in pairs]
        found.append(_Series("head_size", sizes, shapes))
    if "depth" in builder.accepts and depths:
        found.append(_Series("depth", depths, [least | {"depth": depth} for depth in depths]))
    return found


def _trends(
    builder: ModelBuilder, series: _Series, setup: Setup, inputs: Tensor | None
) -> list[Trend]:
    def build(shape: dict[str, int]) -> nn.Module:
        return builder(**shape, vocab=_VOCAB, seq_len=_BATCH[1], max_experts=_MAX_EXPERTS).float()

    runs: list[list[Readings]] = [[] for _ in series.shapes]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for seed in range(_SEEDS):
            torch.default_generator.manual_seed(seed)
            base = build(series.shapes[0])
            batch = _random_batch(base) if inputs is None else inputs
            for shape, readings in zip(series.shapes, runs, strict=True):
                model = build(shape)
                optimizer = setup(model, base)
                torch.default_generator.manual_seed(seed + _SEEDS)  # the same targets
                readings.append(_measured(builder, model, optimizer, batch, series))
    first, last = runs[0][0].output_widths, runs[-1][0].output_widths
    if series.axis == "width" and first == last:
        raise InputError(f"No layer of {builder.name} grows with `width`. Pass it on to them.")
    trends = []
    for probe in runs[0][0].values:
        # An expert that no token chose is missing from some runs.
        found = [[run.values[probe] for run in seeds if probe in run.values] for seeds in runs]
        if all(found):
            values = [statistics.fmean(at_size) for at_size in found]
            growth = last.get(probe.layer, 1) / first.get(probe.layer, 1)
            narrow = growth < series.sizes[-1] / series.sizes[0] / 2
            trends += _judged(probe, series, values, narrow)
    return trends


def _measured(
    builder: ModelBuilder,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Tensor,
    series: _Series,
) -> Readings:
    try:
        return measure(model, optimizer, batch, by_block=series.axis == "depth")
    except (RuntimeError, TypeError, IndexError) as error:
        raise InputError(
            f"{builder.name} does not train on a batch of shape {list(batch.shape)} and type "
            f"{batch.dtype}: {error} For another batch, call rungwise.check with inputs=."
        ) from error


def _random_batch(model: nn.Module) -> Tensor:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.Linear)]
    if tables := [layer for layer in layers if isinstance(layer, nn.Embedding)]:
        return torch.randint(tables[0].num_embeddings, _BATCH, device=tables[0].weight.device)
    if not layers:
        raise InputError("Cannot tell what the model takes. Call rungwise.check with inputs=.")
    return torch.randn(math.prod(_BATCH), layers[0].weight.shape[1], device=layers[0].weight.device)


def _allowed(probe: Probe, axis: Axis, narrow: bool) -> tuple[float, float]:
    """An output that does not grow with the model may start at 1/sqrt(size), as logits do."""
    if probe.quantity == "update":
        return -0.4, _MARGIN  # an update's unaligned part fades with size, which reads as shrinking
    if probe.kind == "attention":
        return (-0.5 - _MARGIN, -_MARGIN) if axis == "head_size" else (-0.5 - _MARGIN, _MARGIN)
    vanishes = probe.kind in ("head", "blocks") or (narrow and probe.kind == "matrix")
    return -0.5 * vanishes - _MARGIN, _MARGIN


def _judged(probe: Probe, series: _Series, values: list[float], narrow: bool) -> list[Trend]:
    if probe.quantity == "initial" and not any(values):
        return []  # it starts at zero on purpose
    allowed = _allowed(probe, series.axis, narrow)
    slope = cause = None
    if not all(map(math.isfinite, values)):
        cause = "It is not finite. Lower the rate, or look at the initialization."
    elif not all(values):
        cause = "It did not move, so nothing shows that its rate is right. Raise the rate."
    else:
        logs = ([math.log(number) for number in numbers] for numbers in (series.sizes, values))
        slope = statistics.linear_regression(*logs).slope
        if slope > allowed[1]:
            default = "Its learning rate should not grow with width."
            cause = _TOO_LARGE.get((probe.kind, probe.quantity), default)
            if probe.kind == "attention" and series.axis == "width":
                cause = "Its queries or keys start larger in a wider model."
        elif slope < allowed[0]:
            knob = "learning rate" if probe.quantity == "update" else "initialization"
            knob = "attention scale" if probe.kind == "attention" else f"{knob} or multiplier"
            cause = f"Its {knob} shrinks too fast, as when it is scaled twice."
    trend = Trend(
        layer=probe.layer + _ATTENTION * (probe.kind == "attention"),
        axis=series.axis,
        quantity=probe.quantity,
        sizes=tuple(series.sizes),
        values=tuple(value if math.isfinite(value) else None for value in values),
        slope=slope,
        allowed=allowed,
        cause=cause,
    )
    return [trend]


def _summary(at_fault: Sequence[Trend]) -> tuple[str, ...]:
    """The first layer of each kind, for each cause."""
    alike: dict[tuple[str, str | None], list[Trend]] = {}
    for trend in at_fault:
        alike.setdefault((any_layer(trend.layer), trend.cause), []).append(trend)
    return tuple(trends[0].describe() for trends in alike.values())


def _coverage(trends: Sequence[Trend]) -> str:
    spans = {trend.axis: f"{trend.sizes[0]} to {trend.sizes[-1]}" for trend in trends}
    covered = ", ".join(f"{axis.replace('_', ' ')} {span}" for axis, span in spans.items())
    return (
        f"This covers the first steps at {covered}. It says nothing of "
        f"{'' if 'depth' in spans else 'depth, '}batch size or run length, which also move the "
        "best rate: confirm the recipe with a run of middle size before the large one."
    )
