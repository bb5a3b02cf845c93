import pytest
import torch
from pytest import approx

from rungwise.core.named_schedules import ScheduleChoice
from rungwise.core.recipe import Recipe
from rungwise.nn.scheduler import scheduler_for


def scheduled(steps=100, **choice):
    schedule = ScheduleChoice(warmup_steps=5, **choice).build(steps)
    recipe = Recipe(lr=8e-4, batch_tokens=1, steps=steps, schedule=schedule)
    groups = [{"params": [torch.nn.Parameter(torch.zeros(1))], "lr": lr} for lr in (8e-4, 1e-4)]
    optimizer = torch.optim.SGD(groups)
    return recipe, optimizer, scheduler_for(optimizer, recipe)


def rates(optimizer, scheduler, steps):
    for _ in range(steps):
        yield [group["lr"] for group in optimizer.param_groups]
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    "choice", [{"floor": 0.1}, {"name": "wsd", "floor": 0.1}, {"name": "multistep"}]
)
def test_groups_keep_their_ratio_down_to_the_floor(choice):
    recipe, optimizer, scheduler = scheduled(**choice)
    high, low = zip(*rates(optimizer, scheduler, 101), strict=True)
    assert high[:6] == approx([1.6e-4 * step for step in range(6)])
    assert high == approx([8e-4 * recipe.lr_factor_at(step) for step in range(101)])
    assert high == approx([8 * lr for lr in low])
    assert high[-1] == approx(8e-5)


def test_a_branch_resumes_the_step_of_its_trunk_and_keeps_its_own_schedule():
    _, trunk_optimizer, trunk = scheduled(1000, name="wsd")
    list(rates(trunk_optimizer, trunk, 80))
    _, optimizer, branch = scheduled(100, name="wsd")
    optimizer.load_state_dict(trunk_optimizer.state_dict())
    branch.load_state_dict(trunk.state_dict())
    straight = list(rates(*scheduled(100, name="wsd")[1:], 100))
    assert list(rates(optimizer, branch, 20)) == straight[80:]
