"""Values printed in the papers, or worked by hand from their formulas."""

import math
import random

import numpy as np
import pytest
from pytest import approx

from rungwise.core.errors import InputError
from rungwise.core.parametrization import (
    RULES,
    Growth,
    Parametrization,
    factors_for,
    muon_factor,
    scaling_for,
)
from rungwise.core.recipe import weight_decay_for
from rungwise.decide.curve_law import History
from rungwise.laws import loss, optimizer
from rungwise.laws.catalogue import get_law
from rungwise.laws.sizes import ModelCounts, RunSize


def says(name, params, tokens, **model):
    return get_law(name).predict(RunSize(ModelCounts(params=params, **model), tokens))


def near(expected, digits=4):
    return approx(expected, rel=0.51 * 10 ** (1 - digits))


def test_kaplan():
    assert loss.kaplan_loss_by_params(1e9) == near(2.3756, 5)
    assert loss.kaplan_loss_by_tokens(1e10) == near(2.2624, 5)
    assert says("kaplan", 1e9, 1e10)["lr"] == near(3.481e-4)
    assert optimizer.kaplan_critical_batch(3) == near(1.069e6)
    assert optimizer.kaplan_critical_batch(2) == near(7.372e6)
    assert optimizer.kaplan_critical_batch(0.865) / optimizer.kaplan_critical_batch(1) == near(2, 3)
    with pytest.raises(InputError, match="negative"):
        says("kaplan", 1.22e10, 1e12)


@pytest.mark.parametrize(
    ("form", "params", "tokens", "final", "ratio"),
    [
        (loss.CHINCHILLA_PRINTED, 32.19e9, 2.982e12, 1.9307, 93),
        (loss.CHINCHILLA_UNROUNDED, 40.37e9, 2.378e12, 1.9184, 59),
        (loss.CHINCHILLA_REFIT, 72.35e9, 1.327e12, 1.9740, 18),
    ],
)
def test_chinchilla_at_its_own_budget(form, params, tokens, final, ratio):
    n, d = form.compute_optimal(5.76e23)
    assert (n, d) == near((params, tokens))
    assert form(n, d) == near(final, 5)
    assert round(d / n) == ratio


def test_llama3_uses_the_figure_and_not_the_rounded_text():
    assert loss.llama3_optimal_tokens(3.8e25) == near(16.29e12)
    assert 0.29 * 3.8e25**0.53 == near(10.46e12) != loss.llama3_optimal_tokens(3.8e25)
    assert says("llama3", 402e9, 16.55e12)["best_tokens"] / 402e9 == approx(41, abs=1)


def test_gadre():
    values = says("gadre-redpajama", 6.889e9, 20 * 6.889e9)
    assert values == approx({"loss": 2.443, "task_error": 0.472}, abs=6e-4)


def test_muennighoff():
    assert loss.muennighoff_loss(6.34e9, 242e9, 25e9) == near(2.22564, 6)
    assert loss.effective_tokens(4, 1) == near(3.726)
    assert loss.effective_tokens(0.5, 1) == 0.5


def test_gradient_noise():
    found = optimizer.gradient_noise(
        small_batch=8, small_square=3.5, large_batch=64, large_square=1.3125
    )
    assert found == approx((1, 20))


@pytest.mark.parametrize(
    ("batch", "steps", "tokens"), [(2e6, 20_000, 40e9), (4e6, 15_000, 60e9), (16e6, 11_250, 180e9)]
)
def test_steps_against_tokens_and_the_critical_batch_already_doubles_the_data(batch, steps, tokens):
    found = optimizer.tokens_to_reach(batch=batch, critical_batch=2e6, least_tokens=10_000 * 2e6)
    assert (found / batch, found) == (steps, tokens)


def test_porian():
    values = says("porian", 1.1e9, 2e10, embedding_params=2e8, head_params=1e8)
    assert values == near({"lr": 2.129e-3, "batch_tokens": 785.6 * 2048})
    assert [optimizer.porian_beta2(2048 * n) for n in (192, 193)] == [0.99, 0.95]


def test_deepseek():
    run = RunSize(ModelCounts(params=12 * 30 * 4096**2, attention_width=30 * 4096), 2e12, 4096)
    assert run.model.body_flops_per_token(4096) == near(4.228e10)
    assert get_law("deepseek").predict(run)["lr"] == near(4.246e-4)
    assert get_law("deepseek").predict(run)["batch_tokens"] == near(9.22e6, 3)
    assert loss.deepseek_optimal_split(1e22) == near((5.873e10, 1.703e11))
    assert optimizer.deepseek_lr(1e22) == near(5.545e-4)
    assert optimizer.deepseek_batch(1e22) == near(4.588e6)


def test_minicpm():
    assert optimizer.minicpm_batch(2.5) == near(3.978e6)
    rule = RULES["minicpm"]  # from base width 256; their branch scale is 1.4 at depth 1
    hidden = factors_for(rule, "hidden", Growth(9, 9, 40))
    settings = 1.4 * 40**rule.branch_multiplier, 0.1 * hidden.init_std, 0.01 * hidden.lr
    assert settings == near((0.2214, 0.03333, 1.111e-3))


def test_step_law_counts_no_embeddings_and_its_batch_outgrows_a_square_root():
    values = says("step-law", 1.25e9, 1e11, embedding_params=2.5e8)
    assert values == near({"lr": 1.6325e-3, "batch_tokens": 1.108e6})
    assert optimizer.step_law_batch(4e11) / optimizer.step_law_batch(1e11) == approx(4**0.571)


def test_bjorck_falls_with_tokens_where_step_law_rises():
    assert says("bjorck", 7e9, 1e12)["lr"] == near(1.086e-4)
    assert says("bjorck", 7e9, 2e12)["lr"] < says("bjorck", 7e9, 1e12)["lr"]
    assert says("step-law", 7e9, 2e12)["lr"] > says("step-law", 7e9, 1e12)["lr"]


def test_zhang_is_not_offered_as_a_best_or_critical_batch():
    assert says("zhang", 1e9, 2e10) == near({"efficient_batch_tokens": 2407 * 512})


def test_power_lines():
    values = says("power-lines", 1e9, 2e10)
    assert values["timescale"] == near(0.22356, 5)
    assert values["batch_tokens"] == near(269.8 * 2048)
    assert values["critical_batch_tokens"] == near(2705 * 2048)
    steps = 2e10 / values["batch_tokens"]
    assert weight_decay_for(timescale=values["timescale"], lr=2e-3, steps=steps) == near(0.06179)
    assert says("power-lines", 7e9, 2e10)["batch_tokens"] == values["batch_tokens"]


@pytest.mark.parametrize(("by_lr", "by_decay"), [(2, 2), (1, 4)])
def test_decay_at_a_fixed_timescale_and_four_times_the_batch(by_lr, by_decay):
    before = weight_decay_for(timescale=0.2, lr=1e-3, steps=4000)
    assert weight_decay_for(timescale=0.2, lr=by_lr * 1e-3, steps=1000) == approx(by_decay * before)


def test_batch_rules_go_upward():
    assert optimizer.lr_at_batch(3e-4, 4) == approx(6e-4)
    assert optimizer.lr_at_batch(3e-4, 2) == near(4.24e-4, 3)
    assert optimizer.lr_at_batch(3e-4, 4, linear=True) == approx(1.2e-3)
    assert [optimizer.beta_at_batch(beta, 4) for beta in (0.9, 0.95)] == approx([0.6, 0.8])
    assert optimizer.epsilon_at_batch(1e-8, 4) == 5e-9
    with pytest.raises(InputError, match="under one step"):
        optimizer.beta_at_batch(0.75, 4)


def test_mixtures_of_experts():
    assert says("ludziejewski", 1e9, 2e10)["loss"] == near(2.5776, 5)
    sparse = says("ludziejewski", 5e9, 2e10, idle_params=4e9, experts=8)
    assert sparse["loss"] == near(2.5088, 5)
    assert sparse["lr"] == near(1.343e-4)
    params, tokens = loss.hunyuan_optimal_split(3.109e24)
    assert (params, tokens) == near((58.1e9, 5.64e12), 3)
    assert tokens / params == approx(96.4, rel=0.01)  # the paper divides its rounded 5.6T


def test_tissue():
    peak, momentum = 2e-4, 0.999
    rates = np.array([peak] * 10_000 + [2e-5] * 1001)
    history = History.of(rates / peak, np.array([10_999, 11_000]), 1 / peak)
    # With no trend and C = 1, the loss is -S2. A fall starts to count a step after it.
    only_s2 = [0, -50, 0, 0, math.log(peak / (1 - momentum)), 0, math.log(-1 / math.log(momentum))]
    found = history.loss("annealing", np.array([[*only_s2, 1, 0, 1]]))[0]
    assert (history.area[0], -found[1]) == near((2.02, 0.11381), 5)


def test_multi_power_law():
    peak = 3e-4
    l0, a, alpha, b, c, beta, gamma = 2.37474, 0.65421, 0.42879, 523.425, 2.02463, 0.5935, 0.63472
    delay = -math.log(c * peak ** (1 - gamma))
    theta = np.array([[l0, math.log(a), alpha, -50, math.log(b * peak), 0, delay, beta, gamma, 1]])

    def last_loss(factors):
        rates = np.concatenate([np.arange(2160) / 2159, factors])
        history = History.of(rates, np.array([len(rates) - 1]), 1 / peak)
        return history.loss("multi-power", theta).item()

    progress = np.arange(23_921 - 2160) / (24_000 - 2160)
    constant, cosine = np.ones(23_937 - 2160), 0.1 + 0.9 * (1 + np.cos(np.pi * progress)) / 2
    # The paper counts the warm-up's rise as a negative fall. A fit takes that into its floor.
    rise = np.arange(1, 2160) / 2159
    for factors, printed in ((constant, 2.8172), (cosine, 2.7572)):
        since = peak * (np.cumsum(rise[::-1])[::-1] + factors.sum())
        arrived = 1 - (1 + c * (peak * rise) ** -gamma * since) ** -beta
        assert last_loss(factors) + b * peak * arrived.mean() == approx(printed, abs=5e-4)


def mup(wider, **more):
    rule = Parametrization(**{"kind": "mup", "base_width": 512} | more)
    return scaling_for(rule, width=512 * wider, depth=16, head_size=64)


def test_mup_keeps_the_head_rate_and_divides_the_logits():
    scaling = mup(8)
    rates = {role: 0.01 * scaling.groups[role].lr for role in ("hidden", "embedding", "head")}
    assert rates == {"hidden": 0.00125, "embedding": 0.01, "head": 0.01}
    assert (scaling.logit_multiplier, scaling.groups["head"].init_std) == (1 / 8, 1)
    assert 0.1 * scaling.groups["hidden"].weight_decay == approx(0.8)
    # With the multiplier folded into the head, this is Table 3.
    assert rates["head"] * scaling.logit_multiplier == 0.00125
    assert scaling.logit_multiplier**2 / 512 == 1 / 32_768
    hidden = scaling.groups["hidden"]
    assert hidden.lr / hidden.init_std == approx(8**-0.5)  # update / weight is not what stays fixed


def test_completep():
    scaling = mup(4, kind="completep", base_depth=4)
    hidden = scaling.groups["hidden"]
    assert scaling.branch_multiplier == 1 / 4
    assert (hidden.lr, hidden.weight_decay, hidden.epsilon) == (1 / 4, 4, 1 / 16)


def test_one_sign_step_moves_an_output_equally_at_any_width_under_mup():
    def change(inputs, lr):
        return sum(lr * math.copysign(1, x) * x for x in inputs)

    assert [change([1, -1] * (size // 2), 0.01) for size in (512, 4096)] == approx([5.12, 40.96])
    draw = random.Random(0).gauss
    wide = [draw(0, 1) for _ in range(4096)]
    narrow = wide[:512]
    assert [change(narrow, 0.01), change(wide, 0.01)] == approx([4.17, 32.78], abs=0.006)
    assert change(wide, 0.01 * mup(8).groups["hidden"].lr) == approx(4.10, abs=0.006)


@pytest.mark.parametrize(("wider", "aligned", "unaligned"), [(1, 4.085, 0.226), (8, 32.68, 0.64)])
def test_a_sign_step_grows_with_width_and_an_unaligned_one_with_its_root(wider, aligned, unaligned):
    width, rng = 512 * wider, np.random.default_rng(0)
    inputs = rng.standard_normal((2000, width), dtype=np.float32)
    own_step = 0.01 * np.abs(inputs).sum(axis=1).mean()
    other_step = 0.01 * (np.sign(inputs) @ np.sign(rng.standard_normal(width))).std()
    assert (0.01 * width * math.sqrt(2 / math.pi), 0.01 * width**0.5) == near(
        (aligned, unaligned), 3
    )
    assert own_step == approx(aligned, rel=0.003)
    assert other_step == approx(unaligned, rel=0.05)
    # muP's rate answers the aligned step, and its initialization the unaligned one.
    hidden = mup(wider).groups["hidden"]
    assert own_step * hidden.lr == approx(4.085, rel=0.003)
    assert other_step * hidden.init_std == approx(0.226, rel=0.05)


def test_spectral_init_is_not_inverted():
    def std(fan_in, fan_out):
        return factors_for(RULES["spectral"], "hidden", Growth(fan_in, fan_out)).init_std

    assert [std(4096, 1024), std(1024, 1024), std(1024, 4096)] == [0.0078125, 1 / 32, 1 / 32]


def test_everett():
    hidden = factors_for(RULES["everett"], "hidden", Growth(4, 4))
    assert (hidden.lr, 1e-12 * hidden.epsilon) == (1 / 4, 5e-13)


def test_muon():
    rules = ("original", "spectral", "rms")
    assert [muon_factor(rule, fan_in=4096, fan_out=1024) for rule in rules] == approx(
        [1, 0.5, 12.8]
    )


def test_unverified_rules_give_what_their_formulas_give():
    assert says("lr-by-size", 6738e6, 1e12)["lr"] == near(3.25e-4, 3)
    assert says("batch-by-size", 13e9, 1e12)["batch_tokens"] == near(5.4e6, 2)
    small, large = (says("decay-by-size", n, 1e12)["weight_decay"] for n in (1e8, 7e9))
    assert 1 - large / small == near(0.74, 2)
