"""What parametrize's multipliers add to a training step of a stock transformers model.

The two models take steps in turn, with the same optimizer groups, so only the hooks differ.

    python benchmarks/parametrize_cost.py [--width 256] [--pairs 30]
"""

import argparse
import copy
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

from rungwise.nn.models import model_builder
from rungwise.nn.parametrize import parametrize


def stepper(model, groups, tokens):
    optimizer = torch.optim.AdamW(groups, fused=True)

    def step():
        start = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return step


def compare(builder, rule, width, pairs):
    sizes = {"head_size": 32, "vocab": 2048}
    model, tokens = builder(width, 4, **sizes).eval(), torch.randint(2048, (8, 128))
    plain = copy.deepcopy(model)
    groups = parametrize(model, builder(64, 2, **sizes), rule, verbose=False).param_groups(1e-4)
    plain.load_state_dict(model.state_dict())
    twin = dict(zip(model.parameters(), plain.parameters(), strict=True))
    same = [{**group, "params": [twin[weight] for weight in group["params"]]} for group in groups]
    steps = stepper(plain, same, tokens), stepper(model, groups, tokens)
    seconds = [[], []]
    for pair in range(pairs + 2):
        for side in (pair % 2, 1 - pair % 2):
            seconds[side].append(steps[side]())
    ratios = [scaled / stock for stock, scaled in zip(*seconds, strict=True)][2:]
    low, middle, high = (100 * (ratio - 1) for ratio in statistics.quantiles(ratios))
    step_ms = 1000 * statistics.median(seconds[0])
    return f"step {step_ms:.0f} ms, multipliers {middle:+.1f}% (quartiles {low:+.1f}, {high:+.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"model_type": "llama"}))
        builder = model_builder(config)
    for rule in ("mup", "completep"):
        print(f"Llama, {rule}: {compare(builder, rule, options.width, options.pairs)}")


if __name__ == "__main__":
    main()
