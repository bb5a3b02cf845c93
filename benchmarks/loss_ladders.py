"""Loss of held-out larger runs: error and interval coverage, on public ladders and in simulation.

    python benchmarks/loss_ladders.py DATA_FOLDER [--laws default chinchilla] [--simulated 60]

The default's constants were chosen with these tables in view, above all the first eleven. The
simulation draws fresh truths of five forms, two of them outside the fitted family.
"""

import argparse
from pathlib import Path

import numpy as np

from rungwise.core.runs import RunTable
from rungwise.fit.loss import fit_loss
from rungwise.fit.loss.cells import best_cells
from rungwise.readers.tables import groups, read_runs

TRUTHS = ("chinchilla", "kaplan", "coupled", "drifting exponent", "two timescales")
DESIGNS = ("tiny sweep", "grid", "isoflop")


def by_role(table, fitted):
    return table.take(table.extra["role"] == fitted), table.take(table.extra["role"] == "target")


def eleven_ladders(folder):
    yield "farseer", *by_role(read_runs(folder / "farseer.csv").table, "grid")
    for name, table in groups(
        read_runs(folder / "gadre_overtraining.csv").table, "dataset"
    ).items():
        yield f"gadre {name}", table.take(table.params < 1e9), table.take(table.params > 1e9)
    sets = groups(read_runs(folder / "brandfonbrener_datasets.csv").table, "dataset")
    for name, table in sets.items():
        yield f"brandfonbrener {name}", *by_role(table, "sweep")
    yield "olmo", *by_role(read_runs(folder / "olmo_ladder.csv").table, "ladder")


def other_ladders(folder):
    """Fit below 1/gap of the largest size or compute; predict the top third of it."""

    def split(name, file, measure, gap, **options):
        table = read_runs(folder / f"{file}.csv", **options).table
        cells = best_cells(table.take(np.isfinite(table.loss)))
        scale = getattr(cells, measure) / getattr(cells, measure).max()
        held = (scale > max(1 / 3, 1 / gap)) & (cells.tokens > 3 * cells.params)
        return name, cells.take(scale <= 1 / gap), cells.take(held)

    yield split("misfitting", "misfitting_lr", "params", 3)
    yield split("steplaw", "steplaw_dense", "params", 2.2, columns={"loss": "smooth loss"})
    for optimizer in ("adamw", "muon", "nadamw", "soap"):
        where = [f"optimizer={optimizer}"]
        yield split(f"marin {optimizer}", "marin_optimizers", "params", 1.5, where=where)
    for name in ("rw-tuned-short-const", "owt2-tuned-short-const", "rw-base-short-chinchilla"):
        where = [f"experiment={name}-standard"]
        yield split(f"porian {name}", "porian_isoflop", "flops", 30, where=where)
    yield split("llama 3", "llama3_isoflop", "flops", 30)
    yield split("chinchilla", "chinchilla_points", "flops", 30)
    yield split("muennighoff", "muennighoff_data_constrained", "flops", 20, where=["epochs<=4"])


def random_truth(form, rng):
    """Loss as a function of N and D, all three in units of the ladder's middle."""
    floor, share = rng.uniform(0.35, 0.75), rng.uniform(0.35, 0.65)
    a, b = rng.uniform(0.2, 0.45, 2)
    if form == "kaplan":
        a, b = rng.uniform(0.06, 0.12, 2)
        return lambda n, d: (share * n ** (-a / b) + (1 - share) / d) ** b
    size, data = (1 - floor) * share, (1 - floor) * (1 - share)
    if form == "coupled":
        k = rng.uniform(0.25, 0.8)
        a, b = 0.8 * a / k, 0.8 * b / k
        return lambda n, d: floor + (1 - floor) * (share * n**-a + (1 - share) * d**-b) ** k
    if form == "drifting exponent":
        g, h = rng.normal([0, -0.05], 0.05)
        return lambda n, d: floor + size * n**-a + data * n**h * d ** (-b * n**g)
    if form == "two timescales":
        fast = rng.uniform(0.1, 0.4)
        return lambda n, d: (
            floor * (n * d) ** -0.02 + size * n**-a + data * ((1 - fast) * d**-b + fast * d**-0.8)
        )
    return lambda n, d: floor + size * n**-a + data * d**-b


def random_design(design, rng):
    """Sizes and lengths of a ladder, with the target last."""
    if design == "tiny sweep":
        sizes = 2.5e4 * np.array([1, 2.25, 4]) ** rng.choice([1, 2])
        n, d = np.meshgrid(sizes, [5e5, 1e6, 2e6])
        return np.append(n, n.max() * rng.uniform(4, 16)), np.append(d, 2 * d.max())
    if design == "grid":
        sizes, ratios = 2.0 ** np.arange(rng.integers(4, 7)), 2.0 ** np.arange(rng.integers(3, 6))
        n, ratio = np.meshgrid(5e7 * sizes, 10 * ratios)
        n = np.append(n, n.max() * np.exp(rng.uniform(0.7, 2.5)))
        return n, n * np.append(ratio, rng.choice([20, 50, 150]))
    flops, ratio = np.meshgrid(1e18 * 3.0 ** np.arange(5), np.geomspace(3, 150, 7))
    flops, ratio = (
        np.append(flops, flops.max() * np.exp(rng.uniform(1.5, 4.5))),
        np.append(ratio, 20),
    )
    return np.sqrt(flops / 6 / ratio), np.sqrt(flops / 6 * ratio)


def simulated_ladder(form, design, rng):
    n, d = random_design(design, rng)
    middle_n, middle_d = np.exp(np.log([n[:-1], d[:-1]]).mean(axis=1))
    noise, trunk = rng.standard_normal(len(n)), np.arange(len(n))
    if design == "tiny sweep":
        trunk = np.unique(n, return_inverse=True)[1]
        noise = 0.5 * noise + 0.87 * rng.standard_normal(4)[trunk]
    noise *= np.exp(rng.uniform(np.log(0.001), np.log(0.008)))
    loss = 3.5 * random_truth(form, rng)(n / middle_n, d / middle_d) * np.exp(noise)
    table = RunTable.of(params=n, tokens=d, loss=loss, trunk=trunk)
    return table.take(np.arange(len(n) - 1)), table.take(np.array([-1]))


def score(fitted, held, law):
    """Per held-out run: error, whether covered, half-width. A refusal counts as not covered."""
    fit, rows = fit_loss(fitted, law=law), []
    for params, tokens, loss in zip(held.params, held.tokens, held.loss, strict=True):
        if (found := fit.predict(params, tokens)) is None:
            rows.append((np.nan, False, np.nan))
        else:
            width = (found.high - found.low) / (2 * found.value)
            rows.append((abs(found.value / loss - 1), found.low <= loss <= found.high, width))
    return np.array(rows)


def show(name, scores):
    runs = np.vstack(scores)
    error = np.mean([np.nanmean(s[:, 0]) for s in scores if np.isfinite(s[:, 0]).any()])
    print(
        f"  {name:38}{len(runs):5} runs  error {error:6.2%}  covered {runs[:, 1].mean():6.1%}  "
        f"half-width {np.nanmedian(runs[:, 2]):6.2%}  refused {np.isnan(runs[:, 0]).sum()}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--laws", nargs="+", default=["default", "chinchilla"])
    parser.add_argument("--simulated", type=int, default=60, help="ladders per truth and design")
    parser.add_argument("--seed", type=int, default=2024)
    options = parser.parse_args()
    for law in options.laws:
        for ladders in (eleven_ladders, other_ladders):
            print(f"{law}, {ladders.__name__.replace('_', ' ')}")
            scores = {name: score(*tables, law) for name, *tables in ladders(options.folder)}
            for name, rows in scores.items():
                show(name, [rows])
            show("ALL (error: mean over ladders)", list(scores.values()))
    if options.simulated:
        law, rng = options.laws[0], np.random.default_rng(options.seed)
        scores = [
            ({form, design, "ALL"}, score(*simulated_ladder(form, design, rng), law))
            for form in TRUTHS
            for design in DESIGNS
            for _ in range(options.simulated)
        ]
        print(f"{law}, simulation")
        for name in (*TRUTHS, *DESIGNS, "ALL"):
            show(name, [rows for tags, rows in scores if name in tags])


if __name__ == "__main__":
    main()
