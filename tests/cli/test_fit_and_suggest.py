import numpy as np
import pandas as pd
import pytest

from rungwise.fit.result import Fit
from rungwise.fit.simulate import Laboratory, grid

TARGET = ("--params", "800M", "--tokens", "32B")
COLUMNS = ["params", "tokens", "lr", "batch_tokens", "loss"]


@pytest.fixture(scope="module")
def frame():
    runs = grid(
        params=[5e7, 1e8, 2e8],
        tokens=[2e9, 4e9, 8e9],
        lr=2e-3 * 2.0 ** np.arange(-2, 3),
        batch_tokens=2.0 ** np.arange(14, 20),
    )
    runs = Laboratory.random(0, params=1e8, tokens=4e9).train(runs, np.random.default_rng(0))
    return pd.DataFrame({name: getattr(runs, name) for name in COLUMNS})


@pytest.fixture
def write(tmp_path):
    def write(frame, name="runs.csv"):
        frame.to_csv(tmp_path / name, index=False, na_rep="nan")
        return tmp_path / name

    return write


def test_targets_are_answered_in_order_and_the_saved_fit_agrees(cli, frame, write, tmp_path):
    targets = write(pd.DataFrame({"params": ["800M", "400M"], "tokens": "32B"}), "targets.csv")
    saved = tmp_path / "fit.json"
    options = ("--targets", targets, "--loss-law", "chinchilla", "--save", saved, "--json")
    answer = cli("fit", write(frame), *options).json
    assert [prediction["params"] for prediction in answer["predictions"]] == [8e8, 4e8]
    assert set(answer["laws"]["loss"]["coefficients"]) == {"E", "A", "B", "alpha", "beta"}
    assert answer["predictions"][0] == Fit.load(saved).predict(8e8, 3.2e10).model_dump(mode="json")


def test_a_budget_is_split_and_gets_its_recipe(cli, frame, write):
    answer = cli("fit", write(frame), "--flops", "1e20", "--json").json
    (run,) = answer["predictions"]
    assert 6 * run["params"] * run["tokens"] == pytest.approx(1e20)
    assert run["params"] == answer["compute_optimal"]["params"]["value"]
    assert run["lr"]["low"] <= run["lr"]["value"] <= run["lr"]["high"]


def test_columns_are_mapped_filled_and_shown(cli, frame, write):
    clean = cli("fit", write(frame), *TARGET, "--json").json
    odd = frame.assign(seqs=frame.batch_tokens / 2048).drop(columns="batch_tokens")
    path = write(odd.rename(columns={"loss": "my score"}))
    mapping = ("--column", "loss=my score", "--column", "batch_sequences=seqs")
    options = (*mapping, "--set", "seq_len=2048", *TARGET)
    assert cli("fit", path, *options, "--json").json["predictions"] == clean["predictions"]
    shown = cli("fit", path, *options).stdout
    assert "loss = my score" in shown and "Tested on held-out runs" in shown


def test_a_group_that_cannot_be_fitted_does_not_stop_the_others(cli, frame, write):
    path = write(pd.concat([frame.assign(optimizer="adamw"), frame[:1].assign(optimizer="muon")]))
    groups = cli("fit", path, "--by", "optimizer", *TARGET, "--json").json["groups"]
    alone = cli("fit", path, "--where", "optimizer=adamw", *TARGET, "--json").json
    assert groups["adamw"]["predictions"] == alone["predictions"]
    assert groups["muon"]["predictions"] == [] and groups["muon"]["caveats"]
    assert "optimizer: muon" in cli("fit", path, "--by", "optimizer", *TARGET).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--params", "7B"), "both --params and --tokens"),
        (("--params", "7", "--tokens", "140B"), "7 parameters is out of range"),
        (("--prior", "flat"), "published, none, mup"),
        (("--method", "best"), "step-law"),
        (("--column", "loss"), "a name and a value"),
        (("--flops", "lots"), "lots"),
        (("--where", "params<6e7", "--prior", "none", *TARGET), "one model size"),
    ],
)
def test_bad_questions_get_one_message(cli, frame, write, options, message):
    finished = cli("fit", write(frame), *options, "--json")
    assert (finished.status, finished.stdout) == (2, "")
    assert message in finished.stderr


def test_a_report_is_written(cli, frame, write, tmp_path):
    assert cli("fit", write(frame), *TARGET, "--report", tmp_path / "report.html").status == 0
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_the_runs_are_never_overwritten(cli, frame, write):
    before = (path := write(frame)).read_bytes()
    assert cli("fit", path, "--save", path).status == 2
    assert path.read_bytes() == before


def test_suggest_goes_from_a_header_to_an_empty_list(cli, frame, write):
    candidates = write(frame.drop(columns="loss"), "candidates.csv")
    options = ("--candidates", candidates, *TARGET, "--budget", "4e19", "--prior", "none", "--json")
    made = frame[:0]
    for _ in range(13):
        if not (trials := cli("suggest", write(made), *options).json["trials"]):
            break
        new = pd.DataFrame(trials)[COLUMNS[:-1]].astype(float).merge(frame)
        assert len(new) == len(trials)
        made = pd.concat([made, new])
    assert trials == []
    assert 3.6e19 < (6 * made.params * made.tokens).sum() <= 4e19
    answer = cli("fit", write(made), *TARGET, "--prior", "none", "--json").json
    assert answer["predictions"][0]["lr"] and answer["predictions"][0]["batch_tokens"]


def test_suggest_needs_no_file_to_start_but_needs_a_target(cli):
    assert "batch_tokens" in cli("suggest", *TARGET, "--budget", "1e19").stdout
    assert "--targets" in cli("suggest", "--budget", "1e19").stderr


def test_a_rehearsal_reports_each_laboratory(cli):
    words = ("suggest", *TARGET, "--budget", "1e19", "--laboratories", "2", "--rehearse", "--json")
    rehearsal = cli(*words).json
    assert len(rehearsal["regrets"]) == 2 and rehearsal["rounds"] <= 13


def test_unique_tokens_predict_the_loss_on_repeated_data(cli, write):
    def truth(n, d, unique):
        worth = unique * (1 + 15 * (1 - np.exp((1 - d / unique) / 15)))
        return 1.8 + 500 / n**0.35 + 1500 / worth**0.35

    grids = np.meshgrid([2e7, 5e7, 1e8], [2e9, 5e9, 2e10], [1, 4, 16, 40])
    n, unique, epochs = map(np.ravel, grids)
    columns = {"params": n, "tokens": unique * epochs, "unique_tokens": unique}
    runs = write(pd.DataFrame({**columns, "loss": truth(n, unique * epochs, unique)}))
    ask = ("fit", runs, "--params", "100M", "--tokens", "100B", "--json", "--unique-tokens")
    for given, used in ((2e9, 2e9), (1e12, 1e11)):
        (run,) = cli(*ask, int(given), "--loss-law", "repeated-data").json["predictions"]
        assert run["loss"]["value"] == pytest.approx(truth(1e8, 1e11, used), rel=0.005)
    assert "--loss-law repeated-data" in cli(*ask, "2B").stderr
