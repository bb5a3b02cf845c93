import math
import os
import subprocess
import sys

import pytest
import torch

from rungwise.core.errors import InputError, RunError
from rungwise.core.estimates import Estimates
from rungwise.core.plan import Plan
from rungwise.core.schedules import Schedule
from rungwise.core.shape import Scale
from rungwise.core.trial import Outcome, TrunkFiles
from rungwise.proxy.api import train_trunk
from rungwise.proxy.loop import LoopOptions, train_trial

CPU = torch.device("cpu")
EAGER = LoopOptions(device=CPU, compile=False)
TINY = "--width 32 --depth 1 --head-size 16 --vocab 320 --seq-len 16 --threads 1"


def same_run(first, second):
    return (first.status, first.loss, first.curve) == (second.status, second.loss, second.curve)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_branch_equals_the_run_from_scratch(make_trial, corpus, tmp_path, precision):
    trunk, seen = tmp_path / "trunk", []
    counting = LoopOptions(device=CPU, compile=False, on_progress=seen.append)
    for steps, first_report in ((25, 16), (50, 32)):
        schedule = Schedule(warmup_steps=4, decay_steps=steps // 5)
        trial = make_trial(steps=steps, schedule=schedule, precision=precision)
        seen.clear()
        branch = train_trial(
            trial, corpus, counting, checkpoint=tmp_path / "branch", trunk_checkpoint=trunk
        )
        assert seen[0] == first_report * 64  # the second goes on from the first's fork
        scratch = train_trial(trial, corpus, EAGER, checkpoint=tmp_path / f"scratch-{steps}")
        assert same_run(branch, scratch)
        assert branch.loss < math.log(320) - 1


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "wsd",
            {"batch_ramp": [{"steps": 2, "batch_tokens": 32}, {"steps": 2, "batch_tokens": 96}]},
        ),
        ("cosine", {"optimizer": "muon", "qk_clip": 3}),
        ("linear", {"optimizer": "lion", "lr": 0.003}),
        ("wsd", {"optimizer": "sgd", "lr": 0.3}),
    ],
)
def test_an_interrupted_run_resumes_exactly(make_trial, corpus, tmp_path, kind, settings):
    def interrupt(tokens_seen):
        if tokens_seen > 16 * 64:
            raise KeyboardInterrupt

    schedule = Schedule(kind=kind, warmup_steps=4, decay_steps=8 * (kind == "wsd"))
    trial = make_trial(schedule=schedule, **settings)
    stopping = LoopOptions(device=CPU, compile=False, checkpoint_seconds=0, on_progress=interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_trial(trial, corpus, stopping, checkpoint=tmp_path / "resumed")
    assert (tmp_path / "resumed").exists()
    resumed = train_trial(trial, corpus, EAGER, checkpoint=tmp_path / "resumed")
    assert same_run(resumed, train_trial(trial, corpus, EAGER, checkpoint=tmp_path / "whole"))
    assert resumed.loss < math.log(320) - 0.8


def test_a_foreign_or_torn_checkpoint_is_refused_and_kept(make_trial, corpus, tmp_path):
    path = tmp_path / "checkpoint"
    train_trial(make_trial(), corpus, EAGER, checkpoint=path)
    stored = path.read_bytes()
    with pytest.raises(InputError, match=r"recipe\.lr was 0\.01, now 0\.02"):
        train_trial(make_trial(lr=0.02), corpus, EAGER, checkpoint=path)
    assert path.read_bytes() == stored
    path.write_bytes(stored[:-100])
    with pytest.raises(InputError, match="damaged"):
        train_trial(make_trial(), corpus, EAGER, checkpoint=path)


def test_a_diverging_run_stops_early_and_exits_1(cli, text_file, tmp_path):
    words = f"train {TINY} --steps 400 --batch-tokens 64 --lr 30 --no-compile --json".split()
    result = cli(*words, "--data", text_file, "--out", tmp_path)
    result.status, status = 0, result.status
    assert (status, result.json["status"], result.json["loss"]) == (1, "diverged", None)
    assert result.json["steps"] < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch-tokens 100", "multiple of 16"),
        ("--steps 1M", "max_epochs"),
        ("--steps 10 --warmup-steps 9", "do not fit"),
        ("--kv-heads 3", "KV heads"),
        ("--lr -1", "lr"),
        ("--width 0", "width"),
        ("--seq-len 0", "is 0"),
        ("--parametrization mup", "base_width"),
    ],
)
def test_bad_settings_are_refused(cli, text_file, tmp_path, options, message):
    result = cli("train", *f"{TINY} {options}".split(), "--data", text_file, "--out", tmp_path)
    assert result.status == 2
    assert message in result.stderr


def test_the_command_trains_exactly_the_plan(cli, make_trial, corpus, text_file, tmp_path):
    trial = make_trial(lr=0.02, weight_decay=0.3)
    target = Scale.of(trial.shape, tokens=trial.recipe.tokens, seq_len=16)
    Plan(target=target, recipe=Estimates(), settings=trial.recipe, sources={}).save(tmp_path / "p")
    options = ["--data", text_file, "--out", tmp_path, "--precision", "fp32", "--no-compile"]
    result = cli("train", tmp_path / "p", *options, "--json").json
    assert result["loss"] == train_trial(trial, corpus, EAGER, checkpoint=tmp_path / "c").loss


def test_without_a_compiler_it_trains_and_says_so(text_file, tmp_path):
    missing = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    words = f"train {TINY} --steps 5 --data {text_file} --out {tmp_path}".split()
    done = subprocess.run(
        [sys.executable, "-m", "rungwise", *words],
        env=os.environ | missing,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "uncompiled" in done.stderr
    assert "finished" in done.stdout


def sweep_trunk(trials, folder, corpus, seen):
    files = TrunkFiles(folder)
    settings = {"slot": 0, "threads": 1, "compile": False, "keep_weights": False}
    train_trunk(trials, files, corpus.directory, on_progress=seen.append, **settings)
    return Outcome.load(files.result(trials[-1]))


def test_a_trunk_is_kept_for_longer_horizons_only(make_trial, corpus, tmp_path, caplog):
    def from_trunk(steps):
        trial, seen = make_trial(steps=steps, shape={"depth": 1}), []
        outcome = sweep_trunk([trial], tmp_path, corpus, seen)
        assert same_run(
            outcome, train_trial(trial, corpus, EAGER, checkpoint=tmp_path / f"{steps}")
        )
        return seen[0] // 64

    trunk = tmp_path / "trunk.safetensors"
    assert from_trunk(26) == 16
    stored = trunk.read_bytes()
    assert (from_trunk(20), trunk.read_bytes()) == (16, stored)
    assert from_trunk(28) == 20
    stored = trunk.read_bytes()
    trunk.write_bytes(
        stored[:-5000] + bytes(4096) + stored[-904:]
    )  # a block that was never written
    assert from_trunk(30) == 16
    assert "damaged" in caplog.text
    assert sorted(path.name for path in tmp_path.glob("trunk*")) == ["trunk.damaged", trunk.name]


def test_a_full_disk_or_memory_is_an_error_and_no_loss(make_trial, corpus, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(RunError, match="no room"):
            sweep_trunk([make_trial(steps=14)], tmp_path, corpus, [])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr("rungwise.proxy.learner.Learner.accumulate", lambda *_: torch.empty(2**58))
    with pytest.raises(RunError, match="out of memory"):
        sweep_trunk([make_trial(steps=14)], tmp_path, corpus, [])
    assert not list(tmp_path.iterdir())
