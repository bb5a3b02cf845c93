import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError
from rungwise.core.recipe import adamw_timescale
from rungwise.core.runs import RunTable
from rungwise.fit import cells as cell_limits
from rungwise.fit.cells import group_cells, join_tables
from rungwise.fit.edges import missing_neighbours
from rungwise.fit.optima import fit_optima
from rungwise.fit.recommend import recommend
from rungwise.fit.result import Fit, fit_runs
from rungwise.fit.simulate import Laboratory, grid
from rungwise.fit.valley import VALLEY_SIZE, Valley

SIZES, LENGTHS = (5e7, 1e8, 2e8), (2e9, 4e9, 8e9)
RATES, BATCHES = 2e-3 * 2.0 ** np.arange(-3, 4), 2.0 ** np.arange(15, 21)
TARGET = (1.6e9, 6.4e10)


def best_rate(params, tokens):
    return 2e-3 * (params / 1e8) ** -0.25 * (tokens / 4e9) ** -0.1


def best_batch(tokens):
    return 2e5 * (tokens / 4e9) ** 0.35


def bowl(noise=3e-4, **changes):
    """Known laws, unlike every prior's."""
    axes = {"params": SIZES, "tokens": LENGTHS, "lr": RATES, "batch_tokens": BATCHES}
    runs = grid(**{**axes, **changes})
    batch = np.log(runs.batch_tokens / best_batch(runs.tokens))
    rate = np.log(runs.lr / best_rate(runs.params, runs.tokens)) - 0.4 * batch
    excess = 0.008 * rate**2 + 0.006 * batch**2
    if len(set(runs.weight_decay[runs.weight_decay >= 0])) > 1:
        memory = runs.lr * runs.weight_decay * runs.tokens / runs.batch_tokens
        excess += 0.003 * np.log(np.maximum(memory * 0.2, 0.1)) ** 2
    excess += noise * np.random.default_rng(0).normal(size=len(runs))
    floor = 1.8 + 480 / runs.params**0.35 + 2100 / runs.tokens**0.37
    return replace(runs, loss=floor * np.exp(excess))


@pytest.fixture(scope="module")
def fit():
    return fit_runs(bowl(), prior="none")


def test_known_laws_come_back(fit):
    laws, prediction = fit.optima.power_laws(), fit.predict(*TARGET)
    assert laws["lr"].params_exponent.value == pytest.approx(-0.25, abs=0.05)
    assert laws["lr"].tokens_exponent.value == pytest.approx(-0.1, abs=0.05)
    assert laws["batch_tokens"].tokens_exponent.value == pytest.approx(0.35, abs=0.05)
    assert prediction.lr.value == pytest.approx(best_rate(*TARGET), rel=0.25)
    assert prediction.batch_tokens.value == pytest.approx(best_batch(TARGET[1]), rel=0.2)
    assert prediction.weight_decay is None
    assert any("No weight decay" in caveat for caveat in fit.caveats)


def test_the_near_optimal_region_is_where_the_loss_is_within_tolerance(fit):
    low, high = fit.predict(1e8, 4e9).near_optimal.lr
    assert np.log(high / low) == pytest.approx(2 * np.sqrt(0.0025 / 0.008), rel=0.1)


def test_intervals_and_regret_grow_with_the_reach(fit):
    ladder = [fit.predict(2e8 * reach, 8e9 * reach) for reach in (1, 10, 100)]
    assert np.all(np.diff([p.lr.high / p.lr.low for p in ladder]) > 0)
    assert np.all(np.diff([p.expected_regret for p in ladder]) > 0)
    assert "100x the parameters" in " ".join(ladder[-1].caveats)


def test_the_rate_follows_a_given_batch(fit):
    small, large = (fit.predict(2e8, 8e9, batch_tokens=batch) for batch in (2**17, 2**19))
    assert large.batch_tokens.value == 2**19
    assert large.lr.value / small.lr.value == pytest.approx(4**0.4, rel=0.12)


def test_rate_batch_and_decay_keep_the_best_timescale():
    law = fit_optima(bowl(weight_decay=[0, 0.025, 0.1, 0.4]), prior="none")
    for batch in (None, 2**20):
        recipe = recommend(law, 4e8, 1.6e10, batch)
        steps = recipe.tokens / recipe.batch_tokens.value
        timescale = adamw_timescale(
            lr=recipe.lr.value, weight_decay=recipe.weight_decay.value, steps=steps
        )
        assert timescale == pytest.approx(0.2, rel=0.3)


def test_both_ends_of_the_ladder_are_held_out(fit):
    assert [(test.held_out, test.cells) for test in fit.optima.backtests] == [
        ("the largest sizes", 3),
        ("the longest runs", 3),
    ]
    assert all(test.regret["surface"] < 0.001 for test in fit.optima.backtests)


def test_named_methods_are_the_papers_regressions():
    runs = bowl()
    cell = group_cells(runs).cell
    near = runs.take(runs.loss <= 1.0025 * np.array([runs.loss[cell == c].min() for c in cell]))
    deepseek = recommend(fit_optima(runs, method="deepseek"), *TARGET)
    line = np.polyfit(np.log(near.flops), np.log(near.lr), 1)
    expected = np.exp(np.polyval(line, np.log(6 * np.prod(TARGET))))
    assert deepseek.lr.value == pytest.approx(expected, rel=1e-4)
    step_law = recommend(fit_optima(runs, method="step-law"), *TARGET)
    line = np.polyfit(np.log(near.tokens), np.log(near.batch_tokens), 1)
    expected = np.exp(np.polyval(line, np.log(TARGET[1])))
    assert step_law.batch_tokens.value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("diverged", [np.nan, np.inf, 10.8])
def test_a_cliff_above_the_optimum_lowers_the_rate(fit, diverged):
    runs = bowl()
    over = runs.lr > 1.6 * best_rate(runs.params, runs.tokens)
    law = fit_optima(replace(runs, loss=np.where(over, diverged, runs.loss)), prior="none")
    assert law.unstable_runs == over.sum()
    assert recommend(law, *TARGET).lr.value < 0.9 * fit.predict(*TARGET).lr.value


def test_stray_crashes_are_not_a_cliff(fit):
    runs = bowl()
    crashed = np.random.default_rng(1).uniform(size=len(runs)) < 0.02
    law = fit_optima(replace(runs, loss=np.where(crashed, np.nan, runs.loss)), prior="none")
    assert recommend(law, *TARGET).lr.value == pytest.approx(fit.predict(*TARGET).lr.value, rel=0.1)


def test_a_cell_in_which_every_run_blew_up_has_no_say():
    runs = bowl()
    lost = (runs.params == 2e8) & (runs.tokens == 8e9)
    law = fit_optima(replace(runs, loss=np.where(lost, 9 - runs.lr, runs.loss)), prior="none")
    assert len(law.cells) == 8


def test_one_size_answers_for_longer_runs_but_not_for_larger_models():
    runs = bowl(params=[1e8])
    law = fit_optima(runs, prior="none")
    assert recommend(law, 1e8, 3e10).lr.value == pytest.approx(best_rate(1e8, 3e10), rel=0.25)
    refused = recommend(law, 1e9, 3e10)
    assert refused.lr is None and refused.batch_tokens is None
    assert "Add a sweep at 200M parameters" in refused.caveats[0]
    leaning = recommend(fit_optima(runs), 1e9, 3e10)
    assert leaning.lr.high / leaning.lr.low > 5
    assert "prior alone" in leaning.caveats[0]


def test_one_ratio_answers_only_along_that_ratio():
    runs = bowl()
    law = fit_optima(runs.take(runs.tokens == 40 * runs.params), prior="none")
    assert recommend(law, *TARGET).lr.value == pytest.approx(best_rate(*TARGET), rel=0.3)
    refused = recommend(law, 1.6e9, 1.6e12)
    assert refused.lr is None and "cannot separate" in refused.caveats[0]


@pytest.mark.parametrize("tied", [False, True])
def test_a_batch_that_is_not_swept_is_not_recommended(tied):
    runs = bowl()
    batch = 2.0**17 * (runs.params / 1e8 if tied else 1)
    recipe = recommend(fit_optima(runs.take(runs.batch_tokens == batch), prior="none"), 4e8, 8e9)
    assert recipe.batch_tokens is None
    assert recipe.at_batch_tokens == pytest.approx(2**19 if tied else 2**17, rel=1e-4)
    ridge = (recipe.at_batch_tokens / best_batch(8e9)) ** 0.4
    assert recipe.lr.value == pytest.approx(best_rate(4e8, 8e9) * ridge, rel=0.2)


def test_a_loss_still_falling_at_the_edge_gives_no_rate():
    fit = fit_runs(bowl(lr=[2.5e-5, 5e-5, 1e-4], batch_tokens=[2**17]))
    assert fit.predict(*TARGET).lr is None
    assert any("Add a run at lr 0.0002" in caveat for caveat in fit.caveats)


@pytest.mark.parametrize("highest", [1e-4, 2e-4, 4e-4])
def test_a_gentle_wall_is_not_taken_for_a_valley(highest):
    runs = grid(
        params=SIZES, tokens=LENGTHS, lr=highest / 2.0 ** np.arange(4), batch_tokens=BATCHES
    )
    batch = np.log(runs.batch_tokens / best_batch(runs.tokens))
    rate = np.log(runs.lr / best_rate(runs.params, runs.tokens)) - 0.3 * batch
    excess = 0.015 * (np.exp(rate) - 1 - rate) + 0.005 * batch**2
    law = fit_optima(replace(runs, loss=3 * (1 + excess)), prior="none")
    assert recommend(law, *TARGET).lr is None


def test_losses_alone_give_a_loss_and_no_settings():
    runs = bowl(lr=[2e-3], batch_tokens=[2**17])
    prediction = fit_runs(runs).predict(4e8, 1.6e10)
    assert prediction.loss is not None and prediction.lr is None
    with pytest.raises(InputError, match="Add"):
        fit_runs(runs.take(np.array([0])))


def test_checkpoints_of_one_run_count_for_less_than_separate_runs():
    runs = bowl(
        noise=0.004, lr=RATES[1::2], batch_tokens=BATCHES[::2], tokens=np.arange(2, 12) * 1e9
    )
    same_run = np.unique(
        np.c_[runs.params, runs.lr, runs.batch_tokens], axis=0, return_inverse=True
    )
    apart, together = (
        fit_optima(table, method="surface").power_laws()["lr"].params_exponent
        for table in (runs, replace(runs, trunk=same_run[1].ravel()))
    )
    assert together.high - together.low > 1.1 * (apart.high - apart.low)


def test_rounding_to_whole_steps_neither_splits_a_cell_nor_sweeps_the_decay():
    runs = bowl(weight_decay=[0.1])
    rounded = runs.tokens * (1 + 0.035 * (np.arange(len(runs)) % 5 == 0))
    cells = group_cells(replace(runs, tokens=rounded))
    assert (len(cells), cells.swept) == (9, (True, True, False))


def test_a_thinned_table_gives_the_same_answer(fit, monkeypatch):
    monkeypatch.setattr(cell_limits, "MAX_RUNS", 200)
    law = fit_optima(bowl(), prior="none")
    assert sum(cell.runs for cell in law.cells) <= 200
    assert recommend(law, *TARGET).lr.value == pytest.approx(fit.predict(*TARGET).lr.value, rel=0.1)


def test_row_order_and_the_unit_of_loss_change_nothing(fit):
    runs = bowl()
    shuffled = runs.take(np.random.default_rng(0).permutation(len(runs)))
    assert fit_runs(shuffled, prior="none").data_digest == fit.data_digest
    in_bits = fit_optima(replace(shuffled, loss=shuffled.loss / np.log(2)), prior="none")
    assert recommend(in_bits, *TARGET).lr.value == pytest.approx(fit.predict(*TARGET).lr.value)


def test_a_saved_fit_gives_the_same_numbers(fit, tmp_path):
    fit.save(path := tmp_path / "fit.json")
    assert Fit.load(path).predict(*TARGET) == fit.predict(*TARGET)
    stored = json.loads(path.read_text())
    stored["optima"]["covariance"].pop()
    path.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="covariance must have 9 rows"):
        Fit.load(path)


def test_intervals_cover_the_truth_in_simulated_laboratories():
    covered = []
    for seed in range(20):
        laboratory = Laboratory.random(seed, params=1e8, tokens=4e9)
        runs = laboratory.train(bowl(batch_tokens=BATCHES / 2), np.random.default_rng(seed))
        recipe = recommend(fit_optima(runs, prior="none"), *TARGET)
        rate, batch, _ = np.exp(laboratory.optimum(*TARGET)[0])
        covered += [recipe.lr.low < rate < recipe.lr.high]
        covered += [recipe.batch_tokens.low < batch < recipe.batch_tokens.high]
        assert recipe.lr.high / recipe.lr.low < 12
    assert np.mean(covered) >= 0.85


@given(st.integers(0, 10**6), st.integers(2, 40), st.sampled_from(["none", "published", "mup"]))
def test_any_table_gets_a_sound_answer_or_a_refusal(seed, rows, prior):
    rng, runs = np.random.default_rng(seed), bowl(weight_decay=[0, 0.1])
    runs = runs.take(rng.integers(len(runs) // rng.choice([1, 3, 9]), size=rows))
    loss = runs.loss * np.exp(rng.choice([0, 0.01, 0.3]) * rng.normal(size=rows))
    loss[rng.uniform(size=rows) < rng.choice([0, 0.5])] = np.nan
    blank = {name: np.full(rows, np.nan) for name in ("lr", "batch_tokens") if rng.uniform() < 0.15}
    try:
        law = fit_optima(replace(runs, loss=loss, **blank), prior=prior)
    except InputError as refusal:
        assert "No two finished runs" in str(refusal)
        return
    recipe = recommend(law, *TARGET)
    for estimate in filter(None, (recipe.lr, recipe.batch_tokens, recipe.weight_decay)):
        assert 0 < estimate.low <= estimate.value <= estimate.high


@given(st.integers(0, 10**6))
def test_the_valleys_gradients_match_its_differences(seed):
    rng = np.random.default_rng(seed)
    valley = Valley(rng.normal(0, 0.3, VALLEY_SIZE), (True, True, True))
    at, settings, shift = rng.normal(0, 0.7, (3, 5, 3))
    by_parameters, by_shift = valley.gradients(at, settings, shift)
    move, nudge = 1e-7 * rng.normal(size=VALLEY_SIZE), 1e-7 * rng.normal(size=3)
    moved = replace(valley, parameters=valley.parameters + move).excess(at, settings, shift + nudge)
    change = moved - valley.excess(at, settings, shift)
    assert change == pytest.approx(by_parameters @ move + by_shift @ nudge, rel=1e-3, abs=1e-11)


def test_a_diverged_neighbour_brackets_and_a_diagonal_one_does_not_align():
    cell = RunTable.of(
        params=1e6, tokens=2e7, lr=[2, 4, 1], batch_tokens=[64, 64, 32], loss=[4, np.nan, 4.1]
    )
    steps = {"lr": 2, "batch_tokens": 2}
    assert [(n.lr, n.batch_tokens) for n in missing_neighbours(cell, steps)] == [(2, 128)]
    aligned = missing_neighbours(cell, steps, aligned=True)
    assert [(n.lr, n.batch_tokens) for n in aligned] == [(1, 64), (2, 32), (2, 128)]


def test_one_lucky_seed_does_not_move_the_best_run():
    cell = RunTable.of(params=1e6, tokens=2e7, lr=[1, 2, 4], loss=[4.2, 4.0, 4.1])
    lucky = RunTable.of(params=1e6, tokens=2e7, lr=[4], loss=[3.99])
    assert missing_neighbours(join_tables(cell, lucky), {"lr": 2}) == []
