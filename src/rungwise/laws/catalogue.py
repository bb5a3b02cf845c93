"""Every law by name: what it says, where it was fitted, and how it scored on public runs."""

import json
import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.laws import loss, optimizer
from rungwise.laws.sizes import RunSize

MEASURED_PATH = Path(__file__).with_name("measured.json")  # benchmarks/plan_regret.py writes it
Values = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Law:
    name: str
    about: str
    formula: str
    source: str
    conventions: str
    evidence: Literal["paper or code", "second-hand", "unverified"]
    counts: str = "params"  # the attribute of ModelCounts that `params_range` is in
    params_range: list[float] | None = None
    tokens_range: list[float] | None = None
    flops_range: list[float] | None = None
    measured: tuple[str, ...] = ()

    def predict(self, run: RunSize) -> Values:
        """What the law says of a run. Empty for a rule that needs more than the run's size."""
        return _PREDICTIONS[self.name](run) if self.name in _PREDICTIONS else {}

    @property
    def _ranges(self) -> dict[str, list[float]]:
        spans = zip(
            ("parameters", "tokens", "FLOPs"),
            (self.params_range, self.tokens_range, self.flops_range),
            strict=True,
        )
        return {unit: span for unit, span in spans if span}

    @property
    def fitted_range(self) -> str:
        spans = [
            f"{format_count(low) if low else 'up'} to {format_count(high)} {unit}"
            for unit, (low, high) in self._ranges.items()
        ]
        return ", ".join(spans) or "none stated"

    def reach(self, run: RunSize) -> Values:
        """Per axis, the run's size over the nearest fitted one: 1 inside the range."""
        params = getattr(run.model, self.counts)
        sizes = {"parameters": params, "tokens": run.tokens, "FLOPs": run.body_flops}
        return {
            unit: sizes[unit] / min(max(sizes[unit], low), high)
            for unit, (low, high) in self._ranges.items()
        }

    def describe_reach(self, run: RunSize) -> str:
        reach = self.reach(run)
        beyond = [
            f"{_times(max(ratio, 1 / ratio))} {'above' if ratio > 1 else 'below'} in {unit}"
            for unit, ratio in reach.items()
            if abs(math.log(ratio)) > 0.05
        ]
        return ", ".join(beyond) or ("inside" if reach else "no range stated")


def _times(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x"


@cache
def all_laws() -> dict[str, Law]:
    entries = tomllib.loads(Path(__file__).with_name("catalogue.toml").read_text("utf-8"))
    measured = json.loads(MEASURED_PATH.read_bytes())
    return {
        name: Law(name=name, measured=tuple(measured.get(name, ())), **fields)
        for name, fields in entries.items()
    }


def get_law(name: str) -> Law:
    """Letter case, spaces, dashes and underscores do not matter."""
    wanted = "".join(filter(str.isalnum, name.lower()))
    for law in all_laws().values():
        if law.name.replace("-", "") == wanted:
            return law
    raise InputError(f"There is no law named {name!r}. The laws are: {', '.join(all_laws())}.")


def _chinchilla(form: loss.ChinchillaForm) -> Callable[[RunSize], Values]:
    return lambda run: {
        "loss": form(run.model.active, run.tokens),
        "best_tokens": form.compute_optimal(run.flops)[1],
    }


def _gadre(form: loss.GadreForm) -> Callable[[RunSize], Values]:
    def predict(run: RunSize) -> Values:
        final = form(run.model.active, run.tokens)
        return {"loss": final, "task_error": form.task_error(final)}

    return predict


def _kaplan(run: RunSize) -> Values:
    params = run.model.active_non_embedding
    least = max(loss.kaplan_loss_by_params(params), loss.kaplan_loss_by_tokens(run.tokens))
    return {
        "lr": optimizer.kaplan_lr(params),
        "batch_tokens": 2**19,
        "least_loss": least,
        "critical_batch_tokens": optimizer.kaplan_critical_batch(least),
    }


_PREDICTIONS: dict[str, Callable[[RunSize], Values]] = {
    "step-law": lambda run: {
        "lr": optimizer.step_law_lr(run.model.non_embedding, run.tokens),
        "batch_tokens": optimizer.step_law_batch(run.tokens),
    },
    "deepseek": lambda run: {
        "lr": optimizer.deepseek_lr(run.body_flops),
        "batch_tokens": optimizer.deepseek_batch(run.body_flops),
    },
    "porian": lambda run: {
        "lr": optimizer.porian_lr(run.model.with_head),
        "batch_tokens": optimizer.porian_batch(run.model.with_head),
    },
    "bjorck": lambda run: {
        "lr": optimizer.bjorck_lr(run.model.params, run.tokens),
        "batch_tokens": 2**19,
    },
    "kaplan": _kaplan,
    "ludziejewski": lambda run: {
        "lr": optimizer.ludziejewski_lr(run.model.active_non_embedding, run.model.experts),
        "batch_tokens": 2**18,
        "loss": loss.ludziejewski_loss(run.model.active, run.tokens, run.model.experts),
    },
    "power-lines": lambda run: {
        "batch_tokens": optimizer.power_lines_batch(run.tokens),
        "timescale": optimizer.power_lines_timescale(run.tokens / run.model.params),
        "critical_batch_tokens": optimizer.power_lines_critical_batch(run.tokens),
    },
    "minicpm": lambda run: {
        "batch_tokens": optimizer.minicpm_batch(loss.GADRE["c4"](run.model.active, run.tokens))
    },
    "zhang": lambda run: {"efficient_batch_tokens": optimizer.zhang_batch(run.tokens)},
    "chinchilla": _chinchilla(loss.CHINCHILLA_REFIT),
    "chinchilla-printed": _chinchilla(loss.CHINCHILLA_PRINTED),
    "chinchilla-unrounded": _chinchilla(loss.CHINCHILLA_UNROUNDED),
    "sardana": _chinchilla(loss.SARDANA),
    **{f"gadre-{data}": _gadre(form) for data, form in loss.GADRE.items()},
    "muennighoff": lambda run: {
        "loss": loss.muennighoff_loss(run.model.active, run.tokens, run.unique_tokens)
    },
    "llama3": lambda run: {"best_tokens": loss.llama3_optimal_tokens(run.flops)},
    "deepseek-size": lambda run: {"best_tokens": loss.deepseek_optimal_split(run.body_flops)[1]},
    "hunyuan": lambda run: {"best_tokens": loss.hunyuan_optimal_split(run.flops)[1]},
    "lr-by-size": lambda run: {"lr": 6e-4 * math.pow(run.model.params / 312e6, -0.2)},
    "batch-by-size": lambda run: {"batch_tokens": 1e6 * math.pow(run.model.params / 1e9, 0.66)},
    "decay-by-size": lambda run: {"weight_decay": 0.1 * math.pow(run.model.params / 1e9, -0.32)},
}
