"""The result of a coordinate check."""

from typing import Literal

from rungwise.core.records import Record

Axis = Literal["width", "head_size", "depth"]
Quantity = Literal["initial", "update"]
QUANTITIES = {"initial": "initial output", "update": "effect of the update"}


class Trend(Record):
    """How one quantity of one layer follows one size. Right scaling keeps it from growing."""

    layer: str
    axis: Axis
    quantity: Quantity
    sizes: tuple[int, ...]
    values: tuple[float | None, ...]  # None where it was not finite
    slope: float | None  # of log value on log size; None if a value was zero or not finite
    allowed: tuple[float, float]
    cause: str | None = None  # set if the trend is at fault

    def describe(self) -> str:
        what = QUANTITIES[self.quantity]
        size = self.axis.replace("_", " ")
        course = f"goes as {size}^{self.slope:+.2f}" if self.slope is not None else "has no slope"
        return f"{self.layer}: the {what} {course}. {self.cause or ''}".strip()


class CheckResult(Record):
    verdict: Literal["pass", "fail"]
    model: str
    parametrization: str
    optimizer: str
    layers_at_fault: tuple[str, ...]
    faults: tuple[str, ...]  # a sentence for each kind of layer and cause
    caveats: tuple[str, ...]
    trends: tuple[Trend, ...]

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def panels(self) -> dict[tuple[Axis, Quantity], list[Trend]]:
        panels: dict[tuple[Axis, Quantity], list[Trend]] = {}
        for trend in self.trends:
            panels.setdefault((trend.axis, trend.quantity), []).append(trend)
        return panels

    def require_pass(self) -> None:
        """For a test suite: raise an AssertionError that lists the faults."""
        if not self.passed:
            raise AssertionError("\n".join(["The coordinate check failed.", *self.faults]))
