"""What is known to break transfer, named where it is seen."""

import functools
import math
import re
import warnings
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rungwise.core.parametrization import Rule
from rungwise.nn.anatomy import Anatomy, Part, any_layer
from rungwise.nn.sites import head_sizes

# A word in an optimizer's class name, and the optimizers whose rates suit it.
_FAMILIES = {"muon": {"muon"}, "adam": {"adamw", "lion"}, "lion": {"adamw", "lion"}, "sgd": {"sgd"}}
_told: "weakref.WeakKeyDictionary[torch.optim.Optimizer, set[str]]" = weakref.WeakKeyDictionary()
_watched: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


class TransferWarning(UserWarning):
    """The optimizer does something under which the best settings move with size."""


def model_notes(model: Anatomy, parts: dict[str, Part], rule: Rule) -> tuple[str, ...]:
    if not rule.scales_width:
        return ()
    notes = []
    gains = [name for name, w in model.weights.items() if model.is_gain(name) and w.requires_grad]
    if gains:
        notes.append(
            f"Learned norm gains, such as {any_layer(gains[0])}, moved the best rate with width "
            "in arXiv:2404.05728. Confirm the rate at a middle size."
        )
    if not rule.branch_multiplier and any(part.growth.depth != 1 for part in parts.values()):
        notes.append('The depth differs from the base\'s, which takes rule="completep".')
    attends = any(re.search("attn|attention|qkv|q_proj", name, re.I) for name in model.weights)
    if attends and not head_sizes(model):
        notes.append(
            "The attention states no head_dim or n_head, so its scale is left alone. That is "
            "right only if the head size is the base's."
        )
    return tuple(notes)


def optimizer_notes(optimizer: torch.optim.Optimizer) -> list[str]:
    """What is wrong with an optimizer that was built on `param_groups`, as it is now."""
    groups = [group for group in optimizer.param_groups if "made_for" in group]
    if all(group["lr_factor"] == 1 for group in groups):
        return []
    notes = []
    kind, made_for = type(optimizer).__name__, groups[0]["made_for"]
    # Muon's own groups may be split between a Muon and an AdamW.
    wanted = {"adamw" if g.get("use_muon") is False else g["made_for"] for g in groups}
    family = next((family for word, family in _FAMILIES.items() if word in kind.lower()), None)
    if family and not wanted <= family and not (made_for == "muon" and "muon" in family):
        notes.append(
            f"{kind} was given the rates for {made_for}. Name it in param_groups(optimizer=...)."
        )
    if "lion" in kind.lower():
        notes.append("Under Lion the best rate moved with width in arXiv:2404.05728.")
    if any(g["weight_decay"] and g.get("decoupled_weight_decay") is False for g in groups):
        notes.append(f"{kind} couples weight decay to the gradient, which breaks muP. Use AdamW.")
    rates = [float(group["lr"]) / group["lr_factor"] for group in groups]
    alike = {float(group["lr"]) for group in groups}
    drifted = not math.isclose(min(rates), max(rates), rel_tol=0.01)
    scheduled = "initial_lr" in groups[0]
    starts = [group.get("initial_lr", 0) / group["lr_factor"] for group in groups]
    if drifted and (len(alike) == 1 or (scheduled and math.isclose(min(starts), max(starts)))):
        notes.append(
            "The groups' rates have lost their ratios, as under one max_lr or eta_min for all. "
            "Multiply them by one factor, with LambdaLR or rungwise.nn.scheduler.scheduler_for."
        )
    return notes


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    notes = optimizer_notes(optimizer)
    if optimizer not in _told and _ignores_groups(optimizer):
        notes.append("The optimizer has one rate for a parametrized model. Pass it param_groups().")
    told = _told.setdefault(optimizer, set())
    for note in notes:
        if note not in told:
            told.add(note)
            warnings.warn(note, TransferWarning, stacklevel=3)


def _ignores_groups(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    if any("made_for" in group for group in groups) or not all("lr" in group for group in groups):
        return False
    held = {id(weight) for group in groups for weight in group["params"]}
    return len({str(group["lr"]) for group in groups}) == 1 and any(
        held >= {id(weight) for weight in model.parameters()} for model in _watched
    )


def watch_optimizers_of(model: torch.nn.Module) -> None:
    _watched.add(model)
    _install_hook()


@functools.cache
def _install_hook() -> None:
    """The optimizer is built by the user, so a global hook is the only place to see it."""
    register_optimizer_step_pre_hook(_before_step)
