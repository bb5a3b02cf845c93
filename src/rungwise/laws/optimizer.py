"""Published laws of rate, batch and weight decay, for AdamW. Every batch here is in tokens.

A rate holds at its own law's batch. Bjorck's falls with tokens at a fixed batch, and Step Law's
rises because its batch grows too, so the two must never be crossed.
"""

import math
from typing import NamedTuple

from rungwise.core.errors import InputError

STEP_LAW_FINAL_LR = 1e-5
STEP_LAW_HIGHEST_BEST_LR = 7.8e-3  # no cell of the released grid did best above it
BJORCK_HORIZON_EXPONENT = -0.32
POWER_LINES_BATCH_EXPONENT = 0.383


def step_law_lr(params_non_embedding: float, tokens: float) -> float:
    return 1.79 * math.pow(params_non_embedding, -0.713) * math.pow(tokens, 0.307)


def step_law_batch(tokens: float) -> float:
    return 0.58 * math.pow(tokens, 0.571)


def deepseek_lr(flops: float) -> float:
    return 0.3118 * math.pow(flops, -0.125)


def deepseek_batch(flops: float) -> float:
    return 0.2920 * math.pow(flops, 0.3271)


def porian_lr(params_with_head: float) -> float:
    return 3.7 * math.pow(params_with_head, -0.36)


def porian_batch(params_with_head: float) -> float:
    return 2048 * 0.00037 * math.pow(params_with_head, 0.703)


def porian_beta2(batch_tokens: float) -> float:
    return 0.99 if batch_tokens <= 192 * 2048 else 0.95


def bjorck_lr(params: float, tokens: float) -> float:
    return 1.55e-3 * math.pow(params / 1e9, -0.23) * math.pow(tokens / 1e9, BJORCK_HORIZON_EXPONENT)


def kaplan_lr(params_non_embedding: float) -> float:
    lr = 0.003239 - 0.0001395 * math.log(params_non_embedding)
    if lr <= 0:
        raise InputError(
            f"Kaplan's rate is negative above 12.1B parameters, and the model has "
            f"{params_non_embedding:.3g}. Use another law."
        )
    return lr


def kaplan_critical_batch(loss: float) -> float:
    return 2e8 / math.pow(loss, 1 / 0.21)


def minicpm_batch(c4_loss: float) -> float:
    return 1.21e9 / math.pow(c4_loss, 6.24)


def ludziejewski_lr(active_non_embedding: float, experts: float) -> float:
    return math.exp(8.39 - 0.81 * math.log(active_non_embedding) - 0.25 * math.log(experts))


def zhang_batch(tokens: float) -> float:
    """Where steps exceed linear scaling by 20%: about a fifth of the critical batch."""
    return 512 * 22.91 * math.pow(tokens / 1e6, 0.47)


def power_lines_timescale(tokens_per_param: float) -> float:
    return 1.084 * math.pow(tokens_per_param, -0.527)


def power_lines_batch(tokens: float) -> float:
    return 2048 * 0.0306 * math.pow(tokens, POWER_LINES_BATCH_EXPONENT)


def power_lines_critical_batch(least_tokens: float) -> float:
    """`least_tokens` is what a small batch needs to reach the loss."""
    return 2048 * 0.0471 * math.pow(least_tokens, 0.462)


def tokens_to_reach(*, batch: float, critical_batch: float, least_tokens: float) -> float:
    """McCandlish's cost of a batch: at the critical one, the data already doubles.

    >>> tokens_to_reach(batch=2e6, critical_batch=2e6, least_tokens=20e9)
    40000000000.0
    """
    return least_tokens * (1 + batch / critical_batch)


class GradientNoise(NamedTuple):
    signal: float  # the true gradient's squared norm
    noise: float  # the trace of its covariance; noise / signal is the simple critical batch


def gradient_noise(
    *, small_batch: float, small_square: float, large_batch: float, large_square: float
) -> GradientNoise:
    """From squared norms of unclipped mean gradients, each averaged over many steps."""
    return GradientNoise(
        (large_batch * large_square - small_batch * small_square) / (large_batch - small_batch),
        (small_square - large_square) / (1 / small_batch - 1 / large_batch),
    )


def lr_at_batch(lr: float, batch_ratio: float, *, linear: bool = False) -> float:
    """Adam's square-root rule, or SGD's linear one. A larger batch takes a larger rate."""
    return lr * (batch_ratio if linear else math.sqrt(batch_ratio))


def beta_at_batch(beta: float, batch_ratio: float) -> float:
    """Malladi's rule, which keeps the average's memory in tokens."""
    if batch_ratio * (1 - beta) >= 1:
        raise InputError(
            f"A beta of {beta:g} cannot follow a batch {batch_ratio:.3g} times as large: its "
            "memory would be under one step. Tune the proxy at a larger batch, or bound the betas."
        )
    return 1 - batch_ratio * (1 - beta)


def epsilon_at_batch(epsilon: float, batch_ratio: float) -> float:
    return epsilon / math.sqrt(batch_ratio)
