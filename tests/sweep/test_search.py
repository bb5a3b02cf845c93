import math
import random

import pytest

from rungwise.core.trial import Outcome
from rungwise.sweep.ladder import lay_out
from rungwise.sweep.search import Search
from rungwise.sweep.study import Study
from rungwise.sweep.trunks import Finished, Lattice


def search_to_the_end(*, best_lr, best_batch, curvature=0.01, noise=0.0, target_runs=30):
    """Against a known bowl, with a cliff at four times the best rate."""
    study = Study(
        data={"paths": ["stdlib"]},
        model={"depth": 2, "head_size": 16, "seq_len": 128},
        target={"width": 128, "tokens": 2**24},
        budget={"target_runs": target_runs},
        ladder={"widths": [32, 48, 64], "longest_tokens": 2**23},
    )
    ladder = lay_out(study, lambda width, depth: study.model.built_in(width, depth, 1024))
    lattice = Lattice(ladder=ladder, precision="fp32", data_digest="x")

    def outcome(trial):
        recipe = trial.recipe
        off = math.log2(recipe.lr / best_lr), math.log2(recipe.batch_tokens / best_batch)
        decay = math.log2(recipe.lr * recipe.weight_decay * 2**23 / recipe.batch_tokens) - 1
        level = 2 + 20 / trial.shape.params_non_embedding**0.3 + 60 / recipe.tokens**0.3
        excess = curvature * (off[0] ** 2 + off[1] ** 2 + decay**2 / 10)
        loss = level * math.exp(excess + random.Random(trial.seed).gauss(0, noise))
        return Outcome(
            status="finished" if off[0] < 2 else "diverged",
            loss=loss if off[0] < 2 else None,
            steps=recipe.steps if off[0] < 2 else 16,
            seconds=1,
            tokens_per_second=1,
            curve=(),
        )

    history, may_refine = [], True
    while (chosen := Search(lattice, history).next_round(may_refine=may_refine)).trunks:
        history += [Finished(trunk, tuple(map(outcome, trunk.trials))) for trunk in chosen.trunks]
        may_refine &= not chosen.is_refining
    return Search(lattice, history)


@pytest.mark.parametrize(("lr_log2", "sequences_log2"), [(-6, 4), (-2, 1), (-13, 7)])
def test_it_walks_past_every_edge_to_the_optimum(lr_log2, sequences_log2):
    search = search_to_the_end(best_lr=2.0**lr_log2, best_batch=128 << sequences_log2)
    for width in (32, 48, 64):
        best = search.best(width)
        assert (best.lr_log2, best.sequences_log2, best.decay_log2) == (lr_log2, sequences_log2, 1)
        assert search.reason_to_stop(width) == "every optimum is bracketed"
    trials = [trial for finished in search.history for trial in finished.trunk.trials]
    assert len(set(trials)) == len(trials)


def test_it_stops_when_the_gains_are_within_seed_noise():
    surface = {"best_lr": 2**-1, "best_batch": 2048, "curvature": 1e-4}
    noisy, exact = search_to_the_end(**surface, noise=0.02), search_to_the_end(**surface)
    assert "seed noise" in noisy.reason_to_stop(32)
    assert noisy.best(32).lr_log2 < exact.best(32).lr_log2 == -1
    assert 0.005 < noisy.seed_noise() < 0.05


def test_it_keeps_to_the_budget_and_says_when_that_was_short():
    search = search_to_the_end(best_lr=2**-1, best_batch=256, curvature=1e-3, target_runs=4.42)
    assert sum(finished.flops for finished in search.history) <= search.lattice.ladder.budget_flops
    assert "budget ran out" in search.reason_to_stop(32)
    assert search.best(64) is not None
