"""How much loss the recommended rate and batch cost in larger cells, with published priors off.

python benchmarks/regret.py DATA_FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from steplaw import SPLITS, cells_of, regret, splits

from rungwise.core.runs import RunTable
from rungwise.fit.backtest import METHODS, WORST_REGRET
from rungwise.fit.optima import fit_optima
from rungwise.fit.recommend import recommend
from rungwise.fit.simulate import Laboratory, grid

TARGET = (1.6e9, 6.4e10)  # 8x the largest simulated size and length


def show(title: str, rows: dict[str, dict[str, float]], *, mean: bool = True) -> None:
    frame = pd.DataFrame(rows).T
    if mean:
        frame.loc["mean"] = frame.mean(skipna=False)
    print(f"\n{title}\n{frame.to_string(float_format='{:.3%}'.format, na_rep='refused')}")


def rate_only_splits(folder: Path) -> list[tuple[str, RunTable, RunTable]]:
    """Li, Kudugunta and Zettlemoyer 2025: three rates per cell, at one batch."""
    frame = pd.read_csv(folder / "misfitting_lr.csv")
    frame = frame[frame.groupby(["params", "tokens"])["lr"].transform("nunique") > 1]
    columns = {name: frame[name] for name in ("tokens", "lr", "batch_tokens", "loss")}
    runs = RunTable.of(params=frame["params_non_embedding"], **columns)
    kept = {
        "N < 60M": runs.params < 6e7,
        "N < 100M": runs.params < 1e8,
        "D < 2B": runs.tokens < 2e9,
    }
    return [(name, runs.take(rows), runs.take(~rows)) for name, rows in kept.items()]


def simulated(seed: int, runs_per_cell: int | None) -> tuple[Laboratory, RunTable]:
    """A factor-2 grid of 7 rates and 5 batches, centred on a guess, at 3 sizes and 3 lengths."""
    rng = np.random.default_rng(seed)
    laboratory = Laboratory.random(seed, params=1e8, tokens=4e9)
    rate, batch, _ = np.exp(laboratory.levels + rng.normal(0, 0.4, 3))
    runs = grid(
        params=[5e7, 1e8, 2e8],
        tokens=[2e9, 4e9, 8e9],
        lr=rate * 2.0 ** np.arange(-3, 4),
        batch_tokens=batch * 2.0 ** np.arange(-2, 3),
    )
    if runs_per_cell:
        rows = np.arange(len(runs)).reshape(len(cells_of(runs)), -1)
        runs = runs.take(rng.permuted(rows, axis=1)[:, :runs_per_cell].ravel())
    return laboratory, laboratory.train(runs, rng)


def score(laboratory: Laboratory, runs: RunTable, method: str) -> dict[str, float]:
    recipe = recommend(fit_optima(runs, prior="none", method=method), *TARGET)
    if not (recipe.lr and recipe.batch_tokens):
        return {"regret": WORST_REGRET, "refused": 1}
    params, tokens = TARGET
    run = RunTable.of(
        params=params, tokens=tokens, lr=recipe.lr.value, batch_tokens=recipe.batch_tokens.value
    )
    rate, batch, _ = np.exp(laboratory.optimum(*TARGET)[0])
    return {
        "regret": min(laboratory.regret(run)[0], WORST_REGRET),
        "refused": 0,
        "expected regret": recipe.expected_regret,
        "lr covered": float(recipe.lr.low <= rate <= recipe.lr.high),
        "batch covered": float(recipe.batch_tokens.low <= batch <= recipe.batch_tokens.high),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds steplaw_*.csv and misfitting_lr.csv")
    parser.add_argument("--laboratories", type=int, default=200)
    options = parser.parse_args()
    tables = {name: splits(options.data, name) for name in SPLITS}
    tables["misfitting_lr.csv"] = rate_only_splits(options.data)
    for name, table_splits in tables.items():
        rows = {
            label: {method: regret(fitted, held_out, method) for method in METHODS}
            for label, fitted, held_out in table_splits
        }
        show(f"Regret on {name}, by what was fitted", rows)
    for title, runs_per_cell in (("full grids", None), ("8 random runs per cell", 8)):
        worlds = [simulated(seed, runs_per_cell) for seed in range(options.laboratories)]
        rows = {
            method: pd.DataFrame([score(*world, method) for world in worlds]).mean().to_dict()
            for method in METHODS
        }
        show(f"{len(worlds)} simulated laboratories, {title}", rows, mean=False)


if __name__ == "__main__":
    main()
