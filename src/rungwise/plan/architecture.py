"""A Hugging Face config.json, counted as transformers builds it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator

from rungwise.core.counts import Count
from rungwise.core.errors import InputError
from rungwise.core.records import Record, read_fields
from rungwise.core.shape import Dimensions, Shape
from rungwise.laws.sizes import ModelCounts

# What each family's config class assumes for a key that the file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "experts": 8, "num_experts_per_tok": 2, "theta": 1e6},
    "phi3": {},
    "olmo2": {},
    "gemma": {"num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": True},
    "gemma2": {"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True},
    "qwen2": {"num_key_value_heads": 32, "use_sliding_window": False},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": False},
    "qwen3_moe": {
        "num_key_value_heads": 4,
        "experts": 128,
        "use_sliding_window": False,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "deepseek_v3": {
        "experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
    },
    "gpt2": {"tie_word_embeddings": True},
    "gpt_neox": {"attention_bias": True},
}
# Keys that these families read, and that the others ignore if a file has them.
_ONLY_IN = {
    "num_local_experts": ("mixtral", "qwen3_moe", "deepseek_v3"),
    "num_experts": ("mixtral", "qwen3_moe"),
    "moe_intermediate_size": ("qwen3_moe", "deepseek_v3"),
    "sliding_window": ("mistral", "mixtral", "phi3", "gemma2", "qwen2", "qwen3", "qwen3_moe"),
    "mlp_bias": ("llama",),
    **dict.fromkeys(("n_routed_experts", "n_shared_experts", "kv_lora_rank"), ("deepseek_v3",)),
}
_CLASSIC = ("gpt2", "gpt_neox")  # LayerNorm and an ungated MLP, with biases


def _either(*keys: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*keys), **options)


class _Config(Record):
    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    model_type: str
    vocab_size: Count
    hidden_size: Count = _either("hidden_size", "n_embd")
    num_hidden_layers: Count = _either("num_hidden_layers", "n_layer", le=10_000)
    num_attention_heads: Count = _either("num_attention_heads", "n_head")
    intermediate_size: Count | None = _either("intermediate_size", "n_inner", default=None)
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    n_positions: Count = 1024
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    hidden_act: str = _either("hidden_act", "activation_function", default="silu")
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    theta: PositiveFloat = _either("rope_theta", "rotary_emb_base", "theta", default=10_000.0)
    rope: dict[str, Any] | None = _either("rope_parameters", "rope_scaling", default=None)
    dropout: float = _either("resid_pdrop", "attention_dropout", default=0.0)
    experts: NonNegativeInt = _either(
        "n_routed_experts", "num_experts", "num_local_experts", "experts", default=0
    )
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count | None = None
    n_shared_experts: NonNegativeInt = 0
    first_k_dense_replace: NonNegativeInt = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    q_lora_rank: Count | None = None
    kv_lora_rank: Count | None = None
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128

    @model_validator(mode="after")
    def _is_buildable(self) -> Self:
        if self.intermediate_size is None and self.model_type != "gpt2":
            raise ValueError("intermediate_size is missing.")
        if self.head_dim is None and self.num_attention_heads > self.hidden_size:
            raise ValueError(f"{self.num_attention_heads} heads do not fit in hidden_size.")
        if 0 < self.experts < self.num_experts_per_tok:
            raise ValueError(f"num_experts_per_tok is above the {self.experts} experts.")
        return self

    @property
    def head_size(self) -> int:
        if self.kv_lora_rank:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size

    @property
    def expert_layers(self) -> int:
        return sum(
            (layer + 1) % self.decoder_sparse_step == 0
            and layer not in (self.mlp_only_layers or ())
            for layer in range(self.first_k_dense_replace, self.num_hidden_layers)
            if self.experts
        )


@dataclass(frozen=True, kw_only=True)
class Architecture:
    counts: ModelCounts
    dimensions: Dimensions
    vocab: int
    kv_values_per_token: int
    shape: Shape | None  # None if the built-in trainer cannot build it
    design: dict[str, object]  # what a proxy has to share with its target
    dropout: float = 0.0


def read_architecture(path: str | Path) -> Architecture:
    """Read a config.json, or the one in a folder."""
    file = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    return parse_architecture(read_fields(file), str(file))


def parse_architecture(fields: object, place: str) -> Architecture:
    family = fields.get("model_type") if isinstance(fields, dict) else None
    if isinstance(fields, dict) and "format_version" in fields:
        raise InputError(f"{place} is a file of rungwise's own. Give the model's config.json.")
    if not isinstance(fields, dict) or str(family) not in _DEFAULTS:
        raise InputError(
            f"{place}: model_type is {family!r:.60}, and rungwise counts {', '.join(_DEFAULTS)}. "
            "For another model, give --params, --params-non-embedding and --active-params."
        )
    read = {key: value for key, value in fields.items() if family in _ONLY_IN.get(key, [family])}
    config = _Config.parse(_DEFAULTS[str(family)] | read, place)
    design = _design(config)
    latent = config.kv_lora_rank and config.kv_lora_rank + config.qk_rope_head_dim
    depth = config.num_hidden_layers
    return Architecture(
        counts=_count(config),
        dimensions=Dimensions(width=config.hidden_size, depth=depth, head_size=config.head_size),
        vocab=config.vocab_size,
        kv_values_per_token=depth * (latent or 2 * config.kv_heads * config.head_size),
        shape=_shape(config, design),
        design=design,
        dropout=config.dropout,
    )


def architecture_of(shape: Shape) -> Architecture:
    fields = {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "vocab_size": shape.vocab,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.mlp_width,
        "tie_word_embeddings": shape.tied_embeddings,
        "rope_theta": shape.rope_theta,
    }
    dense = parse_architecture(fields, "The shape")
    softmax_layers = shape.depth - shape.linear_layers
    counts = replace(
        dense.counts,
        params=shape.params,
        idle_params=shape.params - shape.active_params,
        experts=shape.experts / shape.top_k,
        attention_width=softmax_layers * shape.width,
    )
    design = dense.design | {
        "experts": f"{shape.top_k} of {shape.experts}" if shape.experts > 1 else None,
        "shared experts": shape.shared_experts,
        "attention": shape.attention_pattern,
    }
    cached = softmax_layers * 2 * shape.kv_heads * shape.head_size
    return replace(dense, counts=counts, design=design, kv_values_per_token=cached, shape=shape)


def _attention_params(config: _Config) -> int:
    width, heads, family = config.hidden_size, config.num_attention_heads, config.model_type
    queries, keys = heads * config.head_size, config.kv_heads * config.head_size
    if rank := config.kv_lora_rank:
        low = config.q_lora_rank or 0
        query = low * (width + 1 + queries) if low else width * queries
        shared = rank + config.qk_rope_head_dim
        expand = rank * (1 + heads * (config.qk_nope_head_dim + config.v_head_dim))
        biases = config.attention_bias * (low + shared + width)
        return query + width * (shared + heads * config.v_head_dim) + expand + biases
    biases = (config.attention_bias or family == "gpt2") * (queries + 2 * keys + width)
    biases = {"qwen2": queries + 2 * keys, "mistral": 0, "mixtral": 0, "phi3": 0}.get(
        family, biases
    )
    gains = {"qwen3": 2 * config.head_size, "olmo2": queries + keys}
    return 2 * width * (queries + keys) + biases + gains.get(family.removesuffix("_moe"), 0)


def _count(config: _Config) -> ModelCounts:
    width, depth, family = config.hidden_size, config.num_hidden_layers, config.model_type
    norm = 2 * width if family in _CLASSIC else width
    if family in _CLASSIC:
        mlp = (2 * width + 1) * config.mlp_width + width
    else:
        mlp = 3 * width * config.mlp_width + config.mlp_bias * (2 * config.mlp_width + width)
    expert = 3 * width * (config.moe_intermediate_size or config.mlp_width)
    mixture = config.experts * (expert + width) + config.n_shared_experts * expert
    sparse = config.expert_layers
    block = _attention_params(config) + norm * (4 if family == "gemma2" else 2)
    body = depth * block + (depth - sparse) * mlp + sparse * mixture + norm
    table = config.vocab_size * width
    embeddings = table * (1 if config.tie_word_embeddings else 2)
    embeddings += config.n_positions * width * (family == "gpt2")
    value_size = config.v_head_dim if config.kv_lora_rank else config.head_size
    return ModelCounts(
        params=body + embeddings,
        embedding_params=embeddings,
        head_params=table,
        idle_params=sparse * (config.experts - config.num_experts_per_tok) * expert,
        experts=config.experts / config.num_experts_per_tok if sparse else 1,
        attention_width=depth * config.num_attention_heads * (config.head_size + value_size) / 2,
    )


def _design(config: _Config) -> dict[str, object]:
    family, rope = config.model_type, config.rope or {}
    llama_like = family in ("llama", "mistral", "mixtral", "phi3") or family.startswith("qwen")
    routing = f"{config.num_experts_per_tok} of {config.experts}"
    return {
        "block design": "llama" if llama_like else family,
        "activation": config.hidden_act,
        "biases": config.attention_bias or config.mlp_bias or family in (*_CLASSIC, "qwen2"),
        "QK norm": family in ("qwen3", "qwen3_moe", "olmo2"),
        "experts": routing if config.expert_layers else None,
        "shared experts": config.n_shared_experts if config.expert_layers else 0,
        "attention": "softmax",
        "sliding window": config.sliding_window if config.use_sliding_window else None,
        "RoPE base": None if family == "gpt2" else rope.get("rope_theta", config.theta),
        "RoPE scaling": rope.get("rope_type", rope.get("type", "default")),
        "tied embeddings": config.tie_word_embeddings,
        "vocabulary": config.vocab_size,
    }


def _shape(config: _Config, design: dict[str, object]) -> Shape | None:
    plain = {
        "block design": "llama",
        "activation": "silu",
        "biases": False,
        "experts": None,
        "sliding window": None,
        "RoPE scaling": "default",
    }
    heads, head_size = config.num_attention_heads, config.head_size
    if any(design[trait] != value for trait, value in plain.items()) or (
        heads * head_size != config.hidden_size or head_size % 2 or heads % config.kv_heads
    ):
        return None
    fields = {
        "width": config.hidden_size,
        "depth": config.num_hidden_layers,
        "head_size": head_size,
        "kv_heads": config.kv_heads,
        "mlp_width": config.mlp_width,
        "vocab": config.vocab_size,
        "qk_norm": design["QK norm"],
        "tied_embeddings": config.tie_word_embeddings,
        "rope_theta": design["RoPE base"],
    }
    return Shape.parse(fields, "The model")
