import csv
import json
import random
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from rungwise.core.errors import InputError
from rungwise.core.files import sole_writer
from rungwise.sweep.run import run_sweep

STUDY = """
[data]
paths = [{text}]
vocab = 320
tasks.next_word = {task}
[model]
depth = 1
head_size = 8
seq_len = 8
[target]
width = 48
tokens = 8192
[budget]
target_runs = 4
[ladder]
widths = [8, 16, 24]
longest_tokens = 4096
"""
OPTIONS = ["--verify", "--no-compile", "--workers", "2", "--json"]


@pytest.fixture(scope="module")
def study(text_file, task_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"
    path.write_text(STUDY.format(text=json.dumps(str(text_file)), task=json.dumps(str(task_file))))
    return path


def start(study, out):
    command = [sys.executable, "-m", "rungwise", "sweep", study, "--out", out, *OPTIONS]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def results(out):
    return {path: path.read_bytes() for path in out.glob("trunks/*/*.json")}


def wait_for_results(sweep, out, count):
    while len(list(out.glob("trunks/*/*.json"))) < count:
        assert sweep.poll() is None
        time.sleep(0.01)


@pytest.fixture(scope="module")
def finished(study):
    out = study.parent / "whole"
    return out, json.loads(start(study, out).communicate()[0])


def test_a_sweep_recommends_verifies_and_reports(finished, cli):
    out, result = finished
    plan = result["plan"]
    assert json.loads((out / "plan.json").read_text()) == plan
    for name in ("lr", "batch_tokens", "loss"):
        assert plan["recipe"][name]["low"] <= plan["recipe"][name]["value"]
        assert plan["recipe"][name]["value"] <= plan["recipe"][name]["high"]
    assert plan["settings"]["lr"] == plan["recipe"]["lr"]["value"]
    losses = [row["loss"] for row in csv.DictReader((out / "runs.csv").read_text().splitlines())]
    assert result["verified"]["loss"] < min(float(loss) for loss in losses if loss)
    assert f"{result['verified']['loss']:.3f}" in (out / "report.html").read_text()
    assert len(list(out.glob("trunks/*/*-steps.safetensors"))) == 1  # only the target's is kept
    refit = cli(
        "fit", out, "--params", plan["target"]["params_non_embedding"], "--tokens", 8192, "--json"
    )
    assert refit.json["predictions"][0]["loss"] == pytest.approx(plan["recipe"]["loss"], rel=0.005)


def test_task_scores_reach_the_table_and_the_forecast(finished, cli):
    out, result = finished
    (task,) = result["downstream"]["tasks"]
    assert (task["chance"], task["metric"]) == (0.25, "bpb_next_word")
    measured = result["verified"]["scores"]["bpb_next_word"]
    assert task["task_loss"]["value"] == pytest.approx(measured, rel=0.25)
    assert "The target scored" in (out / "report.html").read_text()
    again = cli("downstream", out, "--params", "30K", "--tokens", 8192, "--json").json
    assert len(again["tasks"][0]["runs"]) == len(task["runs"]) == 9


def test_the_plan_trains_to_the_verified_loss(finished, cli, text_file, tmp_path):
    out, result = finished
    options = ["--data", text_file, "--out", tmp_path, "--no-compile", "--threads", 2, "--json"]
    again = cli("train", out / "plan.json", *options).json
    assert sys.float_info.min / 2 > 0  # the caller's arithmetic is as it was
    assert again["loss"] == pytest.approx(result["verified"]["loss"], rel=1e-3)


def test_kills_change_nothing_and_lose_nothing(study, finished, tmp_path):
    draw, kept = random.Random(0), {}
    for _ in range(2):
        sweep = start(study, tmp_path)
        wait_for_results(sweep, tmp_path, len(kept) + draw.randint(5, 20))
        family = sweep.children(recursive=True)
        sweep.kill()
        sweep.wait()
        _, alive = psutil.wait_procs(family, timeout=5)
        assert all(member.status() == psutil.STATUS_ZOMBIE for member in alive)
        kept |= results(tmp_path)
    sweep = start(study, tmp_path)
    wait_for_results(sweep, tmp_path, len(kept) + 3)
    next(child for child in sweep.children() if "spawn_main" in " ".join(child.cmdline())).kill()
    resumed = json.loads(sweep.communicate()[0])
    out, whole = finished
    assert (resumed["plan"], resumed["verified"]) == (whole["plan"], whole["verified"])
    assert (tmp_path / "runs.csv").read_text() == (out / "runs.csv").read_text()
    assert kept.items() <= results(tmp_path).items()  # a repeat would differ in its seconds


def test_a_changed_study_or_a_second_command_is_refused(study, finished, cli, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "copy")
    (changed := tmp_path / "s.toml").write_text(study.read_text().replace("depth = 1", "depth = 2"))
    refused = cli("sweep", changed, "--out", out, "--dry-run")
    assert (refused.status, "model.depth was 1, now 2" in refused.stderr) == (2, True)
    with sole_writer(out):
        assert "Another rungwise process" in cli("sweep", study, "--out", out).stderr


def test_a_dry_run_prices_without_training(study, cli, tmp_path):
    cost = cli("sweep", study, "--out", tmp_path, "--dry-run", "--json").json
    assert cost["lengths_tokens"] == [1024, 2048, 4096]
    per_token = 6 * (13 * 48**2 + 3 * 48 + 320 * 48) + 12 * 48 * 8
    assert cost["budget_flops"] == 4 * 8192 * per_token
    assert not (tmp_path / "trunks").exists()


def sweep_in_process(folder, text):
    (folder / "study.toml").write_text(text)
    return run_sweep(folder / "study.toml", folder / "out", verify=True, workers=1, compile=False)


def test_a_config_is_shrunk_to_rungs_of_one_block(study, tmp_path):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2}
    config = {"model_type": "llama", "intermediate_size": 96, "vocab_size": 320, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    text = study.read_text().replace("depth = 1\nhead_size = 8", 'source = "config.json"')
    text = text.replace("width = 48\n", "").replace("target_runs = 4", "target_runs = 1.3")
    text = text.replace("longest_tokens = 4096", "longest_tokens = 2048\nlengths = 2")
    result = sweep_in_process(tmp_path, text + 'depth = 1\n[training]\noptimizer = "muon"\n')
    plan = result.plan
    assert plan.target.params == 2 * 320 * 48 + 2 * (10 * 48**2 + 2 * 48) + 48
    assert plan.settings.parametrization.kind == "completep"
    assert (plan.settings.optimizer, plan.recipe.loss) == ("muon", None)
    assert result.verified.loss < 4.5


def test_a_study_starts_from_a_checkpoint(study, finished, tmp_path):
    out, first = finished
    checkpoint, tokenizer = (
        next(out.rglob(name)) for name in ("*-steps.safetensors", "tokenizer.json")
    )
    text = study.read_text().replace("widths = [8, 16, 24]", "").replace("runs = 4", "runs = 11")
    text += f'[start]\ncheckpoint = {json.dumps(str(checkpoint))}\nfreeze = ["embedding"]\n'
    with pytest.raises(InputError, match="tokenizer that it was trained with"):
        sweep_in_process(tmp_path, text)
    text = text.replace("vocab = 320", f"tokenizer = {json.dumps(str(tokenizer))}")
    result = sweep_in_process(tmp_path, text)
    assert result.plan.recipe.lr is not None
    assert result.verified.loss < first["verified"]["loss"]
