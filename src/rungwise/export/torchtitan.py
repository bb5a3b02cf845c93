"""torchtitan: a Python function for 0.5, and the TOML of 0.2."""

import json
import math
import textwrap

from rungwise.core.errors import InputError
from rungwise.export import code
from rungwise.export.job import Export, Job

_DECAY_TYPES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}
_WARMUP_NOTE = "torchtitan's warm-up runs one step ahead of the plan's. The rest is equal."

_USAGE = """
    For torchtitan 0.5. Add a recipe for your model here, then launch it with
    --module planned --config recipe:

        def recipe():
            return apply_plan(llama3_8b(seq_len={seq_len}))
"""
_IMPORTS = "from torchtitan.components.optim import AdamW, LRSchedulersContainer"
_EXTENDED_IMPORTS = """
    import math
    import re
    from dataclasses import dataclass

    import torch
    from torchtitan.components.optim import AdamW, GradientClipper, LRSchedulersContainer
    from torchtitan.components.optim.lr_scheduler import _HostLambdaLR
"""

_SCHEDULER = """
class PlannedSchedulers(LRSchedulersContainer):
    @dataclass(kw_only=True, slots=True)
    class Config(LRSchedulersContainer.Config):
        pass

    def __init__(self, config, *, optimizers, training_steps):
        self.schedulers = [_HostLambdaLR(optimizer, lr_factor) for optimizer in optimizers]
"""

_OPTIMIZER = '''
FOLDED = {}


class PlannedAdamW(AdamW):
    """Also draws the weights: it is built after the model, and before a checkpoint is loaded."""

    @dataclass(kw_only=True, slots=True)
    class Config(AdamW.Config):
        pass

    def __init__(self, config, *, params, parallelism_context=None):
        named = dict(zip(params[0]["param_names"], params[0]["params"]))
        whole = not (parallelism_context and parallelism_context.pp_enabled)
        FOLDED.update(initialize(named, whole))
        super().__init__(config, params=param_groups(named, whole))


class PlannedClipper(GradientClipper):
    """Clipping and epsilon see the gradient of the unfolded weight."""

    @dataclass(kw_only=True, slots=True)
    class Config(GradientClipper.Config):
        pass

    def clip_grad_norm_(self, *args, **kwargs):
        for parameter, by in FOLDED.items():
            parameter.grad.mul_(by)
        return super().clip_grad_norm_(*args, **kwargs)
'''


def export_torchtitan(job: Job) -> Export:
    job.refuse_ramp("torchtitan")
    job.refuse_z_loss("torchtitan")
    settings, seq_len, schedule = job.settings, job.plan.target.seq_len, _schedule(job)
    extended = bool(job.model_needs) or not schedule
    lines = [
        *_model_check(job),
        f"config.training.steps = {settings.steps}",
        f"config.training.num_tokens_per_train_step = {settings.batch_tokens}",
    ]
    if job.layout_is_chosen:
        micro_tokens = job.layout.micro_batch_sequences * seq_len
        lines.append(f"config.training.num_tokens_per_microbatch_per_dp_rank = {micro_tokens}")
    lines.append("config.optim.max_norm = " + str(settings.clip_norm or 'float("inf")'))
    lines += _optimizer_lines(job)
    if job.model_needs or not schedule:
        lines.append("config.optim.lr_scheduler = PlannedSchedulers.Config()")
    else:
        options = [f"    {key}={value!r}," for key, value in schedule.items()]
        lines += ["config.optim.lr_scheduler = LRSchedulersContainer.Config(", *options, ")"]
    body = textwrap.indent("\n".join([*lines, "return config"]), "    ")
    parts = [code.schedule_code(job), _SCHEDULER] if extended else []
    parts += [code.groups_code(job), _OPTIMIZER] if job.model_needs else []
    imports = _EXTENDED_IMPORTS if extended else _IMPORTS
    usage = _USAGE.format(seq_len=seq_len)
    text = code.module(usage, imports, *parts, f"def apply_plan(config):\n{body}")
    return Export(text, notes=() if extended else (_WARMUP_NOTE,))


def _model_check(job: Job) -> list[str]:
    seq_len = job.plan.target.seq_len
    lines = [
        f"if config.model.max_context_length != {seq_len}:",
        f'    raise ValueError("Build the base recipe with seq_len={seq_len}.")',
    ]
    if size := job.plan.target.shape or job.plan.dimensions:
        lines += [
            f"if (config.model.dim, len(config.model.layers)) != ({size.width}, {size.depth}):",
            f'    raise ValueError("The plan is for width {size.width} and {size.depth} layers.")',
        ]
    return lines


def _optimizer_lines(job: Job) -> list[str]:
    settings = job.settings
    if job.model_needs:
        return [
            'adamw = PlannedAdamW.Config(pattern=".*", lr=LR, betas=BETAS)',
            "config.optim.optimizer.optimizers = [adamw]",
            "config.optim.gradient_clipper = PlannedClipper.Config()",
        ]
    betas = (settings.beta1, settings.beta2)
    return [
        f"shared = dict(lr={settings.lr}, betas={betas}, eps={settings.epsilon})",
        "config.optim.optimizer.optimizers = [",
        '    AdamW.Config(pattern="norm|bias", weight_decay=0.0, **shared),',
        f'    AdamW.Config(pattern=".*", weight_decay={settings.weight_decay}, **shared),',
        "]",
    ]


def _schedule(job: Job) -> dict[str, object] | None:
    plain = job.plain_schedule
    if not plain or plain.warmup_start or plain.curve not in _DECAY_TYPES:
        return None
    return {
        "warmup_steps": plain.warmup_steps,
        "decay_ratio": plain.decay_steps / job.settings.steps,
        "decay_type": _DECAY_TYPES[plain.curve],
        "min_lr_factor": plain.floor,
    }


def export_torchtitan_toml(job: Job) -> Export:
    job.refuse_ramp("torchtitan")
    job.refuse_z_loss("torchtitan")
    settings, schedule = job.settings, _schedule(job)
    if job.model_needs or not schedule:
        raise InputError(
            f"torchtitan's TOML cannot express {(*job.model_needs, job.schedule_need)[0]}. "
            "Use torchtitan 0.5 and --to torchtitan."
        )
    tables: dict[str, dict[str, object]] = {
        "optimizer": {
            "name": "AdamW",
            "lr": settings.lr,
            "beta1": settings.beta1,
            "beta2": settings.beta2,
            "eps": settings.epsilon,
            "weight_decay": settings.weight_decay,
        },
        "lr_scheduler": schedule,
        "training": {
            "local_batch_size": job.layout.micro_batch_sequences,
            "global_batch_size": job.sequences,
            "seq_len": job.plan.target.seq_len,
            "steps": settings.steps,
            "max_norm": settings.clip_norm or math.inf,
        },
    }
    notes = (_WARMUP_NOTE, "torchtitan 0.2 also decays the norm gains, which the plan does not.")
    lines = [f"# {note}" for note in notes]
    for name, table in tables.items():
        lines += ["", f"[{name}]"]
        for key, value in table.items():
            lines.append(f"{key} = {json.dumps(value) if isinstance(value, str) else value}")
    return Export("\n".join(lines) + "\n", notes=notes)
