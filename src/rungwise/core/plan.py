"""The one file that passes between commands."""

from typing import Literal

from rungwise.core.estimates import Estimates
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.shape import Scale


class Plan(Record):
    format_version: Literal[1] = 1
    target: Scale
    recipe: Estimates  # what was estimated, with intervals
    settings: Recipe  # exactly what to train
    sources: dict[str, str]  # per number: where it comes from, its unit and its convention
    caveats: tuple[str, ...] = ()
