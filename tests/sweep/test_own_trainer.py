import json
import math
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from rungwise.core.errors import InputError, RunError
from rungwise.core.plan import Plan
from rungwise.sweep.asking import ask, tell
from rungwise.sweep.own_trainer import OwnData
from rungwise.sweep.run import TrunkTrainer, price_sweep, run_sweep
from rungwise.sweep.store import Store
from rungwise.sweep.study import read_study
from rungwise.sweep.trunks import Lattice, Point
from rungwise.sweep.workers import Workers

EXAMPLE = Path(__file__).parents[2] / "examples" / "hf_trainer"


def train(path, out, *rates_log2, sequences_log2=2):
    """One trunk of the narrowest rung per rate."""
    study, ladder = read_study(path), price_sweep(path, out).ladder
    data, width = OwnData.of(study.data), ladder.widths[0]
    lattice = Lattice(ladder=ladder, precision="fp32", data_digest=data.digest)
    points = [Point(lr_log2=n, sequences_log2=sequences_log2, decay_log2=1) for n in rates_log2]
    trunks = [lattice.trunk(width, point, ladder.lengths_tokens) for point in points]
    with Workers(study.executor, out, count=1, with_torch=False) as pool:
        return TrunkTrainer(Store(out), data, pool, trainer=study.trainer).train(trunks)


def test_a_sweep_finds_the_known_optimum_and_reuses_branches(untroubled):
    plan = json.loads(untroubled.answer()[1])
    assert plan["settings"]["parametrization"]["kind"] == "standard"
    assert plan["recipe"]["lr"]["value"] == pytest.approx(1 / (2 * 64), rel=0.2)
    assert plan["recipe"]["batch_tokens"]["low"] <= 32 <= plan["recipe"]["batch_tokens"]["high"]
    launches = untroubled.lines("launches")
    assert len(launches) == len(untroubled.results())
    assert sum("/fork-" in launch for launch in launches) > 0.4 * len(launches)


def test_a_log_gives_the_loss_and_text_stays_text(fake):
    fake.edit('"result={result}"', '"note=$(touch x); ${HOME} {\\"a\\": {seed}}"')
    good, diverged = train(fake.path, fake.out, -4, 0)
    assert good.outcomes[1].loss == pytest.approx(1 + 4 / 8**0.5 + 20 / 4096**0.4)
    assert good.outcomes[1].curve[-1][0] == 4096
    assert [outcome.status for outcome in diverged.outcomes] == ["diverged"] * 2
    assert fake.lines("launches")[0].endswith('note=$(touch x); ${HOME} {"a": 0}')
    fake.edit("workers = 2", 'arguments = ["steps=10"]')
    with pytest.raises(RunError, match="logged up to step 10 of 64"):
        train(fake.path, fake.out, -5)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("{weight_decay}", "0.1", "lacks {weight_decay}"),
        ("{seed}", "{seed}{sede}", "{sede}, which is no setting"),
        ("{save_to}", "", "go together"),
        ("vocab = 320", "", "give data.vocab"),
        ('"data.txt"', '"nowhere"', "There is no"),
        ("[trainer]", '[training]\nparametrization = "mup"\n[trainer]', "not known to apply"),
        ("[trainer]", "[trainer]\napplies_mup = true", "lacks {base_width}"),
        ("[trainer]", "[training]\nbeta2 = 0.99\n[trainer]", "lacks {beta2}"),
        ("workers = 2", "processes = 2", "lacks {processes}"),
        ("workers = 2", "[variants.a]\n[variants.b]\nmodel.qk_norm = true", "lacks {qk_norm}"),
    ],
)
def test_a_command_that_would_ignore_the_study_is_refused(fake, cli, old, new, fault):
    fake.edit(old, new)
    refused = cli("sweep", fake.path, "--out", fake.out)
    assert (refused.status, fault in refused.stderr) == (2, True), refused.stderr


def test_a_command_may_be_mended_until_it_has_given_a_result(fake):
    fake.edit("{python}", "pyton")
    with pytest.raises(InputError, match=r"Cannot start trainer\.command"):
        run_sweep(fake.path, fake.out, workers=1)
    fake.edit("pyton", "{python}")
    assert price_sweep(fake.path, fake.out).ladder.study.trainer.command[0] == "{python}"


def test_ask_and_tell_give_the_same_plan(fake, untroubled, cli):
    def loss_of(run_id):
        trunk, steps = run_id.split("-")
        path = untroubled.out / "trunks" / trunk / f"{steps}-steps.json"
        return json.loads(path.read_text())["loss"]

    # The ids are those of the sweep, since the runs are.
    text = fake.path.read_text()
    fake.path.write_text(text[: text.index("[trainer]")] + '[training]\nprecision = "fp32"')
    asked = cli("ask", fake.path, "--out", fake.out).json
    assert asked == cli("ask", fake.path, "--out", fake.out).json
    first = asked["trials"][0]
    assert (first["width"], first["parametrization"], asked["result"]) == (8, "standard", None)
    loss = loss_of(first["id"])
    for words, status in [
        ([first["id"], "--loss", loss], 0),
        ([first["id"], "--loss", loss], 0),
        ([first["id"], "--loss", loss + 0.1], 2),
        ([first["id"], "--diverged"], 2),
        ([first["id"]], 2),
        ([asked["trials"][1]["id"], "--loss", math.nan], 2),
        (["../..", "--loss", 3], 2),
    ]:
        assert cli("tell", fake.out, *words).status == status
    assert len(ask(fake.path, fake.out).trials) == len(asked["trials"]) - 1
    while (asked := ask(fake.path, fake.out, verify=True)).trials:
        for run in asked.trials:
            loss = 2.0 if run["width"] == 64 else loss_of(run["id"])
            tell(fake.out, run["id"], loss=loss, diverged=loss is None)
    assert fake.answer()[0] == untroubled.answer()[0]
    assert asked.result.plan.settings == Plan.load(untroubled.out / "plan.json").settings
    assert (asked.result.verified.loss, asked.result.report.exists()) == (2.0, True)


def test_the_hugging_face_example_branches_exactly(tmp_path, text_file, monkeypatch):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    (folder / "data.txt").write_bytes(text_file.read_bytes()[:20_000])
    study = folder / "study.toml"
    small = "[ladder]\nwidths = [16, 32]\nlongest_tokens = 16384\nlengths = 2\n"
    study.write_text(study.read_text() + small)
    ((short, long),) = [run.outcomes for run in train(study, folder / "out", -7, sequences_log2=3)]
    assert long.loss < short.loss < math.log(256) - 1
    (trial,) = (folder / "out").glob("trials/*-32/trial.json")
    scratch = [f"--trial={trial}", f"--result={tmp_path}/r", "--resume-from=", "--save-to=saved"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", *scratch])
    runpy.run_path(str(folder / "train.py"), run_name="__main__")
    assert json.loads((tmp_path / "r").read_text())["loss"] == pytest.approx(long.loss, rel=1e-5)
    assert " 1/32" not in trial.with_name("output.log").read_text().split("train_runtime")[0]
