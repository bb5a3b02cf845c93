"""The sizes of a model and of a run."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, model_validator

from rungwise.core.counts import Count
from rungwise.core.records import Record

Attention = Literal["softmax", "linear", "hybrid"]
LINEAR_ATTENTION_CHUNK = 64  # positions that see each other directly, and not through the state


class Dimensions(Record):
    """What muP needs to know of any transformer."""

    width: Count
    depth: Count
    head_size: Count

    def _flops_per_token(self, multiplied_params: int, attended: int) -> int:
        """Forward and backward. `attended` is the context, summed over the layers."""
        return 6 * multiplied_params + 12 * self.width * attended


class Shape(Dimensions):
    """A Llama-style decoder, as the built-in trainer builds it."""

    kv_heads: Count
    mlp_width: Count  # of one expert
    vocab: Count
    qk_norm: bool = False
    tied_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    experts: Count = 1  # routed ones; 1 is a dense MLP
    top_k: Count = 1  # the routed experts that a token visits
    shared_experts: NonNegativeInt = 0  # those that every token visits
    attention: Attention = "softmax"
    softmax_every: Count = 4  # in a hybrid, every n-th layer is softmax, and so is the last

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

    @model_validator(mode="after")
    def _experts_fit(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(
                f"top_k is {self.top_k}, and experts only {self.experts}. Raise experts."
            )
        if self.shared_experts and self.experts == 1:
            raise ValueError("shared_experts needs routed experts beside them. Raise experts.")
        return self

    def is_linear(self, layer: int) -> bool:
        """Whether the layer with this index, from 0, has linear attention."""
        if self.attention == "hybrid":
            return (layer + 1) % self.softmax_every != 0 and layer + 1 != self.depth
        return self.attention == "linear"

    @property
    def linear_layers(self) -> int:
        if self.attention == "hybrid":
            return (self.depth - 1) - (self.depth - 1) // self.softmax_every
        return self.depth if self.attention == "linear" else 0

    @property
    def attention_pattern(self) -> str:
        if self.attention == "hybrid":
            return f"hybrid (softmax every {self.softmax_every} layers)"
        return self.attention

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def params_non_embedding(self) -> int:
        """Everything but the embedding and the head."""
        attention = 2 * self.width * (self.width + self.kv_heads * self.head_size)
        gains = 2 * self.width + (2 * self.head_size if self.qk_norm else 0)
        mlps = (self.experts + self.shared_experts) * 3 * self.width * self.mlp_width
        router = self.experts * self.width if self.experts > 1 else 0
        output_gates = self.linear_layers * self.width**2
        return self.depth * (attention + mlps + router + gains) + output_gates + self.width

    @property
    def active_non_embedding(self) -> int:
        """The same, without the experts that a token does not visit."""
        idle = self.depth * (self.experts - self.top_k) * 3 * self.width * self.mlp_width
        return self.params_non_embedding - idle

    @property
    def params(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return self.params_non_embedding + tables * self.vocab * self.width

    @property
    def active_params(self) -> int:
        return self.params - self.params_non_embedding + self.active_non_embedding

    def flops_per_token(self, seq_len: int) -> int:
        # Writing and reading a linear layer's state costs as much as head_size more positions.
        linear = min(seq_len, LINEAR_ATTENTION_CHUNK) + self.head_size
        attended = self.linear_layers * linear + (self.depth - self.linear_layers) * seq_len
        return self._flops_per_token(self.active_non_embedding + self.vocab * self.width, attended)


class OwnShape(Dimensions):
    """A model of the user's at one size, as counted by building it."""

    source: str  # a config.json, or module:function
    source_digest: str
    vocab: Count
    params: Count
    params_non_embedding: Count
    active_non_embedding: Count
    init_std: PositiveFloat | None = None  # where a config states it

    @property
    def active_params(self) -> int:
        return self.params - self.params_non_embedding + self.active_non_embedding

    def flops_per_token(self, seq_len: int) -> int:
        multiplied = self.active_non_embedding + self.vocab * self.width
        return self._flops_per_token(multiplied, self.depth * seq_len)


class Scale(Record):
    """How large a run is. A count that is not known is None."""

    tokens: Count
    seq_len: Count
    params: Count | None = None  # embeddings included
    params_non_embedding: Count | None = None  # neither embedding nor head
    active_params: Count | None = None  # those that one token passes through, if not all
    shape: Shape | None = None

    @classmethod
    def of(cls, shape: Shape | OwnShape, *, tokens: int, seq_len: int) -> Self:
        return cls(
            tokens=tokens,
            seq_len=seq_len,
            params=shape.params,
            params_non_embedding=shape.params_non_embedding,
            active_params=shape.active_params if shape.active_params < shape.params else None,
            shape=shape if isinstance(shape, Shape) else None,
        )
