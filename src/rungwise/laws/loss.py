"""Published laws of loss and of the split between parameters and tokens.

Loss is in nats per token on each paper's own data and tokenizer: two papers' values do not compare.
"""

import math
from dataclasses import dataclass


def kaplan_loss_by_params(params_non_embedding: float) -> float:
    return math.pow(8.8e13 / params_non_embedding, 0.076)


def kaplan_loss_by_tokens(tokens: float) -> float:
    return math.pow(5.4e13 / tokens, 0.095)


@dataclass(frozen=True)
class ChinchillaForm:
    """L = E + A / N^alpha + B / D^beta, with the embeddings counted in N."""

    e: float
    a: float
    b: float
    alpha: float
    beta: float

    def __call__(self, params: float, tokens: float) -> float:
        return self.e + self.a / math.pow(params, self.alpha) + self.b / math.pow(tokens, self.beta)

    def compute_optimal(self, flops: float) -> tuple[float, float]:
        """Parameters and tokens for a budget of 6ND."""
        total = self.alpha + self.beta
        balance = math.pow(self.alpha * self.a / (self.beta * self.b), 1 / total)
        params = balance * math.pow(flops / 6, self.beta / total)
        return params, flops / (6 * params)


CHINCHILLA_PRINTED = ChinchillaForm(1.69, 406.4, 410.7, 0.34, 0.28)
CHINCHILLA_UNROUNDED = ChinchillaForm(1.6934, 406.40, 410.72, 0.33917, 0.28491)
CHINCHILLA_REFIT = ChinchillaForm(1.8169, 482.01, 2085.43, 0.34781, 0.36585)
SARDANA = ChinchillaForm(1.69, 406.4, 410.7, 0.336, 0.283)


@dataclass(frozen=True)
class GadreForm:
    """L = E + (a M^h + b M^-h) C^-h with M = D/N, and task error = e - k exp(-gamma L)."""

    e: float
    a: float
    b: float
    h: float
    error_ceiling: float
    k: float
    gamma: float

    def __call__(self, params: float, tokens: float) -> float:
        tilt = math.pow(tokens / params, self.h)
        return self.e + (self.a * tilt + self.b / tilt) * math.pow(6 * params * tokens, -self.h)

    def task_error(self, loss: float) -> float:
        return self.error_ceiling - self.k * math.exp(-self.gamma * loss)


GADRE = {
    "c4": GadreForm(1.5083, 141.28, 189.52, 0.12124, 0.850, 2.079, 0.7561),
    "redpajama": GadreForm(1.8366, 212.24, 366.69, 0.13643, 0.857, 2.206, 0.7146),
    "refinedweb": GadreForm(1.7345, 157.12, 246.21, 0.12720, 0.865, 2.215, 0.7070),
}


def llama3_optimal_tokens(flops: float) -> float:
    """The constants are those of Figure 3. The text rounds them so far that it loses a third."""
    return 0.299 * math.pow(flops, 0.537)


def deepseek_optimal_split(flops: float) -> tuple[float, float]:
    """FLOPs per token without the vocabulary, and tokens."""
    return 0.1715 * math.pow(flops, 0.5243), 5.8316 * math.pow(flops, 0.4757)


def hunyuan_optimal_split(least_flops: float) -> tuple[float, float]:
    """Active parameters and tokens, for the compute that a small batch would need."""
    return 5.9e-3 * math.pow(least_flops, 0.5305), 3.2 * math.sqrt(least_flops)


def _worth(amount: float, useful: float, patience: float) -> float:
    """What `amount` is worth when everything past `useful` has diminishing returns."""
    fresh = min(amount, useful)
    return fresh * (1 - patience * math.expm1(-(amount / fresh - 1) / patience))


def effective_tokens(tokens: float, unique_tokens: float) -> float:
    """Muennighoff's worth of repeated data, in fresh tokens."""
    return _worth(tokens, unique_tokens, 15.387756)


def muennighoff_loss(params: float, tokens: float, unique_tokens: float = math.inf) -> float:
    useful_params = _worth(params, 0.050987 * min(tokens, unique_tokens), 5.309743)
    form = ChinchillaForm(1.86914, 520.825, 1487.716, 0.3526596, 0.3526596)
    return form(useful_params, effective_tokens(tokens, unique_tokens))


def ludziejewski_loss(active_params: float, tokens: float, experts: float) -> float:
    """Active parameters include embedding and head; one expert of `experts` is active."""
    start, most = 2.0732, 290.4521
    saturated = 1 / (1 / (experts - 1 + 1 / (1 / start - 1 / most)) + 1 / most)
    log_experts = math.log(saturated)
    form = ChinchillaForm(
        e=1.3637,
        a=35.91 * math.pow(saturated, -0.2285),
        b=35.98 * math.pow(saturated, 0.5529),
        alpha=0.1889 - 0.0098 * log_experts,
        beta=0.1775 + 0.0259 * log_experts,
    )
    return form(active_params, tokens)
