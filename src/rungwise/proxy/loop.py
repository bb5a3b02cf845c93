"""Train one trial, or the branches of one trunk, from wherever an earlier attempt got to."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rungwise.core.divergence import WINDOW_STEPS
from rungwise.core.errors import InputError
from rungwise.core.sentry import Sentry
from rungwise.core.trial import Outcome, Trial
from rungwise.corpus.tokens import Corpus
from rungwise.laws.noise import NoiseSample, noise_scale
from rungwise.nn.guard import Watch
from rungwise.proxy import metrics
from rungwise.proxy.checkpoint import Checkpoint, DamagedCheckpointError
from rungwise.proxy.hardware import explaining_shortages
from rungwise.proxy.onednn import onednn_products, prefers_onednn
from rungwise.proxy.readiness import LoopOptions, compile_failures, ready_learner
from rungwise.proxy.scoring import task_scores

__all__ = ["VALIDATION_SEQUENCES", "LoopOptions", "train_trial"]

VALIDATION_SEQUENCES = 512
CURVE_POINTS = 200


@explaining_shortages()
def train_trial(
    trial: Trial,
    corpus: Corpus,
    options: LoopOptions,
    *,
    checkpoint: Path,
    trunk_checkpoint: Path | None = None,
    metrics_log: Path | None = None,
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
    corpus.tasks.require_fit(trial.seq_len)
    stored, trunk = _stored(checkpoint, trial, options), None
    if trunk_checkpoint and not stored:
        stored, trunk = _stored(trunk_checkpoint, trial, options, is_trunk=True), trunk_checkpoint
        if stored and stored.furthest_step > trial.fork_step:  # a longer sibling's, to be kept
            stored = trunk = None
    is_cpu_fp32 = (options.device.type, trial.precision) == ("cpu", "fp32")
    with onednn_products() if is_cpu_fp32 and prefers_onednn() else nullcontext():
        run = _Run(trial, corpus, options, stored, metrics_log)
        del stored
        if trunk:
            run.advance(trial.fork_step, trunk, save_last=True)
        run.advance(trial.recipe.steps, checkpoint, save_last=not trunk_checkpoint)
        return run.outcome()


def _stored(
    path: Path, trial: Trial, options: LoopOptions, *, is_trunk: bool = False
) -> Checkpoint | None:
    team = options.team
    team.poll(None)  # the leader may still be writing it
    try:
        stored = Checkpoint.load(path) if path.exists() else None
    except DamagedCheckpointError:
        if not options.set_damaged_aside:
            raise
        stored = None
    if len(set(team.poll(stored and stored.seconds))) > 1:
        raise InputError(
            f"Not all processes see the same {path}. Use a folder that all nodes share."
        )
    if not stored and team.leads and path.exists():
        aside = path.replace(path.with_suffix(".damaged"))
        logging.getLogger(__name__).warning(
            "%s was damaged, and is now %s. Its run goes on from an earlier point.",
            path,
            aside.name,
        )
    step = stored.furthest_step if stored and not is_trunk else 0
    if stored and stored.trial.history_id(step) != trial.history_id(step):
        raise InputError(
            f"{path} belongs to a run with other settings "
            f"({'; '.join(stored.trial.differences(trial))}). Use another output folder."
        )
    return stored


class _Run:
    def __init__(
        self,
        trial: Trial,
        corpus: Corpus,
        options: LoopOptions,
        stored: Checkpoint | None,
        metrics_log: Path | None,
    ) -> None:
        self.trial, self.corpus, self.options, self.metrics_log = (
            trial,
            corpus,
            options,
            metrics_log,
        )
        # Another micro-batch would round differently.
        earlier = stored.micro_batch_tokens if stored else None
        micro_batch_tokens = options.micro_batch_tokens or earlier
        self.learner = ready_learner(trial, corpus.pad_id, options, micro_batch_tokens)
        self.sentry = Sentry(active=trial.guard, most_rate_cuts=options.most_rate_cuts)
        self.watch = Watch(self.learner.state, self.learner.restore, self.sentry)
        shape = trial.recipe.steps // WINDOW_STEPS, len(NoiseSample._fields)
        self.noise, self.seconds = torch.full(shape, torch.nan, device=options.device), 0.0
        self._usable_sequences = corpus.usable_tokens(trial.seq_len) // trial.seq_len
        if stored:
            self.learner.restore(stored.state)
            self.watch.resume(stored.history, stored.guard, stored.snapshots)
            self.noise[: len(stored.noise)], self.seconds = stored.noise, stored.seconds
        self._dropped_sequences = self._count_dropped()
        if metrics_log and options.team.leads:
            metrics.cut_back(metrics_log, self.watch.steps + self.sentry.memory.dropped_batches)

    def advance(self, end_step: int, checkpoint: Path, *, save_last: bool) -> None:
        watch, saved_at = self.watch, time.monotonic()
        while watch.steps < end_step and not self.sentry.memory.diverged:
            started, first = time.monotonic(), watch.steps
            # A GPU is waited for only between windows.
            for step in range(first, min(end_step, (first // WINDOW_STEPS + 1) * WINDOW_STEPS)):
                self._update(step)
            watch.history()
            if self.metrics_log:
                self._log(self.metrics_log, first)
            self._review()
            now = time.monotonic()
            self.seconds += now - started
            self.options.on_progress(self.trial.recipe.tokens_before(watch.steps))
            is_last = watch.steps == end_step or self.sentry.memory.diverged
            is_due = self.options.team.poll(now - saved_at > self.options.checkpoint_seconds)[0]
            if (is_last and save_last) or is_due:
                self._save(checkpoint)
                saved_at = time.monotonic()

    def _update(self, step: int) -> None:
        learner, batch = self.learner, self._batch(step)
        learner.begin_step(step)
        if (step + 1) % WINDOW_STEPS:
            loss, norm = learner.combine(learner.accumulate(batch))
        else:
            loss, sample = learner.accumulate_with_noise(batch)
            loss, norm = learner.combine(loss)
            if sample is not None:
                self.noise[step // WINDOW_STEPS] = torch.cat([sample, norm.square()[None]])
        lr_factor = self.trial.recipe.lr_factor_at(step) * self.watch.lr_factor
        learner.apply(lr_factor, norm, self.watch.admits(loss, norm))

    def _batch(self, step: int) -> torch.Tensor:
        recipe, seq_len = self.trial.recipe, self.trial.seq_len
        first = recipe.tokens_before(step) // seq_len + self._dropped_sequences
        count = recipe.batch_tokens_at(step) // seq_len
        first %= self._usable_sequences - count + 1  # rollbacks can use the data up
        ids = self.corpus.train_sequences(first, count, seq_len=seq_len, seed=self.trial.seed)
        return torch.from_numpy(ids)

    def _count_dropped(self) -> int:
        before = self.trial.recipe.tokens_before
        rollbacks = (one for one in self.sentry.memory.interventions if one.to_step is not None)
        tokens = sum(before(one.step) - before(one.to_step or 0) for one in rollbacks)
        return tokens // self.trial.seq_len

    def _review(self) -> None:
        known = len(self.sentry.memory.interventions)
        self.watch.review()
        for intervention in self.sentry.memory.interventions[known:]:
            self._dropped_sequences = self._count_dropped()
            self.options.on_notice(str(intervention))

    def _log(self, path: Path, first: int) -> None:
        recipe, window = self.trial.recipe, self.sentry.history[first:]
        rows: list[dict[str, Any]] = [
            {
                "step": step + 1,
                "batch_number": step + 1 + self.sentry.memory.dropped_batches,
                "tokens": recipe.tokens_before(step + 1),
                "loss": loss,
                "lr": recipe.lr * recipe.lr_factor_at(step) * self.watch.lr_factor,
                "grad_norm": norm,
                "skipped": not made,
            }
            for step, (loss, norm, made) in enumerate(window.tolist(), first)
        ]
        probe = self.corpus.validation_sequences(1, seq_len=self.trial.seq_len)[:, :-1]
        rows[-1] |= self.learner.largest_logits(torch.from_numpy(probe).to(self.options.device))
        rows[-1]["clip_share"] = float((window[:, 1] > (recipe.clip_norm or np.inf)).mean())
        rows[-1] |= {f"weight_norm/{n}": norm for n, norm in self.learner.weight_norms().items()}
        if self.options.team.leads:
            metrics.append(path, rows)

    def _save(self, path: Path) -> None:
        is_over = self.watch.steps == self.trial.recipe.steps > self.trial.fork_step
        checkpoint = Checkpoint(
            trial=self.trial,
            state=self.learner.state(),
            history=self.watch.history(),
            guard=self.sentry.memory,
            snapshots={} if is_over or self.sentry.memory.diverged else self.watch.snapshots,
            noise=self.noise[: self.watch.steps // WINDOW_STEPS],
            seconds=self.seconds,
            micro_batch_tokens=self.learner.micro_batch_sequences * self.trial.seq_len,
        )
        if self.options.team.leads:
            checkpoint.save(path)

    def outcome(self) -> Outcome:
        recipe, seq_len, steps, loss = self.trial.recipe, self.trial.seq_len, self.watch.steps, None
        if not self.sentry.memory.diverged:
            held_out = self.corpus.validation_sequences(VALIDATION_SEQUENCES, seq_len=seq_len)
            measured = self.learner.evaluate(torch.from_numpy(held_out))
            loss = measured if np.isfinite(measured) else None
        losses, interventions = self.watch.history()[:, 0], self.sentry.interventions
        parts = np.array_split(np.arange(steps), min(steps, CURVE_POINTS))
        curve = [(recipe.tokens_before(int(part[-1]) + 1), losses[part].mean()) for part in parts]
        samples = [NoiseSample(*row) for row in self.noise[len(self.noise) // 2 :].tolist()]
        samples = [sample for sample in samples if sample.parts > 1]  # padding can empty a part
        caveats = list(compile_failures)
        needed = recipe.tokens_before(steps) // seq_len + self._dropped_sequences
        if needed > self._usable_sequences:
            repeated = (needed - self._usable_sequences) * seq_len
            caveats.append(
                f"Rollbacks used up the data, so about {repeated:,} tokens were repeats."
            )
        return Outcome(
            status="diverged" if loss is None else "rescued" if interventions else "finished",
            loss=loss,
            steps=steps,
            seconds=self.seconds,
            tokens_per_second=recipe.tokens_before(steps) / self.seconds,
            curve=tuple((tokens, round(mean, 4)) for tokens, mean in curve if np.isfinite(mean)),
            noise_scale_tokens=None if loss is None else noise_scale(samples),
            interventions=interventions,
            scores={} if loss is None else task_scores(self.learner, self.corpus.tasks),
            caveats=tuple(caveats),
        )
