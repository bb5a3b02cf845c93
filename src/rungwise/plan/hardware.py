"""Fitting a batch to GPUs; time, cost and memory."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveFloat

from rungwise.core.counts import Count
from rungwise.core.errors import InputError
from rungwise.core.plan import Layout
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.laws.sizes import RunSize
from rungwise.plan.architecture import Architecture

GpuName = Literal["a100", "h100", "h200", "b200"]
# Dense bf16 TFLOP/s and GB, as NVIDIA lists them for the SXM boards.
GPUS: dict[GpuName, tuple[float, float]] = {
    "a100": (312, 80),
    "h100": (989, 80),
    "h200": (989, 141),
    "b200": (2250, 180),
}
MICRO_BATCH_TOKENS = 16_384  # enough to keep a GPU busy
STATE_BYTES = 16  # per parameter in mixed precision: weights, master copy, gradient, two moments


class Hardware(Record):
    gpus: Count | None = None
    model_parallel: Count = 1  # GPUs that share one micro-batch: tensor x pipeline x context
    micro_batch_sequences: Count | None = None
    gpu: GpuName = "h100"
    mfu: float = Field(default=0.4, gt=0, le=1)
    tokens_per_gpu_second: PositiveFloat | None = None  # measured; replaces gpu and mfu
    price_per_gpu_hour: PositiveFloat | None = None

    @property
    def data_parallel(self) -> int:
        if (self.gpus or 1) % self.model_parallel:
            raise InputError(
                f"--model-parallel {self.model_parallel} does not divide --gpus {self.gpus or 1}. "
                "Make the GPUs a multiple of it."
            )
        return (self.gpus or 1) // self.model_parallel

    @property
    def flops_per_gpu_second(self) -> float:
        return GPUS[self.gpu][0] * 1e12 * self.mfu

    def throughput(self, flops_per_token: float) -> float:
        """Tokens per second on one GPU."""
        return self.tokens_per_gpu_second or self.flops_per_gpu_second / flops_per_token


def round_sequences(wanted: float, hardware: Hardware, *, ramp: bool = False) -> int:
    """The nearest batch that divides evenly, with as many factors of two as come nearly free."""
    unit = hardware.data_parallel * (hardware.micro_batch_sequences or 1)
    tolerance = 0.05 if hardware.gpus or ramp else 0.01
    best = max(1, round(wanted / unit)) * unit
    while (unit := 2 * unit) <= wanted * (1 + tolerance):
        if abs((rounded := round(wanted / unit) * unit) / wanted - 1) <= tolerance:
            best = rounded
    return best


def choose_layout(
    batches: list[int], *, data_parallel: int, micro_batch: int | None, most: int
) -> Layout:
    """A split of all `batches`, in sequences, with the largest micro-batch up to `most`."""
    for size in [micro_batch] if micro_batch else range(max(1, most), 0, -1):
        if not any(batch % (size * data_parallel) for batch in batches):
            return Layout(micro_batch_sequences=size, data_parallel=data_parallel)
    raise InputError(
        f"A batch of {' or '.join(map(str, batches))} sequences does not split into "
        f"{data_parallel} data-parallel GPUs x micro-batches of {micro_batch or 1}. Choose numbers "
        "that divide it, or plan again with --gpus, which rounds the batch and adjusts the rate."
    )


def _activation_bytes(model: Architecture, hardware: Hardware) -> float:
    """Per token: 34 bytes per unit of width and layer (arXiv:2205.05198), and fp32 logits."""
    size = model.dimensions
    return (34 * size.width * size.depth + 6 * model.vocab) / hardware.model_parallel


def largest_micro_batch(run: RunSize, model: Architecture | None, hardware: Hardware) -> int:
    tokens: float = MICRO_BATCH_TOKENS
    if model:
        free = 0.9e9 * GPUS[hardware.gpu][1] - STATE_BYTES * run.model.params / (hardware.gpus or 1)
        tokens = min(tokens, free / _activation_bytes(model, hardware))
    return int(tokens // run.seq_len)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Memory assumes bf16, flash attention, states sharded over all GPUs and no recomputation."""

    gpus: int
    basis: str
    gpu_hours: float
    hours: float
    seconds_per_step: float
    price: float | None
    weights_gb: float  # in bf16
    states_gb_per_gpu: float
    activations_gb_per_gpu: float | None
    fits_in_memory: bool
    kv_cache_bytes_per_token: int | None  # in bf16


def estimate_cost(
    run: RunSize, recipe: Recipe, layout: Layout, model: Architecture | None, hardware: Hardware
) -> Cost:
    gpus = hardware.gpus or 1
    speed = hardware.throughput(run.model.flops_per_token(run.seq_len))
    gpu_hours = recipe.tokens / speed / 3600
    states = STATE_BYTES * run.model.params / gpus / 1e9
    micro_tokens = layout.micro_batch_sequences * run.seq_len
    activations = micro_tokens * _activation_bytes(model, hardware) / 1e9 if model else None
    assumed = f"{hardware.gpu} at an assumed {hardware.mfu:.0%} of its peak"
    return Cost(
        gpus=gpus,
        basis="your measured speed" if hardware.tokens_per_gpu_second else assumed,
        gpu_hours=gpu_hours,
        hours=gpu_hours / gpus,
        seconds_per_step=recipe.batch_tokens / (speed * gpus),
        price=hardware.price_per_gpu_hour and hardware.price_per_gpu_hour * gpu_hours,
        weights_gb=2 * run.model.params / 1e9,
        states_gb_per_gpu=states,
        activations_gb_per_gpu=activations,
        fits_in_memory=states + (activations or 0) <= GPUS[hardware.gpu][1],
        kv_cache_bytes_per_token=2 * model.kv_values_per_token if model else None,
    )
