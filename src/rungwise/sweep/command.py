"""Train a trunk with the user's own command: one launch per run, and never through a shell."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rungwise.core.errors import InputError, RunError
from rungwise.core.files import read_json
from rungwise.core.trial import SCORE_NAME, Trial
from rungwise.sweep.execution import PLACEHOLDER, TrainerSpec
from rungwise.sweep.family import Family, family
from rungwise.sweep.jobs import Job, visible_gpus
from rungwise.sweep.own_trainer import Assignment, checked_scores, reported, unstated

_CURVE_POINTS = 200
_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory|oom.kill", re.I)
Curve = list[tuple[int, float]]


def train_trunk(job: Job, *, slot: int, threads: int, on_progress: Callable[[int], None]) -> None:
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONUNBUFFERED": "1"}
    if gpus := visible_gpus():
        first = slot % len(gpus)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + job.processes])
    for trial in sorted(job.trials, key=lambda trial: trial.recipe.steps):
        if job.trainer and not job.files.result(trial).exists():
            _Launch(job, job.trainer, trial).train(environment)
        on_progress(trial.recipe.tokens)


class _Launch:
    def __init__(self, job: Job, trainer: TrainerSpec, trial: Trial) -> None:
        self.job, self.trainer, self.trial = job, trainer, trial
        self.assignment = Assignment.of(trial, job.data)
        self.folder = Assignment.path(job.study_directory, self.assignment.id).parent
        self.output, self.result = self.folder / "output.log", self.folder / "result.json"
        # Only a fork whose run ended well gets its name, so a torn one is never resumed from.
        self.draft = job.files.directory / "fork.draft"
        self.fork = job.files.directory / f"fork-{trial.fork_step}"
        steps = (int(path.name[5:]) for path in job.files.directory.glob("fork-[0-9]*"))
        self.first_step = max((step for step in steps if step < trial.fork_step), default=0)
        self.source = job.files.directory / f"fork-{self.first_step}"

    def train(self, environment: dict[str, str]) -> None:
        trial, trainer, started = self.trial, self.trainer, time.monotonic()
        with family(self.job.files.directory / ".trainer.lock") as members:
            self._run(self._prepared_words(), members, environment)
        seconds = time.monotonic() - started
        curve, scores = Curve(), dict[str, Any]()
        if "result" in trainer.placeholders:
            loss, scores = self._read_result()
        else:
            loss, curve = self._read_log()
        caveats = unstated(trainer)
        if trainer.loss == "training":
            caveats.append("The losses are the trainer's training losses, not validation losses.")
        if keeps_fork := trainer.resumes and loss is not None:
            if not any(self.draft.iterdir()):
                raise self._failure(f"left no checkpoint in {{save_to}}, {self.draft}")
            shutil.rmtree(self.fork, ignore_errors=True)
            self.draft.rename(self.fork)
        # A result's time includes that of the steps it inherited.
        seconds *= trial.recipe.steps / (trial.recipe.steps - self.first_step)
        outcome = reported(
            trial, loss, seconds=seconds, curve=curve, scores=scores, caveats=caveats
        )
        outcome.save(self.job.files.result(trial))
        shutil.rmtree(self.source if keeps_fork else self.draft, ignore_errors=True)

    def _prepared_words(self) -> list[str]:
        self.assignment.save(self.folder / "trial.json")
        (self.folder / "out").mkdir(exist_ok=True)
        self.result.unlink(missing_ok=True)
        if self.trainer.resumes:
            shutil.rmtree(self.draft, ignore_errors=True)
            self.draft.mkdir()
        values = self.assignment.settings | {
            "python": sys.executable,
            "processes": self.job.processes,
            "out_dir": self.folder / "out",
            "result": self.result,
            "trial": self.folder / "trial.json",
            "resume_from": self.source if self.first_step else "",
            "save_to": self.draft,
        }
        words = (
            PLACEHOLDER.sub(lambda name: _spelled(values[name[1]]), word)
            for word in self.trainer.command
        )
        return [*words, *self.job.executor.arguments]

    def _run(self, words: list[str], members: Family, environment: dict[str, str]) -> None:
        with self.output.open("wb") as output:
            try:
                process = subprocess.Popen(
                    words,
                    cwd=self.trainer.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    process_group=members.group,
                )
            except (FileNotFoundError, PermissionError) as error:
                raise InputError(
                    f"Cannot start trainer.command in {self.trainer.folder}: {error}. Its first "
                    "word must be a program, such as {python}, with one argument per item."
                ) from None
        minutes, size, heard_at = self.job.executor.silent_minutes, 0, time.monotonic()
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=0.5)
            members.note_descendants(process.pid)
            if size != (size := self.output.stat().st_size):
                heard_at = time.monotonic()
            elif process.returncode is None and time.monotonic() - heard_at > 60 * minutes:
                raise self._failure(
                    f"printed nothing for {minutes:g} minutes (executor.silent_minutes), and was "
                    "stopped"
                )
        if status := process.returncode:
            raise self._failure(self._ending(status))

    def _ending(self, status: int) -> str:
        if _OUT_OF_MEMORY.search(self._tail(20_000)):
            return "ran out of memory (executor.arguments can pass it a smaller micro-batch)"
        if status == -signal.SIGKILL:
            return "was killed, as happens when the machine is out of memory"
        tell = ["rungwise", "tell", str(self.job.study_directory), self.assignment.id, "--diverged"]
        return f"exited with status {status} (if the run diverged, say so: {shlex.join(tell)})"

    def _read_result(self) -> tuple[float | None, dict[str, Any]]:
        try:
            fields = read_json(self.result)
        except InputError as error:
            raise self._failure(f"left no usable result ({str(error).rstrip('.')})") from None
        fields = fields if isinstance(fields, dict) else {}
        loss: Any = fields.get("loss")
        is_number = type(loss) in (int, float)
        if fields.get("diverged") is True or (is_number and not math.isfinite(loss)):
            return None, {}
        if not is_number or loss <= 0:
            raise self._failure(
                f'wrote {loss!r:.40} as "loss" in {self.result}, where a positive number or '
                '"diverged": true belongs'
            )
        return float(loss), checked_scores(
            {n: fields[n] for n in filter(SCORE_NAME.fullmatch, fields)}
        )

    def _read_log(self) -> tuple[float | None, Curve]:
        from rungwise.readers.logs import ending  # slow to import
        from rungwise.readers.logs.files import read_logs

        trainer, recipe = self.trainer, self.trial.recipe
        try:
            logs = read_logs(self.folder / "out" / trainer.log if trainer.log else self.output)
        except InputError as error:
            raise self._failure(
                f"left no log that can be read ({str(error).rstrip('.')}); let it write {{result}}"
            ) from None
        if len(logs) > 1:
            raise self._failure(f"left logs of {len(logs)} runs; name one file in trainer.log")
        log = logs[0]
        if ending.find_divergence(log):
            return None, []
        if not log.reaches(recipe.steps) or log.last_step > recipe.steps:
            raise self._failure(f"logged up to step {log.last_step:,.0f} of {recipe.steps:,}")
        is_validated = trainer.loss == "validation"
        loss = (ending.final_validation_loss if is_validated else ending.final_training_loss)(log)
        if loss is None or not 0 < loss < math.inf:
            raise self._failure(f"logged no {trainer.loss} loss at its end (see trainer.loss)")
        shown = log.curve.alive()
        shown = shown.take(slice(None, None, len(shown) // _CURVE_POINTS + 1))
        points = zip(shown.step.tolist(), shown.value.tolist(), strict=True)
        return loss, [(recipe.tokens_before(int(step)), value) for step, value in points if step]

    def _tail(self, length_bytes: int) -> str:
        with self.output.open("rb") as output:
            output.seek(max(0, self.output.stat().st_size - length_bytes))
            return output.read().decode(errors="replace")

    def _failure(self, what: str) -> RunError:
        last = self._tail(300).strip().splitlines()[-1:]
        ending = f", which ends with {last[0]!r}" if last else ""
        return RunError(f"the trainer {what}. See {self.output}{ending}")


def _spelled(value: object) -> str:
    if value is None:
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)
