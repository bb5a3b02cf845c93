"""The coordinator: train round after round, store the plan, then verify it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError, require_train_extra
from rungwise.core.files import sole_writer
from rungwise.core.shape import OwnShape
from rungwise.core.trial import Trial
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.tokens import Corpus
from rungwise.sweep.answer import SweepResult, write_plan, write_result
from rungwise.sweep.extension import continued
from rungwise.sweep.ladder import AnyShape, Ladder, lay_out
from rungwise.sweep.search import Search
from rungwise.sweep.store import Store
from rungwise.sweep.study import Study, read_study, write_example_study
from rungwise.sweep.trunks import Finished, Lattice, Trunk
from rungwise.sweep.workers import Job, Workers


@dataclass(frozen=True, kw_only=True)
class Listener:
    """Where a sweep reports as it goes."""

    on_ladder: Callable[[Ladder], None] = lambda ladder: None  # before any training
    on_message: Callable[[str], None] = lambda sentence: None
    on_progress: Callable[[int, Job, int], None] = lambda worker, job, tokens_seen: None


_SILENT = Listener()


def price_sweep(study: Study | str | Path, out: str | Path) -> Ladder:
    """The ladder that `run_sweep` would train. Only the data is prepared, and kept for it."""
    store = Store(Path(out))
    with sole_writer(store.directory), Workers() as pool:
        return _prepare(study, store, pool)[1]


def run_sweep(
    study: Study | str | Path,
    out: str | Path,
    *,
    verify: bool = False,
    workers: int | None = None,
    compile: bool = True,
    listener: Listener = _SILENT,
) -> SweepResult:
    """Train the ladder and recommend the target's recipe. The same call resumes.

    Workers are spawned, so a script calls this under `if __name__ == "__main__":`.
    """
    require_train_extra("torch", "safetensors")
    study = study if isinstance(study, Study) else read_study(study)
    store = Store(Path(out))
    with sole_writer(store.directory), Workers(count=workers, compile=compile) as pool:
        pool.start()
        listener.on_message("Preparing the data.")
        corpus, ladder, lattice = _prepare(study, store, pool)
        listener.on_ladder(ladder)
        if verify:
            corpus.require(study.target.tokens, study.model.seq_len)
        if lattice is None:
            precision = study.training.precision or pool.precision
            lattice = Lattice(ladder=ladder, precision=precision, data_digest=corpus.digest)
            lattice.save(store.lattice_path)
        trainer = TrunkTrainer(store, corpus, pool, listener)
        search = _search(lattice, trainer)
        plan, fit = write_plan(store, search)
        target = lattice.trial(ladder.target_shape, plan.settings)
        if verify and not store.is_finished(target):
            listener.on_message(
                f"The prediction is stored in {store.plan_path}. Training the target."
            )
            trainer.train_target(target)
        return write_result(store, search, plan, fit, target)


def run_demo(
    out: str | Path, *, workers: int | None = None, listener: Listener = _SILENT
) -> SweepResult:
    """The example study, on Python's own standard library, with the target verified."""
    study_path = Path(out, "study.toml")
    if not study_path.exists():
        write_example_study(study_path)
    return run_sweep(study_path, out, verify=True, workers=workers, listener=listener)


@dataclass(frozen=True)
class TrunkTrainer:
    store: Store
    corpus: Corpus
    pool: Workers
    listener: Listener = _SILENT

    def train(self, trunks: Sequence[Trunk]) -> list[Finished]:
        """Train what has no result yet."""
        waiting = [trunk for trunk in trunks if not all(map(self.store.is_finished, trunk.trials))]
        # The slowest first, so that the workers end together.
        waiting.sort(key=lambda trunk: (-sum(trunk.flops()), -trunk.trials[-1].recipe.steps))
        self._run([self._job(trunk.label, trunk.trials) for trunk in waiting])
        return [self.store.finished(trunk) for trunk in trunks]

    def train_target(self, trial: Trial) -> None:
        self._run([self._job(f"the target, width {trial.shape.width}", [trial], is_target=True)])

    def _job(self, label: str, trials: Sequence[Trial], *, is_target: bool = False) -> Job:
        return Job(label, trials, self.store.files(trials[0]), self.corpus.directory, is_target)

    def _run(self, jobs: Sequence[Job]) -> None:
        def announce(job: Job) -> None:
            trial = job.trials[-1]
            loss = self.store.outcome(trial).loss
            result = "diverged" if loss is None else f"loss {loss:.4f}"
            self.listener.on_message(
                f"  {job.label}, {format_count(trial.recipe.tokens)} tokens: {result}"
            )

        self.pool.run(jobs, self.listener.on_progress, announce)


def _prepare(
    study: Study | str | Path, store: Store, pool: Workers
) -> tuple[Corpus, Ladder, Lattice | None]:
    study = study if isinstance(study, Study) else read_study(study)
    corpus, model = prepare_corpus(study.data, store.tokens), study.model
    if study.start:
        if corpus.bytes_per_token and not study.data.tokenizer:
            raise InputError(
                "A checkpoint knows only the tokenizer that it was trained with. Set "
                "data.tokenizer to that one."
            )
        study = study.replace(start=study.start.replace(digest=_digest(study.start.checkpoint)))

    def shape_of(width: int, depth: int) -> AnyShape:
        if model.source is None:
            return model.built_in(width, depth, corpus.vocab)
        require_train_extra("torch", "safetensors")
        sizes = width, depth, model.head_size, corpus.vocab, model.seq_len
        described: OwnShape = pool.call("rungwise.proxy.own_model:describe", model.source, *sizes)
        return described

    if lattice := store.stored_lattice():
        lattice = continued(lattice, study, shape_of, corpus.digest)
    ladder = lattice.ladder if lattice else lay_out(study, shape_of)
    corpus.require(ladder.lengths_tokens[-1], model.seq_len)
    return corpus, ladder, lattice


def _digest(checkpoint: str) -> str:
    path, digest = Path(checkpoint), hashlib.sha256()
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        with file.open("rb") as weights:
            digest.update(hashlib.file_digest(weights, "sha256").digest())
    return digest.hexdigest()[:16]


def _search(lattice: Lattice, trainer: TrunkTrainer) -> Search:
    store, history, may_refine = trainer.store, list[Finished](), True
    store.adopt(lattice)
    for number in count(1):
        chosen = store.stored_round(number)
        if chosen is None:
            chosen = Search(lattice, history).next_round(may_refine=may_refine)
            chosen.save(store.round_path(number))
        if not chosen.trunks:
            if chosen.extension == lattice.extension:
                break
            continue
        spent = sum(finished.flops for finished in history) / lattice.ladder.budget_flops
        trainer.listener.on_message(f"Round {number}, with {spent:.0%} of the budget spent:")
        history += trainer.train(chosen.trunks)
        may_refine &= not (chosen.is_refining and chosen.extension == lattice.extension)
    return Search(lattice, history)
