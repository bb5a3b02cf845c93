"""Whether a proxy is a valid stand-in for its target."""

from dataclasses import dataclass

from rungwise.core.errors import InputError
from rungwise.plan.described import DescribedRun

_TRAITS = ("block design", "RoPE base", "tokenizer", "data", "optimizer", "precision")


@dataclass(frozen=True)
class StandIn:
    mismatches: tuple[str, ...]
    unchecked: tuple[str, ...]  # the traits that one of the two files does not state

    @property
    def caveats(self) -> list[str]:
        found = [
            f"The proxy is not a valid stand-in. {mismatch} Tune a proxy that matches."
            for mismatch in self.mismatches
        ]
        if self.unchecked:
            found.append(
                f"Not checked, since both files must state them: {', '.join(self.unchecked)}. "
                "The transfer assumes that they are the same."
            )
        return found


def check_stand_in(proxy: DescribedRun, target: DescribedRun) -> StandIn:
    """Refuses an optimizer that the rules are not for. Other mismatches are only named."""
    small, large = (run.model.design | run.context for run in (proxy, target))
    large.setdefault("optimizer", "adamw")  # which is what the plan will say
    mismatches = tuple(
        f"Mismatch in {trait}: the proxy has {_shown(small[trait])}, "
        f"the target {_shown(large[trait])}."
        for trait in small
        if trait in large and _plain(small[trait]) != _plain(large[trait])
    )
    for side, traits in (("proxy", small), ("target", large)):
        if _plain(traits.get("optimizer", "adamw")) != "adamw":
            raise InputError(
                f"The {side}'s optimizer is {traits['optimizer']!r}, and these rules hold for "
                f"AdamW only. Use AdamW for both. {' '.join(mismatches)}".strip()
            )
    return StandIn(mismatches, tuple(t for t in _TRAITS if t not in small or t not in large))


def _plain(value: object) -> object:
    if not isinstance(value, str):
        return value
    return value.strip().lower().replace("bfloat", "bf").replace("float", "fp")


def _shown(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return "it" if value else "none"
    return f"{value:,.12g}" if isinstance(value, int | float) else repr(value)
