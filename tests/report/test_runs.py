import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from rungwise.core.estimates import Estimate, Estimates
from rungwise.core.parametrization import Parametrization
from rungwise.core.plan import Plan
from rungwise.core.recipe import Recipe
from rungwise.core.runs import RunTable
from rungwise.core.schedules import Schedule
from rungwise.core.shape import Scale, Shape
from rungwise.fit.result import fit_runs
from rungwise.report import landscape, trends
from rungwise.report.runs import sweep_scene, write_fit_report, write_sweep_report
from rungwise.report.scene import Scene
from rungwise.report.training import Curve, Spend

# Doublings of the rate, the batch and the decay from the best run. The last one diverges.
STEPS = [(0, 0, 0), (-1, 0, 0), (1, 0, 0), (0, -1, 0), (0, 1, 0), (1, 1, 0), (-2, -1, 0)]
STEPS += [(0, 0, -2), (0, 0, 2), (2, 0, 0)]


def shape(width):
    heads = width // 16
    return Shape(
        width=width, depth=2, head_size=16, kv_heads=heads, mlp_width=3 * width, vocab=1024
    )


def floor(params, tokens):
    return 2 + 20 / params**0.3 + 90 / tokens**0.3


def ladder_table():
    rows = [(w, d, *step) for w in (32, 48, 64) for d in (2**18, 2**19, 2**20) for step in STEPS]
    width, tokens, rate, batch, decay = np.array(rows).T
    params = np.array([shape(w).params_non_embedding for w in width.tolist()])
    excess = 0.012 * (rate - batch / 2) ** 2 + 0.008 * batch**2 + 0.001 * decay**2
    return RunTable.of(
        params=params,
        tokens=tokens,
        lr=0.01 * 2.0**rate,
        batch_tokens=1024 * 2.0**batch,
        weight_decay=0.1 * 2.0 ** (decay + batch - rate),
        loss=np.where(rate == 2, np.nan, floor(params, tokens) * (1 + excess)),
        params_convention="params_non_embedding",
        extra={"width": width},
    )


@pytest.fixture(scope="module")
def sweep():
    table = ladder_table()
    plan = Plan(
        target=Scale.of(shape(128), tokens=2**21, seq_len=128),
        recipe=Estimates(
            lr=Estimate(value=0.0123, low=0.007, high=0.02),
            batch_tokens=Estimate(value=1024, low=700, high=1800),
            loss=Estimate(value=3.5, low=3.4, high=3.6),
        ),
        settings=Recipe(
            parametrization=Parametrization(kind="mup", base_width=32),
            lr=0.0123,
            batch_tokens=1024,
            steps=2048,
            schedule=Schedule(warmup_steps=100, decay_steps=400),
        ),
        sources={"lr": "the <i>ladder</i>"},
        caveats=("<script>alert(1)</script>",),
    )
    return fit_runs(table, prior="mup"), table, plan


def spent(label, *, diverged=0):
    costs = {"flops": 3e12, "flops_from_scratch": 4e12, "seconds": 60}
    return Spend(label=label, trials=30, diverged=diverged, **costs)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.html, self.pieces = path.read_text(encoding="utf-8"), []
        self.feed(self.html)
        self.sections = re.findall("<h2>(.*)</h2>", self.html)
        self.text = "|".join(self.pieces)

    def handle_data(self, data):
        self.pieces += filter(None, [data.strip()])


def test_a_sweep_report_has_the_recipe_first_and_all_the_evidence(sweep, tmp_path):
    tokens = np.arange(1, 50_001) * 20.0
    curves = [Curve("$w_$", tokens, floor(1e5, tokens)), Curve("target", [], [])]
    spend = [spent("width 32"), spent("target")]
    write_sweep_report(tmp_path / "r.html", *sweep, spend=spend, curves=curves, verified=3.57)
    page = Page(tmp_path / "r.html")
    assert page.sections == [
        "Recipe", "Loss by setting", "Rate and batch", "Extrapolation",
        "Held-out tests", "Training curves", "Compute spent", "All settings", "Caveats",
    ]  # fmt: skip
    assert "Measured loss|3.570|2.0% above, inside the interval" in page.text
    assert "Learning rate|0.0123|0.007 to 0.02|" in page.text
    assert "|hidden|0.003075|0.4|" in page.text
    assert "90 runs (9 diverged)" in page.text
    assert "The ladder|3e12|" in page.text
    assert "Saved by shared trunks|25%" in page.text
    assert {"$w_$", "the <i>ladder</i>", "<script>alert(1)</script>"} <= set(page.pieces)
    assert len(page.html) < 300_000


@pytest.mark.parametrize(
    ("verified", "diverged", "words"),
    [(3.7, 0, "3.700|5.7% above, outside the interval"), (None, 1, "Measured loss|Diverged")],
)
def test_a_failed_check_is_said_at_the_top(sweep, tmp_path, verified, diverged, words):
    spend = [spent("target", diverged=diverged)]
    write_sweep_report(tmp_path / "r.html", *sweep, spend=spend, curves=[], verified=verified)
    page = Page(tmp_path / "r.html")
    assert words in page.text.partition("|Value|")[0]
    assert 'class="card bad"' in page.html


def lines_of(figure):
    return {line.get_label(): line.get_xydata() for line in figure.axes[0].lines}


def test_a_profile_passes_through_the_best_run_at_each_rate(sweep):
    scene = sweep_scene(*sweep)
    lines = lines_of(landscape.rung_figure(scene, landscape.cells_varying(scene, "lr")[0]))
    rates, losses = lines["1.05M"].T
    assert rates[:4] == pytest.approx([0.0025, 0.005, 0.01, 0.02])
    best = floor(shape(32).params_non_embedding, 2**20)
    assert losses[:4] / best == pytest.approx([1.035, 1.012, 1, 1.011])
    assert lines["diverged"][:, 0] == pytest.approx([0.04])


def test_a_map_puts_each_number_on_its_own_run(sweep):
    (figure,) = landscape.map_figures(sweep_scene(*sweep), [0])
    tiles = {tuple(np.round(t.get_position(), 4)): t.get_text() for t in figure.axes[0].texts}
    assert len(tiles) == 7
    assert (tiles[0.01, 1024], tiles[0.005, 1024], tiles[0.0025, 512]) == ("best", "1.2", "3.5")
    assert lines_of(figure)["diverged"].ravel() == pytest.approx([0.04, 1024])


def test_the_overview_shows_the_stored_prediction_and_the_fits_line(sweep, tmp_path):
    fit, _, plan = sweep
    scene = sweep_scene(*sweep, 3.57)
    lines = lines_of(trends.trend_figure(scene, "loss"))
    assert lines["predicted"].tolist() == [[2**21, 3.5]]
    assert lines["measured"].tolist() == [[2**21, 3.57]]
    tokens, loss = lines["target's size"][-1]
    assert loss == pytest.approx(fit.predict(plan.target.params_non_embedding, tokens).loss.value)
    trends.overview_figure(scene).savefig(tmp_path / "a.png", dpi=40)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_table_of_losses_alone_gets_the_frontier_and_no_rate_plots(tmp_path):
    flops, ratio = (grid.ravel() for grid in np.meshgrid([1e18, 1e19, 1e20], 3.0 ** np.arange(6)))
    params = np.sqrt(flops / 6 / ratio)
    loss = 1.8 + 480 / params**0.35 + 2100 / (params * ratio) ** 0.37
    table = RunTable.of(params=params, tokens=params * ratio, loss=loss)
    fit = fit_runs(table)
    predictions = [fit.predict(1e9 * n, 1e11) for n in (7, 3)]
    write_fit_report(tmp_path / "r.html", fit, table, predictions, caveats=["Mixed data."])
    page = Page(tmp_path / "r.html")
    assert page.sections[:2] == ["Prediction", "Loss and compute"]
    assert {"Best size for a budget", "Loss at equal FLOPs", "3B", "Mixed data."} <= set(
        page.pieces
    )
    assert f"Predicted loss|{fit.predict(7e9, 1e11).loss.value:#.4g}" in page.text


def test_a_ladder_at_one_ratio_gets_a_band_along_it_and_no_frontier():
    params = 1e8 * 2.0 ** np.arange(5)
    table = RunTable.of(params=params, tokens=20 * params, loss=floor(params, 20 * params))
    scene = Scene(fit_runs(table), table)
    assert np.isfinite(lines_of(trends.trend_figure(scene, "loss"))["N growing with D"]).all()
    assert (trends.frontier_figures(scene), trends.isoflop_figure(scene)) == ([], None)


def blank(table, name, rows=slice(None), value=np.nan):
    column = getattr(table, name).copy()
    column[rows] = value
    return replace(table, **{name: column})


THIN_TABLES = {
    "one cell": lambda t: t.take(np.arange(10)),
    "rates only": lambda t: blank(blank(t.take(np.arange(30)), "batch_tokens"), "weight_decay"),
    "no rates": lambda t: blank(t.take(np.arange(30)), "lr"),
    "holes": lambda t: blank(blank(t.take(np.arange(40)), "lr", np.s_[::7]), "loss", np.s_[10:20]),
    "no decay": lambda t: blank(t.take(np.arange(20)), "weight_decay", np.s_[7::10], 0),
    "equal losses": lambda t: blank(t.take(np.arange(10)), "loss", value=3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("thin", THIN_TABLES.values(), ids=THIN_TABLES)
def test_thin_tables_give_a_page_without_gaps(thin, tmp_path):
    table = thin(ladder_table())
    fit = fit_runs(table)
    write_fit_report(tmp_path / "r.html", fit, table, [fit.predict(1e6, 4e6)])
    page = Page(tmp_path / "r.html")
    assert "Loss by setting" in page.sections
    assert not re.search(r"\b(nan|inf|None)\b", page.text)


def test_a_large_table_gives_a_small_page(tmp_path):
    rng = np.random.default_rng(0)
    params, tokens = (base * 1.25 ** rng.integers(20, size=20_000) for base in (1e7, 1e9))
    rate, batch = rng.uniform(-2, 2, (2, 20_000))
    loss = floor(params, tokens) * (1 + 0.01 * rate**2 + 0.01 * batch**2)
    table = RunTable.of(
        params=params, tokens=tokens, lr=2e-3 * 2**rate, batch_tokens=2e5 * 2**batch, loss=loss
    )
    write_fit_report(tmp_path / "r.html", fit_runs(table), table, [])
    page = Page(tmp_path / "r.html")
    assert "30 of 400 cells are drawn" in page.text
    assert len(page.html) < 700_000
