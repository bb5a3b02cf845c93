"""A planted stretch of corrupt batches: the final loss with the guard and without it.

python benchmarks/guard_recovery.py TEXT [--seeds 2] [--steps 400] [--corrupt 40]

The corrupt batches hold random ids. All runs of a seed share weights and data up to there. A
rollback changes which batches a run sees, so the gap between the seeds' clean runs is shown too.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.tokens import MANIFEST, Corpus, Manifest
from rungwise.proxy.api import train
from rungwise.proxy.settings import resolve_recipe, resolve_shape

SEQ_LEN = 64


class Corrupted(Corpus):
    def __init__(self, corpus, sequences):
        super().__init__(corpus.directory, Manifest.load(corpus.directory / MANIFEST))
        self.sequences = sequences

    def train_sequences(self, first, count, *, seq_len, seed):
        ids = super().train_sequences(first, count, seq_len=seq_len, seed=seed)
        if first in self.sequences:
            return np.random.default_rng(first).integers(self.vocab, size=ids.shape)
        return ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--corrupt", type=int, default=40, help="batches")
    parser.add_argument("--at", type=float, default=0.7, help="share of the run before them")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--batch-tokens", type=int, default=512)
    args = parser.parse_args()
    shape = resolve_shape(None, width=args.width, depth=2, vocab=1024)
    recipe = resolve_recipe(
        None,
        width=args.width,
        seq_len=SEQ_LEN,
        schedule={},
        parametrization={},
        steps=args.steps,
        batch_tokens=args.batch_tokens,
    )
    start, count = round(args.at * args.steps), args.batch_tokens // SEQ_LEN
    with tempfile.TemporaryDirectory() as folder:
        clean = prepare_corpus(DataSpec(paths=(args.data,), vocab=1024), Path(folder, "tokens"))
        corrupt = Corrupted(clean, range(start * count, (start + args.corrupt) * count))
        cleans = []
        for seed in range(args.seeds):
            runs = {"clean": (clean, True), "guarded": (corrupt, True), "bare": (corrupt, False)}
            settings = {"seq_len": SEQ_LEN, "seed": seed, "threads": 1, "compile": False}
            base, guarded, bare = (
                train(data, shape, recipe, out=Path(folder, f"{name}{seed}"), guard=on, **settings)
                for name, (data, on) in runs.items()
            )
            cleans.append(base.loss)

            def gap(outcome, base=base):
                return f"{outcome.loss / base.loss - 1:+.2%}" if outcome.loss else "diverged"

            kinds = [one.kind for one in guarded.interventions]
            acts = ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
            print(
                f"seed {seed}: clean {base.loss:.4f} ({base.status}); guarded {gap(guarded)} "
                f"({acts or 'no intervention'}); unguarded {gap(bare)}",
                flush=True,
            )
    print(f"The clean runs differ by {np.ptp(cleans) / np.mean(cleans):.2%}.")


if __name__ == "__main__":
    main()
