from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rungwise.decide.compare import compare_variants
from rungwise.decide.simulate import simulated_ladder


def ladder(seed=0, **options):
    return simulated_ladder(np.random.default_rng(seed), **options)


def frame(table):
    names = ("params", "tokens", "lr", "loss")
    return pd.DataFrame({name: getattr(table, name) for name in names} | table.extra)


@pytest.mark.parametrize(("truth", "winner"), [(1.6, "b"), (0.5, "a")])
def test_the_multiplier_is_recovered(truth, winner):
    found = compare_variants(
        {"a": ladder(noise=5e-4), "b": ladder(1, noise=5e-4, multiplier=truth)}
    )
    assert found.winner == winner
    assert found.variants[1].multiplier.value == pytest.approx(truth, rel=0.06)
    assert found.variants[1].backtest.predicted.value == pytest.approx(truth, rel=0.08)
    assert not any(variant.bends or variant.under_tuned for variant in found.variants)


def test_equal_variants_seldom_have_a_winner():
    pairs = ({"a": ladder(2 * n), "b": ladder(2 * n + 1)} for n in range(12))
    assert sum(compare_variants(pair).winner is not None for pair in pairs) <= 1


def test_a_variant_pays_for_its_own_flops():
    costly = ladder(1, noise=5e-4)
    found = compare_variants(
        {"a": ladder(noise=5e-4), "b": replace(costly, flops=2 * costly.flops)}
    )
    assert found.winner == "a"
    assert found.variants[1].multiplier.high < 0.8


def test_an_advantage_that_fades_is_told():
    small, rest = ladder(1, noise=5e-4, multiplier=2), ladder(1, noise=5e-4)
    share = np.log(1.6e6 / small.params) / np.log(16)
    fading = replace(small, loss=share * small.loss + (1 - share) * rest.loss)
    found = compare_variants({"a": ladder(noise=5e-4), "b": fading})
    assert found.variants[1].trend == "fades"
    assert found.winner is None


@pytest.mark.parametrize(
    ("rates", "remedy"), [((0.0005, 0.001), "Add lr 0.002 at"), ((0.001,), "never varied")]
)
def test_nothing_wins_against_an_under_tuned_variant(rates, remedy):
    found = compare_variants({"a": ladder(rates=rates, seeds=1), "b": ladder(1, multiplier=2)})
    assert remedy in found.variants[0].under_tuned[0]
    assert found.variants[1].multiplier.low > 1.5
    assert (found.winner, found.variants[1].verdict) == (None, "undecided")


def test_a_ladder_that_bends_is_flagged():
    bent = ladder(1)
    bent = replace(bent, loss=bent.loss * np.where(bent.params > 1e6, 1.04, 1))
    found = compare_variants({"a": ladder(), "b": bent})
    assert [variant.bends for variant in found.variants] == [False, True]


def test_folders_and_a_variant_column_give_the_same_answer(cli, tmp_path):
    frames = {"<b>_$new$": frame(ladder(1, multiplier=1.6)), "adamw": frame(ladder())}
    for number, (name, runs) in enumerate(frames.items()):
        (tmp_path / name).mkdir()
        runs.to_csv(tmp_path / name / "runs.csv", index=False)
        runs.assign(variant=name).to_csv(
            tmp_path / "all.csv", index=False, mode="a", header=not number
        )
    page = tmp_path / "r.html"
    apart = cli("compare", *(tmp_path / name for name in frames), "--json", "--report", page).json
    joined = cli("compare", tmp_path / "all.csv", "--json").json
    assert apart["variants"] == joined["variants"]
    assert (apart["baseline"], apart["winner"]) == ("adamw", "<b>_$new$")
    assert "<b>_" not in page.read_text()
    assert "wins at 1.6M parameters" in cli("compare", tmp_path / "all.csv").stdout


def test_too_few_runs_are_refused_with_the_runs_to_add(cli, tmp_path):
    (tmp_path / "r.csv").write_text("kind,params,tokens,loss\na,1e8,2e9,3.1\nb,1e8,2e9,3.0\n")
    assert "--by" in cli("compare", tmp_path / "r.csv").stderr
    done = cli("compare", tmp_path / "r.csv", "--by", "kind")
    assert done.status == 2
    assert "Add 50M parameters" in done.stderr
