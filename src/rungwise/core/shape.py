"""The sizes of a model and of a run."""

from typing import Self

from pydantic import PositiveFloat, model_validator

from rungwise.core.counts import Count
from rungwise.core.records import Record


class Dimensions(Record):
    """What muP needs to know of any transformer."""

    width: Count
    depth: Count
    head_size: Count

    def _flops_per_token(self, multiplied_params: int, seq_len: int) -> int:
        """Forward and backward, with attention over the whole context."""
        return 6 * multiplied_params + 12 * self.depth * self.width * seq_len


class Shape(Dimensions):
    """A Llama-style decoder, as the built-in trainer builds it."""

    kv_heads: Count
    mlp_width: Count
    vocab: Count
    qk_norm: bool = False
    tied_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.head_size % 2:
            raise ValueError(f"RoPE needs an even head size, not {self.head_size}.")
        if self.width % self.head_size:
            raise ValueError(
                f"width {self.width} is not a multiple of the head size, {self.head_size}."
            )
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads.")
        return self

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def params_non_embedding(self) -> int:
        """Everything but the embedding and the head."""
        attention = 2 * self.width * (self.width + self.kv_heads * self.head_size)
        gains = 2 * self.width + (2 * self.head_size if self.qk_norm else 0)
        return self.depth * (attention + 3 * self.width * self.mlp_width + gains) + self.width

    @property
    def params(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return self.params_non_embedding + tables * self.vocab * self.width

    def flops_per_token(self, seq_len: int) -> int:
        return self._flops_per_token(self.params_non_embedding + self.vocab * self.width, seq_len)


class OwnShape(Dimensions):
    """A model of the user's at one size, as counted by building it."""

    source: str  # a config.json, or module:function
    source_digest: str
    vocab: Count
    params: Count
    params_non_embedding: Count
    active_non_embedding: Count
    init_std: PositiveFloat | None = None  # where a config states it

    def flops_per_token(self, seq_len: int) -> int:
        return self._flops_per_token(self.active_non_embedding + self.vocab * self.width, seq_len)


class Scale(Record):
    """How large a run is. A count that is not known is None."""

    tokens: Count
    seq_len: Count
    params: Count | None = None  # embeddings included
    params_non_embedding: Count | None = None  # neither embedding nor head
    active_params: Count | None = None  # those that one token passes through
    shape: Shape | None = None

    @classmethod
    def of(cls, shape: Shape | OwnShape, *, tokens: int, seq_len: int) -> Self:
        return cls(
            tokens=tokens,
            seq_len=seq_len,
            params=shape.params,
            params_non_embedding=shape.params_non_embedding,
            shape=shape if isinstance(shape, Shape) else None,
        )
