"""DeepSpeed: the JSON config."""

import json

from rungwise.export import code
from rungwise.export.job import Export, Job

_USAGE = """
    hook_gradients(prepare(model))
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=param_groups(dict(model.named_parameters())),
        lr_scheduler=build_scheduler,
        config="deepspeed.json",
    )
    for step in range(STEPS):
        engine.set_train_batch_size(batch_sequences(step))
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(...)  # one micro-batch's mean loss{z}
            engine.step()
"""


def export_deepspeed(job: Job) -> Export:
    settings, scheduler = job.settings, _scheduler(job)
    needs = job.model_needs + [job.schedule_need] * (not scheduler)
    needs += ["a batch ramp"] * bool(settings.batch_ramp) + ["a z-loss"] * bool(settings.z_loss)
    job.require_code("DeepSpeed's JSON", needs)
    adamw = {
        "lr": settings.lr,
        "betas": [settings.beta1, settings.beta2],
        "eps": settings.epsilon,
        "weight_decay": settings.weight_decay,
    }
    config = {
        "train_batch_size": job.sequences,
        "train_micro_batch_size_per_gpu": job.layout.micro_batch_sequences,
        "gradient_accumulation_steps": job.accumulation,
        "gradient_clipping": settings.clip_norm,
        "optimizer": {"type": "AdamW", "params": adamw},
    }
    notes = [
        f"For {job.layout.data_parallel} data-parallel GPU(s). Run {settings.steps} steps, with "
        f"sequences of {job.plan.target.seq_len} tokens."
    ]
    companion = None
    if job.with_code:
        usage = _USAGE.format(z=" plus z_loss(logits)" if settings.z_loss else "")
        companion = code.module(
            usage, code.TORCH_IMPORTS, *code.torch_parts(job), code.HOOK_GRADIENTS
        )
    else:
        config["scheduler"] = scheduler
        notes.append(
            "DeepSpeed's warm-up runs up to one step behind the plan's, and it decays every "
            "parameter that you pass, norm gains too. --code FILE removes both differences."
        )
    return Export(json.dumps(config, indent=2) + "\n", companion, tuple(notes))


def _scheduler(job: Job) -> dict[str, object] | None:
    """Its counter starts at -1. Cosine's decay allows for that, and the other two do not."""
    plain, settings = job.plain_schedule, job.settings
    if not plain or plain.warmup_start or plain.warmup_steps < 3:
        return None
    params: dict[str, object] = {"warmup_type": "linear"}
    linear = {"warmup_min_lr": 0.0, "warmup_max_lr": settings.lr}
    linear |= {"warmup_num_steps": plain.warmup_steps - 1}
    if not plain.decay_steps:
        return {"type": "WarmupLR", "params": params | linear}
    if not plain.hold_steps and plain.curve == "linear" and not plain.floor:
        params |= {"total_num_steps": settings.steps - 1}
        return {"type": "WarmupDecayLR", "params": params | linear}
    if not plain.hold_steps and plain.curve == "cosine":
        params |= {"total_num_steps": settings.steps, "warmup_num_steps": plain.warmup_steps}
        params |= {"warmup_min_ratio": 0.0, "cos_min_ratio": plain.floor}
        return {"type": "WarmupCosineLR", "params": params}
    return None
