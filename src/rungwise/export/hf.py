"""Hugging Face: keywords for `TrainingArguments`."""

import json
from collections.abc import Mapping

from rungwise.export import code
from rungwise.export.job import Export, Job

_USAGE = """
    Use PlannedTrainer in place of Trainer, with a newly built model and the exported keywords:

        args = TrainingArguments(output_dir="out", **json.load(open("hf.json")))
        PlannedTrainer(model=model, args=args, train_dataset=dataset).train()
"""

_TRAINER = """
class PlannedTrainer(Trainer):
    def __init__(self, model, *args, **kwargs):
        folded = prepare(model)
        super().__init__(model, *args, **kwargs)
        if self.is_deepspeed_enabled:
            hook_gradients(folded)
        sequences = self.get_total_train_batch_size(self.args)
        if sequences != batch_sequences(0):
            raise ValueError(
                f"This launch has {sequences} sequences per step, and the plan "
                f"{batch_sequences(0)}. Export again with the right --gpus."
            )

    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients and not self.is_deepspeed_enabled:
            unfold_gradients(self.model)
        return loss

    def create_optimizer(self, model=None):
        if self.optimizer is None:
            self.optimizer = build_optimizer(self.model if model is None else model)
        return self.optimizer

    def create_scheduler(self, num_training_steps, optimizer=None):
        if self.lr_scheduler is None:
            self.lr_scheduler = build_scheduler(optimizer or self.optimizer)
        return self.lr_scheduler
"""


def export_hf(job: Job) -> Export:
    job.refuse_ramp("Trainer")
    job.refuse_z_loss("Trainer")
    settings, schedule = job.settings, _schedule(job)
    job.require_code("TrainingArguments", job.model_needs + [job.schedule_need] * (not schedule))
    name, options = schedule or ("constant", {})
    keywords = {
        "learning_rate": settings.lr,
        "weight_decay": settings.weight_decay,
        "adam_beta1": settings.beta1,
        "adam_beta2": settings.beta2,
        "adam_epsilon": settings.epsilon,
        "max_grad_norm": settings.clip_norm,
        "max_steps": settings.steps,
        "per_device_train_batch_size": job.layout.micro_batch_sequences,
        "gradient_accumulation_steps": job.accumulation,
        "warmup_steps": settings.schedule.warmup_steps,
        "lr_scheduler_type": name,
        "lr_scheduler_kwargs": options,
    }
    imports = f"{code.TORCH_IMPORTS}\nfrom transformers import Trainer"
    parts = (*code.torch_parts(job), code.BUILD_OPTIMIZER, code.HOOK_GRADIENTS, _TRAINER)
    note = (
        f"For exactly {job.layout.data_parallel} data-parallel device(s), and sequences packed to "
        f"{job.plan.target.seq_len} tokens. Trainer multiplies the batch by the devices that it "
        "finds: for another number, export again with --gpus."
    )
    companion = code.module(_USAGE, imports, *parts) if job.with_code else None
    return Export(json.dumps(keywords, indent=2) + "\n", companion, (note,))


def _schedule(job: Job) -> tuple[str, Mapping[str, object]] | None:
    """The scheduler that gives the plan's rate at every step, if transformers has one."""
    plain = job.plain_schedule
    if plain is None or plain.curve == "exponential":
        return None
    if not plain.warmup_start and not plain.decay_steps:
        return "constant_with_warmup", {}
    if not plain.warmup_start and not plain.hold_steps and plain.floor < 1:
        if plain.curve == "cosine":
            floor = {"min_lr_rate": plain.floor}
            return ("cosine_with_min_lr", floor) if plain.floor else ("cosine", {})
        if plain.curve == "linear":
            floor = {"lr_end": plain.floor * job.settings.lr, "power": 1.0}
            return ("polynomial", floor) if plain.floor else ("linear", {})
    if plain.warmup_steps and plain.warmup_start != plain.floor:
        return None  # its WSD warms up from the floor
    options = {"num_decay_steps": plain.decay_steps, "decay_type": plain.curve}
    return "warmup_stable_decay", options | {"min_lr_ratio": plain.floor}
