"""Megatron-LM: flags for pretrain_gpt.py, one a line."""

from rungwise.core.errors import InputError
from rungwise.export import code
from rungwise.export.job import Export, Job

Flags = dict[str, object]  # True: a flag without a value
_WSD_STYLES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "minus_sqrt"}

_USAGE = """
    Launch Megatron's script through this file, from the root of Megatron-LM:

        torchrun ... planned.py pretrain_gpt.py $(cat megatron.args) ...
"""
_IMPORTS = """
    import math
    import runpy
    import sys

    sys.path.insert(0, "")

    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import transformer_config
    from megatron.core.utils import init_method_normal
    from megatron.training import training
"""

_SCHEDULE = """
def planned_lr(self, group):
    return group.get("max_lr", self.max_lr) * lr_factor_after(self.num_steps * SEQ_LEN)


OptimizerParamScheduler.get_lr = planned_lr
"""

_INIT = '''
def output_init(std, num_layers, width_mult=1.0, multiplier=2.0):
    """As the other hidden matrices, where Megatron would divide by sqrt(2 x layers)."""
    return init_method_normal(std / math.sqrt(width_mult))


transformer_config.scaled_init_method_normal = output_init
transformer_config.mup_scaled_init_method_normal = output_init
'''

_MUP = '''
def mup_overrides(config, mup_width_mult, stock=training.get_mup_config_overrides, **options):
    """Keep the hidden matrices' rate x decay, and leave every group the epsilon of the flags."""
    overrides = stock(config=config, mup_width_mult=mup_width_mult, **options)
    for override in overrides.values():
        override["wd_mult"] = mup_width_mult
        override.pop("eps", None)
    return overrides


training.get_mup_config_overrides = mup_overrides
'''

_LAUNCH = """
if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def export_megatron(job: Job) -> Export:
    job.refuse_z_loss("Megatron")
    if "branch" in job.multipliers:
        raise InputError(
            "Megatron has no multiplier on residual branches, which CompleteP needs for another "
            "depth. Tune at the target's depth, or export to hf, torchtitan, deepspeed or torch."
        )
    settings, schedule = job.settings, _schedule_flags(job)
    job.require_code("Megatron's flags", job.model_needs + [job.schedule_need] * (not schedule))
    flags = _model_flags(job) | _batch_flags(job)
    flags |= {
        "optimizer": "adam",
        "lr": settings.lr,
        "weight-decay": settings.weight_decay,
        "adam-beta1": settings.beta1,
        "adam-beta2": settings.beta2,
        "adam-eps": settings.epsilon * job.plan.scaling().groups["hidden"].epsilon,
        "clip-grad": settings.clip_norm,
    }
    flags |= schedule or {"lr-decay-style": "constant"}
    lines = [f"--{key}" if value is True else f"--{key} {value}" for key, value in flags.items()]
    init, mup = _INIT * bool(code.base_init_std(job)), _MUP * bool(job.multipliers)
    companion = code.module(
        _USAGE, _IMPORTS, code.schedule_code(job), _SCHEDULE, init, mup, _LAUNCH
    )
    note = "Use as: pretrain_gpt.py $(cat FILE), with your own flags for data and parallelism."
    shapeless = (
        "The flags do not describe the whole model, so add your own. A plan made with --model "
        "and a dense Llama or Qwen3 config gets all of them."
    )
    notes = (note,) if job.plan.target.shape else (note, shapeless)
    return Export("\n".join(lines) + "\n", companion if job.with_code else None, notes)


def _model_flags(job: Job) -> Flags:
    flags: Flags = {"attention-dropout": 0.0, "hidden-dropout": 0.0}  # Megatron's default is 0.1
    shape = job.plan.target.shape
    if shape and (shape.experts > 1 or shape.linear_layers):
        raise InputError(
            "The plan's model has experts or linear attention, and the Megatron export writes the "
            "flags of a dense softmax model. Export to hf, torchtitan, deepspeed or torch."
        )
    if size := shape or job.plan.dimensions:
        flags |= {"num-layers": size.depth, "hidden-size": size.width}
    if shape:
        flags |= {
            "ffn-hidden-size": shape.mlp_width,
            "num-attention-heads": shape.heads,
            "group-query-attention": True,
            "num-query-groups": shape.kv_heads,
            "swiglu": True,
            "normalization": "RMSNorm",
            "disable-bias-linear": True,
            "position-embedding-type": "rope",
            "rotary-base": round(shape.rope_theta),
            "max-position-embeddings": job.plan.target.seq_len,
            "qk-layernorm": shape.qk_norm,
            "untie-embeddings-and-output-weights": not shape.tied_embeddings,
        }
    flags["init-method-std"] = code.base_init_std(job) or False
    if size and job.multipliers:
        rule = job.settings.parametrization
        flags |= {"use-mup": True, "mup-base-hidden-size": rule.base_width}
        flags["mup-base-head-dim"] = rule.base_head_size or size.head_size
    return {key: value for key, value in flags.items() if value is not False}


def _batch_flags(job: Job) -> Flags:
    settings, seq_len = job.settings, job.plan.target.seq_len
    flags: Flags = {"seq-length": seq_len, "micro-batch-size": job.layout.micro_batch_sequences}
    if not settings.batch_ramp:
        return flags | {"global-batch-size": job.sequences, "train-iters": settings.steps}
    stages, step = [], 0
    for stage in settings.batch_stages:
        stages.append(f"{settings.tokens_before(step)}:{stage.batch_tokens // seq_len}")
        step += stage.steps
    # Megatron takes commas for spaces, and a shell then needs no quotes.
    ramp = ",".join(stages)
    return flags | {"step-batch-size-schedule": ramp, "train-samples": settings.tokens // seq_len}


def _schedule_flags(job: Job) -> Flags | None:
    plain, settings = job.plain_schedule, job.settings
    if not plain or plain.curve not in _WSD_STYLES or plain.warmup_steps == settings.steps:
        return None
    unit = "samples" if settings.batch_ramp else "iters"

    def position(step: int) -> int:
        samples = settings.tokens_before(step) // job.plan.target.seq_len
        return samples if settings.batch_ramp else step

    end = position(settings.steps)
    flags: Flags = {
        "min-lr": plain.floor * settings.lr,
        "lr-warmup-init": plain.warmup_start * settings.lr,
        f"lr-warmup-{unit}": position(plain.warmup_steps),
        f"lr-decay-{unit}": end,  # where the decay ends, not how long it lasts
    }
    if not plain.decay_steps:
        return flags | {"lr-decay-style": "constant"}
    if not plain.hold_steps and plain.curve != "1-sqrt":
        return flags | {"lr-decay-style": plain.curve}
    return flags | {
        "lr-decay-style": "WSD",
        "lr-wsd-decay-style": _WSD_STYLES[plain.curve],
        f"lr-wsd-decay-{unit}": end - position(settings.steps - plain.decay_steps),
    }
