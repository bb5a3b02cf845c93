"""The optimizer that a table's runs used. Their rates and losses hold for no other."""

from rungwise.core.errors import InputError
from rungwise.core.runs import RunTable
from rungwise.readers.numbers import is_blank
from rungwise.readers.reading import cell_labels

_ADAMW_NAMES = ("adam", "fused_adam", "fusedadam")  # Megatron's and DeepSpeed's


def optimizer_of(table: RunTable) -> str | None:
    """None if the table does not say. Refuses a table that mixes optimizers."""
    labels = dict.fromkeys(cell_labels(table.extra.get("optimizer", ())))
    named = {label.casefold(): label for label in labels if not _is_unnamed(label)}
    kinds = [_kind(name) for name in named]
    # Where only some rows name one, those that do not usually ran the default.
    partly = any(map(_is_unnamed, labels)) and set(kinds) - {"adamw"}
    if len({"adamw" if name.startswith("adamw_") else name for name in named}) > 1 or partly:
        listed = ", ".join(
            [*named.values()][:8]
            + ["unnamed ones, which --set optimizer=NAME names"] * bool(partly)
        )
        raise InputError(
            f"The runs mix optimizers ({listed}), and one law cannot describe them. Choose one, "
            f'as in --where "optimizer={next(iter(named.values()))}", fit each with '
            "`rungwise fit --by optimizer`, or rank them with `rungwise compare --by optimizer`."
        )
    return kinds[0] if kinds else None


def _is_unnamed(label: str) -> bool:
    return is_blank(label) or label == "nan"


def _kind(name: str) -> str:
    """Transformers names its implementations adamw_torch, adamw_torch_fused and so on."""
    return "adamw" if name in _ADAMW_NAMES or name.startswith("adamw_") else name
