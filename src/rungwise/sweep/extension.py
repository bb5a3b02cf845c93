"""What may change in a study that has begun: more budget, more rungs, a longer horizon.

None of them alters a trial that was made, so every finished run and every trunk is reused.
"""

import math

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.sweep.ladder import Ladder, ShapeOf, has_room_to_search
from rungwise.sweep.study import Study
from rungwise.sweep.trunks import Lattice


def continued(lattice: Lattice, study: Study, shape_of: ShapeOf, data_digest: str) -> Lattice:
    """The begun `lattice` as `study` now states it. Refuses what would spoil its runs."""
    begun = lattice.ladder
    _require_same_runs(lattice, study, shape_of, data_digest)
    depth = begun.shapes[0].depth
    ladder = Ladder(
        study=study,
        shapes=tuple(shape_of(width, depth) for width in _widths(begun, study)),
        target_shape=begun.target_shape,
        lengths_tokens=_lengths(begun, study),
    )
    has_grown = (ladder.widths, ladder.lengths_tokens) != (begun.widths, begun.lengths_tokens)
    if not has_room_to_search(ladder):
        raise InputError(
            f"At equal cost, the runs of width {ladder.widths[-1]} would be too short to search. "
            "Choose a narrower rung."
        )
    if has_grown and ladder.expected_flops > ladder.budget_flops:
        raise InputError(
            f"The budget, {format_count(ladder.budget_flops)} FLOPs, counts what is spent already, "
            f"and the extended ladder needs {ladder.needed_budget}."
        )
    is_extended = has_grown or ladder.budget_flops > begun.budget_flops
    return lattice.replace(ladder=ladder, extension=lattice.extension + is_extended)


def _require_same_runs(lattice: Lattice, study: Study, shape_of: ShapeOf, data_digest: str) -> None:
    begun = lattice.ladder.study
    sizes = {"widths": begun.ladder.widths, "longest_tokens": begun.ladder.longest_tokens}
    # The data may move, as long as its content stays.
    free = {"data": begun.data, "budget": begun.budget, "executor": begun.executor}
    changes = begun.differences(study.replace(ladder=study.ladder.replace(**sizes), **free))
    target = lattice.ladder.target_shape
    if not changes and shape_of(target.width, target.depth) != target:
        changes.append("the model changed")
    if lattice.data_digest != data_digest:
        changes.append("the data or the tokenizer changed")
    if changes:
        raise InputError(
            f"The folder holds another study: {'; '.join(changes)}. Its runs would not be "
            "comparable. Undo the change to resume it, or use another output folder. A study may "
            "be given more budget, more ladder.widths and a longer ladder.longest_tokens."
        )


def _widths(begun: Ladder, study: Study) -> list[int]:
    widths = sorted(set(study.ladder.widths or begun.widths))
    if not set(begun.widths) <= set(widths) or widths[0] != begun.widths[0]:
        raise InputError(
            f"ladder.widths is {widths}, and the folder's study has {list(begun.widths)}. Keep "
            f"those, and add only widths above {begun.widths[0]}, the base of the parametrization."
        )
    return widths


def _lengths(begun: Ladder, study: Study) -> tuple[int, ...]:
    lengths, wanted = begun.lengths_tokens, study.ladder.longest_tokens
    if wanted in (None, lengths[-1], begun.study.ladder.longest_tokens):
        return lengths
    doublings = math.floor(math.log2(wanted / lengths[-1]))
    if doublings < 1:
        raise InputError(
            f"ladder.longest_tokens is {wanted:,}, and the folder's longest runs have "
            f"{lengths[-1]:,}. Lengths double: ask for at least {2 * lengths[-1]:,}."
        )
    return (*lengths, *(lengths[-1] << doubling for doubling in range(1, doublings + 1)))
