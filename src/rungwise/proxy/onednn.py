"""fp32 matrix products through oneDNN, for AMD CPUs, on which torch's MKL is slow.

No setting of torch does this. Replacing the kernel of `mm` reaches eager code, backward passes and
compiled blocks alike, and changes no model.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FEWEST_MULTIPLICATIONS = 2**22  # below this, oneDNN's set-up per call outweighs its speed


@cache
def _is_amd() -> bool:
    described = Path("/proc/cpuinfo")
    return described.exists() and "AuthenticAMD" in described.read_text()


def prefers_onednn() -> bool:
    """`torch.backends.mkldnn.enabled = False` keeps MKL."""
    return _is_amd() and torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()


def _suits(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.ndim == right.ndim == 2
        and left.shape[1] == right.shape[0]
        and left.shape[0] * right.numel() >= FEWEST_MULTIPLICATIONS
        and (right.is_contiguous() or right.T.is_contiguous())
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


@contextmanager
def onednn_products() -> Iterator[None]:
    """Within, for the whole process."""
    plain, plain_out = (torch.library.get_kernel(f"aten::{op}", "CPU") for op in ("mm", "mm.out"))

    def mm(keys: Any, left: Tensor, right: Tensor) -> Any:
        return _product(left, right) if _suits(left, right) else plain.call_boxed(keys, left, right)

    def mm_out(keys: Any, left: Tensor, right: Tensor, *, out: Tensor) -> Any:
        if _suits(left, right) and out.shape == (left.shape[0], right.shape[1]):
            return out.copy_(_product(left, right))
        return plain_out.call_boxed(keys, left, right, out=out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl("mm", mm, "CPU", with_keyset=True)
            library.impl("mm.out", mm_out, "CPU", with_keyset=True)
        yield
