"""Measure one model: each layer's initial output, and what its own update does to it.

A layer is run again on the very input that it first saw. What changes is then its own doing, so a
fault shows where it is and not in every layer after it; and the change is proportional to the
rate, so a tiny rate hides nothing.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rungwise.core.check import Quantity
from rungwise.nn.anatomy import Anatomy, parent_of
from rungwise.nn.models import logits_of

Kind = Literal["table", "matrix", "vector", "head", "attention", "stream", "blocks"]
STEPS = 3


@dataclass(frozen=True)
class Probe:
    layer: str
    kind: Kind
    quantity: Quantity


@dataclass(frozen=True)
class Readings:
    values: dict[Probe, float]
    output_widths: dict[str, int]


@dataclass
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor | None = None

    @property
    def first_input(self) -> Tensor | None:
        given = (*self.args, *self.kwargs.values())
        first = next((value for value in given if isinstance(value, Tensor)), None)
        return first if first is not None and first.is_floating_point() else None


def _typical(values: Tensor) -> float:
    """The median over tokens of their RMS: one token that changes expert does not decide it."""
    rows = values.double().reshape(-1, values.shape[-1]).square().mean(-1).sqrt()
    return float(rows[rows != 0].median()) if rows.any() else 0.0


def _first_tensor(output: Any) -> Tensor | None:
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def _cloned(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.clone() if isinstance(value, Tensor) else value for value in args)


class _AttentionLogits(TorchFunctionMode):
    """Sees the logits that attention really uses, wherever its scale comes from."""

    def __init__(self, running: list[str]) -> None:
        super().__init__()
        self._running = running
        self.sizes: dict[str, float] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, logits = kwargs or {}, None
        name = getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention":
            given = dict(zip(("query", "key"), args, strict=False)) | kwargs
            query, key = given["query"], given["key"]
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
            logits = query @ key.mT * (kwargs.get("scale") or query.shape[-1] ** -0.5)
        elif name == "baddbmm" and "batch1" in kwargs:  # before ALiBi is added
            logits = kwargs["batch1"] @ kwargs["batch2"] * kwargs.get("alpha", 1)
        elif name == "softmax" and args and args[0].ndim == 4:
            logits = args[0]
        if logits is not None and self._running:
            # Below the diagonal: above it lies the mask, and on it a token meets itself.
            seen = logits[torch.ones_like(logits, dtype=torch.bool).tril(-1) & (logits > -1e4)]
            self.sizes.setdefault(self._running[-1], _typical(seen))
        return func(*args, **kwargs)


@contextmanager
def _recording(model: Anatomy, running: list[str]) -> Iterator[dict[str, _Call]]:
    """Each module's first call, in the order in which the calls end."""
    begun: dict[str, _Call] = {}
    calls: dict[str, _Call] = {}

    def before(name: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        running.append(name)
        begun[name] = _Call(_cloned(args), dict(kwargs))

    def after(name: str, _: nn.Module, __: Any, output: Any) -> None:
        running.pop()
        if (tensor := _first_tensor(output)) is not None and name not in calls:
            calls[name] = begun[name]
            calls[name].output = tensor.clone()

    with ExitStack() as hooks:
        for name, module in model.modules.items():
            first = module.register_forward_pre_hook
            hooks.enter_context(first(partial(before, name), prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield calls


def measure(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, *, by_block: bool
) -> Readings:
    """Train for a few steps on one batch. Read each layer, or else the blocks taken together."""
    anatomy, running = Anatomy(model.eval()), list[str]()
    attention = _AttentionLogits(running)
    with torch.no_grad(), _recording(anatomy, running) as calls, attention:
        logits = logits_of(anatomy.model, inputs)
    targets = torch.randint(logits.shape[-1], logits.shape[:-1]).flatten()
    for _ in range(STEPS):
        optimizer.zero_grad()
        predicted = logits_of(anatomy.model, inputs).flatten(0, -2)
        functional.cross_entropy(predicted, targets.to(logits.device)).backward()
        optimizer.step()

    def change(name: str) -> float:
        call = calls[name]
        with torch.no_grad():
            again = _first_tensor(anatomy.modules[name](*_cloned(call.args), **call.kwargs))
        assert again is not None and call.output is not None
        return _typical(again - call.output)

    if by_block:
        return Readings(_block_values(anatomy, calls, change), {})
    values = _layer_values(anatomy, calls, change, logits)
    values |= {Probe(name, "attention", "initial"): size for name, size in attention.sizes.items()}
    widths = {
        name: call.output.shape[-1] for name, call in calls.items() if call.output is not None
    }
    return Readings(values, widths)


def _layer_values(
    model: Anatomy, calls: Mapping[str, _Call], change: Callable[[str], float], logits: Tensor
) -> dict[Probe, float]:
    owned: dict[str, list[str]] = {}
    for name in model.weights:
        owned.setdefault(parent_of(name), []).append(name)
    layers = [name for name in calls if name in owned]
    values = {}
    for name in layers:
        call, given = calls[name], calls[name].first_input
        assert call.output is not None
        size = _typical(call.output)
        kind: Kind = "vector" if all(map(model.is_vector, owned[name])) else "matrix"
        unit = 1.0
        if given is None:
            kind = "table"
        elif name == layers[-1] and call.output.numel() == logits.numel():
            # The model's own code may scale the logits after the head.
            kind, unit = "head", size / _typical(logits) if size else 1.0
        elif kind == "matrix":
            unit = _typical(given) or 1.0
        values[Probe(name, kind, "initial")] = size / unit
        if any(model.weights[weight].requires_grad for weight in owned[name]):
            values[Probe(name, kind, "update")] = change(name) / unit
    entry = (
        calls[model.blocks[0]].first_input if model.blocks and model.blocks[0] in calls else None
    )
    if entry is not None:
        values[Probe(f"input of {model.blocks[0]}", "stream", "initial")] = _typical(entry)
    return values


def _block_values(
    model: Anatomy, calls: Mapping[str, _Call], change: Callable[[str], float]
) -> dict[Probe, float]:
    """Branches start independent and add in squares; their updates are aligned and add up."""
    values = {}
    for stack, blocks in model.stacks.items():
        added, changes = [], []
        for name in filter(calls.__contains__, blocks):
            given, output = calls[name].first_input, calls[name].output
            if given is not None and output is not None and given.shape == output.shape:
                added.append(_typical(output - given))
                changes.append(change(name))
        if added:
            values[Probe(f"{stack}.*", "blocks", "initial")] = math.hypot(*added)
            values[Probe(f"{stack}.*", "blocks", "update")] = sum(changes)
    return values
