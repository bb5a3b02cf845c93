"""The one file that passes between commands."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from rungwise.core.counts import Count
from rungwise.core.display import Part, Shown
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimates
from rungwise.core.parametrization import Scaling
from rungwise.core.plan_text import describe_target, notes_parts, settings_parts
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.shape import Dimensions, Scale


class Layout(Record):
    """How a batch is split. Accumulation makes up the rest."""

    micro_batch_sequences: Count
    data_parallel: Count  # GPUs / model-parallel degree


class Plan(Shown, Record):
    stored_as: ClassVar[str] = "a plan. `rungwise plan --out`, `transfer` and `sweep` write one"

    format_version: Literal[1] = 1
    target: Scale
    recipe: Estimates  # what was estimated, with intervals
    settings: Recipe  # exactly what to train
    sources: dict[str, str]  # per number: where it comes from, its unit and its convention
    caveats: tuple[str, ...] = ()
    dimensions: Dimensions | None = None  # read only when the target has no shape
    layout: Layout | None = None
    details: dict[str, Any] | None = None  # the tables behind the plan; nothing reads them back

    @model_validator(mode="after")
    def _batches_are_whole_sequences(self) -> Self:
        for stage in self.settings.batch_stages:
            if stage.batch_tokens % self.target.seq_len:
                raise ValueError(
                    f"a batch of {stage.batch_tokens} tokens is not a whole number of sequences "
                    f"of {self.target.seq_len}. Round it to a multiple."
                )
        return self

    def parts(self) -> list[Part]:
        return [Part(describe_target(self)), *settings_parts(self), *notes_parts(self)]

    def scaling(self) -> Scaling:
        """The factors that take the settings from the base shape to the target."""
        rule = self.settings.parametrization
        size = self.target.shape or self.dimensions
        if size is not None:
            return self.settings.scaling(size)
        if rule.kind != "standard":
            raise InputError(
                f"The plan uses {rule.kind} and does not say how wide its target is. "
                'Add "dimensions" with width, depth and head_size.'
            )
        return self.settings.scaling(Dimensions(width=1, depth=1, head_size=1))
