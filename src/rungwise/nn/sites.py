"""Where a rule's multipliers go in a model: embeddings, head, attention and residual branches."""

import copy
import math
import re
from collections.abc import Sequence

import torch
from torch import nn

from rungwise.core.errors import InputError
from rungwise.core.parametrization import Rule, factors_for
from rungwise.nn.anatomy import Anatomy, Part, any_layer, is_norm, last_part, matching, parent_of
from rungwise.nn.multipliers import Factor, Fold, Multiplier, Wiring

_HEAD_SIZES = "qk_head_dim", "head_dim", "head_size", "d_head", "dim_head", "attention_head_size"
_HEAD_COUNTS = "n_head", "n_heads", "num_heads", "num_attention_heads", "heads", "nhead", "nh"
_SCALES = "scaling", "scale", "softmax_scale", "attention_scale", "attn_scale"
_QUERY_NORMS = "q_norm", "q_layernorm", "query_layernorm"
_QUERIES = "q_proj", "q_b_proj", "wq", "query", "c_q", "to_q", "q"
_FUSED_QUERIES = "c_attn", "qkv_proj", "qkv", "Wqkv", "wqkv", "to_qkv", "query_key_value"
_BRANCH_END = re.compile(
    r"(^|\.)(o_proj|c_proj|out_proj|down_proj|proj|dense|dense_4h_to_h|fc2|fc_out|linear2|wo|w2"
    r"|to_out|out|o|down)(\.weight)?$"
)
_POST_NORMS = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
)


class NoBranchesError(InputError):
    """A depth rule was asked of a model whose residual branches cannot be found."""


def wire(
    model: Anatomy, base: Anatomy, parts: dict[str, Part], rule: Rule, branches: Sequence[str]
) -> Wiring:
    wiring = Wiring(ties={name: one for name, one in model.first_names.items() if name != one})
    if rule.scales_width:
        _wire_ends(wiring, model, base, parts, rule)
        _wire_attention(wiring, model, base, rule)
    if rule.branch_multiplier:
        _wire_branches(wiring, model, base, rule, branches)
    return wiring


def _wire_ends(
    wiring: Wiring, model: Anatomy, base: Anatomy, parts: dict[str, Part], rule: Rule
) -> None:
    values = {}
    for name, part in parts.items():
        if part.role not in ("embedding", "head"):
            continue
        owner = model.modules[parent_of(name)]
        in_base = base.modules[parent_of(base.counterpart(name))]
        value = factors_for(rule, part.role, part.growth).multiplier
        values[name] = value = value * _embedding_scale(in_base) / _embedding_scale(owner)
        if math.isclose(value, 1):
            continue
        if len(model.inside(parent_of(name))) > 2 or not parent_of(name):
            raise InputError(
                f"{name} needs a multiplier, and is not the weight of a layer of its own. Make it "
                'an nn.Linear or nn.Embedding, or use rule="mup-table3", which has none.'
            )
        on_input = not isinstance(owner, nn.Embedding)
        wiring.multipliers.append(Multiplier(parent_of(name), Factor(value), on_input))
        wiring.folds[name] = Fold(Factor(value))
    for name, first in wiring.ties.items():
        if {parts[name].role, parts[first].role} == {"embedding", "head"}:
            head, table = (name, first) if parts[name].role == "head" else (first, name)
            if (norm := _final_norm(model, parts)) and values[head] != values[table]:
                # The saved model stays tied: the final norm takes what the two differ by.
                wiring.folds.pop(head, None)
                if table in wiring.folds:
                    wiring.folds[head] = wiring.folds[table]
                _fold_output(wiring, model, norm, Factor(values[head] / values[table]))


def _embedding_scale(module: nn.Module) -> float:
    """Gemma multiplies embeddings by sqrt(width). A rule keeps that at the base's value."""
    return _number(module, ("scalar_embed_scale", "embed_scale")) or 1.0


def _final_norm(model: Anatomy, parts: dict[str, Part]) -> str | None:
    """The norm that feeds the head, if nothing else can stand between them."""
    outside = [name for name in parts if model.stack_of(name) is None]
    others = {parent_of(name) for name in outside if parts[name].role not in ("embedding", "head")}
    others -= {parent_of(name) for name in outside if parts[name].role == "head"}
    if len(others) != 1 or sum(parts[name].role == "head" for name in outside) != 1:
        return None
    (norm,) = others
    return norm if is_norm(model.modules[norm]) and "emb" not in last_part(norm) else None


def _fold_output(wiring: Wiring, model: Anatomy, module_name: str, factor: Factor) -> None:
    """Fold a factor on a layer's output into its weight and bias."""
    module, names = model.modules[module_name], model.inside(module_name)
    if not is_norm(module) and sum(not model.is_vector(name) for name in names) > 1:
        names = [name for name in names if _BRANCH_END.search(name.removesuffix("_bias"))]
        names += [bias for name in names if (bias := name[:-6] + "bias") in model.weights]
    if not names:
        raise InputError(
            f"{module_name} needs a multiplier, and has no weight to fold it into. Give it a "
            "gain, or keep that size as in the base."
        )
    for name in names:
        axis = -1 if model.is_vector(name) or model.is_transposed(name) else 0
        wiring.folds[name] = Fold(
            factor, axis, _gain_offset(module) if model.is_gain(name) else 0.0
        )


def _gain_offset(norm: nn.Module) -> float:
    """1 if the norm still has an output when its weights are zero."""
    probe = copy.copy(norm)
    zeros = {
        name: nn.Parameter(torch.zeros(weight.shape, device="cpu"))
        for name, weight in norm.named_parameters(recurse=False)
    }
    probe._parameters = {**norm._parameters, **zeros}
    shape = next(iter(zeros.values())).shape
    sample = torch.arange(float(shape.numel()), device="cpu").view(1, 1, *shape)
    return float(type(norm).forward(probe, sample).any())


def _number(module: nn.Module, attributes: Sequence[str]) -> float | None:
    values = (getattr(module, attribute, None) for attribute in attributes)
    return next((value for value in values if type(value) in (int, float)), None)


def head_sizes(model: Anatomy) -> dict[str, int]:
    """The attention modules, each with its head size."""
    found = {}
    for name, module in model.modules.items():
        size, count = _number(module, _HEAD_SIZES), _number(module, _HEAD_COUNTS)
        if not (size or count):
            continue
        own = [key for key in model.inside(name) if not model.is_vector(key)]
        query = _child(model, name, (*_QUERIES, *_FUSED_QUERIES))
        if own and (query or re.search("attn|attention", type(module).__name__, re.I)):
            # Without a stated size, the heads share the output projection's input.
            ends = [key for key in own if _BRANCH_END.search(key)] or own
            found[name] = int(size or model.fans(ends[0])[0] // (count or 1))
    innermost = set(found) - {parent_of(name) for name in found if name}
    return {name: size for name, size in found.items() if name in innermost}


def _child(model: Anatomy, parent: str, names: Sequence[str]) -> str | None:
    paths = (f"{parent}.{name}".removeprefix(".") for name in names)
    found = (path for path in paths if path in model.modules)
    return next((path for path in found if not isinstance(model.modules[path], nn.Identity)), None)


def _wire_attention(wiring: Wiring, model: Anatomy, base: Anatomy, rule: Rule) -> None:
    sizes, base_sizes = head_sizes(model), head_sizes(base)
    # Compared in the first block of a kind, since some models scale by the layer's index too.
    first = {any_layer(name): name for name in reversed(sizes) if name in base_sizes}
    for name, size in sizes.items():
        if (twin := first.get(any_layer(name))) is None:
            continue
        ratio = sizes[twin] / base_sizes[twin]
        own, in_base = (_number(side.modules[twin], _SCALES) for side in (model, base))
        if own and in_base and own > 1:  # the model divides by it
            own = in_base = None
        present = own / in_base if own and in_base else ratio**-0.5
        value = ratio**rule.head_size_exponent / present
        if math.isclose(value, 1):
            continue
        if isinstance(attention := model.modules[name], nn.MultiheadAttention):
            wiring.multipliers.append(Multiplier(name, Factor(value), on_input=True))
            weight = "q_proj_weight" if attention.in_proj_weight is None else "in_proj_weight"
            queries = Factor(value, attention.embed_dim, 3 * attention.embed_dim)
            wiring.folds[f"{name}.{weight}"] = Fold(queries, axis=0)
            continue
        query, factor = _query_site(model, name, size, value)
        _fold_output(wiring, model, query, factor)
        if own:
            attribute = next(key for key in _SCALES if _number(attention, [key]))
            wiring.attributes[f"{name}.{attribute}"] = getattr(attention, attribute) * value
        else:
            wiring.multipliers.append(Multiplier(query, factor))


def _query_site(model: Anatomy, name: str, head_size: int, value: float) -> tuple[str, Factor]:
    """The layer whose output, or part of it, is the queries."""
    if query := _child(model, name, (*_QUERY_NORMS, *_QUERIES)):
        return query, Factor(value)
    fused = _child(model, name, _FUSED_QUERIES)
    ends = [key for key in model.inside(name) if _BRANCH_END.search(key)]
    if fused and f"{fused}.weight" in model.weights:
        rows = model.fans(f"{fused}.weight")[1]
        query_rows = model.fans(ends[0])[0] if ends else rows // 3
        if last_part(fused) != "query_key_value":
            return fused, Factor(value, query_rows, rows)
        kv_heads = (rows - query_rows) // (2 * head_size)  # GPT-NeoX and Falcon interleave by these
        return fused, Factor(value, query_rows // kv_heads, rows // kv_heads)
    raise InputError(
        f"The head size of {name} differs from the base's, and its query projection cannot be "
        f"found. Grow the number of heads and keep their size, or name that layer q_proj."
    )


def _wire_branches(
    wiring: Wiring, model: Anatomy, base: Anatomy, rule: Rule, patterns: Sequence[str]
) -> None:
    if not model.blocks and len(model.weights) != len(base.weights):
        raise NoBranchesError(
            'The model has no list of residual blocks, which a depth rule needs. Use rule="mup".'
        )
    named = [end for one in patterns for end in matching(list(model.modules), one, "branches")]
    for block in model.blocks:
        value = model.depth_ratio(f"{block}.", base) ** rule.branch_multiplier
        if value != 1:
            ends = [end for end in named if end.startswith(f"{block}.")]
            for end in ends if patterns else _branch_ends(model, block):
                wiring.multipliers.append(Multiplier(end, Factor(value)))
                _fold_output(wiring, model, end, Factor(value))


def _branch_ends(model: Anatomy, block: str) -> list[str]:
    """The layers whose outputs a block adds to the residual stream."""
    for norms in _POST_NORMS:
        if all(f"{block}.{norm}" in model.modules for norm in norms):
            return [f"{block}.{norm}" for norm in norms]
    by_child: dict[str, list[str]] = {}
    for name in model.inside(block):
        if not model.is_vector(name):
            by_child.setdefault(name.removeprefix(f"{block}.").split(".")[0], []).append(name)
    ends: list[str] = []
    for child, names in by_child.items():
        module = model.modules.get(f"{block}.{child}")
        found = [parent_of(name) for name in names if _BRANCH_END.search(name)]
        if isinstance(module, nn.Sequential):
            found = [parent_of(names[-1])]
        if not found and len(names) > 1:
            ends = []
            break
        # nn.MultiheadAttention uses its out_proj without calling it.
        ends += [f"{block}.{child}"] if isinstance(module, nn.MultiheadAttention) else found
    if not ends or block in ends:
        raise NoBranchesError(
            f"Cannot find the residual branches of {block}. Name the last layer of each, as in "
            f'branches=["{any_layer(block)}.mlp.out"], or use rule="mup", which has no depth rule.'
        )
    return list(dict.fromkeys(ends))
