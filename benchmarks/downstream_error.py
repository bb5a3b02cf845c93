"""Predict the largest models' accuracy from the ladders of Bhagia et al. and Gadre et al. 2024.

Usage: python benchmarks/downstream_error.py DATA_FOLDER
"""

import argparse
from pathlib import Path

import numpy as np

from rungwise.decide.downstream import forecast_accuracy
from rungwise.readers.tables import groups, read_runs

HEADLINE = ("mmlu", "hellaswag", "piqa", "socialiqa")


def score(ladder, targets, tasks=()):
    """Print each prediction. Returns its task, its error in points and whether it is covered."""
    scores = []
    for row in range(len(targets)):
        params, tokens = targets.params[row], targets.tokens[row]
        for task in forecast_accuracy(ladder, params, tokens, tasks=tasks).tasks:
            measured, guess = targets.extra[f"acc_{task.task}"][row], task.accuracy
            shown = "refused"
            if guess:
                error = 100 * (guess.value - measured)
                scores.append((task.task, abs(error), guess.low <= measured <= guess.high))
                shown = f"{guess.value:.1%} ({guess.low:.1%} to {guess.high:.1%}), {error:+.1f}"
            print(f"  {params / 1e9:.1f}B {task.task}: measured {measured:.1%}, predicted {shown}")
    return scores


def summarise(name, scores):
    _, errors, covered = zip(*scores, strict=True)
    print(f"{name}: {np.mean(errors):.2f} points, {sum(covered)} of {len(scores)} in the interval")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    roles = groups(read_runs(data / "olmo_ladder.csv").table, "role")
    olmo = score(roles["ladder"], roles["target"])
    summarise("OLMo, four tasks", [row for row in olmo if row[0] in HEADLINE])
    summarise("OLMo, all predicted", olmo)
    gadre = []
    for runs in groups(read_runs(data / "gadre_overtraining.csv").table, "dataset").values():
        largest = runs.params > 5e9
        gadre += score(runs.take(~largest), runs.take(largest), ["avg17"])
    summarise("Gadre, mean of 17 tasks", gadre)
