"""Parameters and tokens from any two of: a size, a budget, a loss, a ratio, or the best split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError

LossLaw = Callable[[float, float], float]
PARAMS_LIMITS = (1e4, 1e14)
TOKENS_LIMITS = (1e4, 1e17)
_NO_GAIN = 1e-15  # in loss: where repeated data has nothing left to give


@dataclass(frozen=True, kw_only=True)
class SizeGoal:
    """Two of the first five fix the size. With one, the split is the cheapest for its loss."""

    params: float | None = None
    tokens: float | None = None
    tokens_per_param: float | None = None
    flops: float | None = None  # 6ND + 2N x inference_tokens
    loss: float | None = None
    inference_tokens: float = 0

    def lifetime_flops(self, params: float, tokens: float) -> float:
        return 6 * params * tokens + 2 * params * self.inference_tokens


def crossing(rising: Callable[[float], float], low: float, high: float) -> float:
    """Where a rising function reaches 0, or the nearer end if it never does.

    Ridders' method on a log axis. scipy has it, and takes longer to import than `plan` may run.
    """
    below, above = rising(low), rising(high)
    if below >= 0 or above <= 0:
        return low if below >= 0 else high
    for _ in range(50):
        middle = math.sqrt(low * high)
        at_middle = rising(middle)
        shift = -at_middle / math.sqrt(at_middle**2 - below * above)
        guess = middle * math.pow(middle / low, shift)
        at_guess = rising(guess)
        if abs(at_guess) < 1e-9:
            break
        for point, value in ((middle, at_middle), (guess, at_guess)):
            if value < 0:
                low, below = point, value
            else:
                high, above = point, value
    return guess


def solve_size(goal: SizeGoal, loss: LossLaw) -> tuple[float, float]:
    """Parameters and tokens."""
    if goal.params and goal.tokens and not (goal.tokens_per_param or goal.flops or goal.loss):
        return goal.params, goal.tokens
    conditions = _conditions(goal, loss)

    def tokens_for(params: float) -> float:
        return goal.tokens or crossing(lambda tokens: conditions[0](params, tokens), *TOKENS_LIMITS)

    # A budget or a loss is overshot by a larger model. A ratio or the best split is undershot.
    sign = 1 if (goal.tokens or goal.tokens_per_param) and (goal.flops or goal.loss) else -1
    params = goal.params or crossing(
        lambda params: sign * conditions[-1](params, tokens_for(params)), *PARAMS_LIMITS
    )
    tokens = tokens_for(params)
    if any(abs(condition(params, tokens)) > 1e-4 for condition in conditions):
        raise InputError(_out_of_reach(goal, loss(params, tokens)))
    return params, tokens


def _conditions(goal: SizeGoal, loss: LossLaw) -> list[LossLaw]:
    """Functions of parameters and tokens that are 0 at the answer and rise with the tokens."""

    def too_many_tokens(params: float, tokens: float) -> float:
        # At the best split, a step in either direction buys the same loss per FLOP.
        by_params = loss(params / 1.001, tokens) - loss(params * 1.001, tokens)
        by_tokens = loss(params, tokens / 1.001) - loss(params, tokens * 1.001)
        by_params *= 6 * params * tokens / goal.lifetime_flops(params, tokens)
        return math.log(max(by_params, _NO_GAIN / 2) / max(by_tokens, _NO_GAIN))

    conditions: list[LossLaw] = []
    if ratio := goal.tokens_per_param:
        conditions.append(lambda params, tokens: math.log(tokens / params / ratio))
    if flops := goal.flops:
        conditions.append(lambda *size: math.log(goal.lifetime_flops(*size) / flops))
    if wanted := goal.loss:
        conditions.append(lambda *size: wanted - loss(*size))
    given = len(conditions) + bool(goal.params) + bool(goal.tokens)
    if given > 2 or (goal.flops and goal.loss):
        raise InputError(
            "The size is over-determined. Give at most two of the model, the tokens, the tokens "
            "per parameter, and either a budget or a loss."
        )
    if given == bool(goal.tokens_per_param):
        raise InputError(
            "Say how large the run is: --params and --tokens, --model, --flops, --gpu-hours or "
            "--loss. For example: rungwise plan --params 1B --tokens 100B"
        )
    return conditions if given == 2 else [*conditions, too_many_tokens]


def _out_of_reach(goal: SizeGoal, nearest_loss: float) -> str:
    limits = (
        f"{format_count(PARAMS_LIMITS[0])} to {format_count(PARAMS_LIMITS[1])} parameters and "
        f"{format_count(TOKENS_LIMITS[0])} to {format_count(TOKENS_LIMITS[1])} tokens"
    )
    if goal.loss and math.isclose(goal.loss, nearest_loss, abs_tol=1e-3):
        return (
            f"The cheapest run to a loss of {goal.loss:g} lies outside {limits}. Give the loss in "
            "nats per token, such as 2.5, and not as a perplexity."
        )
    if goal.loss:
        return (
            f"A loss of {goal.loss:g} is out of reach: the nearest that the law gives, within "
            f"{limits}, is {nearest_loss:.3f}. Ask for another loss, or loosen the other limit."
        )
    budget = f"a budget of {goal.flops:.3g} FLOPs" if goal.flops else "these sizes"
    return f"No run of {limits} fits {budget}. Check the units: counts go like 7B, 1.4T or 1e21."


@dataclass(frozen=True, kw_only=True)
class SizeOption:
    name: str
    params: float
    tokens: float
    training_flops: float
    lifetime_flops: float
    loss: float


def size_options(
    params: float, tokens: float, loss: LossLaw, *, inference_tokens: float = 0
) -> list[SizeOption]:
    """This run, then the other ways to spend its FLOPs or to reach its loss."""
    lifetime = SizeGoal(inference_tokens=inference_tokens)
    flops, reached = 6 * params * tokens, loss(params, tokens)
    goals = {
        "this plan": SizeGoal(params=params, tokens=tokens),
        "compute-optimal, same FLOPs": SizeGoal(flops=flops),
        "compute-optimal, same loss": SizeGoal(loss=reached),
        "over-trained, half the size": SizeGoal(params=params / 2, loss=reached),
    }
    if inference_tokens:
        goals["inference-aware, same loss"] = replace(lifetime, loss=reached)
    options = []
    for name, goal in goals.items():
        try:
            n, d = solve_size(goal, loss)
        except InputError:
            continue  # no such run exists, and the others still inform
        options.append(
            SizeOption(
                name=name,
                params=n,
                tokens=d,
                training_flops=6 * n * d,
                lifetime_flops=lifetime.lifetime_flops(n, d),
                loss=loss(n, d),
            )
        )
    return options
