"""Tokens per second on one core: routed experts against a dense MLP of equal active size.

python benchmarks/expert_speed.py [--widths 128 256] [--experts 8] [--top-k 2] [--rounds 30]

"layer" is the MLP with its norm, routing and residual, forward and backward. "step" is a whole
optimizer step of 4 blocks on one micro-batch. The two models take turns, on new tokens each round.
"""

import argparse
import statistics
import time
from contextlib import nullcontext

import torch

from rungwise.core.recipe import Recipe
from rungwise.core.shape import Shape
from rungwise.core.trial import Trial
from rungwise.proxy.decoder_learner import DecoderLearner
from rungwise.proxy.hardware import best_precision, claim_device
from rungwise.proxy.kernels import COMPILE_OPTIONS, Kernels, compiled_kernels, rough_exponentials
from rungwise.proxy.model import Block

SEQ_LEN, VOCAB, WARM_ROUNDS = 128, 2048, 10


def build(args, device, width, experts, top_k):
    shape = Shape(
        width=width,
        depth=4,
        head_size=32,
        kv_heads=width // 32,
        mlp_width=3 * width // top_k,
        vocab=VOCAB,
        experts=experts,
        top_k=top_k,
    )
    recipe = Recipe(lr=0.1 / width, batch_tokens=args.tokens, steps=1)
    trial = Trial(
        shape=shape, recipe=recipe, seq_len=SEQ_LEN, precision=best_precision(), data_digest=""
    )
    kernels = compiled_kernels() if args.compile else Kernels()
    learner = DecoderLearner(trial, device, kernels, micro_batch_tokens=args.tokens)
    learner.warm_up()
    return learner


def layer_of(learner, args):
    """Returns what draws a round's input, and what is timed on it."""
    block = learner.model.blocks[0]
    add_mlp = torch.compile(
        Block.add_mlp,
        dynamic=False,
        fullgraph=True,
        options=COMPILE_OPTIONS,
        disable=not args.compile,
    )
    weights = [block.mlp_gain, *(block.experts or block).parameters()]
    size = args.tokens // SEQ_LEN, SEQ_LEN, learner.model.shape.width
    upstream, balance = torch.randn(size), torch.full(size[:2], 0.01 / args.tokens)
    torch._dynamo.maybe_mark_dynamic(balance, 0)

    def run(x):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        torch.autograd.grad(add_mlp(block, x, balance), [x, *weights], upstream, allow_unused=True)

    def draw():
        return torch.randn(size, requires_grad=True)

    with rough_exponentials() if learner.dtype == torch.bfloat16 else nullcontext():
        run(draw())
    return draw, run


def step_of(learner, args):
    def run(sequences):
        learner.accumulate(sequences)
        learner.apply(1.0)

    return lambda: torch.randint(VOCAB, (args.tokens // SEQ_LEN, SEQ_LEN + 1)), run


def seconds_in_turns(jobs, rounds):
    seconds = [[] for _ in jobs]
    for _ in range(WARM_ROUNDS + rounds):
        for own, (draw, run) in zip(seconds, jobs, strict=True):
            drawn, started = draw(), time.perf_counter()
            run(drawn)
            own.append(time.perf_counter() - started)
    return [own[WARM_ROUNDS:] for own in seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 256])
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    device = claim_device(threads=1)
    if device.type != "cpu":
        parser.error("this measures a CPU core. Set CUDA_VISIBLE_DEVICES to nothing.")
    for width in args.widths:
        routings = (1, 1), (args.experts, args.top_k)
        learners = [build(args, device, width, *routing) for routing in routings]
        for name, job_of in (("layer", layer_of), ("step", step_of)):
            dense, routed = seconds_in_turns([job_of(one, args) for one in learners], args.rounds)
            for label, pick in (("fastest", min), ("median", statistics.median)):
                print(
                    f"width {width}, {name}, {label}: experts {args.tokens / pick(routed):,.0f}, "
                    f"dense {args.tokens / pick(dense):,.0f} tokens/s, "
                    f"{pick(dense) / pick(routed):.0%}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
