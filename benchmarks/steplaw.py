"""Step Law's grids (Li et al. 2025), their splits, and the regret of a recommendation."""

from pathlib import Path

import numpy as np
import pandas as pd

from rungwise.core.runs import RunTable
from rungwise.fit.optima import fit_optima
from rungwise.fit.recommend import recommend

# Per table: its column of sizes, then per split its name, what is fitted and what is predicted.
SPLITS = {
    "steplaw_dense.csv": (
        "N",
        [
            ("N < 500M", "N < 5e8", "N > 5e8"),
            ("N < 300M", "N < 3e8", "N > 3e8"),
            ("D <= 25B", "D <= 25e9", "D > 30e9"),
            ("N < 500M and D <= 25B", "N < 5e8 and D <= 25e9", "N > 5e8 or D > 30e9"),
        ],
    ),
    "steplaw_moe.csv": (
        "Na",
        [
            ("active N < 1B", "Na < 1e9", "Na > 1e9"),
            ("active N < 300M", "Na < 3e8", "Na > 3e8"),
            ("D <= 8B", "D <= 8e9", "D > 8e9"),
            ("active N < 1B and D <= 8B", "Na < 1e9 and D <= 8e9", "Na > 1e9 or D > 8e9"),
        ],
    ),
}


def splits(folder: Path, name: str) -> list[tuple[str, RunTable, RunTable]]:
    frame, (size, queries) = pd.read_csv(folder / name), SPLITS[name]

    def table(query: str) -> RunTable:
        runs = frame.query(query)
        return RunTable.of(
            params=runs[size],
            tokens=runs["D"],
            lr=runs["lr"],
            batch_tokens=2048 * runs["bs"],
            loss=runs["smooth loss"],
        )

    return [(label, table(fitted), table(held_out)) for label, fitted, held_out in queries]


def cells_of(runs: RunTable) -> list[RunTable]:
    scales = np.unique(np.column_stack([runs.params, runs.tokens]), axis=0)
    return [runs.take((runs.params == n) & (runs.tokens == d)) for n, d in scales]


def nearest(cell: RunTable, lr: float, batch_tokens: float) -> int:
    return int(np.argmin(np.log(cell.lr / lr) ** 2 + np.log(cell.batch_tokens / batch_tokens) ** 2))


def regret(fitted: RunTable, held_out: RunTable, method: str = "default") -> float:
    """The run nearest to the recommendation, above its cell's best. NaN if one is refused."""
    law, regrets = fit_optima(fitted, prior="none", method=method), []
    for cell in cells_of(held_out):
        recipe = recommend(law, cell.params[0], cell.tokens[0])
        if not (recipe.lr and recipe.at_batch_tokens):
            return np.nan
        chosen = nearest(cell, recipe.lr.value, recipe.at_batch_tokens)
        regrets.append(cell.loss[chosen] / np.nanmin(cell.loss) - 1)
    return float(np.mean(regrets))
