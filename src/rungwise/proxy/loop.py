"""Train one trial, or the branches of one trunk, from wherever an earlier attempt got to."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rungwise.core.divergence import WINDOW_STEPS, has_diverged
from rungwise.core.errors import InputError
from rungwise.core.shape import OwnShape
from rungwise.core.trial import Outcome, Trial
from rungwise.corpus.tokens import Corpus
from rungwise.laws.noise import NoiseSample, noise_scale
from rungwise.proxy.checkpoint import Checkpoint, DamagedCheckpointError
from rungwise.proxy.decoder_learner import DecoderLearner
from rungwise.proxy.hardware import explaining_shortages
from rungwise.proxy.kernels import Kernels, compiled_kernels
from rungwise.proxy.learner import Learner
from rungwise.proxy.own_model import OwnLearner

VALIDATION_SEQUENCES = 512
CURVE_POINTS = 200

_compile_failures: list[str] = []  # a process tries only once


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """How to run, as opposed to what to run."""

    device: torch.device
    compile: bool = True
    micro_batch_tokens: int | None = None
    checkpoint_seconds: float = 300.0
    set_damaged_aside: bool = False  # in a sweep, nobody is there to delete a checkpoint
    on_progress: Callable[[int], None] = lambda tokens_seen: None
    on_notice: Callable[[str], None] = lambda sentence: None


@explaining_shortages()
def train_trial(
    trial: Trial,
    corpus: Corpus,
    options: LoopOptions,
    *,
    checkpoint: Path,
    trunk_checkpoint: Path | None = None,
) -> Outcome:
    """Resume from a checkpoint if there is one, and train to the end.

    With `trunk_checkpoint`, the steps before the decay are stored there, for longer siblings to go
    on from, and no checkpoint is made of the last step.
    """
    if trial.shape.vocab < corpus.vocab:
        raise InputError(
            f"The data has ids up to {corpus.vocab - 1}, beyond the model's vocabulary of "
            f"{trial.shape.vocab}. Raise the vocabulary to {corpus.vocab}."
        )
    corpus.require(trial.recipe.tokens, trial.seq_len)
    run = _Run(trial, corpus, options)
    if own := _stored(checkpoint, options):
        run.restore(own, checkpoint)
    elif trunk_checkpoint:
        trunk = _stored(trunk_checkpoint, options)
        if not trunk or len(trunk.losses) <= trial.fork_step:
            if trunk:
                run.restore(trunk, trunk_checkpoint)
            run.advance(trial.fork_step, trunk_checkpoint, save_last=True)
    run.advance(trial.recipe.steps, checkpoint, save_last=not trunk_checkpoint)
    return run.outcome()


def _stored(path: Path, options: LoopOptions) -> Checkpoint | None:
    try:
        return Checkpoint.load(path) if path.exists() else None
    except DamagedCheckpointError:
        if not options.set_damaged_aside:
            raise
        aside = path.replace(path.with_suffix(".damaged"))
        logging.getLogger(__name__).warning(
            "%s was damaged, and is now %s. Its run goes on from an earlier point.",
            path,
            aside.name,
        )
        return None


def _ready_learner(trial: Trial, corpus: Corpus, options: LoopOptions) -> Learner:
    batching = {"pad_id": corpus.pad_id, "micro_batch_tokens": options.micro_batch_tokens}
    if isinstance(trial.shape, OwnShape):
        return OwnLearner(trial, options.device, **batching)
    if options.compile and not _compile_failures:
        learner = DecoderLearner(trial, options.device, compiled_kernels(), **batching)
        try:
            learner.warm_up()
            return learner
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().splitlines()[0][:200]
            _compile_failures.append(
                f"Training uncompiled, which is slower, because compilation failed ({cause}). "
                "A C++ compiler such as g++ makes it possible."
            )
            options.on_notice(_compile_failures[0])
    return DecoderLearner(trial, options.device, Kernels(), **batching)


class _Run:
    def __init__(self, trial: Trial, corpus: Corpus, options: LoopOptions) -> None:
        self.trial, self.corpus, self.options = trial, corpus, options
        self.learner = _ready_learner(trial, corpus, options)
        self.losses = torch.zeros(trial.recipe.steps, device=options.device)
        windows = trial.recipe.steps // WINDOW_STEPS
        self.noise = self.losses.new_full((windows, len(NoiseSample._fields)), torch.nan)
        self.step, self.seconds, self.diverged = 0, 0.0, False

    def restore(self, stored: Checkpoint, path: Path) -> None:
        self.step, self.seconds = len(stored.losses), stored.seconds
        if stored.trial.history_id(self.step) != self.trial.history_id(self.step):
            raise InputError(
                f"{path} belongs to a run with other settings "
                f"({'; '.join(stored.trial.differences(self.trial))}). Use another output folder."
            )
        self.learner.restore(stored.weights, stored.optimizer_state)
        self.losses[: self.step] = stored.losses
        self.noise[: len(stored.noise)] = stored.noise
        self._judge()

    def advance(self, end_step: int, checkpoint: Path, *, save_last: bool) -> None:
        saved_at = time.monotonic()
        while self.step < end_step and not self.diverged:
            started = time.monotonic()
            # A GPU is waited for only between windows.
            window_end = min(end_step, (self.step // WINDOW_STEPS + 1) * WINDOW_STEPS)
            while self.step < window_end:
                self._update()
            self._judge()
            now = time.monotonic()
            self.seconds += now - started
            self.options.on_progress(self.trial.recipe.tokens_before(self.step))
            is_last = self.step == end_step or self.diverged
            if (is_last and save_last) or now - saved_at > self.options.checkpoint_seconds:
                self._checkpoint().save(checkpoint)
                saved_at = time.monotonic()

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(
            trial=self.trial,
            weights=self.learner.weights(),
            optimizer_state=self.learner.optimizer.state(),
            losses=self.losses[: self.step],
            noise=self.noise[: self.step // WINDOW_STEPS],
            seconds=self.seconds,
        )

    def _update(self) -> None:
        recipe, seq_len = self.trial.recipe, self.trial.seq_len
        sequences = self.corpus.train_sequences(
            recipe.tokens_before(self.step) // seq_len,
            recipe.batch_tokens_at(self.step) // seq_len,
            seq_len=seq_len,
            seed=self.trial.seed,
        )
        batch = torch.from_numpy(sequences)
        self.learner.begin_step(self.step)
        if (self.step + 1) % WINDOW_STEPS:
            self.losses[self.step] = self.learner.accumulate(batch)
        else:
            self.losses[self.step], sample = self.learner.accumulate_with_noise(batch)
            if sample is not None:
                self.noise[self.step // WINDOW_STEPS] = sample
        self.learner.apply(recipe.lr_factor_at(self.step))
        self.step += 1

    def _judge(self) -> None:
        """Only whole windows count, so that a pause at a fork cannot change the verdict."""
        whole = self.step // WINDOW_STEPS * WINDOW_STEPS
        self.diverged = has_diverged(self.losses[:whole].cpu().double().numpy())

    def outcome(self) -> Outcome:
        recipe, loss = self.trial.recipe, None
        if not self.diverged:
            held_out = self.corpus.validation_sequences(
                VALIDATION_SEQUENCES, seq_len=self.trial.seq_len
            )
            measured = self.learner.evaluate(torch.from_numpy(held_out))
            loss = measured if np.isfinite(measured) else None
        losses = self.losses[: self.step].cpu().double().numpy()
        parts = np.array_split(np.arange(self.step), min(self.step, CURVE_POINTS))
        curve = [(recipe.tokens_before(int(part[-1]) + 1), losses[part].mean()) for part in parts]
        samples = [NoiseSample(*row) for row in self.noise[len(self.noise) // 2 :].tolist()]
        return Outcome(
            status="diverged" if loss is None else "finished",
            loss=loss,
            steps=self.step,
            seconds=self.seconds,
            tokens_per_second=recipe.tokens_before(self.step) / self.seconds,
            curve=tuple((tokens, round(mean, 4)) for tokens, mean in curve if np.isfinite(mean)),
            noise_scale_tokens=None if loss is None else noise_scale(samples),
            caveats=tuple(_compile_failures),
        )
