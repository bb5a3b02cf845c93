"""A user's architecture at any size: from a transformers config.json, or a builder function.

A builder function takes `width` by keyword, and any of `depth`, `head_size`, `vocab` and
`seq_len`. Its defaults are the full-size model's. It returns a new torch module that maps token
ids (batch, position) to logits, alone, first in a tuple, or as `.logits`.
"""

import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rungwise.core.errors import InputError
from rungwise.core.files import read_json

SIZES = "width", "depth", "head_size", "vocab", "seq_len"
_INNER_WIDTHS = (
    *("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"),
    *("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    *("word_embed_proj_dim", "q_lora_rank", "kv_lora_rank"),
)
_HEAD_PARTS = (
    *("head_dim", "rotary_dim", "query_pre_attn_scalar"),
    *("qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim"),
)
_EXPERT_COUNTS = "num_local_experts", "num_experts", "n_routed_experts"
_NOT_ARCHITECTURE = (
    *("auto_map", "quantization_config", "dtype", "torch_dtype"),
    *("attn_implementation", "_attn_implementation", "experts_implementation"),
)


@dataclass(frozen=True)
class ModelBuilder:
    """Call it for a new model. The sizes here are the full-size model's, or None if unstated."""

    name: str
    build: Callable[..., nn.Module]
    accepts: frozenset[str]  # the sizes that can be changed
    width: int | None = None
    depth: int | None = None
    head_size: int | None = None
    vocab: int | None = None

    def __call__(self, width: int, depth: int | None = None, **sizes: int | None) -> nn.Module:
        """Also takes head_size, vocab and seq_len; from a config, kv_heads and max_experts.

        A size that is None, or that the builder does not accept, stays as it is.
        """
        wanted = {"width": width, "depth": depth, **sizes}
        given = {key: size for key, size in wanted.items() if size and key in self.accepts}
        try:
            model = self.build(**given)
        except InputError:
            raise
        except Exception as error:  # the user's code, or a config that transformers refuses
            raise InputError(
                f"{self.name} cannot be built with {given}: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name} returned a {type(model).__name__}. Return a module.")
        return model


def model_builder(spec: str | Path | Callable[..., nn.Module]) -> ModelBuilder:
    """From a config.json or its folder, `module:function`, `file.py:function`, or a function."""
    if callable(spec):
        return _from_function(spec, getattr(spec, "__name__", "the builder"))
    path = Path(spec).expanduser()
    source, colon, function = str(spec).rpartition(":")
    if colon and function.isidentifier() and not path.exists():
        return _from_function(_imported(source, function), str(spec))
    return _from_config(path / "config.json" if path.is_dir() else path)


def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    takes_cache = hasattr(getattr(model, "config", None), "use_cache")
    output = model(tokens, use_cache=False) if takes_cache else model(tokens)
    logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise InputError(f"The model returned a {type(output).__name__}. Return the logits.")
    return logits


def _imported(source: str, function: str) -> Callable[..., nn.Module]:
    is_file = source.endswith(".py")
    folder = str(Path(source).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # as under `python file.py` or `python -m`
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:
        raise InputError(f"Cannot import {source}: {type(error).__name__}: {error}") from error
    found: Callable[..., nn.Module] | None = names.get(function)
    if not callable(found):
        raise InputError(f"{source} has no function {function}. Name one that builds the model.")
    return found


def _from_function(build: Callable[..., nn.Module], name: str) -> ModelBuilder:
    declared = inspect.signature(build).parameters
    if "width" not in declared:
        raise InputError(
            f"{name} takes no `width`. Declare it as (width, depth=..., head_size=...)."
        )
    defaults = {key: declared[key].default for key in SIZES[:4] if key in declared}
    native = {key: size for key, size in defaults.items() if isinstance(size, int)}
    return ModelBuilder(name, build, frozenset(SIZES) & frozenset(declared), **native)


def _from_config(path: Path) -> ModelBuilder:
    fields = read_json(path)
    if find_spec("transformers") is None:
        raise InputError(
            f"Building {path} needs transformers, which comes with the [hf] extra. "
            'In the rungwise checkout, run: pip install ".[hf]"'
        )
    from transformers import CONFIG_MAPPING

    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise InputError(
            f"{path}: model_type is {kind!r}, which transformers does not have, and remote code "
            "is never run. Write a builder function, and name it as module:function."
        )
    try:
        kept = {key: value for key, value in fields.items() if key not in _NOT_ARCHITECTURE}
        config = CONFIG_MAPPING[kind](**kept).get_text_config()
        head_size = getattr(config, "head_dim", None)
        head_size = head_size or config.hidden_size // config.num_attention_heads
        native = config.hidden_size, config.num_hidden_layers, head_size, config.vocab_size
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is not a transformer's config: {reason}") from error
    if not all(isinstance(size, int) and size > 0 for size in native):
        raise InputError(f"{path}: width, depth, head size and vocabulary are {native}. Fix them.")
    accepts = frozenset((*SIZES, "kv_heads", "max_experts"))
    return ModelBuilder(str(path), functools.partial(_build, config, head_size), accepts, *native)


def _build(config: Any, native_head_size: int, **sizes: int) -> nn.Module:
    from transformers import AutoModelForCausalLM

    fields = {key: value for key, value in config.to_dict().items() if key not in _NOT_ARCHITECTURE}
    changes = _widths(config, native_head_size, sizes) | _counts(config, sizes)
    for key, value in changes.items():
        if (stored := config.attribute_map.get(key, key)) in fields:
            fields[stored] = value
    depth = changes["num_hidden_layers"]
    for key, value in fields.items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers and "layer" in key:
            fields[key] = (value * depth)[:depth]
    rope = fields.get("rope_parameters") or {}
    if "long_factor" in rope and sizes.get("head_size", native_head_size) != native_head_size:
        kept = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        fields["rope_parameters"] = {"rope_type": "default", **kept}  # one factor per frequency
    resized = type(config)(**fields)
    model: nn.Module = AutoModelForCausalLM.from_config(resized, trust_remote_code=False)  # type: ignore[no-untyped-call]
    return model


def _widths(config: Any, native_head_size: int, sizes: dict[str, int]) -> dict[str, Any]:
    width, head_size = sizes["width"], sizes.get("head_size", native_head_size)
    if width % head_size and (width, head_size) != (config.hidden_size, native_head_size):
        raise InputError(
            f"A width of {width} is not a whole number of heads of size {head_size}. "
            f"Use a multiple of {head_size}, or a smaller head size."
        )
    wider, larger = width / config.hidden_size, head_size / native_head_size
    heads = config.num_attention_heads * wider / larger  # together they may be wider than the model
    if heads != int(heads) or (width % heads and wider != 1):
        heads = width // head_size
    heads = int(heads)
    native_kv = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    most = max(1, heads * native_kv // config.num_attention_heads)
    kv_heads = sizes.get("kv_heads") or max(n for n in range(1, most + 1) if heads % n == 0)
    changes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    for keys, ratio, multiple in ((_INNER_WIDTHS, wider, 8), (_HEAD_PARTS, larger, 2)):
        for key in keys:
            if isinstance(size := getattr(config, key, None), int) and size > 0 and ratio != 1:
                changes[key] = max(1, round(size * ratio / multiple)) * multiple
    return changes


def _counts(config: Any, sizes: dict[str, int]) -> dict[str, Any]:
    depth = sizes.get("depth", config.num_hidden_layers)
    changes: dict[str, Any] = {"num_hidden_layers": depth}
    if dense := getattr(config, "first_k_dense_replace", 0):
        changes["first_k_dense_replace"] = min(dense, depth * dense // config.num_hidden_layers)
    if vocab := sizes.get("vocab"):
        changes["vocab_size"] = vocab
        if vocab != config.vocab_size:  # another tokenizer: a padding id would freeze a real token
            changes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    if sizes.get("seq_len", 0) > (getattr(config, "max_position_embeddings", None) or 0):
        changes["max_position_embeddings"] = sizes["seq_len"]
    most = sizes.get("max_experts")
    if most and any((getattr(config, key, None) or 0) > most for key in _EXPERT_COUNTS):
        changes |= dict.fromkeys(_EXPERT_COUNTS, most) | {"n_group": 1, "topk_group": 1}
        changes["num_experts_per_tok"] = min(getattr(config, "num_experts_per_tok", 2), 2)
    return changes
