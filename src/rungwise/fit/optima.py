"""The best rate, batch and weight decay as laws in N and D, and the record that stores them."""

from typing import Self

import numpy as np
from pydantic import PositiveFloat, model_validator

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.fit import backtest
from rungwise.fit.backtest import METHODS, OptimaBacktest, Trial
from rungwise.fit.cells import (
    AXES,
    AXIS_WORDS,
    BATCH,
    DECAY,
    LR,
    Swept,
    features,
    group_cells,
    sweeps_in,
)
from rungwise.fit.cliff import fallen, fit_cliff
from rungwise.fit.edges import Neighbour, fall_past_edge, missing_neighbours
from rungwise.fit.priors import Belief, PriorName, require_prior
from rungwise.fit.surface import Surface, fit_surface, form_variance, inverse
from rungwise.fit.valley import CURVATURE, OPTIMUM, RIDGE, SKEW, Valley

Z90 = 1.6449
LEAST_SCATTER = 0.75  # a law that fits its own range closely may still bend outside it
Three = tuple[float, float, float]
Matrix = tuple[tuple[float, ...], ...]


class CellOptimum(Record):
    """One size and length: where the fit puts its optimum, and what its runs leave open."""

    params: PositiveFloat
    tokens: PositiveFloat
    runs: int
    best_loss: float
    best_batch_tokens: PositiveFloat | None  # of the best run
    lr: Estimate | None = None  # None where the setting does not vary in this cell
    batch_tokens: Estimate | None = None
    weight_decay: Estimate | None = None
    missing: tuple[Neighbour, ...] = ()


class PowerLaw(Record):
    """value * (N / params)^params_exponent * (D / tokens)^tokens_exponent"""

    value: float
    params: float
    tokens: float
    params_exponent: Estimate
    tokens_exponent: Estimate


class OptimaLaw(Record):
    """Triples run over the axes: ln rate, ln batch tokens, ln(rate x decay x steps).

    A law is its value at the reference scale, then its exponents in N and in D.
    """

    method: str
    prior: PriorName
    weights: dict[str, float]  # of the estimators
    swept: Swept  # an axis that is not swept holds the rule that the table follows
    reference_params: PositiveFloat
    reference_tokens: PositiveFloat
    optimum: tuple[Three, Three, Three]
    covariance: Matrix  # of the nine numbers in `optimum`
    scatter: Three  # the error of the power-law form, as a multiple of the usual one
    curvature: tuple[Three, Three, Three]  # like the next two, as in valley.py
    skew: Three
    ridge: tuple[float, float]
    cliff: tuple[float, float, float, float]  # a law, then its exponent in the batch
    cliff_covariance: Matrix
    unbracketed: tuple[int, int, int]  # +1 or -1: every cell's best run is at this edge
    overshoot: Three  # how far the fit puts the optimum past that edge, in ln units
    noise: float  # of one run, as a share of its loss
    unstable_runs: int
    fixed_weight_decay: float | None  # where every run used the same
    cells: tuple[CellOptimum, ...]
    backtests: tuple[OptimaBacktest, ...]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for name, size in (("covariance", 9), ("cliff_covariance", 4)):
            if [len(row) for row in getattr(self, name)] != [size] * size:
                raise ValueError(f"{name} must have {size} rows of {size} numbers.")
            if np.linalg.eigvalsh(getattr(self, name))[0] < -1e-13:
                raise ValueError(f"{name} has a negative variance. Fit the runs again.")
        if not self.cells:
            raise ValueError("cells is empty.")
        return self

    @property
    def valley(self) -> Valley:
        groups = (self.optimum, self.curvature, self.skew, self.ridge)
        return Valley(np.concatenate([np.ravel(group) for group in groups]), self.swept)

    @property
    def cliff_belief(self) -> Belief:
        return Belief(np.array(self.cliff), np.array(self.cliff_covariance))

    @property
    def scales(self) -> Floats:
        return np.log([(cell.params, cell.tokens) for cell in self.cells])

    def at(self, params: float, tokens: float) -> Floats:
        reference = np.log([self.reference_params, self.reference_tokens])
        return features(np.log([params, tokens]), reference)

    def power_laws(self) -> dict[str, PowerLaw]:
        """For the swept settings. Weight decay is given by its timescale, B / (lr x decay x D)."""
        doubts = Z90 * np.sqrt(np.diag(self.covariance)).reshape(3, 3)
        laws = {}
        for axis, name in enumerate(("lr", "batch_tokens", "timescale")):
            level, *exponents = np.array(self.optimum[axis]) * (-1 if axis == DECAY else 1)
            in_params, in_tokens = (
                Estimate(value=value, low=value - doubt, high=value + doubt)
                for value, doubt in zip(exponents, doubts[axis, 1:], strict=True)
            )
            if self.swept[axis]:
                laws[name] = PowerLaw(
                    value=np.exp(level),
                    params=self.reference_params,
                    tokens=self.reference_tokens,
                    params_exponent=in_params,
                    tokens_exponent=in_tokens,
                )
        return laws


def fit_optima(table: RunTable, *, prior: str = "published", method: str = "default") -> OptimaLaw:
    require_prior(prior)
    require_method(method)
    cells = sweeps_in(group_cells(table))
    if not len(cells):
        raise InputError(
            "No two finished runs of one size and length differ in learning rate, batch or "
            "weight decay, so the table says nothing about their optima. At two sizes, repeat a "
            "run at half and at twice its rate."
        )
    surface = fit_surface(cells, prior)
    optima = _cell_optima(surface, table)
    laws, trials = backtest.estimate_laws(surface, prior), backtest.run_trials(cells, prior)
    weights = {method: 1.0}
    if method == "default":
        bracketed = float(np.mean([not cell.missing for cell in optima]))
        weights = backtest.blend_weights(cells, trials, surface.noise, bracketed)
    unbracketed = [_common_edge(optima, name) for name in AXES]
    decays = np.unique(table.weight_decay[cells.row])
    fields = {
        "method": method,
        "prior": prior,
        "weights": weights,
        "reference_params": max(cell.params for cell in optima),
        "reference_tokens": max(cell.tokens for cell in optima),
        "optimum": backtest.blend(laws, weights).tolist(),
        "covariance": _covariance(surface, laws, weights).tolist(),
        "scatter": _form_error(surface, trials, weights).tolist(),
        **_shape_fields(surface, prior),
        "unbracketed": unbracketed,
        "overshoot": _overshoot(surface, table, np.array(unbracketed)).tolist(),
        "fixed_weight_decay": decays[0] if len(decays) == 1 and decays[0] >= 0 else None,
        "cells": optima,
        "backtests": [backtest.summarize(cells, trial) for trial in trials],
    }
    return OptimaLaw.parse(fields, "The fit of the optima")


def require_method(name: str) -> None:
    if name not in METHODS:
        raise InputError(f"The method {name!r} is not known. Choose from {', '.join(METHODS)}.")


def log_estimate(value: float, centre: float, deviation: float) -> Estimate:
    """From logarithms. The interval is around `centre`, stretched to hold the value."""
    low, high = min(value, centre - Z90 * deviation), max(value, centre + Z90 * deviation)
    return Estimate(value=np.exp(value), low=np.exp(low), high=np.exp(high))


def describe_missing(cell: CellOptimum, run: Neighbour) -> str:
    word = AXIS_WORDS[AXES.index(run.setting)]
    batch = f"batch {format_count(run.batch_tokens)} tokens" if run.batch_tokens else ""
    rate = f"lr {run.lr:.3g}" if run.lr else ""
    decay = f"weight decay {run.weight_decay:.3g}" if run.weight_decay else ""
    return (
        f"At {format_count(cell.params)} parameters and {format_count(cell.tokens)} tokens, the "
        f"best {word} is at the {'upper' if run.direction > 0 else 'lower'} edge of those tried. "
        f"Add a run at {', '.join(filter(None, (rate, batch, decay)))}."
    )


def _covariance(surface: Surface, laws: dict[str, Floats], weights: dict[str, float]) -> Floats:
    """The surface's own, plus the disagreement among the estimators, or with the surface."""
    chosen, covariance = backtest.blend(laws, weights), inverse(surface.precision)[OPTIMUM, OPTIMUM]
    for name, weight in (weights if len(weights) > 1 else {"surface": 1.0}).items():
        covariance += weight * np.outer(laws[name] - chosen, laws[name] - chosen)
    return covariance


def _shape_fields(surface: Surface, prior: str) -> dict[str, object]:
    cliff, parameters = fit_cliff(surface, prior), surface.valley.parameters
    return {
        "swept": surface.cells.swept,
        "curvature": parameters[CURVATURE].reshape(3, 3).tolist(),
        "skew": parameters[SKEW].tolist(),
        "ridge": parameters[RIDGE].tolist(),
        "cliff": cliff.mean.tolist(),
        "cliff_covariance": cliff.covariance.tolist(),
        "noise": surface.noise,
        "unstable_runs": int(fallen(surface).sum()),
    }


def _cell_optima(surface: Surface, table: RunTable) -> list[CellOptimum]:
    cells, covariance = surface.cells, inverse(surface.precision)
    centres = surface.valley.optimum(surface.at, surface.shifts)
    varies = cells.varied(cells.known)
    optima = []
    for number, (centre, (params, tokens)) in enumerate(
        zip(centres, np.exp(cells.scales), strict=True)
    ):
        gradient = surface.optimum_gradient(number)
        deviation = np.sqrt(np.diag(gradient @ covariance @ gradient.T))
        centre[DECAY] += centre[BATCH] - centre[LR] - np.log(tokens)
        runs = table.take(cells.row[cells.cell == number])
        best = np.nanargmin(cells.log_loss[cells.cell == number])
        axes = np.flatnonzero(varies[number])
        optima.append(
            CellOptimum(
                params=round(params, 3),
                tokens=round(tokens, 3),
                runs=len(runs),
                best_loss=runs.loss[best],
                best_batch_tokens=runs.batch_tokens[best] if runs.batch_tokens[best] > 0 else None,
                missing=tuple(missing_neighbours(runs, {AXES[axis]: 2 for axis in axes})),
                **{AXES[i]: log_estimate(centre[i], centre[i], deviation[i]) for i in axes},
            )
        )
    return optima


def _common_edge(optima: list[CellOptimum], name: str) -> int:
    """The side on which every cell that varies this setting is open, or 0."""
    sides = {
        sum(run.direction for run in cell.missing if run.setting == name)
        for cell in optima
        if getattr(cell, name)
    }
    return sides.pop() if len(sides) == 1 else 0


def _overshoot(surface: Surface, table: RunTable, side: Floats) -> Floats:
    cells = surface.cells
    past = side * (surface.valley.optimum(surface.at, surface.shifts)[cells.cell] - cells.settings)
    nearest = np.full((len(cells), 3), np.inf)
    np.minimum.at(nearest, cells.cell, np.nan_to_num(past))
    overshoot = np.maximum(np.median(nearest, axis=0), 0)
    # The surface takes one wall of a valley for a shallow valley nearby, so ask the runs too.
    for axis in np.flatnonzero(side[:DECAY]):
        outward, loss = side[axis] * cells.settings[:, axis], table.loss[cells.row]
        members = (cells.cell == cell for cell in range(len(cells)))
        found = [fall_past_edge(outward[own], loss[own], surface.noise) for own in members]
        if known := [distance for distance in found if distance is not None]:
            overshoot[axis] = max(overshoot[axis], np.median(known))
    return np.asarray(overshoot)


def _form_error(surface: Surface, trials: list[Trial], weights: dict[str, float]) -> Floats:
    """The scatter of the cells, widened by as much as the held-out optima were missed."""
    centres = surface.valley.optimum(surface.at, surface.shifts)
    scatter, squares = np.maximum(surface.scatter, LEAST_SCATTER), [np.ones(3)]
    for trial in trials:
        at = features(surface.cells.scales[trial.held_out], trial.surface.reference)
        errors = centres[trial.held_out] - at @ backtest.blend(trial.laws, weights).T
        blocks = inverse(trial.surface.precision)[OPTIMUM, OPTIMUM].reshape(3, 3, 3, 3)
        variance = np.einsum("ci,aiaj,cj->ca", at, blocks, at)
        variance += np.outer(form_variance(at[:, 1:]), scatter**2)
        squares.append(np.mean(errors**2 / variance, axis=0))
    return np.asarray(scatter * np.sqrt(np.maximum(np.mean(squares, axis=0), 1)))
