"""Is the swept recipe right? A ladder against a brute-force grid at the target.

python benchmarks/recipe_quality.py TEXT --out DIR      (the same line resumes)

The target has 4.2x the parameters (6.2x without embeddings) and 2x the tokens of the largest rung.
The grid is 5 rates x 4 batches a factor of 2 apart, at the recommended AdamW timescale, and was
fixed without regard to the recommendation. The ladder's budget is a quarter of it.
"""

import argparse
from pathlib import Path

import numpy as np

from rungwise.core.parametrization import Parametrization
from rungwise.corpus.prepare import prepare_corpus
from rungwise.sweep.run import TrunkTrainer, run_sweep
from rungwise.sweep.search import Search
from rungwise.sweep.store import Store
from rungwise.sweep.study import Study
from rungwise.sweep.trunks import Lattice, Trunk
from rungwise.sweep.workers import Workers

RATES, BATCHES = [2.0**exponent for exponent in range(-8, -3)], (256, 512, 1024, 2048)
WIDTH, TOKENS = 160, 2**20


def comparison_trials(lattice, plan, store):
    ladder, settings = lattice.ladder, plan.settings

    def recipe(lr, batch_tokens):
        decay = settings.weight_decay * settings.lr / lr * batch_tokens / settings.batch_tokens
        return ladder.recipe(
            lr=lr, batch_tokens=batch_tokens, weight_decay=decay, tokens=TOKENS, warmup_of=TOKENS
        )

    grid = [
        lattice.trial(ladder.target_shape, recipe(lr, batch)) for lr in RATES for batch in BATCHES
    ]
    seeds = [lattice.trial(ladder.target_shape, settings, replica) for replica in (1, 2)]
    # The narrowest rung is muP's base width, where the two parametrizations are the same.
    narrowest = ladder.widths[0]
    rounds = map(store.stored_round, range(1, len(list(store.round_path(1).parent.iterdir())) + 1))
    history = [store.finished(trunk) for chosen in rounds for trunk in chosen.trunks]
    best = Search(lattice, history).best(narrowest)
    small = lattice.trunk(narrowest, best, ladder.lengths_tokens).trials[-1].recipe
    copied = recipe(small.lr, small.batch_tokens).replace(
        weight_decay=small.weight_decay, parametrization=Parametrization()
    )
    return grid, seeds, lattice.trial(ladder.target_shape, copied)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    study = Study(
        data={"paths": [args.data], "vocab": 1024},
        model={"depth": 2, "head_size": 16, "seq_len": 128},
        target={"width": WIDTH, "tokens": TOKENS},
        budget={"target_runs": len(RATES) * len(BATCHES) / 4},
        ladder={"widths": [32, 48, 64], "longest_tokens": TOKENS // 2},
    )
    result, store = run_sweep(study, args.out, verify=True), Store(args.out)
    grid, seeds, copied = comparison_trials(Lattice.load(store.lattice_path), result.plan, store)
    with Workers() as pool:
        trainer = TrunkTrainer(store, prepare_corpus(study.data, store.tokens), pool)
        history = trainer.train([Trunk(trials=(trial,)) for trial in (*grid, *seeds, copied)])
    loss = {trial: outcome.loss or np.inf for done in history for trial, outcome in done.runs}
    print("rate \\ batch", *(f"{batch:>7}" for batch in BATCHES))
    for lr in RATES:
        print(f"{lr:12.4g}", *(f"{loss[trial]:7.4f}" for trial in grid if trial.recipe.lr == lr))
    best, measured = min(loss[trial] for trial in grid), result.verified.loss
    grid_flops = sum(done.flops for done in history[: len(grid)])
    print(f"recommended: {result.plan.recipe}")
    print(
        f"measured {measured:.4f}: {measured / best - 1:+.2%} against the grid's best, {best:.4f}"
    )
    print(f"inside the predicted interval: {result.verified.within_interval}")
    print(f"the ladder cost {result.ladder_flops / grid_flops:.1%} of the grid")
    print(f"seed noise: {np.std(np.log([measured, *map(loss.get, seeds)]), ddof=1):.2%}")
    print(
        f"the narrowest rung's settings, standard parametrization: {loss[copied] / best - 1:+.2%}"
    )


if __name__ == "__main__":
    main()
