"""Variants, IsoFLOP ladders, task scores and extensions, on a trainer with a known surface."""

import csv
import json
import math
import shutil

import pytest

from rungwise.core.errors import InputError
from rungwise.sweep.asking import ask
from rungwise.sweep.run import price_sweep, run_sweep
from rungwise.sweep.status import sweep_status


def test_variants_get_equal_budgets_and_the_better_one_wins(fake, cli):
    fake.edit('"seed={seed}"', '"seed={seed}", "optimizer={optimizer}"')
    plain = fake.path.read_text()
    fake.edit("workers = 2", '[variants.adamw]\n[variants.muon]\ntraining.optimizer = "muon"')
    price = cli("sweep", fake.path, "--out", fake.out, "--dry-run", "--json").json
    budgets = [variant["budget_flops"] for variant in price["variants"].values()]
    assert budgets == [price["budget_flops"] / 2] * 2
    result = run_sweep(fake.path, fake.out)
    assert (result.chosen, result.comparison.winner) == ("muon", "muon")
    assert json.loads(fake.answer()[1])["settings"]["optimizer"] == "muon"
    assert "The recipe for muon" in str(result)
    assert result.ladder_flops == sweep_status(fake.out).spent_flops <= price["budget_flops"]
    assert cli("compare", fake.out, "--json").json["winner"] == "muon"
    launches = fake.lines("launches")
    assert run_sweep(fake.path, fake.out).plan == result.plan
    assert fake.lines("launches") == launches
    assert not (fake.out / "earlier").exists()
    answer = fake.answer()
    fake.edit("target_runs = 4", "target_runs = 5")
    run_sweep(fake.path, fake.out)
    assert (fake.out / "earlier/1/runs.csv").read_text() == answer[0] != fake.answer()[0]
    assert (fake.out / "earlier/1/plan.json").read_text() == answer[1]
    fake.path.write_text(plain)
    assert "with variants" in cli("sweep", fake.path, "--out", fake.out).stderr


def test_variants_resume_with_a_rounded_length_and_are_checked_first(fake):
    text = fake.path.read_text().replace("4096", "4100").replace("runs = 4", "runs = 6")
    fake.path.write_text(text[: text.index("[trainer]")] + "[variants.a]\n[variants.b]\n")
    assert ask(fake.path, fake.out) == ask(fake.path, fake.out)
    fake.edit("[variants.b]", '[variants.b]\ntraining.parametrization = "mup"')
    with pytest.raises(InputError, match="not known to apply"):
        ask(fake.path, fake.out)


def test_an_isoflop_ladder_gives_the_best_split_and_scores_a_forecast(fake):
    fake.edit("widths = [8, 16, 24]", 'widths = [8, 16, 24, 32]\nlayout = "isoflop"')
    fake.edit("longest_tokens = 4096\nlengths = 2", "longest_tokens = 32768\nlengths = 3")
    fake.edit("target_runs = 4", "target_runs = 20")
    fake.edit('"seed={seed}"', '"seed={seed}", "scored=yes"')
    result = run_sweep(fake.path, fake.out, verify=True)
    longest = {}
    for row in csv.DictReader(fake.answer()[0].splitlines()):
        longest[row["width"]] = max(longest.get(row["width"], 0), float(row["flops"]))
    assert max(longest.values()) < 1.05 * min(longest.values())
    split = result.compute_optimal
    assert 6 * split.params.value * split.tokens.value == pytest.approx(split.flops, rel=0.01)
    (task,) = result.downstream.tasks
    assert task.accuracy.value == pytest.approx(result.verified.scores["acc_mmlu"], abs=0.05)
    assert {"Loss and compute", "Downstream"} <= set(
        result.report.read_text().replace("<", ">").split(">")
    )


def test_an_extended_study_repeats_no_run(fake, untroubled):
    shutil.copytree(untroubled.out, fake.out)
    before = fake.results()
    fake.edit("target_runs = 4", "target_runs = 16")
    fake.edit("[8, 16, 24]\nlongest_tokens = 4096", "[8, 16, 24, 32]\nlongest_tokens = 8192")
    result = run_sweep(fake.path, fake.out)
    assert before.items() < fake.results().items()
    assert len(fake.lines("launches")) == len(fake.results()) - len(before)
    assert "widths 8, 16, 24, 32" in result.plan.sources["lr"]
    assert (fake.out / "earlier/1/plan.json").read_text() == untroubled.answer()[1]


def test_a_trainer_that_cannot_resume_is_charged_for_every_step(fake):
    shared = price_sweep(fake.path, fake.out).expected_flops
    fake.edit('"resume_from={resume_from}", "save_to={save_to}", ', "")
    fake.edit("target_runs = 4", "target_runs = 5")
    price = price_sweep(fake.path, fake.out)
    assert price.expected_flops == pytest.approx(shared * 1.5 / 1.1)
    result = run_sweep(fake.path, fake.out)
    spent = math.fsum(float(row["flops"]) for row in csv.DictReader(fake.answer()[0].splitlines()))
    assert result.ladder_flops == pytest.approx(spent)
    assert spent <= price.budget_flops
