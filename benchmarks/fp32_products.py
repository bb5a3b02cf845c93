"""Tokens per second in fp32 on one core of an AMD CPU: products through oneDNN against MKL.

python benchmarks/fp32_products.py TEXT [--widths 64 256] [--steps 10] [--rounds 3]

The two take turns in one process. Speeds are medians over the rounds.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from unittest.mock import patch

from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec
from rungwise.proxy.api import train
from rungwise.proxy.settings import resolve_recipe, resolve_shape


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    settings = {"seq_len": 128, "precision": "fp32", "threads": 1}
    with tempfile.TemporaryDirectory() as folder:
        corpus = prepare_corpus(DataSpec(paths=(args.data,), vocab=2048), Path(folder, "tokens"))
        for width in args.widths:
            shape = resolve_shape(None, width=width, vocab=2048)
            recipe = resolve_recipe(
                None, width=width, seq_len=128, schedule={}, parametrization={}, steps=args.steps
            )
            runs = {True: [], False: []}
            for onednn in [True, False] * args.rounds:
                out = tempfile.mkdtemp(dir=folder)
                with patch.multiple(
                    "rungwise.proxy.loop",
                    prefers_onednn=lambda answer=onednn: answer,
                    VALIDATION_SEQUENCES=16,
                ):
                    runs[onednn].append(train(corpus, shape, recipe, out=out, **settings))
            new, old = (
                statistics.median(run.tokens_per_second for run in own) for own in runs.values()
            )
            print(
                f"width {width}: oneDNN {new:,.0f} against MKL {old:,.0f} tokens/s, "
                f"{new / old:.2f}x; "
                f"loss {runs[True][0].loss:.5f} against {runs[False][0].loss:.5f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
