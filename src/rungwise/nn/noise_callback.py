"""The gradient noise scale in a transformers Trainer."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from rungwise.core.errors import InputError
from rungwise.nn.noise import NoiseMeter


class NoiseScaleCallback(TrainerCallback):
    """Adds `noise_scale_tokens`, with `_low` and `_high`, to the training entries of the log."""

    def __init__(self, *, seq_len: int, window_steps: int = 500) -> None:
        self._seq_len, self._window_steps = seq_len, window_steps

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        parts = args.gradient_accumulation_steps * args.world_size
        if parts < 2 or args.fsdp or args.deepspeed:
            raise InputError(
                "The noise scale needs two or more unsharded micro-batches per step. Raise "
                "gradient_accumulation_steps or use DDP, without FSDP or DeepSpeed."
            )
        self._batch_tokens = parts * args.train_batch_size * self._seq_len
        self.meter = NoiseMeter(kwargs["model"].parameters(), window_steps=self._window_steps)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.meter.step(self._batch_tokens)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if "loss" in kwargs["logs"] and (scale := self.meter.estimate()):
            entries = {"": scale.value, "_low": scale.low, "_high": scale.high}
            for log in (kwargs["logs"], state.log_history[-1]):  # the history holds a copy
                log.update({f"noise_scale_tokens{end}": value for end, value in entries.items()})

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.meter.close()
