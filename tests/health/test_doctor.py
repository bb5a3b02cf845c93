import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.plan import Plan
from rungwise.health.diagnosis import diagnose
from rungwise.readers.logs.series import RunLog, Series

SIMULATION = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "doctor_errors.py")
STEPS = np.arange(1.0, 2001)


def healthy(steps=STEPS):
    return 2 + 9 * (1 + steps / 20) ** -0.5 + np.random.default_rng(0).normal(0, 0.02, len(steps))


def run_of(steps=STEPS, **values):
    series = {name: Series(steps, np.asarray(value)) for name, value in values.items()}
    return RunLog(name="run", sources=("run",), format="table", series=series)


@pytest.fixture
def plan(cli, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(cli("plan", "--params", "125M", "--tokens", "2.5B", "--json").stdout)
    return Plan.load(path)


@pytest.mark.parametrize(
    "change", [*SIMULATION["HEALTHY"], *SIMULATION["FAULTS"]], ids=lambda change: change.__name__
)
def test_simulated_curves_get_the_right_verdict(change):
    verdicts = [SIMULATION["verdict"](change, seed) for seed in range(12)]
    assert verdicts.count("right") >= 11, verdicts


@pytest.mark.parametrize("interval", [1, 10, 50])
def test_spikes_are_placed_in_the_logs_own_steps_with_a_rollback_before_them(interval):
    loss = healthy()
    loss[[499, 999, 1499]] += 1
    loss[999:1030] += 3
    found = diagnose(run_of(STEPS * interval, loss=loss))
    assert [spike.step for spike in found.spikes] == [n * interval for n in (500, 1000, 1500)]
    long = found.spikes[1]
    assert (long.rollback_step, long.recovered_step) == (1000 * interval - 100, 1031 * interval)
    assert 200 <= long.skip_until_step - long.rollback_step <= 500
    assert "lower the rate" in found.findings[0].advice


def test_a_log_that_ends_inside_a_spike_has_not_diverged():
    loss = healthy()
    loss[-20:] += 5 * np.exp(-np.arange(20) / 12)
    found = diagnose(run_of(loss=loss))
    assert (found.status, found.spikes[0].step, found.spikes[0].recovered_step) == (
        "spiky",
        1981,
        None,
    )


def test_a_passing_nan_is_a_spike_but_not_while_the_loss_scale_settles():
    loss = healthy()
    loss[:8] = loss[700:702] = np.nan
    (spike,) = diagnose(run_of(loss=loss)).spikes
    assert (spike.step, spike.recovered_step, spike.peak_loss) == (701, 703, None)


def test_a_divergence_is_dated_from_the_rise_not_from_the_nan():
    loss = healthy()
    loss[1200:1300] += np.linspace(0.5, 9, 100)
    loss[1300:] = np.nan
    found = diagnose(run_of(loss=loss))
    assert (found.status, found.findings[0].step, found.last_loss) == ("diverged", 1201, None)


def test_a_flat_end_is_no_plateau_once_the_rate_has_decayed():
    loss = healthy(np.minimum(STEPS, 1420))
    assert diagnose(run_of(loss=loss, lr=np.full(2000, 1e-3))).status == "plateau"
    decayed = np.interp(STEPS, [0, 1600], [1e-3, 0])
    assert diagnose(run_of(loss=loss, lr=decayed)).status == "healthy"
    too_soon = run_of(
        loss=healthy(np.minimum(STEPS, 800)), lr=np.interp(STEPS, [0, 800], [1e-3, 0])
    )
    assert diagnose(too_soon).status == "plateau"


def test_a_run_that_never_learned_is_a_plateau():
    assert diagnose(run_of(loss=healthy(0 * STEPS))).status == "plateau"


def test_a_staircase_of_epochs_has_no_rebounds():
    assert diagnose(run_of(loss=healthy() - 0.1 * (STEPS // 250))).status == "healthy"


def test_clipping_is_heavy_only_past_the_start_and_the_runs_own_threshold():
    early = np.where(STEPS < 150, 9, 0.4)
    assert diagnose(run_of(loss=healthy(), grad_norm=early)).status == "healthy"
    late = run_of(loss=healthy(), grad_norm=np.where(STEPS > 1200, 3, early))
    assert [(f.kind, f.step) for f in diagnose(late).findings] == [("clipping", 1201)]
    assert diagnose(late, clip_norm=5).status == diagnose(late, clip_norm=0).status == "healthy"


@pytest.mark.parametrize("lag", [-1, 0, 1])
@pytest.mark.parametrize("decimals", [6, 20])
def test_the_plans_rate_passes_however_steps_are_counted(plan, lag, decimals):
    recipe = plan.settings
    steps = np.arange(1, recipe.steps - 1)
    rates = np.round([recipe.lr * recipe.lr_factor_at(step + lag) for step in steps], decimals)
    assert diagnose(run_of(steps, loss=healthy(steps), lr=rates), plan=plan).status == "healthy"


def test_a_rate_that_strays_is_dated_and_a_constant_factor_is_named(plan):
    recipe = plan.settings
    steps = np.arange(recipe.steps)
    rates = np.array([recipe.lr * recipe.lr_factor_at(step) for step in steps])
    restarted = np.concatenate([rates[:1237], rates[:-1237]])
    (found,) = diagnose(run_of(steps, loss=healthy(steps), lr=restarted), plan=plan).findings
    assert (found.kind, found.step) == ("rate", 1237)
    (found,) = diagnose(run_of(steps, loss=healthy(steps), lr=rates / 2), plan=plan).findings
    assert "0.5 times" in found.advice


@given(
    st.lists(st.sampled_from([0, -1, 1, 3, 3.1, 50, 1e30, np.nan, np.inf]), min_size=1, max_size=99)
)
@pytest.mark.filterwarnings("error")
def test_any_curve_gets_a_verdict_with_finite_numbers(values):
    values = np.array(values, dtype=float)
    summary = diagnose(
        run_of(STEPS[: len(values)], loss=values, lr=values, grad_norm=values)
    ).summary()
    assert summary["points"] == len(values)
    assert summary["last_loss"] is None or 0 <= summary["last_loss"] < np.inf


def test_the_command_prints_advice_and_writes_a_page_that_keeps_names_as_text(cli, tmp_path, plan):
    loss = healthy()
    loss[999] += 2
    log, page = tmp_path / "<b>run.csv", tmp_path / "health.html"
    rows = (f"{step:.0f},{value},1e-3,0.5" for step, value in zip(STEPS, loss, strict=True))
    log.write_text("\n".join(["step,loss,lr,grad_norm", *rows]))
    (run,) = cli("doctor", log, "--json").json["runs"]
    assert (run["name"], run["status"], run["spikes"][0]["step"]) == ("<b>run", "spiky", 1000)
    shown = cli("doctor", log, "--plan", tmp_path / "plan.json", "--report", page).stdout
    assert "at or before 900" in shown and "leaves the plan" in shown
    assert "<svg" in page.read_text() and "<b>run" not in page.read_text()
    assert cli("doctor", log, "--report", log).status == 2
