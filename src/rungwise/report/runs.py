"""The reports of `rungwise fit` and `rungwise sweep`."""

from rungwise.report.training import Curve, Spend

__all__ = ["Curve", "Spend"]
