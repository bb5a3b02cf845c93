"""The sparsity, size and length with the least loss under a compute and a memory limit."""

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.runs import Floats
from rungwise.decide.fitting import from_draws
from rungwise.decide.sparsity_law import SparsityLaw
from rungwise.decide.summary import sparsity_summary
from rungwise.fit.loss import HeldOut
from rungwise.fit.loss.surface import OUTLIER_RESIDUAL

FADED = 0.5  # of what the most useful doubling gains
_TOKENS_PER_PARAM = np.geomspace(1, 10_000, 241)


class Option(Record):
    """The best model of one sparsity within the limits."""

    sparsity: float
    active_params: float
    total_params: float
    tokens: float
    loss: Estimate


class SparsityAdvice(Shown, Record):
    """Sparsity is experts in all, over those that a token uses. Compute is 6 x active x tokens."""

    flops: float
    max_params: float | None
    sparsity: Estimate
    active_params: Estimate
    total_params: Estimate
    tokens_per_active_param: Estimate | None  # None where the runs have one length
    loss: Estimate
    fades_at: float | None  # past this sparsity, a doubling gains under half of what the best does
    options: tuple[Option, ...]
    coefficients: dict[str, float]
    backtest: tuple[HeldOut, ...]
    caveats: tuple[str, ...]

    def parts(self) -> list[Part]:
        return [*sparsity_summary(self), *listed("Caveats", self.caveats)]


def best_sparsity(
    law: SparsityLaw, *, flops: float | None = None, max_params: float | None = None
) -> SparsityAdvice:
    """Search the sparsities that were tried. Without `flops`, the budget is the largest run's."""
    flops = float(6 * (law.cells.params * law.cells.tokens).max()) if flops is None else flops
    if not 1e9 < flops < 1e40 or (max_params is not None and not 1e3 < max_params < 1e20):
        raise InputError("A limit is out of range. Give plain counts, like 1e21 and 30B.")
    tried = law.cells.extra["sparsity"]
    doublings = 2.0 ** np.arange(np.ceil(np.log2(tried.max())) + 1)
    levels = np.unique(np.clip(doublings, tried.min(), tried.max()))
    active, tokens = _candidates(law, flops, levels, max_params)
    losses = np.array([law.log_loss(*run) for run in zip(active, tokens, levels, strict=True)])
    level = np.arange(len(levels))[:, None]
    size = losses.argmin(axis=2)  # [level, fit or draw]
    active, tokens = active[level, size], tokens[level, size]
    total = active * _total_per_active(law, levels)[:, None]
    best = losses.min(axis=2).argmin(axis=0)

    def chosen(values: Floats) -> Estimate:
        draws = np.broadcast_to(values, size.shape)[best, np.arange(len(best))]
        return from_draws(draws[1:], draws[0])

    options = tuple(
        Option(sparsity=x, active_params=n, total_params=t, tokens=d, loss=law.predict(n, d, x))
        for x, n, t, d in zip(levels, active[:, 0], total[:, 0], tokens[:, 0], strict=True)
    )
    return SparsityAdvice(
        flops=flops,
        max_params=max_params,
        sparsity=chosen(levels[:, None]),
        active_params=chosen(active),
        total_params=chosen(total),
        tokens_per_active_param=chosen(tokens / active) if law.has_lengths else None,
        loss=options[best[0]].loss,
        fades_at=_fades_at(law, options[best[0]], levels),
        options=options,
        coefficients=law.coefficients,
        backtest=law.backtest,
        caveats=tuple(_caveats(law, options[best[0]], flops)),
    )


def _total_per_active(law: SparsityLaw, sparsity: Floats) -> Floats:
    """Each further expert adds the share of the active parameters that it did in the runs."""
    sparse = law.cells.take(law.cells.extra["sparsity"] > 1)
    shares = (sparse.extra["total_params"] / sparse.params - 1) / (sparse.extra["sparsity"] - 1)
    share = np.median(shares[sparse.params > sparse.params.max() / 1.2])
    return np.asarray(1 + share * (sparsity - 1))


def _candidates(
    law: SparsityLaw, flops: float, levels: Floats, max_params: float | None
) -> tuple[Floats, Floats]:
    """Active parameters and tokens, as [level, candidate]."""
    length = float(np.median(law.cells.tokens))
    if law.has_lengths:
        sizes = np.sqrt(flops / 6 / _TOKENS_PER_PARAM)
    else:
        sizes = np.array([flops / 6 / length])
    active = np.minimum(sizes, (max_params or np.inf) / _total_per_active(law, levels)[:, None])
    return active, flops / 6 / active if law.has_lengths else np.full_like(active, length)


def _fades_at(law: SparsityLaw, best: Option, levels: Floats) -> float | None:
    """At the chosen size and length, whatever the memory."""
    run = np.array([[best.active_params], [best.tokens]])
    gains = -np.diff(law.log_loss(run[0], run[1], levels)[0]) / np.diff(np.log(levels))
    faded = (gains < FADED * gains.max()) & (np.arange(len(gains)) >= gains.argmax())
    return float(levels[faded.argmax()]) if faded.any() else None


def _caveats(law: SparsityLaw, best: Option, flops: float) -> list[str]:
    caveats, cells = list(law.caveats), law.cells
    small = format_count(cells.params.min())
    if not law.has_lengths:
        used = 6 * best.active_params * best.tokens / flops
        caveats.append(
            f"Every run has about {format_count(best.tokens)} tokens, so the choice holds at that "
            f"length only, where it uses {used:.0%} of the compute. For tokens per parameter, add "
            f"dense and sparse runs of {small} active parameters on a quarter of the tokens."
        )
    if best.sparsity == cells.extra["sparsity"].max():
        caveats.append(
            f"The best sparsity is the highest tried. Add {2 * best.sparsity:g} at {small} active "
            "parameters, or give the memory limit as --max-params."
        )
    if (reach := np.exp(law.reach(best.active_params, best.tokens))) > 10:
        caveats.append(f"The choice lies {reach:,.0f} times beyond the runs in size and tokens.")
    if not law.backtest:
        caveats.append(
            "Too few sizes to hold out the largest, so the law is untested. Add dense and sparse "
            f"runs of {format_count(2 * cells.params.max())} active parameters."
        )
    if law.noise > OUTLIER_RESIDUAL / 3:
        caveats.append(
            f"The runs scatter by {law.noise:.1%} about the law. Keep one router and one layout "
            "of experts, with --where."
        )
    return caveats
