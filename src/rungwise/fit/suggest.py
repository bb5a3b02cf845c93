"""The next round of runs, from the runs so far and a total budget. It keeps no state."""

from dataclasses import replace

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.cells import AXES, Ints, group_cells, join_tables
from rungwise.fit.design import Search
from rungwise.fit.lattice import lattice
from rungwise.fit.optimizer import optimizer_of
from rungwise.fit.priors import require_prior
from rungwise.fit.support import require_target

ROUNDS = 10  # each spends at least a tenth of the budget, until it is gone
USUAL_COUNT = 12  # with a budget for more runs than this per round, larger ones are preferred
PLANNED_RUNS = 120
SAME_VALUE = 0.002


class SuggestedRun(Record):
    params: int
    tokens: int
    lr: float | None
    batch_tokens: int | None
    weight_decay: float | None
    flops: float  # 6ND


class Suggestion(Shown, Record):
    trials: tuple[SuggestedRun, ...]
    budget_flops: float
    spent_flops: float  # by the runs already made
    caveats: tuple[str, ...] = ()

    def table(self) -> RunTable:
        """The trials, without losses."""
        n, d, rate, batch, decay = (
            np.array([getattr(trial, name) for trial in self.trials], dtype=float)
            for name in ("params", "tokens", *AXES)
        )
        return RunTable.of(params=n, tokens=d, lr=rate, batch_tokens=batch, weight_decay=decay)

    def parts(self) -> list[Part]:
        spent, budget = map(format_count, (self.spent_flops, self.budget_flops))
        parts = [Part(f"Spent {spent} of {budget} FLOPs (6ND).")]
        if trials := self.trials:
            names = [n for n in ("params", "tokens", *AXES) if getattr(trials[0], n) is not None]
            rows = [[str(getattr(trial, name)) for name in names] for trial in trials]
            cost = format_count(sum(trial.flops for trial in trials))
            parts += [
                Part(f"Next, for {cost} FLOPs", names, rows),
                Part(
                    "Add each run to the table with its loss (nan if it diverged), and ask again."
                ),
            ]
        return [*parts, *listed("Caveats", self.caveats)]


def suggest(
    table: RunTable,
    targets: RunTable,
    *,
    budget_flops: float,
    candidates: RunTable | None = None,
    count: int | None = None,
    prior: str = "published",
    seed: int = 0,
) -> Suggestion:
    """Plan all that is left of the budget, and propose the cheapest tenth of that plan.

    The cheap runs come first so that the dear ones are placed once the optimum is roughly known.
    """
    require_prior(prior)
    optimizer_of(table)  # refuses a mixture
    if not 0 < budget_flops < np.inf or (count is not None and count < 1):
        raise InputError("The budget and the count must be positive numbers.")
    for params, tokens in zip(targets.params, targets.tokens, strict=True):
        require_target(params, tokens)
    spent = spent_flops(table)
    left = (budget_flops - spent) * (1 - 1e-9)
    done = Suggestion(trials=(), budget_flops=budget_flops, spent_flops=spent)
    if left <= 0:
        return done.replace(caveats=("The budget is spent. Fit the runs with `rungwise fit`.",))
    offered = lattice(table, targets, budget_flops, prior) if candidates is None else candidates
    offered = _unrun(table, offered)
    offered = offered.take(offered.flops <= left)
    search = Search.of(table, targets, offered, prior=prior, seed=seed)
    if search is None:
        reason = (
            f"No new run that compares settings fits in the {format_count(left)} FLOPs that are "
            "left. Fit the runs with `rungwise fit`, or raise the budget."
        )
        return done.replace(caveats=(reason,))
    rows = _next_round(search, left, budget_flops / ROUNDS, count)
    chosen = offered.take(np.searchsorted(offered.trunk, rows))
    return done.replace(trials=tuple(_trial(chosen, row) for row in range(len(chosen))))


def spent_flops(table: RunTable) -> float:
    """6ND. The checkpoints of one run cost what its longest does."""
    columns = [table.trunk, table.params, *(getattr(table, name) for name in AXES)]
    run = np.unique(np.nan_to_num(np.column_stack(columns)), axis=0, return_inverse=True)[1].ravel()
    costs = np.zeros(len(table))
    np.maximum.at(costs, run, 6 * table.params * table.tokens)
    return float(costs.sum())


def _unrun(table: RunTable, candidates: RunTable) -> RunTable:
    """The distinct candidates that are not in the table, each as a trunk that costs 6ND."""
    if not len(candidates):
        return candidates
    if len(table) and candidates.params_convention not in ("params", table.params_convention):
        raise InputError(
            f"The runs count {table.params_convention} and the candidates "
            f"{candidates.params_convention}. Give both the same column."
        )
    both, keys = join_tables(table, candidates), []
    for name, swept in zip(AXES, group_cells(table).swept, strict=True):
        if np.isfinite(getattr(candidates, name)).any():
            if not len(table) or np.isfinite(getattr(table, name)).any():
                keys.append(_same_values(getattr(both, name)))
        elif swept:
            raise InputError(f"The runs vary {name}, so the candidates need that column too.")
    identity = np.column_stack([group_cells(both).cell, *keys])
    first = np.sort(np.unique(identity, axis=0, return_index=True)[1]) - len(table)
    new = candidates.take(first[first >= 0])
    return replace(new, flops=6 * new.params * new.tokens, trunk=np.arange(len(new)))


def _same_values(values: Floats) -> Ints:
    """One number for values that differ only by rounding."""
    distinct, place = np.unique(np.nan_to_num(values), return_inverse=True)
    starts = np.append(False, distinct[1:] > distinct[:-1] * (1 + SAME_VALUE))
    return np.asarray(np.cumsum(starts)[place])


def _next_round(search: Search, left: float, allowance: float, count: int | None) -> list[int]:
    most = max(
        min(int(np.ceil(left / allowance)) * (count or USUAL_COUNT), PLANNED_RUNS), count or 0
    )
    for overhead in (0.2, 1, 5, 1000):  # per run, as a share of the average run's cost
        plan = search.plan(left, count=most + 1, overhead=overhead * left / most)
        if len(plan) <= most:
            break
    else:
        if count:  # rounds are scarcer than FLOPs, so the most useful runs go first
            return [trunk for trunk, _ in plan[:count]]
    plan.sort(key=lambda pick: pick[1])
    totals = np.cumsum([0.0, *(cost for _, cost in plan)])
    size = count or int(np.searchsorted(totals, allowance))
    if not search.cells.finished.any():  # with nothing known, scout cheaply, whatever the pace
        return [trunk for trunk, _ in plan[: count or min(size, USUAL_COUNT)]]
    if not count and totals[-1] < 1.5 * allowance:
        size = len(plan)  # too little would be left for a round of its own
    elif not count and totals[-1] - totals[-1 - min(USUAL_COUNT, len(plan))] > allowance:
        size = min(size, USUAL_COUNT)
    # The cheapest runs, so many of them, that keep the pace.
    sums = totals[size:] - totals[:-size] if size else totals
    start = max(0, min(int(np.searchsorted(sums, allowance)), len(sums) - 1))
    return [trunk for trunk, _ in plan[start : start + size]]


def _trial(runs: RunTable, row: int) -> SuggestedRun:
    rate, batch, decay = (getattr(runs, name)[row] for name in AXES)
    return SuggestedRun(
        params=round(runs.params[row]),
        tokens=round(runs.tokens[row]),
        lr=rate if rate > 0 else None,
        batch_tokens=round(batch) if batch > 0 else None,
        weight_decay=decay if decay >= 0 else None,
        flops=runs.flops[row],
    )
