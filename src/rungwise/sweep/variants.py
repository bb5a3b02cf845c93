"""A study with variants: one sweep each, on the same rungs and budget, then their comparison."""

import csv
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rungwise.core.display import Part
from rungwise.core.errors import InputError
from rungwise.decide.compare import Comparison, compare_variants
from rungwise.decide.sparsity import SparsityAdvice, best_sparsity
from rungwise.decide.sparsity_law import fit_sparsity
from rungwise.readers.tables import groups, read_runs
from rungwise.report.decide.sections import comparison_section, sparsity_section
from rungwise.report.page import Section, Table, write_page
from rungwise.report.scene import QUANTITIES
from rungwise.sweep.answer import write_runs
from rungwise.sweep.ladder import Ladder
from rungwise.sweep.own_trainer import without_silent_mup
from rungwise.sweep.result import SweepResult
from rungwise.sweep.store import Store
from rungwise.sweep.study import Budget, Study


class VariantsResult(SweepResult):
    """`plan` and `verified` are the chosen variant's: the winner's, or else the baseline's."""

    chosen: str
    comparison: Comparison
    sparsity: SparsityAdvice | None  # where the variants have three numbers of experts
    variants: dict[str, SweepResult]

    def parts(self) -> list[Part]:
        return [
            *self.comparison.parts(),
            *(self.sparsity.parts() if self.sparsity else ()),
            Part(f"The recipe for {self.chosen}:"),
            *super().parts(),
        ]


def variant_studies(
    study: Study, store: Store, price: Callable[[Study, Path], Ladder]
) -> dict[str, Study]:
    """Each variant's own study: with the baseline's budget, on rungs that all can afford."""
    if store.lattice_path.exists():
        raise InputError(f"{store.directory} holds a study without variants. Use another folder.")
    for name in study.variants:
        store.share_tokens_with(store.of_variant(name))

    def ladder_of(name: str, budget: Budget) -> Ladder:
        return price(study.variant(name).replace(budget=budget), store.of_variant(name).directory)

    budget = Budget(flops=round(ladder_of(next(iter(study.variants)), study.budget).budget_flops))
    begun = [name for name in study.variants if store.of_variant(name).lattice_path.exists()]
    smallest = min(
        (ladder_of(name, budget) for name in begun or study.variants),
        key=lambda ladder: (ladder.widths[-1], ladder.lengths_tokens[-1]),
    )
    rungs = study.ladder.replace(
        widths=None if study.start else smallest.widths,
        # As stated, not as rounded: on resuming, the difference would pass for an extension.
        longest_tokens=study.ladder.longest_tokens or smallest.lengths_tokens[-1],
    )
    return {
        name: without_silent_mup(study.variant(name)).replace(budget=budget, ladder=rungs)
        for name in study.variants
    }


def compare_sweeps(store: Store, results: Mapping[str, SweepResult]) -> VariantsResult:
    """Write the runs of all variants, the chosen one's plan, and the report."""
    rows = []
    for name in results:
        with store.of_variant(name).runs_path.open(encoding="utf-8") as file:
            rows += [{"variant": name} | row for row in csv.DictReader(file)]
    _set_outdated_aside(store, len(rows))
    write_runs(store.runs_path, rows)
    table = read_runs(store.directory).table
    tables, baseline = groups(table, "variant"), next(iter(results))
    lattice = store.of_variant(baseline).stored_lattice()
    assert lattice
    size, tokens = lattice.ladder.target_shape, lattice.ladder.study.target.tokens
    comparison = compare_variants(
        {name: tables[name] for name in results},
        baseline=baseline,
        target=(size.active_non_embedding, tokens),
    )
    sections, sparsity = [comparison_section(comparison), _recipes(results)], None
    if len({row.get("num_experts") for row in rows} - {None}) > 1:
        try:
            law = fit_sparsity(table)
            sparsity = best_sparsity(law, flops=6 * size.active_non_embedding * tokens)
            sections.append(sparsity_section(law, sparsity))
        except InputError as refusal:
            sections.append(Section("Sparsity", [str(refusal)]))
    chosen, report = comparison.winner or baseline, store.directory / "report.html"
    results[chosen].plan.save(store.plan_path)
    about = f"Each variant was tuned on the same rungs and budget. plan.json is {chosen}'s."
    write_page(report, " against ".join(results), about, sections)
    totals: dict[str, Any] = {
        "runs": len(rows),
        "ladder_flops": sum(result.ladder_flops for result in results.values()),
        "report": report,
    }
    return VariantsResult(
        **dict(results[chosen]) | totals,
        chosen=chosen,
        comparison=comparison,
        sparsity=sparsity,
        variants=dict(results),
    )


def _set_outdated_aside(store: Store, runs: int) -> None:
    """The answer from before an extension. Its runs move last, so that a kill splits nothing."""
    if not store.runs_path.exists():
        return
    with store.runs_path.open(encoding="utf-8") as file:
        if sum(1 for _ in csv.DictReader(file)) == runs:
            return
    number = len(list(store.directory.glob(f"earlier/*/{store.runs_path.name}"))) + 1
    (earlier := store.directory / "earlier" / str(number)).mkdir(parents=True, exist_ok=True)
    for path in (store.plan_path, store.directory / "report.html", store.runs_path):
        if path.exists():
            path.replace(earlier / path.name)


def _recipes(results: Mapping[str, SweepResult]) -> Section:
    def row(name: str, result: SweepResult) -> list[str]:
        cells = [name]
        for key, estimate in result.plan.recipe:
            show = QUANTITIES[key].show
            cells.append(
                f"{show(estimate.value)} ({show(estimate.low)} to {show(estimate.high)})"
                if estimate
                else "unsupported"
            )
        if not (verified := result.verified):
            return [*cells, "not trained"]
        return [*cells, show(verified.loss) if verified.loss else "diverged"]

    header = "variant", "rate", "batch in tokens", "weight decay", "predicted loss", "measured loss"
    caption = (
        "With 90% intervals. Each loss is extrapolated on its own, so compare by the multipliers "
        "above. The evidence for each recipe is in variants/NAME/report.html."
    )
    rows = [row(*item) for item in results.items()]
    return Section("Recipes at the target", [Table(header, rows, caption)])
