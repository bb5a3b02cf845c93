import numpy as np
import pytest

from rungwise.core.runs import RunTable
from rungwise.fit.critical_batch import CriticalBatch, fit_critical_batch

BATCHES = 2.0 ** np.arange(17, 24)


def critical(least_tokens):
    return 2e6 * (least_tokens / 4e9) ** 0.5


def grid(batches=BATCHES, lengths=(2e9, 4e9, 8e9, 16e9, 32e9), noise=0.0, seed=0):
    batch, tokens = (values.ravel() for values in np.meshgrid(batches, lengths))
    least = tokens
    for _ in range(100):
        least = tokens / (1 + batch / critical(least))
    scatter = np.exp(noise * np.random.default_rng(seed).standard_normal(len(batch)))
    loss = (2.4 + 2100 / least**0.37) * scatter
    return RunTable.of(params=2e8, tokens=tokens, batch_tokens=batch, loss=loss)


def test_the_critical_batch_and_its_growth_are_recovered():
    found = fit_critical_batch(grid())
    assert found.exponent.value == pytest.approx(0.5, abs=0.05)
    assert found.predict(1e10).value == pytest.approx(critical(1e10), rel=0.1)
    assert CriticalBatch.model_validate_json(found.model_dump_json()) == found


def test_intervals_cover_under_noise():
    found = [fit_critical_batch(grid(noise=0.002, seed=seed)).predict(3e10) for seed in range(30)]
    assert np.mean([each.low < critical(3e10) < each.high for each in found]) >= 0.8
    assert np.median([each.high / each.low for each in found]) < 2


def test_runs_stopped_at_one_loss_give_the_batch_at_that_loss_only():
    tokens = 2e10 * (1 + BATCHES / 2e6)
    found = fit_critical_batch(RunTable.of(params=2e8, tokens=tokens, batch_tokens=BATCHES, loss=3))
    assert found.batch_tokens.value == pytest.approx(2e6, rel=0.02)
    assert found.least_tokens == pytest.approx(2e10, rel=0.02)
    assert found.predict(1e12) is None


@pytest.mark.parametrize(
    "table",
    [
        grid(batches=BATCHES / 256),
        grid(batches=BATCHES[-2:]),
        grid(lengths=[4e9]),
        grid(batches=[]),
        RunTable.of(params=1e8, tokens=[1e9, 2e9, 4e9], loss=[3.3, 3.2, 3.1]),
    ],
)
def test_runs_that_do_not_show_the_trade_give_none(table):
    assert fit_critical_batch(table) is None
