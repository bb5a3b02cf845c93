"""The coordinator: train round after round, store the plan, then verify it."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import ValidationError

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError, require_train_extra
from rungwise.core.files import NotJsonError, sole_writer
from rungwise.core.shape import OwnShape
from rungwise.core.trial import Outcome, Trial, TrunkFiles
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.tokens import Corpus
from rungwise.sweep.execution import TrainerSpec
from rungwise.sweep.extension import continued
from rungwise.sweep.jobs import Heartbeat, Job
from rungwise.sweep.ladder import AnyShape, Ladder, lay_out
from rungwise.sweep.own_trainer import (
    OwnData,
    require_passed,
    require_variants_passed,
    without_silent_mup,
)
from rungwise.sweep.price import Price
from rungwise.sweep.search import Search
from rungwise.sweep.store import Store
from rungwise.sweep.study import Study, read_study, write_example_study
from rungwise.sweep.trunks import Finished, Lattice, Round, Trunk
from rungwise.sweep.workers import Workers

if TYPE_CHECKING:
    from rungwise.sweep.result import SweepResult


@dataclass(frozen=True, kw_only=True)
class Listener:
    """Where a sweep reports as it goes."""

    on_price: Callable[[Price], None] = lambda price: None  # before any training
    on_message: Callable[[str], None] = lambda sentence: None
    on_progress: Callable[[Sequence[Heartbeat]], None] = lambda running: None


_SILENT = Listener()
Stored = TypeVar("Stored", Outcome, Round)


def price_sweep(study: Study | str | Path, out: str | Path) -> Price:
    """The ladders that `run_sweep` would train. Only the data is prepared, and kept for it."""
    study = without_silent_mup(study if isinstance(study, Study) else read_study(study))
    store = Store(Path(out))
    with sole_writer(store.directory), Workers() as pool:
        if not study.variants:
            return Price(ladder=_prepare(study, store, pool)[1])
        ladders = {
            name: _prepare(own, store.of_variant(name), pool)[1]
            for name, own in _variant_studies(study, store, pool).items()
        }
        return Price(ladder=next(iter(ladders.values())), variants=ladders)


def run_sweep(
    study: Study | str | Path,
    out: str | Path,
    *,
    verify: bool = False,
    workers: int | None = None,
    compile: bool = True,
    listener: Listener = _SILENT,
) -> "SweepResult":
    """Train the ladder and recommend the target's recipe. The same call resumes.

    Workers are spawned, so a script calls this under `if __name__ == "__main__":`.
    """
    study = study if isinstance(study, Study) else read_study(study)
    store, with_torch = Store(Path(out)), study.trainer is None
    if study.trainer and not study.trainer.command:
        raise InputError(
            "[trainer] has no command. Give one, or fetch the runs with `rungwise ask` and report "
            "them with `rungwise tell`."
        )
    if with_torch and study.executor.kind == "local":
        require_train_extra("torch", "safetensors")
    pool = Workers(
        study.executor, store.directory, count=workers, compile=compile, with_torch=with_torch
    )
    with sole_writer(store.directory), pool:
        pool.start()
        return conduct(study, store, pool, verify=verify, listener=listener)


def conduct(
    study: Study, store: Store, pool: Workers, *, verify: bool, listener: Listener = _SILENT
) -> "SweepResult":
    """The whole sweep, in a folder that the caller has locked."""
    study = without_silent_mup(study)
    if study.variants:
        from rungwise.sweep.variants import compare_sweeps

        results = {}
        for name, own in _variant_studies(study, store, pool).items():
            listener.on_message(f"Variant {name}.")
            results[name] = conduct(
                own, store.of_variant(name), pool, verify=verify, listener=listener
            )
        return compare_sweeps(store, results)
    listener.on_message("Preparing the data.")
    corpus, ladder, lattice = _prepare(study, store, pool)
    listener.on_price(Price(ladder=ladder))
    if verify:
        corpus.require(study.target.tokens, study.model.seq_len)
    if lattice is None:
        precision = study.training.precision or pool.precision
        lattice = Lattice(ladder=ladder, precision=precision, data_digest=corpus.digest)
    trainer = TrunkTrainer(store, corpus, pool, listener, study.trainer)
    search = _search(lattice, trainer)
    # The plotting library loads only now, so that it delays no job.
    from rungwise.sweep.answer import write_plan, write_result

    plan, fit = write_plan(store, search)
    target = lattice.trial(ladder.target_shape, plan.settings)
    if not trainer.stored(Trunk(trials=(target,))) and verify:
        listener.on_message(f"The prediction is stored in {store.plan_path}. Training the target.")
        trainer.train_target(target)
    return write_result(store, search, plan, fit, target, corpus.tasks.chance)


def run_demo(
    out: str | Path, *, workers: int | None = None, listener: Listener = _SILENT
) -> "SweepResult":
    """The example study, on Python's own standard library, with the target verified."""
    study_path = Path(out, "study.toml")
    if not study_path.exists():
        write_example_study(study_path)
    return run_sweep(study_path, out, verify=True, workers=workers, listener=listener)


@dataclass(frozen=True)
class TrunkTrainer:
    store: Store
    corpus: Corpus | OwnData
    pool: Workers
    listener: Listener = _SILENT
    trainer: TrainerSpec | None = None

    def train(self, trunks: Sequence[Trunk]) -> list[Finished]:
        """Train what has no result yet."""
        stored = [self.stored(trunk) for trunk in trunks]
        waiting = [trunk for trunk, done in zip(trunks, stored, strict=True) if not done]
        # The slowest first, so that the workers end together.
        waiting.sort(key=lambda trunk: (-sum(trunk.flops()), -trunk.trials[-1].recipe.steps))
        self._run([self._job(trunk.label, trunk.trials) for trunk in waiting])
        return [
            done or self.store.finished(trunk) for trunk, done in zip(trunks, stored, strict=True)
        ]

    def train_target(self, trial: Trial) -> None:
        self._run([self._job(f"the target, width {trial.shape.width}", [trial], is_target=True)])

    def stored(self, trunk: Trunk) -> Finished | None:
        files = self.store.files(trunk.trials[0])  # once, since its name is a hash
        found = [self.load(Outcome, files.result(trial)) for trial in trunk.trials]
        return Finished(trunk, tuple(filter(None, found))) if all(found) else None

    def load(self, kind: type[Stored], path: Path) -> Stored | None:
        """None if it is missing, or torn as by a power cut or an interrupted copy."""
        try:
            with suppress(ValidationError):  # the slower way says what is wrong
                return kind.model_validate_json(path.read_bytes())
            return kind.load(path)
        except FileNotFoundError:
            return None
        except NotJsonError:
            path.replace(path.with_suffix(".damaged"))
            self.listener.on_message(f"{path} is damaged. It is set aside, and made again.")
            return None

    def _job(self, label: str, trials: Sequence[Trial], *, is_target: bool = False) -> Job:
        corpus, files = self.corpus, TrunkFiles(self.store.files(trials[0]).directory.absolute())
        files.directory.mkdir(parents=True, exist_ok=True)
        data = corpus.paths if isinstance(corpus, OwnData) else (str(corpus.directory),)
        return Job(label, trials, files, data, is_target, self.trainer)

    def _run(self, jobs: Sequence[Job]) -> None:
        def announce(job: Job) -> None:
            trial = job.trials[-1]
            outcome = self.store.outcome(trial)
            result = "diverged" if outcome.loss is None else f"loss {outcome.loss:.4f}"
            rescue = ", after a rescue" * (outcome.status == "rescued")
            self.listener.on_message(
                f"  {job.label}, {format_count(trial.recipe.tokens)} tokens: {result}{rescue}"
            )

        self.pool.run(jobs, self.listener.on_progress, announce, self.listener.on_message)


def _variant_studies(study: Study, store: Store, pool: Workers) -> dict[str, Study]:
    from rungwise.sweep.variants import variant_studies

    require_variants_passed(study)
    return variant_studies(study, store, lambda own, at: _prepare(own, Store(at), pool)[1])


def _prepare(
    study: Study, store: Store, pool: Workers
) -> tuple[Corpus | OwnData, Ladder, Lattice | None]:
    if any(store.directory.glob(f"variants/*/{store.lattice_path.name}")):
        raise InputError(
            f"{store.directory} holds a study with variants. List them, or use another folder."
        )
    corpus = OwnData.of(study.data) if study.trainer else prepare_corpus(study.data, store.tokens)
    model = study.model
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
        lattice = continued(
            _with_mended_command(lattice, study, store), study, shape_of, corpus.digest
        )
    ladder = lattice.ladder if lattice else lay_out(study, shape_of)
    corpus.require(ladder.lengths_tokens[-1], model.seq_len)
    corpus.tasks.require_fit(model.seq_len)
    if study.trainer:
        require_passed(study.trainer, ladder)
    return corpus, ladder, lattice


def _with_mended_command(lattice: Lattice, study: Study, store: Store) -> Lattice:
    """A trainer's command is free to change until it has given a result."""
    begun = lattice.ladder.study
    if not (begun.trainer and begun.trainer.command and study.trainer):
        return lattice
    jobs = "../../slurm/*.job" if store.directory.parent.name == "variants" else "slurm/*.job"
    if any(any(store.directory.glob(made)) for made in ("trunks/*/*.json", jobs)):
        return lattice
    ladder = lattice.ladder.replace(study=begun.replace(trainer=study.trainer))
    return lattice.replace(ladder=ladder)


def _digest(checkpoint: str) -> str:
    path, digest = Path(checkpoint), hashlib.sha256()
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        with file.open("rb") as weights:
            digest.update(hashlib.file_digest(weights, "sha256").digest())
    return digest.hexdigest()[:16]


def _search(lattice: Lattice, trainer: TrunkTrainer) -> Search:
    store, history, may_refine = trainer.store, list[Finished](), True
    spent = 0.0
    store.adopt(lattice)
    for number in count(1):
        chosen = trainer.load(Round, store.round_path(number))
        if chosen is None:
            chosen = Search(lattice, history).next_round(may_refine=may_refine)
            chosen.save(store.round_path(number))
        if not chosen.trunks:
            if chosen.extension == lattice.extension:
                break
            continue
        trainer.listener.on_message(f"Round {number}, with {spent:.0%} of the budget spent:")
        history += (made := trainer.train(chosen.trunks))
        spent += sum(finished.flops for finished in made) / lattice.ladder.budget_flops
        may_refine &= not (chosen.is_refining and chosen.extension == lattice.extension)
    return Search(lattice, history)
