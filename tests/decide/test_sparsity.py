from itertools import product

import numpy as np
import pandas as pd
import pytest

from rungwise.decide.sparsity import best_sparsity
from rungwise.decide.sparsity_law import fit_sparsity
from rungwise.readers.tables import read_runs

EXPERTS = (1, 2, 4, 8, 16, 32)


def truth(active, tokens, experts):
    """Ludziejewski et al. 2025, table 3."""
    e = 1 / (1 / (experts - 1 + 1 / (1 / 2.0732 - 1 / 290.4521)) + 1 / 290.4521)
    size = 35.91 * e**-0.2285 * active ** (-0.1889 + 0.0098 * np.log(e))
    return size + 35.98 * e**0.5529 * tokens ** (-0.1775 - 0.0259 * np.log(e)) + 1.3637


def total(active, experts):
    return active * (1 + 0.6 * (experts - 1))


def runs(lengths=(1e9, 4e9, 1.6e10), experts=EXPERTS):
    n, d, x = np.array([*product((3e7, 1e8, 3e8, 9e8), lengths, experts)]).T
    loss = truth(n, d, x) * np.random.default_rng(0).normal(1, 0.001, len(n))
    columns = {"params": total(n, x), "active_params": n, "tokens": d, "num_experts": x}
    return pd.DataFrame(columns | {"loss": loss})


@pytest.fixture(scope="module")
def law():
    return fit_sparsity(read_runs(runs()).table)


@pytest.mark.parametrize("memory", [2e9, 8e9, 1e12])
def test_the_choice_is_near_the_true_best_within_the_limits(law, memory):
    advice = best_sparsity(law, flops=1e21, max_params=memory)
    n, x = np.array([*product(np.geomspace(1e8, 2e10, 400), EXPERTS)]).T
    least = truth(n, 1e21 / 6 / n, x)[total(n, x) <= memory].min()
    active, experts = advice.active_params.value, advice.sparsity.value
    reached = truth(active, active * advice.tokens_per_active_param.value, experts)
    assert total(active, experts) <= memory * 1.0001
    assert reached < least * 1.002
    assert advice.loss.low < reached < advice.loss.high


def test_the_largest_size_is_held_out(law):
    assert {run.params for run in law.backtest} == {9e8}
    assert np.mean([abs(run.error) for run in law.backtest]) < 0.005


def test_one_length_gives_no_tokens_per_parameter(cli, tmp_path):
    runs(lengths=[4e9]).to_csv(tmp_path / "r.csv", index=False)
    answer = cli("sparsity", tmp_path / "r.csv", "--json", "--report", tmp_path / "r.html").json
    assert answer["tokens_per_active_param"] is None
    assert "a quarter of the tokens" in answer["caveats"][0]
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_routers_are_not_mixed():
    usual = runs(lengths=[4e9]).assign(router="usual")
    other = usual[usual.num_experts == 4].assign(router="other", loss=lambda f: 0.95 * f.loss)
    law = fit_sparsity(read_runs(pd.concat([usual, other])).table)
    assert law.noise < 0.003
    assert "the commonest, usual" in law.caveats[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (runs(experts=[8]), "Add runs with 1, 8 and 64 experts"),
        (runs().drop(columns="num_experts"), "num_experts"),
        (runs().drop(columns="active_params"), "no smaller active_params"),
    ],
)
def test_refusals_name_what_to_add(cli, tmp_path, table, message):
    table.to_csv(tmp_path / "r.csv", index=False)
    done = cli("sparsity", tmp_path / "r.csv")
    assert done.status == 2
    assert message in done.stderr
