"""When to give a run up, judged from its training losses alone."""

import numpy as np

from rungwise.core.runs import Floats

WINDOW_STEPS = 16
_PATIENCE_WINDOWS = 3
_PATIENCE_SHARE = 0.05  # of the steps so far: long runs recover from long spikes


def has_diverged(losses: Floats) -> bool:
    """True after a non-finite loss, or once half of all progress has stayed lost for a while.

    The verdict ignores the planned length, so a branch stops where the run from scratch would.
    """
    if not np.isfinite(losses).all():
        return True
    whole = len(losses) // WINDOW_STEPS * WINDOW_STEPS
    means = losses[:whole].reshape(-1, WINDOW_STEPS).mean(axis=1)
    patience = max(_PATIENCE_WINDOWS, round(_PATIENCE_SHARE * len(means)))
    if len(means) < patience:
        return False
    best = min(losses[0], means.min())
    return bool(means[-patience:].min() > max(1.25 * best, (best + losses[0]) / 2))
