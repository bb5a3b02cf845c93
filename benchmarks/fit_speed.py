"""Wall time and peak memory of whole `rungwise fit` and `rungwise suggest` commands.

    python benchmarks/fit_speed.py DATA_FOLDER [--repeats 3] [--peer-starts 4500]

The peer is the fit of Hoffmann et al. 2022: L-BFGS on a Huber loss from a grid of 4,500 starts,
with no interval and no backtest. It is timed without its imports. Memory is an upper bound: a
child process inherits the peak of this script.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from rungwise.readers.tables import read_runs

COMMAND = Path(sys.executable).with_name("rungwise")
TARGET = ["--params", "7B", "--tokens", "1T"]


def timed(*words):
    started = time.perf_counter()
    process = subprocess.Popen([COMMAND, *map(str, words), "--json"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"rungwise {words[0]} failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def write(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def write_runs(path, table, *, with_loss=True):
    names = ("params", "tokens", "lr", "batch_tokens", "loss")[: 4 + with_loss]
    return write(path, **{name: getattr(table, name) for name in names})


def large_table(path, rng, *, rows, on_a_grid):
    params, ratio = rng.uniform([0, 0], [7, 6], (rows, 2)).T
    if on_a_grid:
        params, ratio = params.round(), ratio.round()
    params, tokens = (1e7 * 2**params).round(), (5e7 * 2 ** (params + ratio)).round()
    off = rng.uniform(-2, 2, (2, rows))
    lr = 3e-3 * (params / 1e8) ** -0.4 * (tokens / 2e9) ** 0.1 * np.exp(off[0])
    batch = (2.5e5 * (tokens / 2e9) ** 0.5 * np.exp(off[1])).round()
    loss = 1.8 + 480 / params**0.35 + 2100 / tokens**0.37
    loss *= 1 + 0.006 * off[0] ** 2 + 0.003 * off[1] ** 2 + rng.normal(0, 0.001, rows)
    return write(path, params=params, tokens=tokens, lr=lr, batch_tokens=batch, loss=loss)


def peer_seconds(table, starts):
    from scipy.optimize import minimize
    from scipy.special import huber

    log_n, log_d, log_loss = np.log([table.params, table.tokens, table.loss])

    def cost(theta):
        a, b, e, alpha, beta = theta
        predicted = np.logaddexp(np.logaddexp(a - alpha * log_n, b - beta * log_d), e)
        return huber(1e-3, predicted - log_loss).sum()

    scales, exponents = np.arange(0, 30, 5), np.arange(0, 2.5, 0.5)
    grid = np.array(list(product(scales, scales, np.arange(-1, 1.5, 0.5), exponents, exponents)))
    chosen = np.random.default_rng(0).permutation(grid)[:starts]
    started = time.perf_counter()
    best = min((minimize(cost, start, method="L-BFGS-B") for start in chosen), key=lambda r: r.fun)
    seconds = time.perf_counter() - started
    print(
        f"peer: {len(chosen)} starts, {seconds:.1f} s, alpha {best.x[3]:.3f}, beta {best.x[4]:.3f}"
    )
    return seconds * len(grid) / len(chosen)


def commands(folder, scratch, points):
    rng = np.random.default_rng(0)
    file = write(scratch / "points.csv", params=points.params, flops=points.flops, loss=points.loss)
    yield "240 points, Chinchilla's form", ["fit", file, "--loss-law", "chinchilla", *TARGET]
    yield "240 points, default law", ["fit", file, *TARGET]
    dense = folder / "steplaw_dense.csv"
    yield "1,911 Step Law runs", ["fit", dense, "--column", "loss=smooth loss", *TARGET]
    grid = read_runs(dense, columns={"loss": "smooth loss"}, where=["N<5e8", "D<=25e9"]).table
    made = grid.take(rng.choice(len(grid), 40, replace=False))
    suggest = [
        *("suggest", write_runs(scratch / "made.csv", made)),
        *("--targets", write(scratch / "targets.csv", params=[1e9], tokens=[1e11])),
        *("--budget", f"{2 * made.flops.sum():.3e}"),
    ]
    yield "suggest, after 40 runs", suggest
    candidates = write_runs(scratch / "candidates.csv", grid, with_loss=False)
    yield f"suggest, among {len(grid)} candidates", [*suggest, "--candidates", candidates]
    for name, on_a_grid in (("on a grid", True), ("all of different sizes", False)):
        file = large_table(scratch / "large.csv", rng, rows=100_000, on_a_grid=on_a_grid)
        yield f"100,000 rows, {name}", ["fit", file, *TARGET]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-starts", type=int, default=4500, help="fewer are scaled up")
    options = parser.parse_args()
    points = read_runs(options.folder / "chinchilla_points.csv").table
    points = points.take(np.argsort(points.loss)[:240])
    peer = peer_seconds(points, options.peer_starts)
    with tempfile.TemporaryDirectory() as scratch:
        for name, words in commands(options.folder, Path(scratch), points):
            seconds, megabytes = np.median([timed(*words) for _ in range(options.repeats)], axis=0)
            speedup = f"  {peer / seconds:.0f}x the peer" if name.startswith("240") else ""
            print(f"{name:40}{seconds:7.2f} s {megabytes:6.0f} MB{speedup}")


if __name__ == "__main__":
    main()
