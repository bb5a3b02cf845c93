"""Tokens per second on one core: `rungwise train` against transformers' Llama.

python benchmarks/step_speed.py TEXT [--widths 64 128 256] [--seeds 3] [--device cuda]

Each run is a process of its own, and the two trainers take turns. Speeds are medians over seeds.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peer_llama import PeerLlama
from safetensors import safe_open

from rungwise.core.trial import Trial
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.tokens import Corpus


def run_ours(data, folder, width, seed, steps):
    out = folder / f"{width}-{seed}"
    options = (
        f"--width {width} --depth 4 --head-size 32 --mlp-width {3 * width} --vocab 2048 "
        f"--seq-len 128 --batch-tokens 2048 --steps {steps} --threads 1 --seed {seed} --json"
    )
    paths = ["--data", data, "--out", out, "--token-cache", folder / "tokens"]
    command = [sys.executable, "-m", "rungwise", "train", *options.split(), *paths]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    with safe_open(out / "checkpoint.safetensors", "numpy") as stored:
        trial = Trial.model_validate_json(stored.metadata()["trial"])
        return trial, (stored.get_tensor("losses"), result["loss"], result["tokens_per_second"])


def run_peer(trial, corpus_directory, device):
    torch.set_num_threads(1)
    peer = PeerLlama(trial.shape, trial.seq_len, device)
    losses, loss, seconds = peer.train(trial, Corpus.open(corpus_directory))
    return np.array(losses), loss, trial.recipe.tokens / seconds


def matmul_flops_per_second(device):
    torch.set_num_threads(1)
    size = 1024 if device == "cpu" else 8192
    left, right = (torch.randn(rows, size, device=device).bfloat16() for rows in (2 * size, size))
    fastest = float("inf")
    for _ in range(30):
        started = time.perf_counter()
        left @ right
        torch.get_device_module(device).synchronize()
        fastest = min(fastest, time.perf_counter() - started)
    return 4 * size**3 / fastest


def summary(runs):
    curves, losses, speeds = zip(*runs, strict=True)
    tenths = np.array([[part.mean() for part in np.array_split(curve, 10)] for curve in curves])
    return (
        statistics.median(speeds),
        f"{np.mean(losses):.3f} +- {np.std(losses, ddof=1):.3f}",
        tenths,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `rungwise train` takes any GPU that it sees
    limit = matmul_flops_per_second(args.device)
    print(f"bf16 matmul: {limit / 1e9:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        corpus = prepare_corpus(DataSpec(paths=(args.data,), vocab=2048), Path(folder, "tokens"))
        for width in args.widths:
            ours, peers = [], []
            for seed in range(args.seeds):
                trial, run = run_ours(args.data, Path(folder), width, seed, args.steps)
                ours.append(run)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    peers.append(pool.apply(run_peer, (trial, corpus.directory, args.device)))
            speed, loss, curves = summary(ours)
            peer_speed, peer_loss, peer_curves = summary(peers)
            share = speed * trial.shape.flops_per_token(trial.seq_len) / limit
            print(
                f"width {width}: {speed:,.0f} against {peer_speed:,.0f} tokens/s, "
                f"{speed / peer_speed:.2f}x, {share:.0%} of the matmul limit; "
                f"loss {loss} against {peer_loss}; the mean curves differ by at most "
                f"{np.abs(curves.mean(0) - peer_curves.mean(0)).max():.3f}, the peer's own seeds "
                f"by {np.ptp(peer_curves, axis=0).max():.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
