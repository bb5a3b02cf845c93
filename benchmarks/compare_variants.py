"""Muon against AdamW in Wen et al. 2025, and the errors of `compare` on simulated ladders.

Usage: python benchmarks/compare_variants.py DATA_FOLDER [--ladders 100]
"""

import argparse
from pathlib import Path

import numpy as np

from rungwise.decide.compare import compare_variants
from rungwise.decide.simulate import simulated_ladder
from rungwise.readers.tables import groups, read_runs

FINE_GRID = tuple(0.004 * 2 ** (step / 3) for step in range(-6, 7))
# What both variants share, and what the second has of its own.
SCENES = {
    "equal": ({}, {}),
    "equal, no repeated seed": ({"seeds": 1}, {}),
    "equal, noise 1%": ({"noise": 0.01}, {}),
    "equal, noise 1%, no repeated seed": ({"noise": 0.01, "seeds": 1}, {}),
    "equal, noise mostly per size": ({"shared": 0.95}, {}),
    "equal, one tuned on 13 rates and one on 5": ({}, {"rates": FINE_GRID}),
    "1.3 times better": ({}, {"multiplier": 1.3}),
}


def show(estimate):
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"


def muon(data):
    table = read_runs(
        data / "marin_optimizers.csv",
        columns={"params": "params_non_embedding"},
        where=["optimizer=adamw|muon"],
    ).table
    comparison = compare_variants(groups(table, "optimizer"))
    variant = comparison.variants[1]
    print("Muon over AdamW. The paper counts tokens, and finds about 1.4 falling to 1.1.")
    for level in variant.by_size:
        print(f"  {level.at:.3g}: tokens {show(level.tokens_multiplier)}", end="")
        print(f", compute {show(level.multiplier)}")
    print(f"  per tenfold compute: {show(variant.per_tenfold_compute)}, {variant.trend}")
    print(f"  largest size, held out: {show(variant.backtest.predicted)}")
    print(f"  at the largest run: {show(variant.multiplier)}, winner {comparison.winner}")
    print(*(f"  - {caveat}" for caveat in comparison.caveats), sep="\n")


def simulate(ladders):
    for number, (name, (both, own)) in enumerate(SCENES.items()):
        rng, won, covered = np.random.default_rng(number), 0, 0
        for _ in range(ladders):
            tables = {"a": simulated_ladder(rng, **both), "b": simulated_ladder(rng, **both, **own)}
            comparison = compare_variants(tables)
            estimate = comparison.variants[1].multiplier
            won += comparison.winner is not None
            covered += estimate.low <= own.get("multiplier", 1) <= estimate.high
        print(f"{name}: a winner in {won / ladders:.0%}, truth inside in {covered / ladders:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ladders", type=int, default=100)
    arguments = parser.parse_args()
    muon(arguments.data)
    simulate(arguments.ladders)
