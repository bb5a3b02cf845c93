"""A recipe's schedule as a torch scheduler."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from rungwise.core.recipe import Recipe


def scheduler_for(optimizer: Optimizer, recipe: Recipe) -> LambdaLR:
    """Call `step()` after each optimizer step. Each group's rate is taken as its peak.

    One factor multiplies every group, so their ratios hold at every step, floor included. The
    saved state holds the step and not the schedule: a decay branch can resume a trunk's state.
    """
    # LambdaLR saves the attributes of a callable object, and nothing of a plain function.
    return LambdaLR(optimizer, lambda step: recipe.lr_factor_at(step))
