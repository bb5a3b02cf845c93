import json
import random
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from rungwise.core.files import sole_writer

STUDY = """
[data]
paths = [{text}]
vocab = 320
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
def study(text_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"
    path.write_text(STUDY.format(text=json.dumps(str(text_file))))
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
    losses = [line.split(",")[9] for line in (out / "runs.csv").read_text().splitlines()[1:]]
    assert result["verified"]["loss"] < min(float(loss) for loss in losses if loss)
    assert f"{result['verified']['loss']:.3f}" in (out / "report.html").read_text()
    assert len(list(out.glob("trunks/*/*.safetensors"))) == 1  # only the target's is kept
    refit = cli(
        "fit", out, "--params", plan["target"]["params_non_embedding"], "--tokens", 8192, "--json"
    )
    assert refit.json["predictions"][0]["loss"] == pytest.approx(plan["recipe"]["loss"])


def test_the_plan_trains_to_the_verified_loss(finished, cli, text_file, tmp_path):
    out, result = finished
    options = ["--data", text_file, "--out", tmp_path, "--no-compile", "--threads", 2, "--json"]
    again = cli("train", out / "plan.json", *options).json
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
