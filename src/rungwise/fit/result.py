"""Everything that a table of runs supports, as one record that can be saved."""

import hashlib
from typing import ClassVar, Literal

import numpy as np

from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.records import Record
from rungwise.core.runs import ParamsConvention, RunTable
from rungwise.fit.critical_batch import CriticalBatch, fit_critical_batch
from rungwise.fit.loss import LOSS_LAWS, LossFit, fit_loss
from rungwise.fit.optima import OptimaLaw, fit_optima, require_method
from rungwise.fit.optimizer import optimizer_of
from rungwise.fit.priors import require_prior
from rungwise.fit.recommend import Prediction, recommend
from rungwise.fit.support import require_target, table_caveats
from rungwise.fit.text import law_parts

__all__ = ["Fit", "FittedRange", "Prediction", "fit_runs"]


class FittedRange(Record):
    params: tuple[float, float]
    tokens: tuple[float, float]


class Fit(Shown, Record):
    """A law is None where the runs cannot support it, and `caveats` says why."""

    stored_as: ClassVar[str] = "a saved fit. `rungwise fit --save` and `sweep` write one"

    format_version: Literal[1] = 1
    data_digest: str
    runs: int
    params_convention: ParamsConvention
    optimizer: str | None = None  # in lower case; None if the table does not say
    fitted_range: FittedRange
    optima: OptimaLaw | None  # rate, batch and weight decay, with `.backtests` and `.cells`
    loss: LossFit | None  # with `.backtest`
    critical_batch: CriticalBatch | None
    caveats: tuple[str, ...]

    def predict(
        self,
        params: float,
        tokens: float,
        *,
        batch_tokens: float | None = None,
        unique_tokens: float | None = None,
    ) -> Prediction:
        """The recipe and the loss of a run. With `batch_tokens`, the recipe at that batch.

        With `unique_tokens`, the repeated-data law gives the loss on that much distinct data.
        """
        require_target(params, tokens)
        if batch_tokens is not None and not 1 <= batch_tokens <= tokens:
            raise InputError(
                f"A batch of {batch_tokens:g} tokens must lie between 1 and the run's."
            )
        prediction = Prediction(params=params, tokens=tokens)
        if self.optima:
            prediction = recommend(self.optima, params, tokens, batch_tokens)
        if self.loss:
            caveats = (*prediction.caveats, *self.loss.caveats_for(params, tokens))
            loss = self.loss.predict(params, tokens, unique_tokens=unique_tokens)
            prediction = prediction.replace(loss=loss, caveats=caveats)
        if self.critical_batch:
            critical = self.critical_batch.predict(tokens)
            prediction = prediction.replace(critical_batch_tokens=critical)
        return prediction

    def parts(self) -> list[Part]:
        return [
            Part(f"Fitted to {self.runs:,} runs" + f" of {self.optimizer}" * bool(self.optimizer)),
            *law_parts(self),
            *listed("Caveats", self.caveats),
        ]


def fit_runs(
    table: RunTable,
    *,
    prior: str = "published",
    method: str = "default",
    loss_law: str = "default",
    seed: int = 0,
) -> Fit:
    """Fit the optima, the loss and the critical batch. Refuses a table that supports none."""
    require_prior(prior)
    require_method(method)
    if loss_law not in LOSS_LAWS:
        raise InputError(f"{loss_law!r} is not a loss law. Choose from: {', '.join(LOSS_LAWS)}.")
    if not np.isfinite(table.loss).any():
        raise InputError(
            "The table has no finished run with a loss. `rungwise suggest` proposes the first ones."
        )
    optimizer = optimizer_of(table)
    optima, loss, caveats = None, None, []
    try:
        optima = fit_optima(table, prior=prior, method=method)
        caveats += table_caveats(optima, len(table))
    except InputError as refusal:
        caveats.append(str(refusal))
    try:
        loss = fit_loss(table, law=loss_law, seed=seed)
        caveats += loss.caveats
    except InputError as refusal:
        caveats.append(str(refusal))
    if critical_batch := fit_critical_batch(table, seed=seed):
        caveats += critical_batch.caveats
    if not (optima or loss or critical_batch):
        raise InputError(" ".join(reversed(caveats)))
    return Fit(
        data_digest=digest(table),
        runs=len(table),
        params_convention=table.params_convention,
        optimizer=optimizer,
        fitted_range=FittedRange(
            params=(table.params.min(), table.params.max()),
            tokens=(table.tokens.min(), table.tokens.max()),
        ),
        optima=optima,
        loss=loss,
        critical_batch=critical_batch,
        caveats=tuple(caveats),
    )


def digest(table: RunTable) -> str:
    """SHA-256 of the numbers that were fitted, whatever the file's format or its rows' order."""
    columns = (table.params, table.tokens, table.lr, table.batch_tokens, table.weight_decay)
    numbers = np.nan_to_num([*columns, table.loss], nan=-1, posinf=-1)
    return hashlib.sha256(numbers.T[np.lexsort(numbers)].astype("<f8").tobytes()).hexdigest()
