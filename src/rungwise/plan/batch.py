"""What a batch size costs in steps and in tokens."""

import math
from dataclasses import dataclass

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.laws.optimizer import power_lines_critical_batch, tokens_to_reach
from rungwise.plan.size import crossing

LEAST_STEPS = 10


@dataclass(frozen=True)
class BatchOption:
    batch_tokens: int
    steps: int
    tokens: int


@dataclass(frozen=True)
class BatchTradeoff:
    """Runs that reach the plan's loss: McCandlish's hyperbola, at Power Lines' critical batch."""

    critical_batch_tokens: float
    options: tuple[BatchOption, ...]


def batch_tradeoff(batch_tokens: int, tokens: float) -> BatchTradeoff:
    def needed(batch: float, least: float) -> float:
        critical = power_lines_critical_batch(least)
        return tokens_to_reach(batch=batch, critical_batch=critical, least_tokens=least)

    least = crossing(lambda least: math.log(needed(batch_tokens, least) / tokens), 1, tokens)
    batches = [math.ceil(batch_tokens * 2.0**power) for power in range(-2, 6)]
    options = (
        BatchOption(b, round(needed(b, least) / b), round(needed(b, least))) for b in batches
    )
    return BatchTradeoff(power_lines_critical_batch(least), tuple(options))


def useful_batch(batch_tokens: float, tokens: float) -> float:
    """The batch that the rate and the decay follow: past the critical one, they stop growing."""
    return min(batch_tokens, power_lines_critical_batch(tokens))


def oversized_batch_caveats(batch_tokens: int, tokens: float) -> list[str]:
    critical = batch_tradeoff(batch_tokens, tokens).critical_batch_tokens
    if batch_tokens <= critical:
        return []
    return [
        f"The batch, {format_count(batch_tokens)} tokens, is above the critical one "
        f"({format_count(critical)}): over half of the tokens are wasted, and the rules for the "
        "rate and the decay no longer hold. Use a smaller batch or fewer GPUs."
    ]


def count_steps(tokens: float, batch_tokens: int) -> int:
    steps = round(tokens / batch_tokens)
    if steps < LEAST_STEPS:
        raise InputError(
            f"{format_count(tokens)} tokens at {format_count(batch_tokens)} per batch make {steps} "
            "steps. Give more tokens, a shorter sequence, a smaller batch or fewer GPUs."
        )
    return steps


def whole_sequences(batch_tokens: int, seq_len: int, data_parallel: int = 1) -> int:
    if batch_tokens % seq_len:
        unit = seq_len * data_parallel
        nearest = max(1, round(batch_tokens / unit)) * unit
        raise InputError(
            f"A batch of {batch_tokens:,} tokens is not a whole number of sequences of "
            f"{seq_len:,}. Batches are in tokens; the nearest that divides is {nearest}."
        )
    return batch_tokens // seq_len


def chosen_sequences(batch_tokens: int, seq_len: int, data_parallel: int) -> int:
    """The user's batch. One typed in round figures, as 4M, moves by up to 5% to divide evenly."""
    if batch_tokens % seq_len:
        for unit, most in ((8 * data_parallel, 0.01), (data_parallel, 0.05)):
            sequences = unit * round(batch_tokens / seq_len / unit)
            if abs(sequences * seq_len / batch_tokens - 1) <= most:
                return sequences
    return whole_sequences(batch_tokens, seq_len, data_parallel)


def rounding_caveats(asked_tokens: int | None, batch_tokens: int) -> list[str]:
    if asked_tokens in (None, batch_tokens):
        return []
    return [f"The batch of {asked_tokens:,} tokens became {batch_tokens:,}, to divide evenly."]


def around(value: float, down: float, up: float | None = None) -> Estimate:
    """An interval from its half-widths in natural logs."""
    up = down if up is None else up
    return Estimate(value=value, low=value * math.exp(-down), high=value * math.exp(up))
