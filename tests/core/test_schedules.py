import itertools
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from pytest import approx

from rungwise.core.errors import InputError
from rungwise.core.named_schedules import ScheduleChoice, ScheduleName, with_batch_ramp
from rungwise.core.recipe import RampStage, Recipe
from rungwise.core.schedules import Piece, Schedule


def recipe(steps=100, batch_tokens=64, **choice):
    schedule = ScheduleChoice(**choice).build(steps)
    return Recipe(lr=1, batch_tokens=batch_tokens, steps=steps, schedule=schedule)


def factors(run, *steps):
    return [run.lr_factor_at(step) for step in steps or range(run.steps)]


@pytest.mark.parametrize(
    ("choice", "steps", "expected"),
    [
        ({"name": "constant", "warmup_steps": 5}, (0, 1, 2, 5, 99), (0, 0.2, 0.4, 1, 1)),
        ({"name": "linear", "warmup_steps": 20}, (20, 60, 100), (1, 0.5, 0)),
        ({"name": "cosine", "floor": 0.1}, (0, 50, 80, 100), (1, 0.55, 0.18594, 0.1)),
        ({"name": "wsd", "floor": 0.1}, (80, 81, 99), (1, 0.955, 0.145)),
        ({"name": "wsd", "decay_curve": "1-sqrt"}, (80, 85, 100), (1, 0.5, 0)),
        ({"name": "wsd", "decay_curve": "cosine"}, (80, 85, 90), (1, 0.85355, 0.5)),
        ({"name": "wsd", "decay_curve": "exponential", "floor": 0.25}, (90, 100), (0.5, 0.25)),
        ({"name": "multistep"}, (79, 80, 89, 90, 99), (1, 0.316, 0.316, 0.1, 0.1)),
        ({"warmup": "offset-cosine", "warmup_steps": 10}, (0, 5, 10), (0.1, 0.55, 1)),
    ],
)
def test_known_values(choice, steps, expected):
    assert factors(recipe(**choice), *steps) == approx(expected, abs=1e-5)


def test_deepseek_v3_in_billions_of_tokens():
    run = recipe(14_800, name="deepseek-v3", warmup_steps=25)
    rates = [2.2e-4 * factor for factor in factors(run, 10_000, 12_150, 14_300, 14_632, 14_633)]
    assert rates == approx([2.2e-4, 1.21e-4, 2.2e-5, 2.2e-5, 7.3e-6])


def test_empty_phases_work_and_overlong_ones_are_refused():
    assert factors(recipe(4, name="wsd", decay_share=0)) == [1, 1, 1, 1]
    assert factors(recipe(4, name="wsd", decay_share=1)) == [1, 0.75, 0.5, 0.25]
    assert factors(recipe(4, name="cosine", warmup_steps=4)) == [0, 0.25, 0.5, 0.75]
    with pytest.raises(InputError, match="do not fit"):
        recipe(name="wsd", warmup_steps=90)
    pieces = Schedule(kind="piecewise", pieces=(Piece(steps=5, start=1, end=0),))
    with pytest.raises(ValidationError, match="cover 5 steps"):
        Recipe(lr=1, batch_tokens=1, steps=6, schedule=pieces)
    with pytest.raises(ValidationError, match="never reaches 0"):
        Schedule(decay_curve="exponential")


@pytest.mark.parametrize("choice", [{"decay_share": 0.1}, {"name": "multistep", "floor": 0.2}])
def test_an_option_that_the_schedule_would_ignore_is_refused(choice):
    with pytest.raises(InputError):
        recipe(**choice)


def test_a_ramp_does_not_leave_the_decay_half_finished():
    run = recipe(name="wsd").replace(batch_ramp=(RampStage(steps=20, batch_tokens=32),))
    assert [run.batch_tokens_at(step) for step in (0, 19, 20, 99)] == [32, 32, 64, 64]
    assert run.tokens == 20 * 32 + 80 * 64
    assert factors(run, 80, 99, 100) == approx([1, 0.05, 0])


@given(
    name=st.sampled_from(get_args(ScheduleName)),
    steps=st.integers(200, 600),
    units=st.integers(2, 40),
    share=st.floats(0.01, 0.5),
)
def test_a_ramp_keeps_the_tokens_and_where_each_phase_ends(name, steps, units, share):
    flat = recipe(steps, 8 * units, name=name, warmup_steps=15)
    ramped = with_batch_ramp(flat, share=share, unit_tokens=8)
    batches = [ramped.batch_tokens_at(step) for step in range(ramped.steps)]
    assert sum(batches) == ramped.tokens == flat.tokens
    assert batches == sorted(batches)
    assert batches[0] < batches[-1] == flat.batch_tokens
    assert not any(batch % 8 for batch in batches)
    assert ramped.lr_factor_at(ramped.steps) == flat.lr_factor_at(steps)
    assert ramped.schedule.decay_steps == flat.schedule.decay_steps
    warmup = ramped.schedule.warmup_steps
    assert 0 <= ramped.tokens_before(warmup) - flat.tokens_before(15) < flat.batch_tokens
    assert all(a >= b for a, b in itertools.pairwise(factors(ramped)[warmup:]))
