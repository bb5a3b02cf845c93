"""Fit on the smaller cells, and see what each estimator would have cost in the larger ones."""

from dataclasses import dataclass

import numpy as np

from rungwise.core.records import Record
from rungwise.core.runs import Floats
from rungwise.fit.cells import DECAY, Cells, Mask, features
from rungwise.fit.priors import valley_belief
from rungwise.fit.regressions import (
    PUBLISHED_METHODS,
    grid_fullness,
    published_method,
    shrunk_regression,
)
from rungwise.fit.surface import Surface, fit_surface
from rungwise.fit.valley import OPTIMUM

BLENDED = ("surface", "near-best")
METHODS = ("default", *BLENDED, *PUBLISHED_METHODS)
WORST_REGRET = 0.05  # a diverged run counts as this, so that one cell cannot decide alone
MOST_EVIDENCE = 3.0  # log odds from one split, whose cells share the same error of the laws
JUDGE_WIDTH = 0.2  # in ln settings: smooths the luck of which run happens to be nearest


class OptimaBacktest(Record):
    held_out: str
    cells: int
    reach: float  # largest held-out compute over largest fitted compute
    regret: dict[str, float]  # per estimator: mean share of loss above the held-out cell's best


@dataclass(frozen=True)
class Trial:
    """One split. `laws` holds each estimator's laws, from the cells that were kept."""

    name: str
    held_out: Mask
    surface: Surface
    laws: dict[str, Floats]


def estimate_laws(surface: Surface, prior: str) -> dict[str, Floats]:
    """Per estimator and axis: the ln level at the reference scale, and the two exponents."""
    cells, reference = surface.cells, surface.reference
    belief = valley_belief(cells, reference, prior)
    return {
        "surface": surface.unknowns[OPTIMUM].reshape(3, 3),
        "near-best": shrunk_regression(cells, reference, belief, 1.5 * surface.noise),
        **{name: published_method(cells, reference, belief, name) for name in PUBLISHED_METHODS},
    }


def run_trials(cells: Cells, prior: str) -> list[Trial]:
    """Hold out the top third of the range of sizes, and then of lengths."""
    trials = []
    for name, scale in zip(("the largest sizes", "the longest runs"), cells.scales.T, strict=True):
        held_out = scale > scale.max() - np.ptp(scale) / 3
        if np.ptp(scale) > 0.3 and np.ptp(scale[~held_out]) > 0.1:
            surface = fit_surface(cells.only(~held_out), prior)
            trials.append(Trial(name, held_out, surface, estimate_laws(surface, prior)))
    return trials


def regrets(cells: Cells, trial: Trial, laws: Floats, *, width: float = 1e-3) -> Floats:
    """Per held-out cell, the loss of the runs nearest to what the laws say, above its best."""
    tested = cells.only(trial.held_out)
    chosen = features(tested.scales, trial.surface.reference) @ laws.T
    offsets = np.nan_to_num(tested.settings - chosen[tested.cell]) * tested.swept
    offsets[:, DECAY] = np.maximum(offsets[:, DECAY], -3) / 2
    distance, nearest = (offsets**2).sum(axis=1), np.full(len(tested), np.inf)
    np.minimum.at(nearest, tested.cell, distance)
    weight = np.exp((nearest[tested.cell] - distance) / (2 * width**2))
    regret = np.fmin(np.expm1(tested.above_best), WORST_REGRET)
    return np.asarray(np.bincount(tested.cell, weight * regret) / np.bincount(tested.cell, weight))


def blend_weights(
    cells: Cells, trials: list[Trial], noise: float, bracketed: float
) -> dict[str, float]:
    """The regression earns a say from cells that bracket their optimum, and from the backtest."""
    fullness = grid_fullness(cells).mean()
    trust = max(0.45 * bracketed * fullness**2, 0.02)
    odds = np.log(trust / (1 - trust))
    for trial in trials:
        surface, regression = (
            regrets(cells, trial, trial.laws[name], width=JUDGE_WIDTH) for name in BLENDED
        )
        lead = surface - regression
        evidence = lead.sum() / np.sqrt(len(lead) * (noise**2 / 2 + lead.var()))
        odds += fullness * np.clip(evidence, -MOST_EVIDENCE, MOST_EVIDENCE)
    share = float((1 + np.tanh(odds / 2)) / 2)
    return {"surface": 1 - share, "near-best": share}


def blend(laws: dict[str, Floats], weights: dict[str, float]) -> Floats:
    return np.asarray(sum(weight * laws[name] for name, weight in weights.items()))


def summarize(cells: Cells, trial: Trial) -> OptimaBacktest:
    """The blend is left out: its weights were chosen on these very cells."""
    compute = cells.scales.sum(axis=1)
    return OptimaBacktest(
        held_out=trial.name,
        cells=int(trial.held_out.sum()),
        reach=np.exp(compute[trial.held_out].max() - compute[~trial.held_out].max()),
        regret={name: regrets(cells, trial, laws).mean() for name, laws in trial.laws.items()},
    )
