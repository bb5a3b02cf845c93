from itertools import product

import numpy as np
import pandas as pd
import pytest

TARGET = "--params", "4B", "--tokens", "400B"


def loss(params, tokens):
    return 1.7 + 400 * params**-0.34 + 410 * tokens**-0.28


def accuracy(params, tokens):
    return 0.25 + 0.75 / (1 + np.exp(3 * (loss(params, tokens) - 2.3)))


@pytest.fixture
def runs():
    n, ratio = np.array([*product((1e8, 2e8, 5e8, 1e9), (20, 50, 120))]).T
    noise = np.random.default_rng(0).normal(0, 0.003, (2, len(n)))
    general = loss(n, n * ratio)
    columns = {"params": n, "tokens": n * ratio, "loss": general}
    columns |= {"acc_hellaswag": accuracy(n, n * ratio) + noise[0], "bpb_hellaswag": general / 3}
    return pd.DataFrame(columns | {"acc_mmlu": 0.25 + noise[1], "nll_mmlu": general / 2})


@pytest.fixture
def ask(cli, tmp_path):
    def run(table, *words):
        table.to_csv(tmp_path / "r.csv", index=False)
        return cli("downstream", tmp_path / "r.csv", *TARGET, *words)

    return run


def test_accuracy_is_predicted_and_a_task_at_chance_is_not(ask, runs, tmp_path):
    answer = ask(runs, "--json", "--report", tmp_path / "r.html").json
    learned, at_chance = answer["tasks"]
    estimate, truth = learned["accuracy"], accuracy(4e9, 4e11)
    assert estimate["value"] == pytest.approx(truth, abs=0.03)
    assert estimate["low"] < truth < estimate["high"]
    assert learned["backtest"]["predicted"] == pytest.approx(accuracy(1e9, 1.2e11), abs=0.03)
    assert at_chance["accuracy"] is None
    assert at_chance["task_loss"]["value"] == pytest.approx(loss(4e9, 4e11) / 2, rel=0.02)
    assert any("mmlu: the runs are still at chance" in caveat for caveat in answer["caveats"])
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_a_flat_task_of_unknown_chance_is_not_predicted(ask, runs):
    answer = ask(runs.rename(columns={"acc_mmlu": "acc_own"}), "--task", "own", "--json").json
    assert (answer["tasks"][0]["metric"], answer["tasks"][0]["accuracy"]) == ("loss", None)


@pytest.mark.parametrize("write", [lambda share: 100 * share, "{:.6%}".format])
def test_percentages_read_as_shares(ask, runs, write):
    written = runs.assign(acc_hellaswag=runs.acc_hellaswag.map(write))
    plain, percent = (
        ask(table, "--task", "HellaSwag", "--json").json["tasks"][0]["accuracy"]
        for table in (runs, written)
    )
    assert percent == pytest.approx(plain, abs=1e-3)


def test_refusals_name_the_remedy(ask, runs):
    for done, message in (
        (ask(runs[["params", "tokens", "loss"]]), "acc_mmlu"),
        (ask(runs, "--task", "piqa"), "It has: hellaswag, mmlu"),
        (ask(runs, "--chance", "mmlu=4"), "no share"),
        (ask(runs[:3]), "Evaluate more of the ladder"),
    ):
        assert done.status == 2
        assert message in done.stderr
