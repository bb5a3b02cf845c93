"""From a trial and the options to a learner that is compiled, sharded and sized."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rungwise.core.errors import InputError
from rungwise.core.sentry import MOST_RATE_CUTS
from rungwise.core.shape import OwnShape
from rungwise.core.trial import Sharding, Trial
from rungwise.proxy.decoder_learner import DecoderLearner
from rungwise.proxy.gpu import CudaRecorder, Graphed, can_be_graphed, measure_micro_batch
from rungwise.proxy.kernels import Kernels, compiled_kernels
from rungwise.proxy.learner import MICRO_BATCH_TOKENS, Learner
from rungwise.proxy.own_model import OwnLearner
from rungwise.proxy.team import Team

MEASURED_ON = ("cuda",)  # a CPU's best micro-batch is known, and a timing would cost exact repeats

compile_failures: list[str] = []  # a process tries only once
_knees: dict[object, int] = {}  # and measures each model only once


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """How to run, as opposed to what to run."""

    device: torch.device
    team: Team = Team()  # noqa: RUF009 (frozen)
    sharding: Sharding = "ddp"
    compile: bool = True
    micro_batch_tokens: int | None = None
    checkpoint_seconds: float = 300.0
    set_damaged_aside: bool = False  # in a sweep, nobody is there to delete a checkpoint
    most_rate_cuts: int = MOST_RATE_CUTS
    on_progress: Callable[[int], None] = lambda tokens_seen: None
    on_notice: Callable[[str], None] = lambda sentence: None

    @property
    def is_sharded(self) -> bool:
        return self.sharding == "fsdp" and self.team.size > 1


def require_shardable(trial: Trial) -> None:
    if trial.recipe.optimizer == "muon" or trial.recipe.qk_clip:
        raise InputError(
            "Muon and QK-clip need whole matrices, and fsdp gives each process a slice. Use ddp "
            "sharding, or another optimizer and no qk_clip."
        )


def ready_learner(
    trial: Trial, pad_id: int | None, options: LoopOptions, micro_batch_tokens: int | None
) -> Learner:
    device, team = options.device, options.team
    if device.type == "cuda":
        gc.collect()  # an earlier trial's graphs hold memory, and must not be freed in a capture
    learner = _compiled(trial, pad_id, options, micro_batch_tokens)
    if options.is_sharded:  # one rank's lack of memory in a measurement would hang the others
        return learner
    if not micro_batch_tokens and device.type in MEASURED_ON:
        most = -(-trial.recipe.batch_tokens // (trial.seq_len * team.size))
        key = trial.shape, trial.seq_len, trial.precision, trial.start, most
        if key not in _knees:
            _knees[key] = measure_micro_batch(learner, most)
        learner.micro_batch_sequences = min(team.poll(_knees[key]))
    if device.type == "cuda" and can_be_graphed(trial):
        learner.replay = Graphed(learner.add_gradient, CudaRecorder())
    learner.team = team
    return learner


def _compiled(
    trial: Trial, pad_id: int | None, options: LoopOptions, micro_batch_tokens: int | None
) -> Learner:
    if not micro_batch_tokens:
        # Until it is measured, a size that fits in any memory and is not a special case of one.
        small = max(MICRO_BATCH_TOKENS["cpu"], 2 * trial.seq_len)
        is_measured = options.device.type in MEASURED_ON and not options.is_sharded
        micro_batch_tokens = small if is_measured else MICRO_BATCH_TOKENS[options.device.type]

    def build(kernels: Kernels) -> Learner:
        device = torch.device("cpu") if options.is_sharded else options.device
        batching = {"pad_id": pad_id, "micro_batch_tokens": micro_batch_tokens}
        learner: Learner = (
            OwnLearner(trial, device, **batching)
            if isinstance(trial.shape, OwnShape)
            else DecoderLearner(trial, device, kernels, **batching)
        )
        if not options.is_sharded:
            return learner
        from rungwise.proxy.sharded import ShardedLearner  # FSDP is slow to import

        return ShardedLearner(learner, options.device, options.team)

    if options.compile and not compile_failures and not isinstance(trial.shape, OwnShape):
        learner = build(compiled_kernels())
        try:
            learner.warm_up()
            return learner
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().splitlines()[0][:200]
            compile_failures.append(
                f"Training uncompiled, which is slower, because compilation failed ({cause}). "
                "A C++ compiler such as g++ makes it possible."
            )
            options.on_notice(compile_failures[0])
    return build(Kernels())
