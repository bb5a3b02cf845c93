"""The rungs in width and tokens that a budget buys, and the trials on them."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import Literal

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.parametrization import Parametrization
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.schedules import Schedule
from rungwise.core.shape import OwnShape, Shape
from rungwise.core.trial import default_init_std
from rungwise.sweep.study import Study

# The narrowest rung starts from a guess and measures the seed noise; the others start from it.
EXPECTED_TRUNKS_FIRST_RUNG, EXPECTED_TRUNKS = 18, 10
MIN_STEPS = 16  # of the shortest run at the largest batch
_MIN_SEQUENCES = 8 * MIN_STEPS  # of the shortest run: leaves room to search the batch
_MIN_WIDTH = 32

AnyShape = Shape | OwnShape
ShapeOf = Callable[[int, int], AnyShape]  # from width and depth


class Ladder(Record):
    study: Study
    shapes: tuple[AnyShape, ...]  # of the rungs, narrowest first
    target_shape: AnyShape
    lengths_tokens: tuple[int, ...]  # of the narrowest rung, each twice the last

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(shape.width for shape in self.shapes)

    @property
    def target_flops(self) -> int:
        return self.study.target.tokens * self.target_shape.flops_per_token(
            self.study.model.seq_len
        )

    @property
    def parametrization(self) -> Parametrization:
        """The narrowest rung is the base. A checkpoint's one size needs no transfer."""
        base = self.shapes[0]
        if self.study.start or self.study.training.parametrization == "standard":
            return Parametrization()
        if base.depth == self.target_shape.depth:
            return Parametrization(kind="mup", base_width=base.width)
        return Parametrization(kind="completep", base_width=base.width, base_depth=base.depth)

    @property
    def budget_flops(self) -> float:
        budget = self.study.budget
        return budget.flops or (budget.target_runs or 0) * self.target_flops

    @property
    def expected_flops(self) -> float:
        return sum(self.expected_trunks(width) * self.trunk_flops(width) for width in self.widths)

    @property
    def needed_budget(self) -> str:
        flops = self.expected_flops * 1.005  # so that the rounded figure is enough
        if self.study.budget.flops:  # as a variant's is, whose own target is not the yardstick
            return f"{flops:.3g} FLOPs"
        return f"{flops:.3g} FLOPs, or target_runs = {flops / self.target_flops:.3g}"

    @property
    def prior(self) -> Literal["mup", "none"]:
        """Published levels are for other data and larger models, so a ladder stands alone."""
        return "none" if self.parametrization.kind == "standard" else "mup"

    def shape(self, width: int) -> AnyShape:
        return self.shapes[self.widths.index(width)]

    def lengths_of(self, width: int) -> tuple[int, ...]:
        if self.study.ladder.layout == "grid" or width == self.widths[0]:
            return self.lengths_tokens
        seq_len = self.study.model.seq_len
        cost = self.shape(width).flops_per_token(seq_len) / self.shapes[0].flops_per_token(seq_len)
        shortest = self.lengths_tokens[0] / cost
        batch = _largest_batch(shortest, seq_len)
        shortest = round(shortest / batch) * batch
        return tuple(shortest << doubling for doubling in range(len(self.lengths_tokens)))

    def reference_tokens(self, width: int) -> int:
        """The length that sets warm-up and weight decay: the longest, before any were added."""
        return self.lengths_of(width)[self.study.ladder.lengths - 1]

    def max_batch_tokens(self, width: int) -> int:
        return _largest_batch(self.lengths_of(width)[0], self.study.model.seq_len)

    def expected_trunks(self, width: int) -> int:
        return EXPECTED_TRUNKS_FIRST_RUNG if width == self.widths[0] else EXPECTED_TRUNKS

    def trunk_flops(self, width: int) -> float:
        """The longest run, and the decays of the shorter ones."""
        *shorter, longest = self.lengths_of(width)
        own_share = self.study.training.decay_share if self.study.shares_trunks else 1
        tokens = longest + own_share * sum(shorter)
        return tokens * self.shape(width).flops_per_token(self.study.model.seq_len)

    def recipe(
        self, *, lr: float, batch_tokens: int, weight_decay: float, tokens: int, warmup_of: int
    ) -> Recipe:
        """The warm-up is a share of `warmup_of` tokens, so that shorter runs can share it."""
        training, rule, target = self.study.training, self.parametrization, self.target_shape
        steps = tokens // batch_tokens
        decay_steps = max(1, round(training.decay_share * steps))
        init_std = default_init_std(rule.base_width or target.width)
        return Recipe(
            parametrization=rule,
            lr=lr,
            batch_tokens=batch_tokens,
            steps=steps,
            weight_decay=weight_decay,
            init_std=target.init_std if isinstance(target, OwnShape) else init_std,
            schedule=Schedule(
                warmup_steps=int(training.warmup_share * warmup_of / batch_tokens),
                decay_steps=decay_steps,
            ),
            **training.model_dump(include=Recipe.model_fields.keys() - {"parametrization"}),
        )


def lay_out(study: Study, shape_of: ShapeOf) -> Ladder:
    """The largest ladder whose search is expected to fit in the budget."""
    _require_room_for_warmup(study)
    cheapest = None
    for ladder in _shrinking_ladders(study, cache(shape_of)):
        if ladder.expected_flops <= ladder.budget_flops:
            return ladder
        cheapest = ladder
    if cheapest is None:
        needed = _MIN_SEQUENCES * study.model.seq_len * 2 ** (study.ladder.lengths - 1)
        raise InputError(
            f"The runs are too short for a ladder: its widest rung needs {needed:,} tokens, and by "
            "default the target twice that. Raise the tokens, or lower seq_len or ladder.lengths."
        )
    raise InputError(
        f"The budget, {format_count(cheapest.budget_flops)} FLOPs, is too small. The cheapest "
        f"ladder (widths {list(cheapest.widths)}, up to {cheapest.lengths_tokens[-1]:,} tokens) "
        f"needs {cheapest.needed_budget}."
    )


def _require_room_for_warmup(study: Study) -> None:
    training = study.training
    warmup_of_shortest = training.warmup_share * 2 ** (study.ladder.lengths - 1)
    if warmup_of_shortest + training.decay_share > 0.9:
        raise InputError(
            f"The warm-up would take {warmup_of_shortest:.0%} of the shortest run and the decay "
            f"{training.decay_share:.0%}, which leaves no stable phase to share. Lower "
            "training.warmup_share, training.decay_share or ladder.lengths."
        )


def _shrinking_ladders(study: Study, shape_of: ShapeOf) -> Iterator[Ladder]:
    """From half the target's width and tokens downwards, at its tokens per parameter."""
    chosen, seq_len = study.ladder, study.model.seq_len
    first_share = 1 if chosen.layout == "isoflop" else 0.5  # there, wider rungs get fewer tokens
    for shrink in (2 ** (-notch / 16) for notch in count()):
        longest = chosen.longest_tokens or study.target.tokens * first_share * shrink**2
        shortest = int(longest) >> (chosen.lengths - 1)
        if shortest < _MIN_SEQUENCES * seq_len or shrink < 1e-4:
            return
        # Every batch of the search then divides every length.
        shortest -= shortest % _largest_batch(shortest, seq_len)
        widths = [study.target.width] if study.start else chosen.widths or _widths(study, shrink)
        depth = chosen.depth or study.model.depth
        ladder = Ladder(
            study=study,
            shapes=tuple(shape_of(width, depth) for width in sorted(set(widths))),
            target_shape=shape_of(study.target.width, study.model.depth),
            lengths_tokens=tuple(shortest << doubling for doubling in range(chosen.lengths)),
        )
        if has_room_to_search(ladder):
            yield ladder


def has_room_to_search(ladder: Ladder) -> bool:
    return ladder.lengths_of(ladder.widths[-1])[0] >= _MIN_SEQUENCES * ladder.study.model.seq_len


def _widths(study: Study, shrink: float) -> list[int]:
    """In whole groups of heads: three that span a factor of two; for IsoFLOP, five and four."""
    step = study.model.width_step
    fewest = math.ceil(_MIN_WIDTH / step)
    if (fewest + 2) * step >= study.target.width:
        raise InputError(
            f"Widths move in steps of {step} (head_size x heads_per_kv_head), which leaves no "
            f"three rungs below the target's {study.target.width}. Widen the target, lower "
            "head_size, or set ladder.widths."
        )
    top = max(fewest + 2, int(study.target.width / 2 * shrink / step))
    gaps = 4 if study.ladder.layout == "isoflop" else 2
    bottom = max(fewest, top // gaps)
    return [step * round(bottom * (top / bottom) ** (gap / gaps)) for gap in range(gaps + 1)]


def _largest_batch(tokens: float, seq_len: int) -> int:
    return seq_len << max(0, int(math.log2(tokens / seq_len / MIN_STEPS)))
