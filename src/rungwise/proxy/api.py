"""The trainer's two entry points: one run for a user, and one trunk for a sweep's worker."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rungwise.core.files import sole_writer
from rungwise.core.recipe import Recipe
from rungwise.core.shape import Shape
from rungwise.core.trial import Outcome, Precision, Sharding, Trial, TrunkFiles
from rungwise.corpus.tokens import Corpus
from rungwise.proxy.hardware import best_precision, claim_device, explaining_shortages
from rungwise.proxy.loop import LoopOptions, train_trial


def train(
    corpus: Corpus,
    shape: Shape,
    recipe: Recipe,
    *,
    seq_len: int,
    out: str | Path,
    seed: int = 0,
    precision: Precision | None = None,
    threads: int | None = None,
    compile: bool = True,
    micro_batch_tokens: int | None = None,
    on_progress: Callable[[int], None] = lambda tokens_seen: None,
    on_notice: Callable[[str], None] = lambda sentence: None,
) -> Outcome:
    """Train one model into the folder `out`. The same call resumes an interrupted run."""
    trial = Trial.parse(
        {
            "shape": shape,
            "recipe": recipe,
            "seq_len": seq_len,
            "seed": seed,
            "precision": precision or best_precision(),
            "data_digest": corpus.digest,
        },
        "The run",
    )
    options = LoopOptions(
        device=claim_device(threads=threads),
        compile=compile,
        micro_batch_tokens=micro_batch_tokens,
        on_progress=on_progress,
        on_notice=on_notice,
    )
    with sole_writer(Path(out)):
        outcome = train_trial(
            trial, corpus, options, checkpoint=Path(out, "checkpoint.safetensors")
        )
        outcome.save(Path(out, "result.json"))
    return outcome


def train_trunk(
    trials: Sequence[Trial],
    files: TrunkFiles,
    corpus_directory: Path,
    *,
    slot: int,
    threads: int,
    compile: bool,
    keep_weights: bool,
    on_progress: Callable[[int], None],
    processes: int = 1,
    sharding: Sharding = "ddp",
) -> None:
    """Train the runs of one trunk that have no result yet, shortest first."""
    corpus = Corpus.open(corpus_directory)
    device = claim_device(slot=slot, threads=threads)
    options = LoopOptions(
        device=device, compile=compile, set_damaged_aside=True, on_progress=on_progress
    )
    for trial in sorted(trials, key=lambda trial: trial.recipe.steps):
        if not files.result(trial).exists():
            outcome = train_trial(
                trial,
                corpus,
                options,
                checkpoint=files.checkpoint(trial),
                trunk_checkpoint=None if keep_weights else files.trunk_checkpoint,
            )
            with explaining_shortages():
                outcome.save(files.result(trial))
    if not keep_weights:
        files.remove_checkpoints()
