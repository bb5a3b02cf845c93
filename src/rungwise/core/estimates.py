"""Numbers that carry their doubt."""

from rungwise.core.counts import format_count
from rungwise.core.records import Record

LEVEL = 0.9


class Estimate(Record):
    """A value and its 90% interval."""

    value: float
    low: float
    high: float


class Estimates(Record):
    """The recommended settings and the loss to expect. None where the data cannot say."""

    lr: Estimate | None = None
    batch_tokens: Estimate | None = None
    weight_decay: Estimate | None = None  # PyTorch's convention, at this lr and batch
    loss: Estimate | None = None


def estimate_cells(estimate: Estimate | None, *, count: bool = False) -> tuple[str, str]:
    """The value and its interval, as two table cells."""
    if estimate is None:
        return "unknown", "see the caveats"
    show = format_count if count else "{:.4g}".format
    return show(estimate.value), f"{show(estimate.low)} to {show(estimate.high)}"
