"""Which device and precision to train with."""

import ctypes
import errno
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rungwise.core.errors import RunError
from rungwise.core.trial import Precision

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def best_precision() -> Precision:
    """bf16 where the hardware multiplies in it. Emulated, it is slower than fp32."""
    if gpu_count():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16" if native else "fp32"


def claim_device(*, slot: int = 0, threads: int | None = None) -> torch.device:
    """Set this process up for training: on GPU number `slot`, or on the CPU."""
    if threads:
        torch.set_num_threads(threads)
    if gpus := gpu_count():
        torch.cuda.set_device(slot % gpus)
        return torch.device("cuda", slot % gpus)
    # Vanishing softmax weights and moments would otherwise take the CPU's slow path.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations in the process, or each step faults all their pages in again.
        for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, 1 << 30)
    return torch.device("cpu")


@contextmanager
def releasing_the_cpu() -> Iterator[None]:
    """Undo `claim_device` for a caller who goes on computing in this process."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def explaining_shortages() -> Iterator[None]:
    """A lack of memory or disk says nothing about a recipe, so it must never become a loss."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"The disk has no room for the run's files ({error}). Earlier checkpoints and results "
            "are intact: free some space, and run the same command again."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"The run is out of memory ({str(error) or 'on the host':.160}). No loss was recorded. "
            "Use a smaller micro-batch, fewer workers, or several processes with fsdp sharding."
        ) from None
