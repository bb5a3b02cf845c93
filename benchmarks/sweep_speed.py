"""A fixed sweep of 3 widths x 5 rates x 3 lengths, from cold caches, on two cores.

python benchmarks/sweep_speed.py TEXT [--shortest-steps 50] [--device cuda]

rungwise uses its workers and shared trunks. The peer, transformers' Llama, trains each trial from
scratch on two processes, and each process compiles a width only once. Both clocks include starting
the processes and compiling; neither includes tokenizing. On a GPU, rungwise packs trials as it does
by default, and the peer takes fused attention.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import cache
from pathlib import Path

from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.tokens import Corpus
from rungwise.sweep.ladder import Ladder
from rungwise.sweep.run import TrunkTrainer
from rungwise.sweep.store import Store
from rungwise.sweep.study import Study
from rungwise.sweep.trunks import Lattice, Point
from rungwise.sweep.workers import Workers

WIDTHS, RATES_LOG2 = (32, 64, 128), range(-8, -3)


@cache
def peer_for(shape, seq_len, device):
    import torch
    from peer_llama import PeerLlama

    torch.set_num_threads(1)
    return PeerLlama(shape, seq_len, device, "eager" if device == "cpu" else "sdpa")


def peer_loss(trial, corpus_directory, device):
    return peer_for(trial.shape, trial.seq_len, device).train(trial, Corpus.open(corpus_directory))[
        1
    ]


def run_peer(trunks, corpus, folder, device):
    trials = sorted((t for trunk in trunks for t in trunk.trials), key=lambda t: -t.shape.width)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        losses = pool.starmap(
            peer_loss, [(t, corpus.directory, device) for t in trials], chunksize=1
        )
    return dict(zip(trials, losses, strict=True))


def run_ours(trunks, corpus, folder, device):
    with Workers(count=2 if device == "cpu" else None) as pool:
        history = TrunkTrainer(Store(folder / "study"), corpus, pool).train(trunks)
    return {trial: outcome.loss or float("inf") for done in history for trial, outcome in done.runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--shortest-steps", type=int, default=50)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    study = Study(
        data={"paths": [args.data], "vocab": 2048},
        model={"depth": 4, "head_size": 32, "seq_len": 128},
        target={"width": 256, "tokens": "4M"},
        budget={"target_runs": 10},
    )
    lengths = tuple(args.shortest_steps * 2048 * factor for factor in (1, 2, 4))
    *shapes, target = (study.model.built_in(width, 4, 2048) for width in (*WIDTHS, 256))
    ladder = Ladder(study=study, shapes=shapes, target_shape=target, lengths_tokens=lengths)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = prepare_corpus(study.data, folder / "tokens")
        lattice = Lattice(ladder=ladder, precision="bf16", data_digest=corpus.digest)
        points = [Point(lr_log2=rate, sequences_log2=4, decay_log2=-1) for rate in RATES_LOG2]
        trunks = [lattice.trunk(width, point, lengths) for width in WIDTHS for point in points]
        losses, seconds = {}, {}
        for side, run in (("rungwise", run_ours), ("peer", run_peer)):
            # The compiler keeps its precompiled headers in the temporary folder.
            cold = folder / f"{side}-caches"
            cold.mkdir()
            os.environ.update(TMPDIR=str(cold), TORCHINDUCTOR_CACHE_DIR=str(cold / "inductor"))
            started = time.perf_counter()
            losses[side] = run(trunks, corpus, folder, args.device)
            seconds[side] = time.perf_counter() - started
            print(f"{side}: {seconds[side]:.0f} s", flush=True)
    print(f"{seconds['peer'] / seconds['rungwise']:.2f}x")
    for width in WIDTHS:
        for tokens in lengths:
            cell = [
                t for t in losses["peer"] if (t.shape.width, t.recipe.tokens) == (width, tokens)
            ]
            ours, peer = (min(cell, key=side.__getitem__) for side in losses.values())
            cost = losses["peer"][ours] / losses["peer"][peer] - 1
            print(
                f"width {width}, {tokens:,} tokens: best rate {ours.recipe.lr:.4g} against "
                f"{peer.recipe.lr:.4g}; the peer's loss at our rate is {cost:.2%} above its best"
            )


if __name__ == "__main__":
    main()
