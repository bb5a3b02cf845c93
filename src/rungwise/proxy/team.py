"""The processes that train one model together. A team of one never communicates."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, distributed

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes files and reports."""
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def take_largest(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)

    def poll(self, value: Value) -> list[Value]:
        """Every rank's value, once all have come this far."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values
