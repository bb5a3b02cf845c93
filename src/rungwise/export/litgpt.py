"""litgpt: YAML for `litgpt pretrain`."""

import math

import yaml

from rungwise.core.errors import InputError
from rungwise.export import code
from rungwise.export.job import Export, Job

GPUS_PER_NODE = 8
_USAGE = """
    Run this file in place of the litgpt command:

        python planned.py pretrain MODEL_NAME --config litgpt.yaml
"""

_LAUNCHER = """
def planned_lr(learning_rate, it, warmup_iters, max_iters, min_lr):
    return learning_rate * lr_factor(it * STEPS // max_iters)  # litgpt counts micro-batches


litgpt.pretrain.get_lr = planned_lr

if __name__ == "__main__":
    main()
"""
_IMPORTS = "import math\n\nimport litgpt.pretrain\nfrom litgpt.__main__ import main"


def export_litgpt(job: Job) -> Export:
    job.refuse_ramp("litgpt")
    job.refuse_z_loss("litgpt")
    if needs := job.model_needs:
        raise InputError(
            f"litgpt sets one rate and its own initialization, so it cannot follow {needs[0]}. "
            "Export to hf, megatron, torchtitan, deepspeed or torch."
        )
    settings, shape, ranks = job.settings, job.plan.target.shape, job.layout.data_parallel
    floor = _cosine_floor(job)
    job.require_code("litgpt's YAML", [job.schedule_need] * (floor is None))
    train = {
        "global_batch_size": job.sequences,
        "micro_batch_size": job.layout.micro_batch_sequences,
        "max_seq_length": job.plan.target.seq_len,
        "max_tokens": settings.tokens,
        "max_norm": settings.clip_norm or math.inf,
        "lr_warmup_steps": settings.schedule.warmup_steps,
        "min_lr": (floor or 0.0) * settings.lr,
    } | ({"tie_embeddings": shape.tied_embeddings} if shape else {})
    adamw = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "betas": [settings.beta1, settings.beta2],
        "eps": settings.epsilon,
    }
    nodes = ranks // GPUS_PER_NODE if ranks % GPUS_PER_NODE == 0 else 1
    config = {
        "devices": ranks // nodes,
        "num_nodes": nodes,
        "train": train,
        "optimizer": {"class_path": "torch.optim.AdamW", "init_args": adamw},
    }
    notes = [
        f"For {ranks} GPU(s); litgpt shrinks a batch that another number does not divide.",
        "litgpt also decays the norm gains, which the plan does not.",
    ]
    if not job.with_code and job.accumulation > 1:
        notes.append("Its rate runs less than one step ahead of the plan's; --code FILE is exact.")
    companion = code.module(_USAGE, _IMPORTS, code.schedule_code(job), _LAUNCHER)
    text = "".join(f"# {note}\n" for note in notes) + yaml.safe_dump(config, sort_keys=False)
    return Export(text, companion if job.with_code else None, tuple(notes))


def _cosine_floor(job: Job) -> float | None:
    """The floor with which litgpt's one schedule is the plan's. A floor of 1 holds the peak."""
    plain = job.plain_schedule
    if not plain or plain.warmup_start:
        return None
    if not plain.decay_steps:
        return 1.0
    return plain.floor if plain.curve == "cosine" and not plain.hold_steps else None
