"""Finished runs, as columns."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
ParamsConvention = Literal["params", "params_non_embedding", "active_params"]


@dataclass(frozen=True, kw_only=True)
class RunTable:
    """One row per run. Counts are floats, because 6ND overflows int64. NaN means not known."""

    params: Floats  # N, counted as `params_convention` says
    tokens: Floats
    flops: Floats  # the table's own count, or 6ND
    lr: Floats
    batch_tokens: Floats
    weight_decay: Floats
    loss: Floats  # NaN or infinite: the run diverged
    trunk: NDArray[np.int64]  # branches and checkpoints of one run share a number
    params_convention: ParamsConvention = "params"
    extra: dict[str, NDArray[Any]] = field(default_factory=dict)  # the other columns, by name

    @classmethod
    def of(
        cls,
        *,
        params: ArrayLike,
        tokens: ArrayLike,
        flops: ArrayLike | None = None,
        lr: ArrayLike = np.nan,
        batch_tokens: ArrayLike = np.nan,
        weight_decay: ArrayLike = np.nan,
        loss: ArrayLike = np.nan,
        trunk: ArrayLike | None = None,
        params_convention: ParamsConvention = "params",
        extra: dict[str, NDArray[Any]] | None = None,
    ) -> Self:
        """Build a table from lists or scalars. `trunk` takes any labels."""
        given = (params, tokens, lr, batch_tokens, weight_decay, loss)
        n, d, rate, batch, decay, final = (
            np.array(column, dtype=np.float64, ndmin=1) for column in np.broadcast_arrays(*given)
        )
        return cls(
            params=n,
            tokens=d,
            flops=6 * n * d if flops is None else np.asarray(flops, dtype=np.float64),
            lr=rate,
            batch_tokens=batch,
            weight_decay=decay,
            loss=final,
            trunk=np.arange(len(n)) if trunk is None else np.unique(trunk, return_inverse=True)[1],
            params_convention=params_convention,
            extra=extra or {},
        )

    def __len__(self) -> int:
        return len(self.params)

    def take(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> Self:
        """The rows picked by a mask or by indices."""
        columns: dict[str, Any] = {
            column.name: values[rows]
            for column in fields(self)
            if isinstance(values := getattr(self, column.name), np.ndarray)
        }
        extra = {name: values[rows] for name, values in self.extra.items()}
        return replace(self, **columns, extra=extra)
