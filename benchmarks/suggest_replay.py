"""Replay `suggest` against a finished grid, beside random search and Optuna's TPE per cell.

    python benchmarks/suggest_replay.py DATA_FOLDER --plot docs/images/suggest.png

Every search picks among the 951 small runs of steplaw_dense.csv, and the same estimator, with
published priors off, turns its picks into recommendations for the larger cells.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from steplaw import cells_of, nearest, regret, splits

from rungwise.core.errors import InputError
from rungwise.core.runs import RunTable
from rungwise.fit.cells import join_tables
from rungwise.fit.rehearse import rounds
from rungwise.fit.suggest import suggest
from rungwise.report.style import BLUE, GREEN, MUTED, ORANGE, figure_style, log_axis, new_figure

SHARES = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16)
MOST_ROUNDS = 15


def by_suggest(grid: RunTable, held_out: RunTable, budget: float, seed: int) -> RunTable:
    def keys(runs: RunTable) -> list[tuple[float, ...]]:
        return list(zip(runs.params, runs.tokens, runs.lr, runs.batch_tokens, strict=True))

    losses = dict(zip(keys(grid), grid.loss, strict=True))
    scales = np.array([(cell.params[0], cell.tokens[0]) for cell in cells_of(held_out)])
    targets = RunTable.of(params=scales[:, 0], tokens=scales[:, 1])
    blind = replace(grid, loss=np.full(len(grid), np.nan))
    tables = list(
        rounds(
            lambda runs: suggest(
                runs, targets, budget_flops=budget, candidates=blind, prior="none", seed=seed
            ),
            lambda runs: replace(runs, loss=np.array([losses[key] for key in keys(runs)])),
        )
    )
    return tables[:MOST_ROUNDS][-1]


def by_chance(grid: RunTable, _: RunTable, budget: float, seed: int) -> RunTable:
    picked = []
    for row in np.random.default_rng(seed).permutation(len(grid)):
        if grid.flops[row] <= budget:
            picked.append(row)
            budget -= grid.flops[row]
    return grid.take(np.array(picked))


def by_tpe(grid: RunTable, _: RunTable, budget: float, seed: int) -> RunTable:
    """An even share of the compute for each cell, the dearest first so that none is lost."""
    runs, cells = grid.take(np.arange(0)), sorted(cells_of(grid), key=lambda cell: -cell.flops[0])
    for index, cell in enumerate(cells):
        affordable = int(budget / (len(cells) - index) / cell.flops[0])
        sampler = optuna.samplers.TPESampler(seed=100 * seed + index, n_startup_trials=5)
        study, picked = optuna.create_study(sampler=sampler), set()
        while len(picked) < affordable and len(study.trials) < 5 * affordable:
            trial = study.ask()
            settings = (
                trial.suggest_float(name, values.min(), values.max(), log=True)
                for name, values in (("lr", cell.lr), ("batch", cell.batch_tokens))
            )
            picked.add(row := nearest(cell, *settings))  # a repeat is free
            study.tell(trial, cell.loss[row])
        runs = join_tables(runs, cell.take(np.array(sorted(picked), dtype=int)))
        budget -= len(picked) * cell.flops[0]
    return runs


SEARCHES = {"rungwise suggest": by_suggest, "Optuna TPE per cell": by_tpe, "random": by_chance}


def scored(runs: RunTable, held_out: RunTable) -> float:
    try:
        return regret(runs, held_out)
    except InputError:
        return np.nan


@figure_style()
def plot(results: pd.DataFrame, whole_grid: float, path: Path) -> None:
    figure, (axes,) = new_figure((6.4, 3.8))
    for name, colour in zip(SEARCHES, (BLUE, ORANGE, GREEN), strict=True):
        regrets = results[results["search"] == name].groupby("share")["regret"]
        answered = regrets.count() >= regrets.size() / 2
        mean, error = 100 * regrets.mean()[answered], 100 * regrets.sem()[answered]
        axes.plot(100 * mean.index, mean, "o-", color=colour, label=name)
        axes.fill_between(
            100 * mean.index, mean - error, mean + error, color=colour, alpha=0.15, lw=0
        )
    axes.axhline(100 * whole_grid, color=MUTED, ls="--", label="Step Law's method, on every run")
    log_axis(axes, "x", "compute, % of the whole grid's")
    log_axis(axes, "y", "loss above the best run, %")
    axes.set_title("Regret in larger, held-out cells (mean and its standard error)")
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0.93))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds steplaw_dense.csv and steplaw_moe.csv")
    parser.add_argument("--table", default="steplaw_dense.csv")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    _, grid, held_out = splits(options.data, options.table)[-1]
    rows = []
    for share in SHARES:
        for name, search in SEARCHES.items():
            for seed in range(options.seeds):
                runs = search(grid, held_out, share * grid.flops.sum(), seed)
                spent = runs.flops.sum() / grid.flops.sum()
                rows.append((share, name, scored(runs, held_out), len(runs), spent))
    results = pd.DataFrame(rows, columns=["share", "search", "regret", "runs", "spent"])
    summary = results.groupby(["share", "search"]).agg(
        regret=("regret", "mean"),
        answered=("regret", "count"),
        runs=("runs", "mean"),
        spent=("spent", "mean"),
    )
    print(summary.to_string(formatters={"regret": "{:.3%}".format, "spent": "{:.2%}".format}))
    whole_grid = regret(grid, held_out, "step-law")
    print(f"Step Law's method on all {len(grid)} runs: {whole_grid:.3%}")
    if options.plot:
        plot(results, whole_grid, options.plot)


if __name__ == "__main__":
    main()
