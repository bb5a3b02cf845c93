"""What holds for every command: the files that pass between them, and users' text."""

import json
import re
from html import escape

import numpy as np
import pandas as pd
import pytest

import rungwise
from rungwise.decide.simulate import simulated_ladder
from rungwise.fit.optimizer import optimizer_of

CONFIG = {"model_type": "gpt2", "n_embd": 1024, "n_layer": 24, "n_head": 16, "vocab_size": 50257}
NAME = '=1+"<script>[bold]$a^$\x1b[2J'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    rungwise.make_plan(model="config.json", tokens="20B").save("plan.json")
    return tmp_path


def ladder(**columns):
    table = simulated_ladder(np.random.default_rng(0))
    numbers = {name: getattr(table, name) for name in ("params", "tokens", "lr", "loss")}
    return pd.DataFrame(numbers | columns)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export config.json --to hf", "is not a plan.*plan --model config.json"),
        ("schedule config.json", "is not a plan"),
        ("plan --fit plan.json --flops 1e21", "is not a saved fit.*It is a plan"),
        ("plan --model plan.json --tokens 1B", "Give the model's config.json"),
        ("plan --model config.json --tokens 1B --out config.json", "overwritten"),
        ("transfer plan.json --to config.json --tokens 1T --out plan.json", "overwritten"),
        ("plan --days 14", "Add --gpus"),
    ],
)
def test_a_mix_up_is_named_and_loses_nothing(cli, folder, command, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    finished = cli(*command.split())
    assert finished.status == 2 and re.search(message, finished.stderr)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_days_are_gpu_hours():
    by_days = rungwise.make_plan(days=14, hardware={"gpus": 64})
    assert by_days == rungwise.make_plan(gpu_hours=14 * 24 * 64, hardware={"gpus": 64})


def test_a_plan_is_a_target_counted_as_the_runs_count():
    target = rungwise.Plan.load("plan.json").target
    wanted = rungwise.read_targets("plan.json", "params_non_embedding")
    assert (wanted.params[0], wanted.tokens[0]) == (target.params_non_embedding, target.tokens)
    with pytest.raises(rungwise.InputError, match="which the plan does not give"):
        rungwise.read_targets(rungwise.make_plan(flops=1e21), "params_non_embedding")


@pytest.mark.parametrize("column", ["Optimizer", "config.optimizer", "optimizer.name", "optim"])
def test_optimizers_are_never_pooled(cli, column):
    pd.concat([ladder(**{column: "AdamW"}), ladder(**{column: "muon"})]).to_csv("runs.csv")
    for words in (["fit"], ["suggest", "--targets", "plan.json", "--budget", "1e20"]):
        assert "mix optimizers (AdamW, muon)" in cli(*words, "runs.csv").stderr
    chosen = rungwise.read_runs("runs.csv", where=["optimizer=muon"]).table
    assert (len(chosen), optimizer_of(chosen)) == (len(ladder()), "muon")


def test_runs_that_name_no_optimizer_join_only_adamw():
    def joined(name):
        return optimizer_of(rungwise.read_runs(ladder(), ladder(optimizer=name)).table)

    assert joined("adamw_torch_fused") == "adamw"
    with pytest.raises(rungwise.InputError, match="unnamed ones"):
        joined("muon")


def test_a_name_stays_text_on_the_terminal_the_page_and_the_notebook(cli, folder):
    runs = pd.concat([ladder(variant="adamw"), ladder(variant=NAME)])
    runs.to_csv("runs.csv")
    steps = np.arange(1, 50)
    pd.DataFrame({"run": NAME, "step": steps, "loss": 2 + 1 / steps}).to_csv("log.csv")
    visible = NAME.replace("\x1b", r"\x1b")
    for words in (("compare", "runs.csv"), ("doctor", "log.csv")):
        assert visible in cli(*words, "--report", "page.html").stdout
        page = (folder / "page.html").read_text()
        assert "<script>" not in page and "&lt;script&gt;[bold]$a^$" in page
    shown = rungwise.diagnose_logs("log.csv")[0]._repr_html_()
    assert escape(visible) in shown and "<script>" not in shown


def test_results_print_as_the_commands_do(cli):
    advice = rungwise.advise(rungwise.Request(model="config.json", tokens="20B"))
    assert cli("plan", "--model", "config.json", "--tokens", "20B").stdout.startswith(str(advice))
    moved = rungwise.transfer(advice.plan, "config.json", tokens="1T")
    printed = cli("transfer", "plan.json", "--to", "config.json", "--tokens", "1T").stdout
    assert printed == f"{moved}\n"
    assert f">{advice.plan.settings.lr:.4g}</td>" in advice.plan._repr_html_()
