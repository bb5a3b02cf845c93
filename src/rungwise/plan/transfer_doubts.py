"""How far to trust a transfer: its intervals and its caveats."""

import math

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate, Estimates
from rungwise.core.recipe import Recipe
from rungwise.core.shape import Scale
from rungwise.laws.sizes import RunSize
from rungwise.plan import batch
from rungwise.plan.described import DescribedRun
from rungwise.plan.published import PublishedLaws
from rungwise.plan.transfer_rules import (
    best_batch,
)

# In the rate's exponent on each ratio. The one for tokens is the gap between -0.32 and -0.5.
_DOUBTS = {"width": 0.25, "depth": 0.25, "batch": 0.25, "tokens": 0.18}
_TUNING_DOUBT = math.log(1.5)


def transfer_estimates(settings: Recipe, ratios: dict[str, float], tuned: Recipe) -> Estimates:
    doubts = {name: doubt * math.log(ratios[name]) for name, doubt in _DOUBTS.items()}
    rate = math.hypot(_TUNING_DOUBT, *doubts.values())
    best = batch.around(
        best_batch(tuned, settings.tokens), math.hypot(_TUNING_DOUBT, doubts["tokens"])
    )
    size = settings.batch_tokens
    return Estimates(
        lr=batch.around(settings.lr, rate),
        batch_tokens=Estimate(value=size, low=min(best.low, size), high=max(best.high, size)),
        weight_decay=batch.around(settings.weight_decay, math.hypot(rate, _TUNING_DOUBT)),
    )


def _second_opinion(target: DescribedRun, settings: Recipe, scale: Scale) -> list[str]:
    """A small proxy carried far can end where no published run has been."""
    run, laws = RunSize(target.model.counts, scale.tokens, scale.seq_len), PublishedLaws()
    width = target.model.dimensions.width
    hidden_lr = settings.lr * (settings.parametrization.base_width or width) / width
    pairs = {
        "batch": (settings.batch_tokens, laws.batch(run)),
        "rate of the hidden matrices": (hidden_lr, laws.lr(run, settings.batch_tokens)),
    }
    return [
        f"The {name}, {value:.3g}, is outside what the published laws allow for this target "
        f"({usual.low:.3g} to {usual.high:.3g}). Compare with `rungwise plan` before you trust it."
        for name, (value, usual) in pairs.items()
        if not usual.low <= value <= usual.high
    ]


def transfer_caveats(
    proxy: DescribedRun,
    target: DescribedRun,
    settings: Recipe,
    scale: Scale,
    ratios: dict[str, float],
) -> list[str]:
    found = batch.oversized_batch_caveats(settings.batch_tokens, scale.tokens)
    found += _second_opinion(target, settings, scale)
    changed = [f"{name} x {ratios[name]:.4g}" for name in _DOUBTS if abs(ratios[name] - 1) > 0.01]
    if len(changed) > 1 or ratios["params"] > 4:
        middle = math.sqrt(proxy.model.counts.params * target.model.counts.params)
        found.append(
            f"Each rule was tested alone, and here they meet: {', '.join(changed)}. Check "
            f"them with a run of about {format_count(middle)} parameters."
        )
    if proxy.seq_len != scale.seq_len:
        found.append(
            f"No rule covers the change from sequences of {proxy.seq_len} to {scale.seq_len}."
        )
    if proxy.assumed:
        found.append(
            f"The proxy's file leaves out {', '.join(proxy.assumed)}, so defaults stand in for "
            "them. Add the values that it trained with."
        )
    if proxy.settings and not proxy.settings.init_std and settings.init_std:
        found.append(
            f"The proxy's init_std is not given and is taken as {settings.init_std:.3g}. muP "
            "scales it, so add the value that the proxy trained with."
        )
    if proxy.settings and proxy.settings.batch_ramp:
        found.append("The proxy's batch ramp does not transfer: the plan has one batch size.")
    used = f" (the proxy has {proxy.dropout:g}, the target {target.dropout:g})"
    return [
        *found,
        f"Dropout{used * bool(proxy.dropout or target.dropout)}, label smoothing and other "
        "regularizers do not transfer, and the plan sets none. Clip norm and z-loss are copied.",
        "The intervals assume a proxy tuned to within 1.5x, and widen with each ratio by a "
        "judged margin. One proxy cannot predict the loss: fit several sizes for that.",
    ]
