"""Conditions on rows, such as dataset=c4 or params<5e8."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rungwise.core.errors import InputError
from rungwise.readers.numbers import parse_number

_CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*")
_ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Filter:
    text: str
    column: str
    relation: str
    values: tuple[str, ...]  # = and != take several, split at |

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := _CONDITION.fullmatch(text)):
            raise InputError(f"The filter {text!r} is not like dataset=c4 or params<5e8.")
        values = tuple(value.strip(" '\"") for value in parts[3].split("|"))
        return cls(text, parts[1], parts[2], values)

    def keeps(self, cells: NDArray[Any]) -> NDArray[np.bool_]:
        """Which cells pass. Text is compared without regard to case."""
        if not len(cells):
            return np.zeros(0, dtype=bool)
        if self.relation in _ORDERINGS:
            if cells.dtype.kind != "f" or len(self.values) > 1:
                raise InputError(
                    f"The filter {self.text!r} needs a column of numbers and one bound."
                )
            return np.asarray(_ORDERINGS[self.relation](cells, self._numbers()[0]))
        if cells.dtype.kind == "f":
            close = np.isclose(cells[:, None], self._numbers(), rtol=1e-9, atol=0, equal_nan=True)
            equal = np.asarray(close.any(axis=1))
        else:
            wanted = {value.casefold() for value in self.values}
            equal = np.array([cell.casefold() in wanted for cell in cells], dtype=bool)
        return ~equal if self.relation == "!=" else equal

    def _numbers(self) -> list[float]:
        try:
            return [parse_number(value) for value in self.values]
        except ValueError:
            raise InputError(
                f"The filter {self.text!r} needs a number, since {self.column} holds numbers."
            ) from None
