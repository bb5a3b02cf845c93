"""Spend a budget in simulated laboratories, to see what it buys before spending it for real."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown, listed
from rungwise.core.records import Record
from rungwise.core.runs import RunTable
from rungwise.fit.backtest import WORST_REGRET
from rungwise.fit.cells import join_tables
from rungwise.fit.optima import fit_optima
from rungwise.fit.recommend import recommend
from rungwise.fit.simulate import Laboratory
from rungwise.fit.suggest import Suggestion, suggest


class Rehearsal(Shown, Record):
    """Regrets are shares of the target's loss. No recipe, or one that diverges, counts as 5%."""

    budget_flops: float
    regrets: tuple[float, ...]  # per laboratory, averaged over the targets
    median_regret: float
    worst_regret: float
    runs: float  # per laboratory, on average, like the rounds
    rounds: float

    def parts(self) -> list[Part]:
        found = (
            f"{format_count(self.budget_flops)} FLOPs bought {self.runs:.0f} runs in "
            f"{self.rounds:.0f} rounds, on average.",
            "The target's loss ended above that of the best settings by "
            f"{self.median_regret:.2%} at the median and {self.worst_regret:.2%} at worst.",
            "The laboratories are made up: use this to compare budgets, not as a forecast.",
        )
        return listed(f"In {len(self.regrets)} simulated laboratories", found)


def rounds(
    ask: Callable[[RunTable], Suggestion], train: Callable[[RunTable], RunTable]
) -> Iterator[RunTable]:
    """Ask and train until nothing is proposed. Yields all the runs so far after each round."""
    table = RunTable.of(params=[], tokens=[])
    while (suggestion := ask(table)).trials:
        table = join_tables(table, train(suggestion.table()))
        yield table


def rehearse(
    targets: RunTable,
    *,
    budget_flops: float,
    count: int | None = None,
    prior: str = "published",
    seed: int = 0,
    laboratories: int = 10,
) -> Rehearsal:
    """Run the whole loop of `suggest` and `fit`, from no runs, in random laboratories."""
    # Each laboratory's optima are near the usual ones halfway between the ladder and the target.
    shrink = min(1.0, budget_flops / 40 / targets.flops.max()) ** 0.25
    rng, regrets, runs, lengths = np.random.default_rng(seed), [], [], []

    def ask(table: RunTable) -> Suggestion:
        return suggest(
            table, targets, budget_flops=budget_flops, count=count, prior=prior, seed=seed
        )

    for _ in range(laboratories):
        laboratory = Laboratory.random(
            int(rng.integers(2**32)),
            params=targets.params.max() * shrink,
            tokens=targets.tokens.max() * shrink,
            prior="mup" if prior == "mup" else "none",
        )
        tables = list(rounds(ask, partial(laboratory.train, rng=rng)))
        regrets.append(true_regret(laboratory, tables[-1], targets, prior))
        runs.append(len(tables[-1]))
        lengths.append(len(tables))
    return Rehearsal(
        budget_flops=budget_flops,
        regrets=tuple(regrets),
        median_regret=np.median(regrets),
        worst_regret=max(regrets),
        runs=sum(runs) / laboratories,
        rounds=sum(lengths) / laboratories,
    )


def true_regret(laboratory: Laboratory, table: RunTable, targets: RunTable, prior: str) -> float:
    """Of the recipes that a fit of these runs recommends for the targets."""
    law, regrets = fit_optima(table, prior=prior), []
    for params, tokens in zip(targets.params, targets.tokens, strict=True):
        recipe = recommend(law, params, tokens)
        regret = np.inf
        if recipe.lr and recipe.at_batch_tokens:
            run = RunTable.of(
                params=params,
                tokens=tokens,
                lr=recipe.lr.value,
                batch_tokens=recipe.at_batch_tokens,
                weight_decay=recipe.weight_decay.value if recipe.weight_decay else np.nan,
            )
            regret = laboratory.regret(run)[0]
        regrets.append(min(regret, WORST_REGRET))
    return float(np.mean(regrets))
