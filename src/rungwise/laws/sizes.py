"""One run, counted in every convention that a law may use."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, kw_only=True)
class ModelCounts:
    """A part that is not known is 0, so that the one known count stands in for the others."""

    params: float
    embedding_params: float = 0  # token and position tables, and the head unless it is tied
    head_params: float = 0  # tied or not
    idle_params: float = 0  # in the experts that a token does not visit
    experts: float = 1  # routed experts / those that a token visits
    attention_width: float = 0  # query heads x head size, summed over the layers

    @property
    def non_embedding(self) -> float:
        return self.params - self.embedding_params

    @property
    def with_head(self) -> float:
        return self.non_embedding + self.head_params

    @property
    def active(self) -> float:
        return self.params - self.idle_params

    @property
    def active_non_embedding(self) -> float:
        return self.non_embedding - self.idle_params

    def body_flops_per_token(self, seq_len: int) -> float:
        """DeepSeek's M: forward and backward, with attention and without the vocabulary."""
        return 6 * self.active_non_embedding + 12 * self.attention_width * seq_len

    def flops_per_token(self, seq_len: int) -> float:
        return self.body_flops_per_token(seq_len) + 6 * self.head_params

    def scaled(self, factor: float) -> Self:
        """A model of the same proportions, `factor` times as large."""
        parts = ("params", "embedding_params", "head_params", "idle_params", "attention_width")
        return replace(self, **{part: factor * getattr(self, part) for part in parts})


@dataclass(frozen=True)
class RunSize:
    model: ModelCounts
    tokens: float
    seq_len: int = 2048
    unique_tokens: float = float("inf")

    @property
    def body_flops(self) -> float:
        return self.model.body_flops_per_token(self.seq_len) * self.tokens

    @property
    def flops(self) -> float:
        """6ND, over the active parameters."""
        return 6 * self.model.active * self.tokens
