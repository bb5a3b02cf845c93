import itertools
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from rungwise.core.errors import InputError
from rungwise.core.runs import RunTable
from rungwise.fit.result import fit_runs
from rungwise.laws.loss import ChinchillaForm
from rungwise.plan.advice import make_plan

TRUTH = ChinchillaForm(1.2, 300, 900, 0.33, 0.33)


def runs(rates=(0.25, 0.5, 1, 2, 4), batches=(0.25, 0.5, 1, 2, 4)):
    """The best rate is 4e-3 (N/1e8)^-0.3, and the best batch 2e5 (D/1e10)^0.5."""
    grid = itertools.product((5e7, 1e8, 2e8, 4e8), (2e9, 5e9, 1e10, 3e10), rates, batches)
    n, d, by_lr, by_batch = np.array(list(grid)).T
    excess = 0.01 * (np.log(by_lr) - np.log(by_batch) / 2) ** 2 + 0.005 * np.log(by_batch) ** 2
    return RunTable.of(
        params=n,
        tokens=d,
        lr=by_lr * 4e-3 * (n / 1e8) ** -0.3,
        batch_tokens=by_batch * 2e5 * (d / 1e10) ** 0.5,
        weight_decay=0.05,
        loss=np.vectorize(TRUTH)(n, d) * (1 + excess),
    )


@pytest.fixture(scope="module")
def fit():
    return fit_runs(runs(), prior="none")


def plan_from(fit, tmp_path, **request):
    fit.save(tmp_path / "fit.json")
    return make_plan(fit=tmp_path / "fit.json", **request)


def test_the_fit_replaces_the_published_laws(fit, tmp_path):
    plan = plan_from(fit, tmp_path, params="1B", tokens="40B", hardware={"gpus": 64})
    at_batch = fit.predict(1e9, 4e10, batch_tokens=plan.settings.batch_tokens)
    assert (plan.recipe.lr, plan.recipe.loss) == (at_batch.lr, at_batch.loss)
    assert (plan.settings.lr, plan.settings.batch_tokens) == approx((2e-3, 4e5), rel=0.25)
    assert plan.recipe.loss.value == approx(TRUTH(1e9, 4e10), rel=0.01)
    assert plan.settings.weight_decay == approx(0.05)
    assert "your 400 runs" in plan.sources["lr"]


def test_a_budget_is_split_by_the_fitted_loss(fit, tmp_path):
    target = plan_from(fit, tmp_path, flops=1e20).target
    assert (target.params, target.tokens) == approx(TRUTH.compute_optimal(1e20), rel=0.15)


def test_without_a_fitted_rate_one_published_law_gives_rate_and_batch(fit, tmp_path):
    plan = plan_from(fit.replace(optima=None), tmp_path, params="1B", tokens="40B")
    assert plan.settings == make_plan(params="1B", tokens="40B").settings
    assert any("are the published ones" in caveat for caveat in plan.caveats)


def test_without_a_fitted_loss_there_is_none_to_give_or_to_reach(fit, tmp_path):
    assert (
        plan_from(fit.replace(loss=None), tmp_path, params="1B", tokens="40B").recipe.loss is None
    )
    with pytest.raises(InputError, match="cannot say which run"):
        plan_from(fit.replace(loss=None), tmp_path, loss=2.2)


def test_a_mup_base_rate_is_never_given_to_a_standard_model(fit, tmp_path):
    mup = fit.replace(optima=fit.optima.replace(prior="mup"))
    with pytest.raises(InputError, match="--base-width"):
        plan_from(mup, tmp_path, params="1B", tokens="40B")
    (tmp_path / "config.json").write_text(
        '{"model_type": "gpt2", "n_embd": 1024, "n_layer": 24, "n_head": 16, "vocab_size": 50257}'
    )
    plan = plan_from(mup, tmp_path, model=tmp_path, tokens="20B", base_width=256)
    assert plan.scaling().groups["hidden"].lr == 1 / 4


def test_a_plan_names_the_optimizer_of_the_runs(fit, tmp_path):
    size = {"params": "1B", "tokens": "40B"}
    assert any("name no optimizer" in c for c in plan_from(fit, tmp_path, **size).caveats)
    muon = fit_runs(replace(runs(), extra={"optimizer": np.array(["Muon"] * 400)}))
    plan = plan_from(muon, tmp_path, **size)
    assert plan.settings.optimizer == "muon" and "Muon's peak rate" in plan.sources["lr"]
    with pytest.raises(InputError, match="no rate for Muon"):
        plan_from(muon.replace(optima=None), tmp_path, **size)
    with pytest.raises(InputError, match="used 'soap'"):
        plan_from(muon.replace(optimizer="soap"), tmp_path, **size)
