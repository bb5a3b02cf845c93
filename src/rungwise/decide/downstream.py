"""A task's accuracy at a larger scale, in the two steps of Llama 3 (arXiv:2407.21783).

Size and tokens give a loss, and a sigmoid with chance as its floor turns that loss into accuracy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.decide.fitting import Problem, from_draws
from rungwise.decide.summary import downstream_summary
from rungwise.decide.tasks import Task, find_tasks
from rungwise.fit.loss import LossFit, fit_loss
from rungwise.fit.loss.cells import best_cells, thin
from rungwise.fit.loss.design import describe_run
from rungwise.fit.loss.trust import NORMAL_QUANTILE

FEWEST_RUNS = 5
CLEAR_OF_CHANCE = 0.02, 3.0  # the best runs' lead: in accuracy, and in multiples of the noise
_BEST_RUNS = 3
_DRAWS = 200
_REUSES = 10  # of each draw of the sigmoid, with a fresh loss
_LEAST_NOISE = 0.002
_FORM_ERROR = 0.1  # of the gain in accuracy beyond the best run


class HeldOutAccuracy(Record):
    params: float
    tokens: float
    predicted: float
    measured: float


class TaskForecast(Record):
    task: str
    chance: float | None  # None: not known, so the floor was fitted
    metric: str  # the column of the continuous metric
    task_loss: Estimate | None
    accuracy: Estimate | None  # from 0 to 1
    backtest: HeldOutAccuracy | None = None
    runs: tuple[tuple[float, float], ...]  # metric and accuracy
    sigmoid: tuple[tuple[float, float], ...] = ()  # points on the fitted curve


class Forecast(Shown, Record):
    params: float
    tokens: float
    tasks: tuple[TaskForecast, ...]
    caveats: tuple[str, ...]

    def parts(self) -> list[Part]:
        return [*downstream_summary(self), *listed("Caveats", self.caveats)]


@dataclass(frozen=True)
class _Route:
    """From size and tokens to accuracy, through one loss."""

    law: LossFit
    sigmoids: Floats  # the fit, then its draws
    unit_loss: float
    noise: float
    best: float

    def accuracy(self, loss: Floats) -> Floats:
        return np.asarray(_sigmoid(loss / self.unit_loss, self.sigmoids[:1])[0])

    def draws(self, loss: Estimate, rng: np.random.Generator) -> tuple[float, Floats]:
        theta = np.tile(self.sigmoids[1:], (_REUSES, 1))
        shakes = rng.standard_normal((2, len(theta)))
        losses = loss.value * (loss.high / loss.value) ** (shakes[0] / NORMAL_QUANTILE)
        value = float(self.accuracy(np.array([loss.value]))[0])
        unexplained = np.hypot(self.noise, _FORM_ERROR * max(value - self.best, 0))
        drawn = _sigmoid(losses[:, None] / self.unit_loss, theta)[:, 0]
        return value, drawn + unexplained * shakes[1]


def forecast_accuracy(
    table: RunTable,
    params: float,
    tokens: float,
    *,
    tasks: Sequence[str] = (),
    chance: Mapping[str, float] | None = None,
    seed: int = 0,
) -> Forecast:
    """Predict the table's `acc_*` columns, or only `tasks`, for one target."""
    rng = np.random.default_rng(seed)
    found = find_tasks(table, tasks, chance or {})
    numbered = replace(table, extra={"row": np.arange(len(table))})
    cells = thin(best_cells(numbered.take(np.isfinite(table.loss))), rng)
    forecasts, caveats = [], []
    laws: dict[bytes, LossFit] = {}  # tasks share the law of the validation loss
    for task in found:
        forecast, notes = _forecast(task, cells, (params, tokens), laws, rng)
        forecasts.append(forecast)
        caveats += notes
    if not any(forecast.task_loss for forecast in forecasts):
        raise InputError(caveats[0])
    if fitted := [task.name for task in found if task.chance is None]:
        caveats.append(
            f"The chance level of {', '.join(fitted)} is not known, so the floor is fitted. "
            f"Give it as in --chance {fitted[0]}=0.25."
        )
    return Forecast(
        params=params, tokens=tokens, tasks=tuple(forecasts), caveats=tuple(dict.fromkeys(caveats))
    )


def _forecast(
    task: Task,
    cells: RunTable,
    target: tuple[float, float],
    laws: dict[bytes, LossFit],
    rng: np.random.Generator,
) -> tuple[TaskForecast, list[str]]:
    rows = cells.extra["row"]
    columns = {"accuracy": task.accuracy[rows], "metric": task.loss[rows]}
    runs = replace(cells, extra=columns).take(np.isfinite(sum(columns.values())))
    forecast = TaskForecast(
        task=task.name,
        chance=task.chance,
        metric=task.metric,
        task_loss=None,
        accuracy=None,
        runs=np.column_stack([runs.extra["metric"], runs.extra["accuracy"]]).tolist(),
    )
    try:
        routes = _routes(task, runs, laws, rng)
    except InputError as refusal:
        return forecast, [f"{task.name}: {refusal}"]
    loss, caveats = routes[0].law.predict(*target), list(routes[0].law.caveats_for(*target))
    forecast = forecast.replace(task_loss=loss)
    if _at_chance(task, runs, routes[0].noise):
        larger = describe_run(4 * runs.params.max(), 4 * runs.tokens.max())
        return forecast, [
            *caveats,
            f"{task.name}: the runs are still at chance, so accuracy cannot be predicted yet. "
            f"Go by {task.metric}, or add {larger}.",
        ]
    metric = runs.extra["metric"]
    shown = np.linspace(min(metric.min(), loss.low if loss else np.inf), metric.max(), 40)
    return forecast.replace(
        accuracy=_accuracy(routes, target, rng),
        backtest=_backtest(task, runs, laws, rng),
        sigmoid=np.column_stack([shown, routes[0].accuracy(shown)]).tolist(),
    ), caveats


def _routes(
    task: Task, runs: RunTable, laws: dict[bytes, LossFit], rng: np.random.Generator
) -> list[_Route]:
    """Through the task's own loss, and through the validation loss, which is less noisy."""
    if len(runs) < FEWEST_RUNS:
        raise InputError(
            f"{len(runs)} sizes and lengths have a score, and the two steps need {FEWEST_RUNS}. "
            "Evaluate more of the ladder."
        )
    routes, accuracy = [], runs.extra["accuracy"]
    for loss in [runs.extra["metric"]] + [runs.loss] * (task.metric != "loss"):
        if (key := loss.tobytes()) not in laws:
            laws[key] = fit_loss(replace(runs, loss=loss))
        unit = float(loss.min())
        problem = Problem(
            partial(_sigmoid, loss / unit), accuracy, np.full(len(loss), 0.01), _prior(task)
        )
        theta = problem.fit()
        squares = (problem.residuals(theta) ** 2).sum()
        noise = max(float(np.sqrt(squares / (len(loss) - 3))), _LEAST_NOISE)
        # The runs nearest to the target say the most about the curve's upper part.
        problem = replace(problem, sigma=noise * (loss / unit) ** 2)
        sigmoids = problem.draws(problem.fit(theta), _DRAWS, rng)
        routes.append(_Route(laws[key], sigmoids, unit, noise, float(accuracy.max())))
    return routes


def _prior(task: Task) -> Floats:
    """Floor, ceiling, the logit at the best run's loss, and ln steepness."""
    floor = (0.25, 0.25, 0.0, 0.9) if task.chance is None else (task.chance, 0.005, 0.0, 1.0)
    return np.array([floor, (1.0, 0.05, 0.5, 1.0), (-1.0, 3.0, -12, 8), (1.7, 1.0, -2, 5)])


def _sigmoid(loss: Floats, theta: Floats) -> Floats:
    floor, ceiling, logit, ln_steepness = theta.T[:, :, None]
    share = (1 + np.tanh((logit + np.exp(ln_steepness) * (1 - loss)) / 2)) / 2
    return np.asarray(floor + (ceiling - floor) * share)


def _at_chance(task: Task, runs: RunTable, noise: float) -> bool:
    ranked = runs.extra["accuracy"][np.argsort(runs.loss)]
    count = min(_BEST_RUNS, len(ranked) // 2)
    floor = ranked[-count:].mean() if task.chance is None else task.chance
    lead, times_noise = CLEAR_OF_CHANCE
    return bool(ranked[:count].mean() - floor < max(lead, times_noise * noise / np.sqrt(count)))


def _accuracy(
    routes: list[_Route], target: tuple[float, float], rng: np.random.Generator
) -> Estimate | None:
    """The routes' mean. Their draws are pooled, so that disagreement widens the interval."""
    found = [route.draws(loss, rng) for route in routes if (loss := route.law.predict(*target))]
    if not found:
        return None
    values, draws = zip(*found, strict=True)
    return from_draws(np.clip(np.concatenate(draws), 0, 1), float(np.mean(values)))


def _backtest(
    task: Task, runs: RunTable, laws: dict[bytes, LossFit], rng: np.random.Generator
) -> HeldOutAccuracy | None:
    """The costliest run of the largest size, from the smaller sizes."""
    held = runs.params > runs.params.max() / 1.2
    row = int(np.argmax(held * runs.tokens))
    params, tokens = runs.params[row], runs.tokens[row]
    try:
        predicted = _accuracy(_routes(task, runs.take(~held), laws, rng), (params, tokens), rng)
    except InputError:
        return None
    if predicted is None:
        return None
    measured = runs.extra["accuracy"][row]
    return HeldOutAccuracy(
        params=params, tokens=tokens, predicted=predicted.value, measured=measured
    )
