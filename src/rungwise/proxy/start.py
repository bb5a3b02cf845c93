"""Starting from trained weights, with some of them frozen."""

from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import nn

from rungwise.core.errors import InputError
from rungwise.core.trial import Start
from rungwise.proxy.checkpoint import Checkpoint
from rungwise.proxy.model import Decoder


def load_decoder(model: Decoder, start: Start) -> None:
    """The checkpoint's multipliers are folded in, for a model under standard parametrization."""
    stored = Checkpoint.load(Path(start.checkpoint))
    if stored.trial.shape != model.shape:
        changes = "; ".join(stored.trial.shape.differences(model.shape))
        raise InputError(f"{start.checkpoint} holds another model than the study's: {changes}.")
    scaling = stored.trial.recipe.scaling(model.shape)
    folds = {
        "final_gain": scaling.logit_multiplier,
        "attention_out": scaling.branch_multiplier,
        "mlp_out": scaling.branch_multiplier,
    }
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(stored.weights[name] * folds.get(name.rpartition(".")[2], 1))


def freeze(model: nn.Module, start: Start) -> None:
    """A pattern names parameters, or the modules that hold them."""
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in start.freeze:
        matches = [n for n in named if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not matches:
            raise InputError(
                f"start.freeze: {pattern!r} matches no parameter. Names look like "
                f"{', '.join(list(named)[:4])}."
            )
        for name in matches:
            named[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in named.values()):
        raise InputError("start.freeze leaves nothing to train. Remove a pattern.")
