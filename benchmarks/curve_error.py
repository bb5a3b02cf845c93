"""Fit the three training curves of Luo et al. 2025, and predict the other six.

Usage: python benchmarks/curve_error.py DATA_FOLDER [--time]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from rungwise.decide.curve import fit_curves
from rungwise.decide.curve_files import read_curve
from rungwise.decide.curve_law import LAWS

WARMUP_STEPS = 2160
TRAINING = ("cosine_24000", "constant_24000", "wsdcon_9")
PAPER = {"25M": 0.00376, "100M": 0.00435, "400M": 0.00484}


def score(folder, law):
    curves = {path.stem: read_curve(path, WARMUP_STEPS) for path in sorted(folder.glob("*.csv"))}
    fit = fit_curves([curves.pop(name) for name in TRAINING], law=law)
    errors, covered = {}, []
    for name, curve in curves.items():
        predicted = fit.predict(curve)
        errors[name] = np.abs(predicted.loss - curve.loss).mean()
        covered.append(np.mean((predicted.low <= curve.loss) & (curve.loss <= predicted.high)))
    return errors, np.mean(covered)


def time_command(folder):
    files = [folder / f"{name}.csv" for name in TRAINING]
    options = ["--warmup-steps", str(WARMUP_STEPS), "--predict", folder / "cosine_72000.csv"]
    start = time.perf_counter()
    command = [sys.executable, "-m", "rungwise", "curve", *files, *options, "--json"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--time", action="store_true", help="time the whole command instead")
    arguments = parser.parse_args()
    for size, paper in PAPER.items():
        folder = arguments.data / "curves" / size
        if arguments.time:
            print(f"{size}: {time_command(folder):.2f} s")
            continue
        for law in LAWS:
            errors, coverage = score(folder, law)
            mean = np.mean(list(errors.values()))
            print(f"{size} {law}: {mean:.5f} (paper {paper}), {coverage:.0%} inside the interval")
            print("   ", ", ".join(f"{name} {error:.4f}" for name, error in errors.items()))
