import math
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rungwise.core.errors import InputError
from rungwise.laws.loss import CHINCHILLA_REFIT, SARDANA, muennighoff_loss
from rungwise.plan.size import SizeGoal, size_options, solve_size

PAIRS = [
    "params", "tokens", "flops", "loss",
    "params tokens_per_param", "params flops", "params loss",
    "tokens tokens_per_param", "tokens flops", "tokens loss",
    "tokens_per_param flops", "tokens_per_param loss",
]  # fmt: skip


@given(log_flops=st.floats(14, 27), keys=st.sampled_from(PAIRS), log_ratio=st.floats(0, 3))
def test_any_two_facts_about_a_run_find_it_again(log_flops, keys, log_ratio):
    params, tokens = CHINCHILLA_REFIT.compute_optimal(10**log_flops)
    if " " in keys:
        tokens = params * 10**log_ratio
    facts = {"params": params, "tokens": tokens, "tokens_per_param": tokens / params}
    facts |= {"flops": 6 * params * tokens, "loss": CHINCHILLA_REFIT(params, tokens)}
    goal = SizeGoal(**{key: facts[key] for key in keys.split()})
    assert solve_size(goal, CHINCHILLA_REFIT) == approx((params, tokens), rel=1e-4)


@pytest.mark.parametrize(
    ("like", "loss", "served", "params", "tokens", "saved"),
    [
        (7e9, 2.1274, 1e11, 6.00e9, 325e9, 0.008),
        (30e9, 1.9583, 1e13, 13.61e9, 4.426e12, 0.280),
        (70e9, 1.8918, 1e13, 41.55e9, 7.92e12, 0.119),
    ],
)
def test_sardana(like, loss, served, params, tokens, saved):
    usual = solve_size(SizeGoal(params=like), SARDANA)
    before, *_, after = size_options(*usual, SARDANA, inference_tokens=served)
    assert before.loss == approx(loss, abs=1e-4)
    assert (after.params, after.tokens) == approx((params, tokens), rel=2e-3)
    assert 1 - after.lifetime_flops / before.lifetime_flops == approx(saved, abs=6e-4)


def test_tokens_do_not_follow_the_square_root_of_inference():
    def exponent(served):
        few, more = (
            solve_size(SizeGoal(loss=2.3, inference_tokens=i), SARDANA)[1]
            for i in (served, 2 * served)
        )
        return math.log2(more / few)

    assert exponent(1e7) == approx(0, abs=0.01)
    assert exponent(1e18) == approx(1 / 1.283, abs=0.01)


@pytest.mark.parametrize("unique", [1e9, 25e9, 1e13])
def test_with_little_data_the_split_still_beats_its_neighbours(unique):
    loss = partial(muennighoff_loss, unique_tokens=unique)
    params, tokens = solve_size(SizeGoal(flops=1e21), loss)
    assert 6 * params * tokens == approx(1e21)
    assert all(loss(params * by, tokens / by) > loss(params, tokens) for by in (0.5, 0.95, 1.05, 2))


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"loss": 1.5}, "out of reach"),
        ({"loss": 50}, "perplexity"),
        ({"params": 1e8, "loss": 2.0}, "out of reach"),
        ({"flops": 100}, "Check the units"),
        ({"params": 1e9, "tokens": 1e11, "flops": 1e21}, "over-determined"),
        ({"tokens_per_param": 20}, "Say how large"),
    ],
)
def test_refusals(goal, message):
    with pytest.raises(InputError, match=message):
        solve_size(SizeGoal(**goal), CHINCHILLA_REFIT)
