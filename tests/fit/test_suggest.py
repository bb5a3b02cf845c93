from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from rungwise.core.errors import InputError
from rungwise.core.runs import RunTable
from rungwise.fit.design import choose_runs
from rungwise.fit.rehearse import rehearse, rounds, true_regret
from rungwise.fit.simulate import Laboratory, grid
from rungwise.fit.suggest import spent_flops, suggest

NO_RUNS = RunTable.of(params=[], tokens=[])
TARGET = RunTable.of(params=1.6e9, tokens=6.4e10)
CANDIDATES = grid(
    params=[5e7, 1e8, 2e8],
    tokens=[2e9, 4e9, 8e9],
    lr=2e-3 * 2.0 ** np.arange(-3, 4),
    batch_tokens=2.0 ** np.arange(14, 20),
)
BUDGET = 0.08 * CANDIDATES.flops.sum()


def keys(runs):
    return list(zip(runs.params, runs.tokens, runs.lr, runs.batch_tokens, strict=True))


def campaign(seed, budget=BUDGET, **options):
    laboratory = Laboratory.random(seed, params=1e8, tokens=4e9)
    ask = partial(suggest, targets=TARGET, budget_flops=budget, prior="none", seed=seed, **options)
    train = partial(laboratory.train, rng=np.random.default_rng(seed))
    return laboratory, list(rounds(ask, train))


@pytest.mark.parametrize("candidates", [CANDIDATES, None])
@pytest.mark.parametrize("count", [None, 6])
def test_the_budget_is_spent_in_a_dozen_rounds_without_a_repeat(candidates, count):
    _, tables = campaign(0, candidates=candidates, count=count)
    runs = tables[-1]
    assert len(tables) <= 13
    assert 0.9 * BUDGET < runs.flops.sum() <= BUDGET
    assert len(set(keys(runs))) == len(runs)
    assert candidates is None or set(keys(runs)) <= set(keys(candidates))
    assert np.diff([0, *map(len, tables)]).max() <= (count or 30)


def test_a_dozen_single_runs_already_support_a_recipe():
    laboratory, tables = campaign(0, candidates=CANDIDATES, count=1)
    assert true_regret(laboratory, tables[11], TARGET, "none") < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_even_a_small_budget_covers_both_size_and_length(seed):
    runs = campaign(seed, budget=1.2e19, candidates=CANDIDATES)[1][-1]
    assert len(set(runs.params)) > 1 and len(set(runs.tokens)) > 1


def test_the_candidates_losses_are_never_read():
    known = Laboratory.random(0, params=1e8, tokens=4e9).train(CANDIDATES, np.random.default_rng(0))
    ask = partial(suggest, known.take(np.arange(0, 42, 5)), TARGET, budget_flops=BUDGET)
    assert ask(candidates=known) == ask(candidates=CANDIDATES)


def test_chosen_runs_beat_random_ones_of_the_same_cost():
    chosen, random = [], []
    for seed in range(8):
        laboratory, tables = campaign(seed, candidates=CANDIDATES)
        chosen.append(true_regret(laboratory, tables[-1], TARGET, "none"))
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(CANDIDATES))
        runs = CANDIDATES.take(order[np.cumsum(CANDIDATES.flops[order]) <= BUDGET])
        random.append(true_regret(laboratory, laboratory.train(runs, rng), TARGET, "none"))
    assert np.mean(chosen) < 0.8 * np.mean(random)


def test_the_same_question_gets_the_same_answer():
    ask = partial(suggest, NO_RUNS, TARGET, budget_flops=BUDGET)
    assert ask(seed=3) == ask(seed=3)
    assert len(ask(count=5).trials) == 5


def test_a_rounded_rate_or_a_diverged_run_is_not_proposed_again():
    offered = grid(params=[1e8], tokens=[2e9], lr=[2**-9, 2**-8, 2**-7], batch_tokens=[65536])
    made = replace(offered.take(np.array([0, 1])), lr=np.array([0.00195, 0.00391]))
    made = replace(made, loss=np.array([3.0, np.nan]))
    trials = suggest(made, TARGET, budget_flops=1e21, candidates=offered).trials
    assert [trial.lr for trial in trials] == [2**-7]


def test_after_only_divergence_the_rates_go_down():
    made = grid(params=[1e8], tokens=[2e9], lr=[0.01, 0.02], batch_tokens=[131072])
    diverged, finished = (
        suggest(runs, TARGET, budget_flops=BUDGET).table().lr
        for runs in (made, replace(made, loss=np.array([3.3, 3.3])))
    )
    assert np.median(diverged) < min(0.01, np.median(finished) / 2)


def test_the_tables_own_decay_and_sequence_length_carry_over():
    made = RunTable.of(
        params=1e8, tokens=2e9, lr=3e-3, batch_tokens=96_000, weight_decay=0.05, loss=3.3
    )
    made = replace(made, extra={"seq_len": np.array([1500.0])})
    trials = suggest(made, TARGET, budget_flops=BUDGET).trials
    assert {(trial.weight_decay, trial.batch_tokens % 1500) for trial in trials} == {(0.05, 0)}


def test_checkpoints_cost_what_their_longest_does():
    runs = RunTable.of(params=1e6, tokens=[1e7, 2e7, 1e7], lr=[1, 1, 2], trunk=["a", "a", "b"])
    assert spent_flops(runs) == 6e6 * 3e7


def test_a_trunk_is_chosen_whole_at_the_sum_of_its_flops():
    offered = grid(
        params=[2e4, 8e4], lr=2.0 ** np.arange(-9, -4), tokens=[5e5, 1e6], batch_tokens=[1024]
    )
    trunk = 7 + np.unique(np.c_[offered.params, offered.lr], axis=0, return_inverse=True)[1].ravel()
    offered = replace(offered, trunk=trunk, flops=np.full(len(offered), 5.0))
    choose = partial(
        choose_runs, NO_RUNS, RunTable.of(params=1e6, tokens=4e6), offered, prior="mup"
    )
    chosen = choose(budget_flops=49)
    assert len(set(chosen)) == 4 and set(chosen) <= set(trunk)
    assert len(choose(budget_flops=1000, count=3)) == 3
    assert choose(budget_flops=9) == []


def test_impossible_requests_are_refused():
    with pytest.raises(InputError, match="too small"):
        suggest(NO_RUNS, TARGET, budget_flops=1e6)
    with pytest.raises(InputError, match="7 parameters"):
        suggest(NO_RUNS, RunTable.of(params=7, tokens=1e11), budget_flops=BUDGET)
    with pytest.raises(InputError, match="positive"):
        suggest(NO_RUNS, TARGET, budget_flops=float("nan"))


def test_a_larger_budget_rehearses_better():
    small, large = (rehearse(TARGET, budget_flops=b, laboratories=3) for b in (1e15, 3e19))
    assert large.median_regret < small.median_regret
