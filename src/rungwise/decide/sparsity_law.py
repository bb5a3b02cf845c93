"""Loss in active parameters, tokens and sparsity: experts in all, over those a token uses.

The form is that of Ludziejewski et al. 2025 (arXiv:2502.05172), with the saturating expert count
of Clark et al. 2022 (arXiv:2202.01169). Sparsity moves the factor and the exponent of each term.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.runs import Floats, RunTable
from rungwise.decide.columns import active_params, numbers
from rungwise.decide.fitting import Problem
from rungwise.fit.cells import NO_SPREAD, off_span
from rungwise.fit.loss import HeldOut
from rungwise.fit.loss.cells import SAME_LENGTH, SAME_SIZE, best_rows, cluster, implausible, thin
from rungwise.fit.loss.surface import USUAL_NOISE
from rungwise.fit.loss.trust import draw_variance, log_normal
from rungwise.readers.columns import plain_name

FEWEST_CELLS = 6
LAYOUT_COLUMNS = ("router", "router_type", "routing_frequency", "moe_layer_freq")
_TOP_K = ("top_k", "topk", "num_experts_per_tok")
_SIDE_STUDY = 0.25  # of the runs: so few, with wider layers, would only bend the law
_DRAWS = 100
_USUAL_DRIFT = 0.003  # of ln L, per e-fold beyond the runs
_SMALLEST_SPREAD = 0.35  # in e-folds, along the direction that the runs vary least
# Centre, spread and bounds, with the runs' typical size, length and loss all 1.
_PRIOR = {
    "ln_floor": (-0.6, 0.35, -5, 0.5),
    "ln_size_term": (-1.3, 1.0, -8, 2),
    "size_exponent": (0.28, 0.12, 0.02, 1.5),
    "size_term_by_sparsity": (-0.1, 0.2, -1, 1),
    "size_exponent_by_sparsity": (0.0, 0.03, -0.2, 0.2),
    "ln_data_term": (-1.6, 1.0, -8, 2),
    "data_exponent": (0.28, 0.12, 0.02, 1.5),
    "data_term_by_sparsity": (0.0, 0.1, -1, 1),
    "data_exponent_by_sparsity": (0.0, 0.03, -0.2, 0.2),
    "ln_first_experts": (0.7, 1.0, -3, 4),
    "ln_most_experts": (5.7, 1.5, 1, 12),
}


@dataclass(frozen=True, kw_only=True)
class SparsityLaw:
    cells: RunTable  # `params` are the active ones; `extra` has "sparsity" and "total_params"
    origin: Floats  # the typical ln size, ln tokens and ln loss
    theta: Floats  # the fit, then its draws
    noise: float
    drift: float = _USUAL_DRIFT
    backtest: tuple[HeldOut, ...] = ()
    caveats: tuple[str, ...] = ()

    @property
    def coefficients(self) -> dict[str, float]:
        units = zip(("unit_params", "unit_tokens", "unit_loss"), np.exp(self.origin), strict=True)
        pairs = (*zip(_PRIOR, self.theta[0], strict=True), *units)
        return {name: float(value) for name, value in pairs}

    @property
    def has_lengths(self) -> bool:
        """Whether the runs show what tokens do."""
        return bool(np.ptp(np.log(self.cells.tokens)) > 2 * NO_SPREAD)

    def log_loss(self, active: Floats, tokens: Floats, sparsity: Floats) -> Floats:
        """[fit or draw, run]"""
        x, y = np.log(active) - self.origin[0], np.log(tokens) - self.origin[1]
        return np.asarray(_log_loss(x, y, sparsity, self.theta) + self.origin[2])

    def predict(self, active: float, tokens: float, sparsity: float) -> Estimate:
        draws = self.log_loss(*np.array([[active], [tokens], [sparsity]]))[:, 0]
        form_error = self.drift * self.reach(active, tokens)
        return log_normal(draws[0], float(draw_variance(draws)) + self.noise**2 + form_error**2)

    def reach(self, active: float, tokens: float) -> float:
        """E-folds of size and of tokens beyond the runs."""
        seen, wanted = np.log([self.cells.params, self.cells.tokens]), np.log([active, tokens])
        return float(np.abs(wanted - np.clip(wanted, seen.min(axis=1), seen.max(axis=1))).sum())


def fit_sparsity(table: RunTable, *, seed: int = 0) -> SparsityLaw:
    """Fit the best run of each size, length and sparsity, and test the law on the largest size."""
    rng = np.random.default_rng(seed)
    table, caveats = _one_layout(table)
    cells = _cells(table, rng)
    if gap := _gap(cells):
        raise InputError(gap)
    law = replace(_fit(cells, rng), caveats=caveats)
    held = cells.params > cells.params.max() / 1.2
    if _gap(cells.take(~held)):
        return law
    smaller, tested = _fit(cells.take(~held), rng), cells.take(held)
    predicted = np.exp(smaller.log_loss(tested.params, tested.tokens, tested.extra["sparsity"])[0])
    runs = zip(tested.params, tested.tokens, predicted, tested.loss, strict=True)
    backtest = tuple(HeldOut(params=n, tokens=d, predicted=p, measured=m) for n, d, p, m in runs)
    error = np.sqrt(np.mean([run.error**2 for run in backtest]))
    reach = max(smaller.reach(tested.params.max(), tested.tokens.max()), 1.0)
    return replace(law, backtest=backtest, drift=max(float(error / reach), _USUAL_DRIFT))


def _log_loss(x: Floats, y: Floats, sparsity: Floats, theta: Floats) -> Floats:
    floor, a, alpha, a_by, alpha_by, b, beta, b_by, beta_by, first, most = theta.T[:, :, None]
    # ln of the saturating count, over that of a dense model
    experts = np.log(np.exp(-first) + np.exp(-most)) - np.log(
        1 / (sparsity - 1 + np.exp(first)) + np.exp(-most)
    )
    size_term = np.exp(a + a_by * experts - (alpha + alpha_by * experts) * x)
    data_term = np.exp(b + b_by * experts - (beta + beta_by * experts) * y)
    return np.asarray(np.log(np.exp(floor) + size_term + data_term))


def _one_layout(table: RunTable) -> tuple[RunTable, tuple[str, ...]]:
    """One law cannot describe several routers: keep the commonest, and the dense runs."""
    caveats = []
    for column in [name for name in table.extra if plain_name(name) in LAYOUT_COLUMNS]:
        sparse, labels = active_params(table) < table.params, table.extra[column].astype(str)
        values, counts = np.unique(labels[sparse], return_counts=True)
        if len(values) > 1:
            kept = values[counts.argmax()]
            table = table.take(~sparse | (labels == kept))
            caveats.append(
                f"The runs mix {len(values)} values of {column}, and the law is for the commonest, "
                f"{kept}. Choose another with --where."
            )
    used = numbers(table, *_TOP_K)
    if used is not None and 0 < np.mean(used > 1) < _SIDE_STUDY:
        table = table.take(~(used > 1))
        caveats.append("The few runs with top_k above 1 are left out. Choose them with --where.")
    return table, tuple(caveats)


def _cells(table: RunTable, rng: np.random.Generator) -> RunTable:
    experts = numbers(table, "num_experts", "experts", "n_experts", "num_local_experts", "nume")
    used = numbers(table, *_TOP_K)
    if experts is None or table.params_convention == "active_params":
        raise InputError(
            "A sparsity law needs the columns params (all of them), active_params and "
            "num_experts, and top_k unless it is 1. A dense run has 1 expert."
        )
    sparsity = np.fmax(experts / np.fmax(1 if used is None else used, 1), 1)
    active = active_params(table)
    if (faulty := (sparsity > 1) & ~(active < table.params)).any():
        raise InputError(
            f"A run of {format_count(table.params[faulty][0])} parameters has "
            f"{experts[faulty][0]:g} experts, but no smaller active_params. Fill that column."
        )
    runs = replace(table, params=active, extra={"sparsity": sparsity, "total_params": table.params})
    runs = runs.take(np.isfinite(runs.loss))
    if not len(runs):
        raise InputError("No run finished. Add dense and sparse runs at a lower learning rate.")
    labels = [cluster(runs.params, SAME_SIZE), cluster(runs.tokens, SAME_LENGTH)]
    labels.append(cluster(runs.extra["sparsity"], SAME_SIZE))
    cells = thin(runs.take(best_rows(labels, runs.loss)), rng)
    return cells.take(~implausible(cells))


def _gap(cells: RunTable) -> str | None:
    """Why these runs cannot tell sparsity from size and length, with the runs to add."""
    if not len(cells):
        return "There are no runs."
    sparsity = cells.extra["sparsity"]
    scales = np.log(np.column_stack([cells.params, cells.tokens]))
    design = np.column_stack([np.ones(len(cells)), scales - scales.mean(axis=0)])
    own = np.log(sparsity) - design @ np.linalg.lstsq(design, np.log(sparsity), rcond=0.01)[0]
    size, length = float(np.median(cells.params)), float(np.median(cells.tokens))
    if len(cells) < FEWEST_CELLS or len(set(sparsity)) < 3 or np.ptp(own) < 2 * _SMALLEST_SPREAD:
        return (
            "The runs do not separate sparsity from size and length. Add runs with 1, 8 and 64 "
            f"experts per active one, at {format_count(size)} and {format_count(size / 3)} active "
            f"parameters, on {format_count(length)} tokens."
        )
    if off_span(scales, scales.mean(axis=0) + np.array([[1.0, 0.0]]))[0] > _SMALLEST_SPREAD:
        return (
            "The runs do not show what size does at a fixed length. Add dense and sparse runs of "
            f"{format_count(size / 3)} active parameters on {format_count(length)} tokens."
        )
    return None


def _fit(cells: RunTable, rng: np.random.Generator) -> SparsityLaw:
    logs = np.log([cells.params, cells.tokens, cells.loss])
    x, y, observed = logs - logs.mean(axis=1, keepdims=True)
    # Large runs count for more, since the form errs and the target lies beyond them.
    doubt = np.exp(-(x + y) / 4)
    law = partial(_log_loss, x, y, cells.extra["sparsity"])
    problem = Problem(law, observed, USUAL_NOISE * doubt, np.array(list(_PRIOR.values())))
    theta = problem.fit()
    squares = (np.minimum(np.abs(problem.residuals(theta) / doubt), 0.03) ** 2).sum()
    noise = float(np.sqrt((squares + USUAL_NOISE**2) / max(len(cells) - 6, 1)))
    problem = replace(problem, sigma=noise * doubt)
    draws = problem.draws(problem.fit(theta), _DRAWS, rng)
    return SparsityLaw(cells=cells, origin=logs.mean(axis=1), theta=draws, noise=noise)
