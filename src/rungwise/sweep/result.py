"""What a sweep returns, and how it is shown."""

from pathlib import Path

from pydantic import Field

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown, listed
from rungwise.core.estimates import estimate_cells
from rungwise.core.plan import Plan
from rungwise.core.records import Record
from rungwise.decide.downstream import Forecast
from rungwise.fit.loss.law import Allocation


class Verified(Record):
    status: str
    loss: float | None  # None if the target diverged
    within_interval: bool
    scores: dict[str, float] = Field(default_factory=dict)  # acc_TASK and bpb_TASK


class SweepResult(Shown, Record):
    plan: Plan
    verified: Verified | None  # None unless the target was trained
    runs: int
    ladder_flops: float
    seed_noise: float | None  # standard deviation of the loss between seeds, as a share of it
    compute_optimal: Allocation | None  # of the target's 6ND, from an IsoFLOP ladder
    downstream: Forecast | None  # where the runs have task scores
    report: Path

    def parts(self) -> list[Part]:
        plan = self.plan
        rows = [
            (name, *estimate_cells(estimate, count=name == "batch_tokens"), plan.sources[name])
            for name, estimate in plan.recipe
        ]
        return [
            Part("", ("", "value", "90% interval", "meaning"), rows),
            *map(Part, verdict(plan, self.verified)),
            *map(Part, best_split(self.compute_optimal)),
            *(self.downstream.parts() if self.downstream else ()),
            *map(Part, measured_scores(self.verified)),
            *listed("Caveats", plan.caveats),
        ]


def verdict(plan: Plan, verified: Verified | None) -> list[str]:
    if verified is None:
        return []
    if verified.loss is None:
        return ["The target diverged. Add a rung nearer to its width."]
    where = f", {'inside' if verified.within_interval else 'outside'} the predicted interval"
    return [f"The target reached a loss of {verified.loss:.4f}{where * bool(plan.recipe.loss)}."]


def best_split(split: Allocation | None) -> list[str]:
    if split is None:
        return []
    params, tokens = (
        f"{format_count(part.value)} ({format_count(part.low)} to {format_count(part.high)})"
        for part in (split.params, split.tokens)
    )
    return [
        f"The target's compute, 6ND = {split.flops:.2g} FLOPs, is best spent on {params} "
        f"non-embedding parameters and {tokens} tokens (90% intervals). 6ND leaves out the head "
        "and attention, which favour a wider model."
    ]


def measured_scores(verified: Verified | None) -> list[str]:
    if not (verified and verified.scores):
        return []
    scores = ", ".join(f"{name} {score:.3f}" for name, score in verified.scores.items())
    return [f"The target scored: {scores}."]
