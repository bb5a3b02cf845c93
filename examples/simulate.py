"""Simulated inputs for the guides, on standard output. No model is trained.

python examples/simulate.py runs               60 runs, as W&B exports its table of runs
python examples/simulate.py optimizers         a ladder of AdamW and one of Muon
python examples/simulate.py log PLAN.json      Megatron's log of that plan, with one spike
"""

import argparse
import csv
import sys

import numpy as np

from rungwise import Plan
from rungwise.decide.simulate import simulated_ladder
from rungwise.fit.simulate import Laboratory, grid

SEQ_LEN = 2048
MUON_MULTIPLIER = 1.4  # made up: it says nothing about Muon
LOGGED_STEPS, LOG_INTERVAL, SPIKE_STEP = 12_000, 10, 9_400


def wandb_runs(rng):
    """Five sizes and lengths, each at four rates and three batches."""
    laboratory = Laboratory.random(7, params=2e8, tokens=6e9)
    yield [
        *("Name", "State", "Created", "n_params", "max_steps", "global_batch_size", "seq_length"),
        *("learning_rate", "weight_decay", "optimizer", "train/lr", "train/loss", "eval/loss"),
    ]
    cells = (1e8, 2e9), (1e8, 8e9), (2e8, 4e9), (4e8, 8e9), (4e8, 16e9)
    for number, (params, tokens) in enumerate(cells):
        rate, batch = 2 ** np.round(laboratory.optimum([params], [tokens])[0, :2] / np.log(2))
        planned = grid(
            params=[params],
            tokens=[tokens],
            lr=rate * np.array([0.25, 0.5, 1, 3]),
            batch_tokens=batch * np.array([1 / 4, 1, 4]),
        )
        runs = laboratory.train(planned, rng)
        for row, (lr, size, loss) in enumerate(
            zip(runs.lr, runs.batch_tokens, runs.loss, strict=True)
        ):
            crashed = (number, row) == (2, 1)
            yield [
                f"simulated-{12 * number + row + 1}",
                "crashed" if crashed else "finished",
                f"2026-03-{number + 2:02}T{row + 8:02}:00:00.000Z",
                *(round(params), round(tokens / size), round(size / SEQ_LEN), SEQ_LEN),
                *(f"{lr:.3g}", 0.1, "adamw", f"{lr / 10:.3g}"),
                *(f"{value + crashed:.4f}" for value in (loss + rng.normal(0, 0.02), loss)),
            ]


def optimizer_runs(rng):
    yield ["optimizer", "params", "tokens", "lr", "batch_tokens", "seed", "loss"]
    for name, multiplier, best_lr in (("adamw", 1, 0.002), ("muon", MUON_MULTIPLIER, 0.004)):
        rates = tuple(best_lr * 2.0**power for power in range(-2, 3))
        runs = simulated_ladder(rng, multiplier=multiplier, best_lr=best_lr, rates=rates)
        # That ladder is of tiny models, and a law of the same form holds at any scale.
        columns = (runs.params * 500, runs.tokens * 1000, runs.lr, runs.extra["seed"], runs.loss)
        for params, tokens, lr, seed, loss in zip(*columns, strict=True):
            yield [name, round(params), round(tokens), lr, 2**19, round(seed), f"{loss:.4f}"]


def megatron_log(plan, rng):
    settings, sequences = plan.settings, plan.settings.batch_tokens // plan.target.seq_len
    yield "Simulated by examples/simulate.py"
    for step in range(LOG_INTERVAL, min(LOGGED_STEPS, settings.steps) + 1, LOG_INTERVAL):
        spike = 2.5 * np.exp((SPIKE_STEP - step) / 60) if step >= SPIKE_STEP else 0
        loss = 1.9 + 9 * (1 + step / 40) ** -0.45 + rng.normal(0, 0.012) + spike
        yield (
            f" iteration {step:8}/{settings.steps:8} | consumed samples: {step * sequences:12} | "
            f"learning rate: {settings.lr * settings.lr_factor_at(step):.6E} | "
            f"global batch size: {sequences:5} | lm loss: {loss:.6E} | "
            f"grad norm: {rng.uniform(0.2, 0.3) + 4 * spike:.3f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("runs", "optimizers", "log"))
    parser.add_argument("plan", nargs="?", default="plan.json")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if options.what == "log":
        print(*megatron_log(Plan.load(options.plan), rng), sep="\n")
    elif options.what == "runs":
        csv.writer(sys.stdout, quoting=csv.QUOTE_ALL).writerows(wandb_runs(rng))
    else:
        csv.writer(sys.stdout).writerows(optimizer_runs(rng))


if __name__ == "__main__":
    main()
