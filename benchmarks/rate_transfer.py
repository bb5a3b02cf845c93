"""How far the best rate moves with width and depth, on real text.

python benchmarks/rate_transfer.py TEXT --out DIR [--plot FILE.png]      (the same line resumes)

Each model trains 300 steps of 2,048 tokens with one seed. Rates are a factor of 2 apart, and are
added until the best has a neighbour on each side; a parabola through those three interpolates it.
"""

import argparse
from pathlib import Path

import numpy as np
import transformers

from rungwise.core.parametrization import Parametrization
from rungwise.core.recipe import Recipe
from rungwise.core.schedules import Schedule
from rungwise.core.trial import Trial
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec
from rungwise.proxy.hardware import best_precision
from rungwise.proxy.own_model import describe
from rungwise.sweep.run import TrunkTrainer
from rungwise.sweep.store import Store
from rungwise.sweep.study import Architecture
from rungwise.sweep.trunks import Trunk
from rungwise.sweep.workers import Workers

WIDTHS, DEPTHS, VOCAB, SEQ_LEN = (32, 64, 128, 256), (2, 4, 8), 1024, 128


def all_series(folder):
    """Per title: the shapes, and what their recipes have in common."""
    family = Architecture(depth=2, head_size=16, seq_len=SEQ_LEN)
    wider = [family.built_in(width, 2, VOCAB) for width in WIDTHS]
    deeper = [family.built_in(64, depth, VOCAB) for depth in DEPTHS]
    transformers.LlamaConfig(intermediate_size=3 * 4096).save_pretrained(folder)
    stock = [describe(str(folder / "config.json"), w, 2, 16, VOCAB, SEQ_LEN) for w in WIDTHS]
    mup = Parametrization(kind="mup", base_width=32)
    completep = Parametrization(kind="completep", base_width=64, base_depth=2)
    return {
        "Standard, AdamW": (wider, {}),
        "muP, AdamW": (wider, {"parametrization": mup}),
        "muP, Muon": (wider, {"parametrization": mup, "optimizer": "muon"}),
        "muP, transformers' Llama": (stock, {"parametrization": mup}),
        "Standard, by depth": (deeper, {}),
        "CompleteP, by depth": (deeper, {"parametrization": completep}),
    }


def missing_rates(losses):
    if not losses:
        return [-7, -6]
    best = min(losses, key=losses.get)
    return [rate for rate in (best - 1, best + 1) if rate not in losses and -16 < rate < 0]


def interpolated_best(losses):
    best = min(losses, key=losses.get)
    below, at, above = (losses.get(best + step, np.inf) for step in (-1, 0, 1))
    if not np.isfinite(below + above):
        return best
    return best + (below - above) / (2 * (below - 2 * at + above))


def measure(series, corpus, store):
    losses = {(title, shape): {} for title, (shapes, _) in series.items() for shape in shapes}

    def trunk(title, shape, rate):
        schedule = Schedule(warmup_steps=15, decay_steps=60)
        settings = {"batch_tokens": 2048, "steps": 300, "weight_decay": 0, **series[title][1]}
        trial = Trial(
            shape=shape,
            recipe=Recipe(lr=2.0**rate, schedule=schedule, **settings),
            seq_len=SEQ_LEN,
            precision=best_precision(),
            data_digest=corpus.digest,
        )
        return Trunk(trials=(trial,))

    with Workers() as pool:
        while wanted := [(*key, rate) for key in losses for rate in missing_rates(losses[key])]:
            history = TrunkTrainer(store, corpus, pool).train([trunk(*run) for run in wanted])
            for (title, shape, rate), done in zip(wanted, history, strict=True):
                losses[title, shape][rate] = done.outcomes[0].loss or np.inf
    return losses


def plot(series, losses, path):
    from matplotlib.figure import Figure

    from rungwise.report.style import shades

    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (title, (shapes, _)) in zip(figure.subplots(2, 3).flat, series.items(), strict=True):
        for shape, colour in zip(shapes, shades(len(shapes)), strict=True):
            own = losses[title, shape]
            size = f"depth {shape.depth}" if "depth" in title else f"width {shape.width}"
            rates = sorted(own)
            axes.plot(np.exp2(rates), [own[r] for r in rates], "o-", color=colour, label=size, ms=4)
            axes.axvline(2 ** interpolated_best(own), color=colour, lw=0.8, ls=":")
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="base rate", ylabel="validation loss", xlim=(2**-11, 2**-3))
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--plot")
    args = parser.parse_args()
    store, series = Store(args.out), all_series(args.out / "llama")
    corpus = prepare_corpus(DataSpec(paths=(args.data,), vocab=VOCAB), store.tokens)
    losses = measure(series, corpus, store)
    for title, (shapes, _) in series.items():
        best = np.array([interpolated_best(losses[title, shape]) for shape in shapes])
        print(f"{title}: best log2 rate {best.round(2)}, a move of {2 ** np.ptp(best):.2f}x")
    if args.plot:
        plot(series, losses, args.plot)


if __name__ == "__main__":
    main()
