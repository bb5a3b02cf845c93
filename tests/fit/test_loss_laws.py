import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError
from rungwise.core.runs import RunTable
from rungwise.fit.loss import LOSS_LAWS, LossFit, fit_loss, fit_repetition
from rungwise.fit.loss.forms import log_loss

TRUTH = {"E": 1.8, "A": 480.0, "B": 2100.0, "alpha": 0.35, "beta": 0.37}
SIZES = 2e7 * 2.0 ** np.arange(6)


def chinchilla(n, d):
    return 1.8 + 480 / n**0.35 + 2100 / d**0.37


def best_size(flops):
    return (0.35 * 480 / (0.37 * 2100)) ** (1 / 0.72) * (flops / 6) ** (0.37 / 0.72)


def ladder(sizes=SIZES, ratios=(5, 10, 20, 40, 80), truth=chinchilla, noise=0.0, seed=0):
    n, ratio = (grid.ravel() for grid in np.meshgrid(sizes, ratios))
    scatter = np.exp(noise * np.random.default_rng(seed).standard_normal(len(n)))
    return RunTable.of(params=n, tokens=n * ratio, loss=truth(n, n * ratio) * scatter)


def with_runs(table, params, tokens, loss):
    return RunTable.of(
        params=np.append(table.params, params),
        tokens=np.append(table.tokens, tokens),
        loss=np.append(table.loss, loss),
    )


@given(st.lists(st.floats(0.1, 1.5), min_size=6, max_size=6))
def test_the_jacobian_matches_finite_differences(values):
    theta, x, y = np.array([values]), np.array([-2.0, 0.3, 3.0]), np.array([1.0, -1.0, 2.0])
    step = 1e-6 * np.eye(6)
    numeric = (log_loss(theta + step, x, y)[0] - log_loss(theta - step, x, y)[0]) / 2e-6
    np.testing.assert_allclose(log_loss(theta, x, y)[1][0], numeric, atol=1e-6)


@pytest.mark.parametrize(
    ("law", "truth", "expected"),
    [
        ("chinchilla", chinchilla, TRUTH),
        (
            "kaplan",
            lambda n, d: ((8.8e13 / n) ** (0.076 / 0.095) + 5.4e13 / d) ** 0.095,
            {"N_c": 8.8e13, "D_c": 5.4e13, "alpha_N": 0.076, "alpha_D": 0.095},
        ),
        (
            "overtraining",
            lambda n, d: (
                1.8 + (212 * (d / n) ** 0.136 + 367 * (n / d) ** 0.136) / (6 * n * d) ** 0.136
            ),
            {"E": 1.8, "a": 212, "b": 367, "eta": 0.136},
        ),
    ],
)
def test_a_named_form_recovers_its_own_coefficients(law, truth, expected):
    assert fit_loss(ladder(truth=truth), law=law).coefficients == pytest.approx(expected, rel=0.01)


def test_the_default_follows_clean_data_far_out():
    fit = fit_loss(ladder())
    assert fit.predict(7e9, 1e12).value == pytest.approx(chinchilla(7e9, 1e12), rel=0.01)
    assert max(abs(run.error) for run in fit.backtest) < 0.005
    assert max(run.params for run in fit.backtest) == SIZES[-1]


@pytest.mark.parametrize("law", ["default", "chinchilla", "envelope", "isoflop"])
def test_the_compute_optimal_size_is_found(law):
    table = ladder(2e7 * 1.5 ** np.arange(10), np.geomspace(2, 300, 12))
    best = fit_loss(table, law=law).compute_optimal(1e21)
    assert best.params.value == pytest.approx(best_size(1e21), rel=0.1)
    assert best.params.low < best_size(1e21) < best.params.high
    assert 6 * best.params.value * best.tokens.value == pytest.approx(1e21)
    assert best.loss.low < chinchilla(best.params.value, best.tokens.value) < best.loss.high


def test_a_frontier_says_nothing_of_overtrained_runs():
    fit = fit_loss(ladder(2e7 * 1.5 ** np.arange(10), np.geomspace(2, 300, 12)), law="isoflop")
    assert fit.predict(1e9, 1e12) is None
    assert "compute-optimal runs only" in fit.refusal(1e9, 1e12)


def repeating_runs():
    grids = np.meshgrid(SIZES[:4], [2e9, 8e9, 3e10], [1, 4, 16, 64])
    n, unique, epochs = (grid.ravel() for grid in grids)
    n, unique = n * 10, unique / 2
    useful = np.minimum(n, (520 / 1490) ** (1 / 0.35) * unique)
    n_effective = useful * (1 + 5 * (1 - np.exp(-(n / useful - 1) / 5)))
    d_effective = unique * (1 + 15 * (1 - np.exp(-(epochs - 1) / 15)))
    loss = 1.87 + 520 / n_effective**0.35 + 1490 / d_effective**0.35
    return RunTable.of(params=n, tokens=unique * epochs, loss=loss, extra={"unique_tokens": unique})


def test_the_worth_of_repeated_data_is_recovered():
    table = repeating_runs()
    base = {"E": 1.87, "A": 520, "B": 1490, "alpha": 0.35, "beta": 0.35}
    assert fit_repetition(table, base) == pytest.approx({"R_D": 15, "R_N": 5}, rel=0.01)
    fit = fit_loss(table, law="repeated-data")
    assert fit.coefficients["R_D"] == pytest.approx(15, rel=0.02)
    found = fit.predict(table.params[-1], table.tokens[-1], unique_tokens=1.5e10)
    assert found.value == pytest.approx(table.loss[-1], rel=0.01)
    assert "more than 4 epochs" in fit_loss(table).caveats[0]


def test_intervals_cover_on_tiny_ladders_whose_lengths_share_a_trunk():
    rng, covered, widths = np.random.default_rng(0), [], []
    n, d = (grid.ravel() for grid in np.meshgrid([3e4, 1e5, 3e5], [5e5, 1e6, 2e6]))
    n, d, trunk = np.append(n, 2.4e6), np.append(d, 4e6), np.append(np.tile([0, 1, 2], 3), 3)
    for _ in range(40):
        floor, a, b, k = rng.uniform([1.5, 0.15, 0.15, 0.3], [3.2, 0.4, 0.4, 1])
        reducible = (0.5 * (n / 1e5) ** (-a / k) + 0.5 * (d / 1e6) ** (-b / k)) ** k
        noise = 0.003 * rng.standard_normal(4)[trunk] + 0.002 * rng.standard_normal(10)
        loss = (floor + (4.3 - floor) * reducible) * np.exp(noise)
        table = RunTable.of(params=n, tokens=d, loss=loss, trunk=trunk).take(np.arange(9))
        found = fit_loss(table).predict(n[-1], d[-1])
        covered.append(found.low < loss[-1] < found.high)
        widths.append(found.high / found.value - 1)
    assert np.mean(covered) >= 0.8
    assert np.median(widths) < 0.13  # runs this short carry a larger error of the form


def test_a_tiny_ladders_interval_holds_a_target_that_left_its_trend():
    """The best runs of one demo, and its target."""
    n, d = (grid.ravel() for grid in np.meshgrid([26784, 60144, 106816], [73728, 147456, 294912]))
    loss = [4.022, 3.930, 3.871, 3.794, 3.670, 3.626, 3.607, 3.450, 3.373]
    found = fit_loss(RunTable.of(params=n, tokens=d, loss=loss)).predict(426624, 599552)
    assert found.low < 2.922 < found.high < 1.1 * found.value


def test_intervals_grow_with_the_reach():
    fit = fit_loss(ladder(noise=0.003))
    found = [fit.predict(n, 20 * n) for n in (2e8, 2e9, 2e10, 2e11)]
    assert np.all(np.diff([estimate.high / estimate.low for estimate in found]) > 0)
    assert not fit.caveats_for(2e8, 4e9)
    assert "times the compute" in fit.caveats_for(2e11, 4e12)[0]


def test_checkpoints_of_one_run_do_not_count_as_independent_runs():
    table = ladder(SIZES[:4], np.geomspace(5, 80, 30), noise=0.002)
    shared = RunTable.of(
        params=table.params, tokens=table.tokens, loss=table.loss, trunk=table.params
    )
    apart, together = (np.std(fit_loss(t, law="chinchilla").draws, axis=0) for t in (table, shared))
    assert together[3] > 1.5 * apart[3]


@pytest.mark.parametrize("law", ["default", "chinchilla"])
def test_untuned_diverged_and_blown_up_runs_change_nothing(law):
    clean = ladder(noise=0.002)
    dirty = with_runs(clean, clean.params, clean.tokens, clean.loss * 1.03)
    dirty = with_runs(dirty, [2e7, 2e9, 4e9, 5e7], [8e7, 4e10, 8e10, 1e9], [10.8, 7, np.nan, 0.3])
    fit = fit_loss(dirty, law=law)
    assert fit.coefficients == fit_loss(clean, law=law).coefficients
    assert "leaves out 3 of 33" in fit.caveats[0]


@pytest.mark.parametrize("law", ["default", "chinchilla"])
def test_one_ratio_answers_only_at_that_ratio(law):
    fit = fit_loss(ladder(ratios=[20], noise=0.001), law=law)
    along = fit.predict(3e9, 6e10)
    assert along.low < chinchilla(3e9, 6e10) < along.high
    assert fit.predict(1e9, 2e11) is None
    assert "cannot separate size from data. Add " in fit.refusal(1e9, 2e11)
    assert fit.compute_optimal(1e21) is None
    assert fit.coefficients == {}


@pytest.mark.parametrize(("sizes", "words"), [([1e8], "one model size"), ([1e8, 2e8], "Two model")])
def test_too_few_sizes_answer_only_at_those_sizes(sizes, words):
    fit = fit_loss(ladder(sizes))
    assert fit.predict(1e8, 3e10).value == pytest.approx(chinchilla(1e8, 3e10), rel=0.02)
    assert fit.predict(1e9, 2e10) is None
    assert words in fit.refusal(1e9, 2e10)


@pytest.mark.parametrize("law", LOSS_LAWS)
@pytest.mark.parametrize("sizes", [[], [1e8], [1e8, 2e8]])
def test_next_to_no_runs_are_refused_with_the_runs_to_add(law, sizes):
    with pytest.raises(InputError, match=r"Add .* parameters on"):
        fit_loss(ladder(sizes, [20]), law=law)


def test_a_saved_fit_reloads_to_the_same_numbers(tmp_path):
    fit = fit_loss(ladder(noise=0.003))
    fit.save(tmp_path / "fit.json")
    again = LossFit.load(tmp_path / "fit.json")
    assert again.predict(7e9, 1e12) == fit.predict(7e9, 1e12)
    assert again.compute_optimal(1e22) == fit.compute_optimal(1e22)


def test_neither_the_order_of_rows_nor_the_unit_of_loss_matters():
    table = ladder(noise=0.003)
    turned = RunTable.of(
        params=table.params[::-1], tokens=table.tokens[::-1], loss=table.loss[::-1] / 4
    )
    first, second = fit_loss(table).predict(7e9, 1e12), fit_loss(turned).predict(7e9, 1e12)
    assert (4 * second.low, 4 * second.high) == pytest.approx((first.low, first.high), rel=1e-4)


@given(
    st.lists(
        st.tuples(st.integers(0, 8), st.integers(0, 8), st.floats(2, 4) | st.just(np.nan)),
        max_size=14,
    ),
    st.sampled_from(LOSS_LAWS),
)
def test_any_table_gives_an_ordered_interval_or_a_reason(rows, law):
    sizes, lengths, loss = np.array(rows).reshape(-1, 3).T
    try:
        fit = fit_loss(
            RunTable.of(params=1e7 * 2**sizes, tokens=1e8 * 2**lengths, loss=loss), law=law
        )
    except InputError as refusal:
        assert "Add " in str(refusal)
        return
    found = fit.predict(5e9, 1e11)
    assert found.low <= found.value <= found.high if found else fit.refusal(5e9, 1e11)
    assert (best := fit.compute_optimal(1e21)) is None or best.params.low > 0


def test_seeds_are_averaged_but_for_one_that_blew_up():
    runs = ladder()
    table = RunTable.of(
        params=np.tile(runs.params, 3),
        tokens=np.tile(runs.tokens, 3),
        loss=np.outer([0.99, 1.01, 2], runs.loss).ravel(),
        extra={"seed": np.repeat([0, 1, 2], len(runs))},
    )
    assert sorted(cell.loss for cell in fit_loss(table).cells) == pytest.approx(sorted(runs.loss))
