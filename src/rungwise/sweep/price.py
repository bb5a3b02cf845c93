"""What a sweep will cost, before anything is trained."""

from pydantic import Field

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown
from rungwise.core.records import Record
from rungwise.sweep.ladder import Ladder


class Price(Shown, Record):
    ladder: Ladder  # the baseline's, where there are variants
    variants: dict[str, Ladder] = Field(default_factory=dict)

    @property
    def expected_flops(self) -> float:
        return sum(each.expected_flops for each in self.variants.values() or [self.ladder])

    @property
    def budget_flops(self) -> float:
        return sum(each.budget_flops for each in self.variants.values() or [self.ladder])

    def summary(self) -> dict[str, object]:
        return {
            "widths": self.ladder.widths,
            "lengths_tokens": self.ladder.lengths_tokens,
            "expected_flops": self.expected_flops,
            "budget_flops": self.budget_flops,
            "target_flops": self.ladder.target_flops,
            "variants": {name: Price(ladder=own).summary() for name, own in self.variants.items()},
        }

    def parts(self) -> list[Part]:
        rungs = [_rungs(f"Variant {name}", own) for name, own in self.variants.items()]
        one_run = self.ladder.target_flops
        total = (
            f"{'The ladders' if rungs else 'The ladder'} should cost {self.expected_flops:.2g} "
            f"FLOPs ({self.expected_flops / one_run:.2g} target runs), and will not pass "
            f"{self.budget_flops:.2g} ({self.budget_flops / one_run:.2g})."
        )
        return [*(rungs or [_rungs("", self.ladder)]), Part(total)]


def _rungs(title: str, ladder: Ladder) -> Part:
    rows = [
        (
            str(width),
            format_count(ladder.shape(width).params),
            ", ".join(map(format_count, ladder.lengths_of(width))),
            f"about {ladder.expected_trunks(width)} trunks of {ladder.trunk_flops(width):.2g}",
        )
        for width in ladder.widths
    ]
    target = (
        f"{ladder.target_shape.width} (target)",
        format_count(ladder.target_shape.params),
        format_count(ladder.study.target.tokens),
        f"{ladder.target_flops:.2g}",
    )
    return Part(title, ("width", "parameters", "tokens", "FLOPs"), [*rows, target])
