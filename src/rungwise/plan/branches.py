"""The price of several horizons: branches off one WSD trunk, against a cosine run for each."""

from collections.abc import Iterable
from dataclasses import dataclass

from rungwise.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class BranchPrice:
    horizons: tuple[int, ...]
    forks: tuple[int, ...]  # where each branch leaves the trunk
    branched: int
    separate: int

    @property
    def saved_share(self) -> float:
        return 1 - self.branched / self.separate


def price_branches(horizons: Iterable[int], decay_share: float = 0.2) -> BranchPrice:
    """Costs are in the horizons' own unit. The trunk is paid for once, up to the last fork.

    >>> price = price_branches([25, 50, 100])
    >>> price.branched, price.separate, round(price.saved_share, 3)
    (115, 175, 0.343)
    """
    ends = tuple(sorted(set(horizons)))
    if not ends or ends[0] <= 0:
        raise InputError("Give at least one horizon, each above 0.")
    if not 0 <= decay_share <= 1:
        raise InputError(f"The decay share is {decay_share:g}. Give a number from 0 to 1.")
    forks = tuple(end - round(end * decay_share) for end in ends)
    decays = sum(ends) - sum(forks)
    return BranchPrice(horizons=ends, forks=forks, branched=forks[-1] + decays, separate=sum(ends))
