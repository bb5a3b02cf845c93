"""Published rules of width, depth and stability, beside the muP in `core.parametrization`."""

import math
from typing import Literal, NamedTuple


def spectral_init_std(*, fan_in: int, fan_out: int) -> float:
    return min(1.0, math.sqrt(fan_out / fan_in)) / math.sqrt(fan_in)


class MiniCpm(NamedTuple):
    branch_multiplier: float
    init_std: float
    hidden_lr: float


def minicpm_settings(*, width: int, depth: int) -> MiniCpm:
    wider = width / 256
    return MiniCpm(1.4 / math.sqrt(depth), 0.1 / math.sqrt(wider), 0.01 / wider)


def everett_hidden(width: int) -> tuple[float, float]:
    """The factor on the hidden rate from width 1024, and epsilon: standard, fully aligned Adam."""
    return 1024 / width, 1e-12 * math.sqrt(1024 / width)


def muon_update_factor(
    rule: Literal["original", "spectral", "moonlight"], *, fan_in: int, fan_out: int
) -> float:
    if rule == "moonlight":
        return 0.2 * math.sqrt(max(fan_in, fan_out))
    return math.sqrt(max(1.0, fan_out / fan_in) if rule == "original" else fan_out / fan_in)


def newton_schulz(singular_value: float, steps: int = 5) -> float:
    """What Muon's iteration makes of one singular value: near 1, and not at 1."""
    for _ in range(steps):
        square = singular_value**2
        singular_value *= 3.4445 - 4.7750 * square + 2.0315 * square**2
    return singular_value


def muon_clip_factor(largest_logit: float) -> float:
    """Kimi K2's factor on each of a head's query and key matrices."""
    return math.sqrt(min(1.0, 100 / largest_logit))


def z_loss(log_normalizer: float) -> float:
    """PaLM's penalty for one token, from the logsumexp of its logits."""
    return 1e-4 * log_normalizer**2
