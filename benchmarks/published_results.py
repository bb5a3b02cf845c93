"""Published coefficients, refitted from the public tables; and whether every table loads.

python benchmarks/published_results.py DATA_FOLDER
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from rungwise.fit.loss import fit_loss, fit_repetition
from rungwise.readers.tables import groups, read_runs

# Porian et al. 2024: the exponent of the optimal N in C, on RefinedWeb and on OpenWebText2.
PORIAN = {
    "base-long-kaplan-kaplan": (0.835, 0.864),
    "base-long-kaplan-standard": (0.706, 0.699),
    "base-short-kaplan-standard": (0.602, 0.603),
    "base-short-chinchilla-standard": (0.571, 0.574),
    "tuned-short-const-standard": (0.497, 0.518),
}
# Muennighoff et al. 2023 hold this law, fitted on other runs, fixed while fitting R_D and R_N.
SINGLE_EPOCH = {"E": 1.86914, "A": 520.825, "B": 1487.716, "alpha": 0.3526596, "beta": 0.3526596}


def comparisons(folder):
    """Name, refitted, published, tolerance."""
    points = read_runs(folder / "chinchilla_points.csv").table
    found = fit_loss(points.take(np.argsort(points.loss)[:240]), law="chinchilla").coefficients
    for name, published in {"E": 1.8169, "alpha": 0.34781, "beta": 0.36585}.items():
        yield f"Besiroglu {name}", found[name], published, 0.01
    experiments = groups(read_runs(folder / "porian_isoflop.csv").table, "experiment")
    for name, exponents in PORIAN.items():
        for data, published in zip(("rw", "owt2"), exponents, strict=True):
            found = fit_loss(experiments[f"{data}-{name}"], law="isoflop").coefficients
            yield f"Porian {data}-{name}", found["params_exponent"], published, 0.02
    found = fit_loss(read_runs(folder / "llama3_isoflop.csv").table, law="isoflop").coefficients
    yield "Llama 3 tokens exponent", found["tokens_exponent"], 0.537, 0.001
    runs = read_runs(folder / "muennighoff_data_constrained.csv", where=["in_paper_fit=true"]).table
    found = fit_repetition(runs, SINGLE_EPOCH)
    yield "Muennighoff R_D, their single-epoch law", found["R_D"], 15.388, 0.05
    yield "Muennighoff R_N, their single-epoch law", found["R_N"], 5.310, 0.05
    found = fit_loss(runs, law="repeated-data").coefficients
    yield "Muennighoff R_D, single-epoch law refitted", found["R_D"], 15.388, None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for path in sorted(folder.glob("*.csv")):
        reading = read_runs(path)
        aside = sum(rows.count for rows in reading.set_aside)
        print(f"{path.name:48}{len(reading.table):6} runs read, {aside} set aside")
    missed = False
    for name, found, published, tolerance in comparisons(folder):
        if tolerance is None:
            verdict = "for comparison"
        else:
            verdict = f"{'within' if abs(found - published) <= tolerance else 'MISSED'} {tolerance}"
        missed |= verdict.startswith("MISSED")
        print(f"{name:48}{found:9.4f}  published {published:7.4f}  {verdict}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
