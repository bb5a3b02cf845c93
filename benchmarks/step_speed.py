"""Tokens per second on one core: `rungwise train` against transformers' Llama.

python benchmarks/step_speed.py TEXT [--widths 64 128 256] [--seeds 3] [--device cuda]
                                [--cases usual long-context large-vocab gqa muon no-bf16 gpu-sized]

Each run is a process of its own, and the two trainers take turns. Speeds are medians over seeds.
On a long context the peer takes the faster of its two attentions. `no-bf16` holds both to AVX2.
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
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from peer_llama import PeerLlama
from safetensors import safe_open

from rungwise.core.trial import Trial
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.tokens import Corpus
from rungwise.proxy.hardware import best_precision
from rungwise.proxy.onednn import onednn_products, prefers_onednn

CASES = {  # what differs from the usual shape
    "usual": "",
    "long-context": "--seq-len 2048",
    "large-vocab": "--vocab 32000",
    "gqa": "--kv-heads 1",
    "muon": "--optimizer muon",
    "no-bf16": "--precision fp32",
    "gpu-sized": "--depth 12 --head-size 64 --seq-len 1024 --vocab 32000 --batch-tokens 16384",
}
AVX2 = dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2") | {
    "ATEN_CPU_CAPABILITY": "avx2"
}


def run_ours(data, folder, case, width, seed, steps):
    out = folder / f"{case}-{width}-{seed}"
    options = (
        f"--width {width} --depth 4 --head-size 32 --mlp-width {3 * width} --vocab 2048 "
        f"--seq-len 128 --batch-tokens 2048 --steps {steps} --threads 1 --seed {seed} --json "
        + CASES[case]
    )
    paths = ["--data", data, "--out", out, "--token-cache", folder / "tokens"]
    command = [sys.executable, "-m", "rungwise", "train", *options.split(), *paths]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    with safe_open(out / "checkpoint.safetensors", "numpy") as stored:
        trial = Trial.model_validate_json(stored.metadata()["trial"])
        return trial, (stored.get_tensor("losses"), result["loss"], result["tokens_per_second"])


def run_peer(trial, corpus_directory, device, attention):
    torch.set_num_threads(1)
    peer = PeerLlama(trial.shape, trial.seq_len, device, attention)
    losses, loss, seconds = peer.train(trial, Corpus.open(corpus_directory))
    return np.array(losses), loss, trial.recipe.tokens / seconds


def matmul_flops_per_second(device, precision):
    torch.set_num_threads(1)
    size = 1024 if device == "cpu" else 8192
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right = (torch.randn(rows, size, device=device).to(dtype) for rows in (2 * size, size))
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


def take_turns(args, folder, case, width):
    ours, peers = [], []
    attentions = ["eager"] * (args.device == "cpu")
    attentions += ["sdpa"] * (args.device != "cpu" or case == "long-context")
    for seed in range(args.seeds):
        trial, run = run_ours(args.data, folder, case, width, seed, args.steps)
        ours.append(run)
        spec = DataSpec(paths=(args.data,), vocab=trial.shape.vocab)
        tokens = prepare_corpus(spec, folder / "tokens").directory
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            runs = [pool.apply(run_peer, (trial, tokens, args.device, a)) for a in attentions]
        peers.append(max(runs, key=lambda run: run[2]))
    return trial, ours, peers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["usual"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `rungwise train` takes any GPU that it sees
    precision = best_precision()
    is_cpu_fp32 = (args.device, precision) == ("cpu", "fp32")
    with onednn_products() if is_cpu_fp32 and prefers_onednn() else nullcontext():
        limit = matmul_flops_per_second(args.device, precision)
    print(f"{precision} matmul: {limit / 1e9:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        for case, width in product(args.cases, args.widths):
            with patch.dict(os.environ, AVX2 if case == "no-bf16" else {}):
                trial, ours, peers = take_turns(args, Path(folder), case, width)
            speed, loss, curves = summary(ours)
            peer_speed, peer_loss, peer_curves = summary(peers)
            share = speed * trial.shape.flops_per_token(trial.seq_len) / limit
            print(
                f"{case}, width {width}: {speed:,.0f} against {peer_speed:,.0f} tokens/s, "
                f"{speed / peer_speed:.2f}x, {share:.0%} of the matmul limit; "
                f"loss {loss} against {peer_loss}; the mean curves differ by at most "
                f"{np.abs(curves.mean(0) - peer_curves.mean(0)).max():.3f}, the peer's own seeds "
                f"by {np.ptp(peer_curves, axis=0).max():.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
