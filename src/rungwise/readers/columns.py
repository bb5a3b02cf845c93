"""Which column of a run table holds which quantity."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rungwise.core.errors import InputError

_LOSS_SPLITS = "val valid validation eval evaluation test"

# Per quantity, tiers of names after `plain_name`. An earlier tier beats a later one.
ALIASES: dict[str, tuple[str, ...]] = {
    "params": (
        "parameters n_params num_params n_parameters num_parameters param_count parameter_count "
        "total_params total_parameters params_total model_params model_size",
        "n size",
    ),
    "params_non_embedding": (
        "non_embedding_params non_embedding_parameters nonembedding_params non_emb_params "
        "params_no_embed params_no_embedding params_non_embed n_non_embedding",
    ),
    "active_params": ("active_parameters params_active activated_params n_active", "na"),
    "tokens": (
        "n_tokens num_tokens train_tokens training_tokens total_tokens tokens_seen tokens_trained "
        "token_count consumed_tokens num_input_tokens_seen",
        "d",
    ),
    "flops": ("flop compute training_flop training_flops train_flops total_flops", "c"),
    "lr": ("base_lr",),
    "batch_tokens": (
        "batch_size_tokens tokens_per_batch tokens_per_step global_batch_tokens batch_in_tokens "
        "batch_size_in_tokens",
    ),
    "batch_sequences": (
        "batch_size_sequences sequences_per_batch batch_seqs batch_samples batch_size_in_sequences",
    ),
    "batch": ("global_batch_size global_batch total_batch_size gbs", "batch_size bs bsz"),
    "seq_len": (
        "sequence_length seq_length seqlen context_length context_len block_size max_seq_len "
        "max_seq_length n_ctx",
    ),
    "steps": (
        "train_steps training_steps total_steps num_steps n_steps global_step",
        "max_steps iterations iters train_iters max_iters ti",
    ),
    "weight_decay": ("wd",),
    "loss": (
        " ".join(f"final_{split}_loss" for split in _LOSS_SPLITS.split()),
        " ".join(f"{split}_loss loss_{split}" for split in _LOSS_SPLITS.split()),
        "final_loss smooth_loss smoothed_loss lm_loss cross_entropy",
        "final_train_loss train_loss training_loss",
    ),
    "unique_tokens": ("unique_data",),
    "optimizer": ("optimiser optimizer_name optimizer_type optim_name", "optim opt"),
    "status": ("state",),
    "trunk": ("trunk_id", "run_id", "run run_name name"),
}
LABELS = frozenset({"optimizer", "status", "trunk"})
COUNTS = frozenset(ALIASES) - LABELS - {"lr", "weight_decay", "loss"}

_UNIT_WORDS = {
    "k": 1e3, "thousands": 1e3, "m": 1e6, "million": 1e6, "millions": 1e6,
    "b": 1e9, "bn": 1e9, "billion": 1e9, "billions": 1e9, "t": 1e12, "trillions": 1e12,
}  # fmt: skip
_UNIT_ENDING = re.compile(rf"(.+?)(?:_in)?_({'|'.join(_UNIT_WORDS)})")
_SCALED = re.compile(r"(.+?)\s*\*\s*([1-9]\d*\.?\d*(?:[eE]\+?\d{1,2})?)")
_LONGEST_NAME = 200
_NESTED_RANK = 10  # "optimizer.lr" gives way to any name that matches whole
_RANKS = {
    name.replace("_", ""): (quantity, rank)
    for quantity, tiers in ALIASES.items()
    for rank, tier in enumerate((quantity, *tiers))
    for name in tier.split()
}
# These tie with `lr`: beside one of them, a tracker's `lr` is often the schedule's last value.
_RANKS |= dict.fromkeys(
    ("learningrate", "peaklr", "maxlr", "peaklearningrate", "maxlearningrate"), ("lr", 0)
)


@dataclass(frozen=True)
class Match:
    """A column that holds a quantity, after multiplying by `factor`."""

    quantity: str
    column: str
    factor: float = 1.0
    rank: float = -1  # lower is surer; the user's own mapping is surest


def plain_name(name: str) -> str:
    """A header without its case and punctuation.

    >>> plain_name(" Eval/Loss "), plain_name("Params (M)")
    ('eval_loss', 'params_m')
    """
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def recognise(column: str) -> Match | None:
    """What a header says of itself, units included.

    >>> recognise("Params (M)").factor, recognise("config.optimizer.lr").quantity
    (1000000.0, 'lr')
    """
    path = re.split(r"[./]", column) if len(column) <= _LONGEST_NAME else []
    for start in range(len(path)):
        name, factor = plain_name("_".join(path[start:])), 1.0
        if name.replace("_", "") not in _RANKS and (unit := _UNIT_ENDING.fullmatch(name)):
            name, factor = unit[1], _UNIT_WORDS[unit[2]]
        quantity, rank = _RANKS.get(name.replace("_", ""), ("", 0))
        misleads = start > 0 and _misleads_when_nested(column, quantity, name)
        if quantity and not misleads and (factor == 1 or quantity in COUNTS):
            lower_case_letter = len(name) == 1 and column.islower()  # d is often the width
            rank += _NESTED_RANK * (start > 0)
            return Match(quantity, column, factor, rank + lower_case_letter / 2)
    return None


def _misleads_when_nested(column: str, quantity: str, name: str) -> bool:
    logged_rate = quantity == "lr" and "/" in column  # the last value logged, not the peak
    of_evaluation = set(plain_name(column).split("_")) & set(_LOSS_SPLITS.split())
    vague = quantity in ("status", "trunk") or name in ("n", "d", "c", "na", "size")
    return logged_rate or vague or (bool(of_evaluation) and quantity != "loss")


def find_column(name: str, header: Sequence[str]) -> str | None:
    """The column that a user means: spelled exactly, or alike but for case and punctuation."""
    alike = [column for column in header if plain_name(column) == plain_name(name)]
    return name if name in header else alike[0] if len(alike) == 1 else None


def split_factor(mapped: str) -> tuple[str, float | None]:
    """A mapping's column and its unit.

    >>> split_factor("size*1e6"), split_factor("smooth loss")
    (('size', 1000000.0), ('smooth loss', None))
    """
    scaled = _SCALED.fullmatch(mapped)
    return (scaled[1], float(scaled[2])) if scaled else (mapped, None)


def require_quantity(name: str, option: str) -> None:
    if name not in ALIASES:
        raise InputError(f"{option} names {name!r}, which is none of: {', '.join(ALIASES)}.")


def describe_header(wanted: str, header: Sequence[str]) -> str:
    """The columns that a user may have meant, for a message."""
    shown = difflib.get_close_matches(wanted, header, n=15, cutoff=0)
    listed = ", ".join(repr(column[:40]) for column in header if column in shown)
    return f"Its columns {'include' if len(header) > len(shown) else 'are'} {listed}."


def match_columns(header: Sequence[str], mapping: Mapping[str, str]) -> dict[str, list[Match]]:
    """Per quantity, the surest columns. More than one means a tie."""
    matches = []
    for quantity, mapped in mapping.items():
        name, factor = split_factor(mapped)
        if column := find_column(name, header):
            own = recognise(column)
            matches.append(Match(quantity, column, factor or (own.factor if own else 1.0)))
    taken = {match.column for match in matches}
    matches += [match for name in header if name not in taken and (match := recognise(name))]
    surest: dict[str, list[Match]] = {}
    for match in sorted(matches, key=lambda match: match.rank):
        tied = surest.setdefault(match.quantity, [])
        if not tied or tied[0].rank == match.rank:
            tied.append(match)
    return surest
