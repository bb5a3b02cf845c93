"""Hold out the largest size of Clark et al. 2022, and ask which size Step Law's optima follow.

Usage: python benchmarks/sparsity_error.py DATA_FOLDER
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from rungwise.decide.sparsity_law import fit_sparsity
from rungwise.fit.cells import group_cells
from rungwise.fit.result import fit_runs
from rungwise.readers.tables import read_runs

MAIN_LAYOUT = ["top_k=1", "routing_frequency=0.5", "flop_increase=1"]


def clark(data):
    for router in ("S-Base", "RL-R", "Hash"):
        where = [*MAIN_LAYOUT, f"router_type=Dense|{router}"]
        table = read_runs(data / "clark_moe.csv", where=where).table
        active = table.extra["active_params"]
        law, held = fit_sparsity(table.take(active < 1e9)), table.take(active > 1e9)
        runs = zip(held.extra["active_params"], held.tokens, held.extra["num_experts"], strict=True)
        value, low, high = np.array([[*dict(law.predict(*run)).values()] for run in runs]).T
        errors, covered = np.abs(value / held.loss - 1), (low <= held.loss) & (held.loss <= high)
        print(f"{router}: mean error {errors.mean():.2%}, worst {errors.max():.2%}, ", end="")
        print(f"{covered.sum()} of {len(held)} in the interval")


def regret(fit, table):
    """Per cell, the loss of the run nearest to the recommendation, above the cell's best."""
    cell = group_cells(table).cell
    for runs in (table.take(cell == number) for number in np.unique(cell)):
        best = fit.predict(runs.params[0], runs.tokens[0])
        if best.lr and best.batch_tokens:
            offsets = np.log([runs.lr / best.lr.value, runs.batch_tokens / best.batch_tokens.value])
            yield runs.loss[np.hypot(*offsets).argmin()] / np.nanmin(runs.loss) - 1


def total_or_active(data):
    columns = {"loss": "smooth loss"}
    dense = read_runs(data / "steplaw_dense.csv", columns=columns, constants={"seq_len": "2048"})
    sparse = read_runs(data / "steplaw_moe.csv", columns=columns).table
    from_dense, active = fit_runs(dense.table, prior="none"), sparse.extra["active_params"]
    for name, params in (("total", sparse.params), ("active", active)):
        table = replace(sparse, params=params)
        within = [
            cell
            for held in (active == size for size in np.unique(active))
            for cell in regret(fit_runs(table.take(~held), prior="none"), table.take(held))
        ]
        across = list(regret(from_dense, table))
        print(f"{name} parameters, loss above the best run:")
        print(f"  from the dense runs: {np.mean(across):.3%} ({len(across)} cells)")
        print(f"  from the other three expert models: {np.mean(within):.3%} ({len(within)} cells)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    clark(data)
    total_or_active(data)
