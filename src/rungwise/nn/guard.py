"""Carry any PyTorch loop through bad batches and loss spikes. `core.sentry` decides."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from rungwise.core.divergence import WINDOW_STEPS
from rungwise.core.errors import InputError, RunError
from rungwise.core.runs import Floats
from rungwise.core.sentry import MOST_RATE_CUTS, RATE_CUT, Memory, Sentry
from rungwise.core.trial import Intervention

FORMAT_VERSION = 1
READ_AT_NO_COST = ("cpu",)  # elsewhere, reading a number waits for the device


class Watch:
    """The guard, for a loop that makes its own updates and can capture and restore its state."""

    def __init__(
        self, capture: Callable[[], Any], restore: Callable[[Any], None], sentry: Sentry
    ) -> None:
        self._capture, self._restore, self.sentry = capture, restore, sentry
        self.steps = 0
        self.snapshots: dict[int, Any] = {}
        self._unread: list[Any] = []

    @property
    def lr_factor(self) -> float:
        return RATE_CUT**self.sentry.memory.rate_cuts

    def admits(self, loss: Tensor, norm: Tensor) -> bool | Tensor:
        """Count a step, and say whether to make its update. A GPU's answer stays on the GPU."""
        self.steps += 1
        is_free, limits = loss.device.type in READ_AT_NO_COST, self.sentry.limits
        values: Any = (loss.item(), norm.item()) if is_free else (loss.float(), norm.float())
        admitted: Any = True
        if self.sentry.active:  # NaN is below no limit
            admitted = (values[0] < limits.loss) & (values[1] < limits.norm)
            admitted = admitted & (values[0] > -math.inf)
        if not is_free:
            flag = admitted.float() if self.sentry.active else torch.ones_like(values[0])
            self._unread.append(torch.stack([*values, flag]))
        else:
            self._unread.append((*values, admitted))
        answer: bool | Tensor = admitted
        return answer

    def history(self) -> Floats:
        """Per step: loss, gradient norm, and 1 if the update was made. It waits for the device."""
        if rows := self._unread:
            rows = torch.stack(rows).tolist() if isinstance(rows[0], Tensor) else rows
            self.sentry.history, self._unread = np.concatenate([self.sentry.history, rows]), []
        return self.sentry.history

    def review(self) -> None:
        """After an update. At the end of a window, it may take a snapshot or go back to one."""
        if self.steps % WINDOW_STEPS:
            return
        self.history()
        if self.sentry.judge() == "roll back":
            self.steps = len(self.sentry.history)
            # An optimizer keeps the very tensors that it is given.
            self._restore(_host_copy(self.snapshots[self.steps]))
        self.snapshots = {
            step: self.snapshots[step] if step in self.snapshots else _host_copy(self._capture())
            for step in self.sentry.memory.snapshots
        }

    def resume(self, history: Floats, memory: Memory, snapshots: Mapping[int, Any]) -> None:
        self.sentry.restore(history, memory)
        self.steps, self.snapshots, self._unread = len(history), dict(snapshots), []


def _host_copy(state: Any) -> Any:
    # deepcopy also takes a scheduler's counters; the memo hands it the tensors, already copied.
    memo: dict[int, Any] = {}
    tree_map_only(Tensor, lambda t: memo.setdefault(id(t), t.detach().to("cpu", copy=True)), state)
    return copy.deepcopy(state, memo)


def step_if(optimizer: torch.optim.Optimizer, admitted: bool | Tensor) -> None:
    """Update or skip, without waiting for the device.

    Only fused optimizers can skip on a tensor's word. The others take a step with no gradient.
    """
    if not isinstance(admitted, Tensor):
        if admitted:
            optimizer.step()
    elif getattr(optimizer, "_step_supports_amp_scaling", False):
        is_first = not optimizer.state
        vars(optimizer)["found_inf"] = (~admitted).float()  # as GradScaler does
        optimizer.step()
        del vars(optimizer)["found_inf"]
        if is_first:  # if it skips, fused SGD leaves its new momentum uninitialized
            for slots in optimizer.state.values():
                _clear_unless(admitted, slots.get("momentum_buffer"))
    else:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                _clear_unless(admitted, weight.grad)
        optimizer.step()


def _clear_unless(admitted: Tensor, tensor: Tensor | None) -> None:
    if tensor is not None:
        getattr(tensor, "_local_tensor", tensor).masked_fill_(~admitted, 0)


class Guard:
    """`guard.step(loss, norm)` takes the place of `optimizer.step()` and `scheduler.step()`.

    A rollback rewinds model, optimizer, scheduler and `guard.steps`. The data simply go on, which
    leaves out the batches around the spike. With several processes, every rank calls `step`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        *,
        most_rate_cuts: int = MOST_RATE_CUTS,
    ) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        parts: list[Any] = [model, optimizer, *([scheduler] if scheduler else [])]

        def restore(states: list[Any]) -> None:
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)

        sentry = Sentry(most_rate_cuts=most_rate_cuts)
        self._watch = Watch(lambda: [part.state_dict() for part in parts], restore, sentry)

    @property
    def steps(self) -> int:
        """How far the schedule has come. Skipped updates count, and a rollback lowers it."""
        return self._watch.steps

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        self._watch.history()
        return self._watch.sentry.interventions

    def step(self, loss: Tensor, grad_norm: Tensor) -> None:
        """`grad_norm` is from before clipping, as `clip_grad_norm_` returns it.

        Raises `RunError` once the run has diverged beyond rescue.
        """
        watch = self._watch
        if hasattr(grad_norm, "full_tensor"):  # sharded
            grad_norm = grad_norm.full_tensor()
        loss, grad_norm = loss.detach().reshape(()), grad_norm.detach().reshape(())
        if distributed.is_initialized():  # all ranks must decide alike
            both = torch.stack([loss.float(), grad_norm.float()])
            distributed.all_reduce(both)
            loss, grad_norm = both / distributed.get_world_size()
        groups = self._optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * watch.lr_factor
        step_if(self._optimizer, watch.admits(loss, grad_norm))
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        if self._scheduler:
            self._scheduler.step()
        watch.review()
        if watch.sentry.memory.diverged:
            raise RunError(
                f"The run has diverged by step {self.steps:,}, and rolling back does not help. "
                "Lower the rate, lengthen the warm-up, or check the data."
            )

    def state_dict(self) -> dict[str, Any]:
        """For an exact resume. It holds up to two snapshots of the model and the optimizer."""
        return {
            "format_version": FORMAT_VERSION,
            "history": torch.from_numpy(self._watch.history()),
            "memory": self._watch.sentry.memory.model_dump_json(),
            "snapshots": self._watch.snapshots,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"This is not a guard's state of format {FORMAT_VERSION}. Give what "
                "Guard.state_dict() returned."
            )
        memory = Memory.model_validate_json(state["memory"])
        self._watch.resume(state["history"].cpu().numpy(), memory, state["snapshots"])
