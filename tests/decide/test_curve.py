from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError
from rungwise.core.recipe import Recipe
from rungwise.core.schedules import Piece, Schedule
from rungwise.core.shape import Shape
from rungwise.core.trial import Outcome, Trial
from rungwise.decide.curve import fit_curves
from rungwise.decide.curve_files import planned_curve, rates_between, read_curve, trained_curve
from rungwise.decide.curve_law import History
from rungwise.sweep.store import Store
from rungwise.sweep.trunks import Point, Round, Trunk

WARMUP, PEAK = 100, 3e-4
DROP = (Piece(steps=900, start=1, end=1), Piece(steps=1000, start=0.3, end=0.3))
SCHEDULES = {
    "constant": (Schedule(kind="constant", warmup_steps=WARMUP), 3000),
    "cosine": (Schedule(kind="cosine", warmup_steps=WARMUP, floor=0.1), 3000),
    "drop": (Schedule(kind="piecewise", warmup_steps=WARMUP, pieces=DROP), 2000),
    "wsd": (Schedule(warmup_steps=WARMUP, decay_steps=800, floor=0.1), 4000),
}


def truth(rates):
    """Tissue's law, step by step, as the paper defines it."""
    rates = [PEAK] * WARMUP + rates[WARMUP:].tolist()
    drops = (before - after for before, after in pairwise(rates))
    annealed = sum(accumulate(drops, lambda kept, drop: 0.99 * kept + drop))
    return 2.6 + 0.5 * sum(rates) ** -0.45 - 4 * annealed


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("curves"), np.random.default_rng(0)
    for name, (schedule, steps) in SCHEDULES.items():
        rates = planned_curve(schedule, PEAK, steps).rates
        rows = [
            f"{step},{rates[step]},{truth(rates[: step + 1]) + rng.normal(0, 0.002)}"
            for step in range(310, steps, 30)
        ]
        (folder / f"{name}.csv").write_text("\n".join(["step,lr,loss", *rows]))
    return {name: folder / f"{name}.csv" for name in SCHEDULES}


@pytest.mark.parametrize(("law", "limit"), [("annealing", 0.002), ("default", 0.005)])
def test_another_schedule_and_length_is_predicted(cli, files, law, limit):
    *seen, unseen = files.values()
    words = "--warmup-steps", WARMUP, "--predict", unseen, "--law", law, "--json"
    answer, measured = cli("curve", *seen, *words).json, read_curve(unseen, WARMUP)
    exact = np.array([truth(measured.rates[: step + 1]) for step in measured.steps])
    assert answer["step"] == measured.steps.tolist()
    assert np.abs(answer["loss"] - exact).mean() < limit
    assert np.mean((answer["low"] < exact) & (exact < answer["high"])) > 0.8
    assert len(answer["backtest"]) == 3


def test_a_decay_from_now_reaches_what_the_true_law_says(cli, files, tmp_path):
    words = "--warmup-steps", WARMUP, "--law", "annealing", "--report", tmp_path / "r.html"
    answer = cli("curve", *files.values(), *words, "--steps", 5000, "--json").json
    now = answer["decay_now"]
    option = now["options"][-1]
    schedule = Schedule(
        warmup_steps=WARMUP, decay_steps=option["steps"], decay_curve=option["shape"], floor=0.1
    )
    rates = planned_curve(schedule, PEAK, now["step"] + 1 + option["steps"]).rates
    assert option["final_loss"]["value"] == pytest.approx(truth(rates), abs=0.004)
    assert answer["step"][-1] == 4999
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_pooled_falls_match_the_multi_power_law_step_by_step():
    l0, a, alpha, b, c, beta, gamma = 2.65145, 0.60115, 0.45296, 437.946, 2.13246, 0.59785, 0.65524

    def law(rates):
        since = np.cumsum(rates[::-1])[::-1]
        arrived = 1 - (1 + c * rates[1:] ** -gamma * since[1:]) ** -beta
        return l0 + a * since[0] ** -alpha + b * np.diff(rates) @ arrived

    rates = planned_curve(Schedule(kind="cosine", floor=0.1), PEAK, 20_000).rates
    delay = -np.log(c * PEAK ** (1 - gamma))
    theta = [l0, np.log(a), alpha, -30, np.log(b * PEAK), 0, delay]
    history = History.of(rates / PEAK, np.array([9_000, 19_999]), 1 / PEAK)
    pooled = history.loss("multi-power", np.array([[*theta, beta, gamma, 1]]))[0]
    assert pooled == pytest.approx([law(rates[:9001]), law(rates)], abs=1e-3)


def test_a_jump_between_two_rows_falls_on_the_round_step():
    steps = np.arange(2176, 16_000, 128)
    rates = rates_between(steps, np.where(steps < 8000, 3.0, 1.0), 2160, 16_000)
    assert rates[[0, 1080, 2160, 7999, 8000]].tolist() == [0, 1.5, 3, 3, 1]


@given(st.dictionaries(st.integers(0, 3000), st.sampled_from([0.1, 0.5, 1]), min_size=1))
def test_every_row_keeps_its_rate(rows):
    steps, rates = map(np.array, zip(*sorted(rows.items()), strict=True))
    assert rates_between(steps, rates, 50, 3000)[steps].tolist() == rates.tolist()


def test_a_decay_is_not_guessed_from_constant_curves(files):
    fit = fit_curves([read_curve(files["constant"], WARMUP)])
    with pytest.raises(InputError, match="Add a branch that decays"):
        fit.predict(read_curve(files["wsd"], WARMUP))


def test_a_trained_run_has_its_mean_losses_at_the_middle_steps():
    recipe = Recipe(lr=0.01, batch_tokens=8, steps=10, schedule=Schedule(decay_steps=2))
    outcome = Outcome(
        status="finished",
        loss=3,
        steps=10,
        seconds=1,
        tokens_per_second=1,
        curve=((40, 4), (80, 3)),
    )
    curve = trained_curve(recipe, outcome)
    assert curve.steps.tolist() == [2, 7]
    assert curve.rates[-3:].tolist() == [0.01, 0.01, 0.005]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,loss\n200,3", "no column for lr"),
        ("step,lr,loss\n200,1e-3,3\n300,fast,2", "row 3: lr is 'fast'"),
        ("step,lr,loss\n200,-1,3", "row 2: the rate"),
        ("step,lr,loss\n1e12,1e-3,3", "row 2: the step"),
        ("step,lr,loss\n50,1e-3,3", "inside the warm-up"),
        ("step,lr,loss\n200,1e-3,3", "a fit needs 10"),
        ("step,lr,loss\n" + "".join(f"{200 + n},1e-3,{3 + n}\n" for n in range(20)), "diverged"),
    ],
)
def test_bad_curves_are_refused(cli, tmp_path, text, message):
    (tmp_path / "c.csv").write_text(text)
    done = cli("curve", tmp_path / "c.csv", "--warmup-steps", WARMUP)
    assert done.status == 2
    assert message in done.stderr


def test_a_hidden_warmup_must_be_given(cli, files):
    assert "--warmup-steps" in cli("curve", files["cosine"]).stderr


def test_a_german_spreadsheet_reads_the_same(tmp_path):
    (tmp_path / "c.csv").write_text("My run\n\nStep;LR;Loss\n900;0,0003;3,5\n2.176;0,0003;3,125\n")
    curve = read_curve(tmp_path / "c.csv", WARMUP)
    assert (curve.steps.tolist(), curve.loss.tolist()) == ([900, 2176], [3.5, 3.125])


def test_a_study_gives_the_branches_of_its_best_trunk(cli, tmp_path):
    store, trunks = Store(tmp_path), []
    shape = Shape(width=32, depth=1, head_size=32, kv_heads=1, mlp_width=64, vocab=256)
    for lr, handicap in ((2 * PEAK, 0.5), (PEAK, 0)):
        trials = []
        for steps in (1000, 2000):
            schedule = Schedule(warmup_steps=WARMUP, decay_steps=steps // 5)
            recipe = Recipe(lr=lr, batch_tokens=8, steps=steps, schedule=schedule)
            trial = Trial(shape=shape, recipe=recipe, seq_len=8, precision="fp32", data_digest="")
            rates = planned_curve(schedule, PEAK, steps).rates
            points = [
                (8 * end, truth(rates[: end - 10]) + handicap) for end in range(20, steps + 1, 20)
            ]
            fields = {"status": "finished", "steps": steps, "seconds": 1, "tokens_per_second": 1}
            Outcome(**fields, loss=points[-1][1], curve=points).save(
                store.files(trial).result(trial)
            )
            trials.append(trial)
        trunks.append(
            Trunk(point=Point(lr_log2=-12, sequences_log2=0, decay_log2=0), trials=trials)
        )
    Round(trunks=trunks).save(store.round_path(1))
    answer = cli("curve", tmp_path, "--steps", 2000, "--json").json
    assert answer["decay"]["peak_lr"] == PEAK
    assert answer["loss"][-1] == pytest.approx(truth(rates), abs=0.02)
