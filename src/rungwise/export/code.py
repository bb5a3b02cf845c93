"""Python that exports share. It needs only torch, and takes nothing from a plan but numbers."""

import inspect
from pprint import pformat

from rungwise.core.schedules import between, phases
from rungwise.core.trial import default_init_std
from rungwise.export.job import Job

_SCHEDULE = '''
def tokens_before(step):
    tokens = 0
    for steps, batch_tokens in RAMP:
        tokens += min(step, steps) * batch_tokens
        step -= min(step, steps)
    return tokens + step * BATCH_TOKENS


def batch_sequences(step):
    """Over all GPUs. Steps count from 0."""
    return (tokens_before(step + 1) - tokens_before(step)) // SEQ_LEN


def lr_factor_after(tokens):
    for first, last, start, end, curve in PHASES:
        if tokens < last:
            return between(start, end, (tokens - first) / (last - first), curve)
    return end


def lr_factor(step):
    return lr_factor_after(tokens_before(step))
'''

# Each multiplier is folded into the weights that it follows, so a checkpoint is a stock model's.
_FOLDED_INTO = {
    "logits": [r"^(?!.*\.\d+\.).*(norm|ln_f)\w*\."],
    "branch": [r"\.(o_proj|down_proj|c_proj|wo|w2|dense|dense_4h_to_h)(\.|$)"],
    "query": [r"\.q_norm\.", r"\.(q_proj|wq)\."],
}

_GROUPS = '''
def role_of(name, parameter):
    """Blocks are numbered, as in layers.0.mlp. Biases count as gains."""
    in_block = re.search(r"\\.\\d+\\.", name)
    if parameter.ndim < 2:
        return "block_gain" if in_block else "final_gain"
    if in_block:
        return "hidden"
    return "head" if re.search("head|out", name) else "embedding"


def multipliers(named, whole=True):
    """Per parameter name. `whole` is False for one stage of a pipeline."""
    found = {}
    for kind, (value, patterns) in MULTIPLIERS.items():
        matches = ([name for name in named if re.search(pattern, name)] for pattern in patterns)
        names = next(filter(None, matches), [])
        if whole and not names:
            raise ValueError(f"No parameter takes the {kind} multiplier. Edit MULTIPLIERS.")
        found |= dict.fromkeys(names, value)
    return found


def param_groups(named, whole=True):
    """A weight that holds a multiplier takes it on its rate too, and keeps rate x decay."""
    folded, groups = multipliers(named, whole), {}
    for name, parameter in named.items():
        role, by = role_of(name, parameter), folded.get(name, 1.0)
        lr, decay, eps, _ = GROUPS[role]
        empty = {"params": [], "param_names": [], "eps": eps}
        group = groups.setdefault((role, by), empty | {"lr": lr * by, "weight_decay": decay / by})
        group["params"].append(parameter)
        group["param_names"].append(name)
    return list(groups.values())


@torch.no_grad()
def initialize(named, whole=True):
    """Draw a new model's weights and fold the multipliers in. Returns them, per parameter."""
    folded = multipliers(named, whole)
    roles = {name: role_of(name, parameter) for name, parameter in named.items()}
    widths = {named[name].shape[-1] for name in named if roles[name] in ("embedding", "head")}
    if MULTIPLIERS and (widths - {WIDTH} or "hidden" not in roles.values()):
        raise ValueError(f"The plan is for a model of width {WIDTH}, with numbered blocks.")
    if "branch" in MULTIPLIERS and any("post_feedforward" in name for name in named):
        raise ValueError("A norm follows each branch here, and would undo its multiplier.")
    for name, parameter in named.items():
        if std := GROUPS[roles[name]][3]:
            parameter.normal_(0.0, std)
        if name in folded:
            if parameter.ndim < 2 and "bias" not in name and (parameter != 1).any():
                raise ValueError(f"{name} is not a fresh gain of 1: cannot fold a multiplier in.")
            parameter.mul_(folded[name])
    return {named[name]: by for name, by in folded.items()}
'''

_PREPARE = '''
def prepare(model):
    """Call once on a new model, before wrapping it or loading a checkpoint into it."""
    return initialize(dict(model.named_parameters()))


def build_scheduler(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
'''

# By name and once a step, since FSDP replaces the parameters and would lose a hook on them.
BUILD_OPTIMIZER = '''
def build_optimizer(model):
    groups = param_groups(dict(model.named_parameters()))
    return torch.optim.AdamW(groups, lr=LR, betas=BETAS)


def unfold_gradients(model):
    """Call before clipping. It and epsilon then see the gradient of the unfolded weight."""
    named = dict(model.named_parameters())
    for name, by in multipliers(named).items():
        if named[name].grad is not None:
            named[name].grad.mul_(by)
'''

HOOK_GRADIENTS = '''
def hook_gradients(folded):
    """DeepSpeed takes each gradient during backward. It gets that of the unfolded weight."""
    for parameter, by in folded.items():
        parameter.register_hook(lambda gradient, by=by: gradient * by)
'''

_Z_LOSS = '''
def z_loss(logits):
    """Add this to the cross-entropy."""
    return Z_LOSS * logits.float().logsumexp(-1).square().mean()
'''


def module(usage: str, imports: str, *parts: str) -> str:
    """One file: `usage` becomes its docstring."""
    head = f'"""Written by rungwise export.\n\n{inspect.cleandoc(usage)}\n"""\n\n'
    head += f"from __future__ import annotations\n\n{inspect.cleandoc(imports)}"
    return "\n\n\n".join(part.strip() for part in (head, *parts) if part) + "\n"


def constants(**values: object) -> str:
    def text(value: object) -> str:
        line = pformat(value, width=96, indent=4, sort_dicts=False)
        return f"{line[0]}\n {line[1:-1]},\n{line[-1]}" if "\n" in line else line

    return "".join(f"{name} = {text(value)}\n" for name, value in values.items())


def schedule_code(job: Job) -> str:
    """Defines `lr_factor(step)` and `batch_sequences(step)`. Needs `math`."""
    settings = job.settings
    ramp = [(stage.steps, stage.batch_tokens) for stage in settings.batch_ramp]
    stretches = [
        (settings.tokens_before(first), settings.tokens_before(last), *factors)
        for first, last, *factors in phases(settings.schedule, settings.steps)
    ]
    return (
        constants(SEQ_LEN=job.plan.target.seq_len, STEPS=settings.steps)
        + constants(BATCH_TOKENS=settings.batch_tokens)
        + "# Steps and batch tokens of each stage before the full batch\n"
        + constants(RAMP=ramp)
        + "# First token, last token, first and last factor on the peak rate, curve\n"
        + constants(PHASES=stretches)
        + f"\n\n{inspect.getsource(between)}\n{_SCHEDULE}"
    )


def base_init_std(job: Job) -> float | None:
    """muP scales the initialization, so it cannot be left to the trainer."""
    base_width = job.settings.parametrization.base_width
    fallback = default_init_std(base_width) if job.multipliers and base_width else None
    return job.settings.init_std or fallback


def groups_code(job: Job) -> str:
    """Defines `param_groups(named)` and `initialize(named)`. Needs `re` and `torch`."""
    settings, std = job.settings, base_init_std(job)
    size = job.plan.target.shape or job.plan.dimensions
    groups = {
        role: (
            settings.lr * factors.lr,
            settings.weight_decay * factors.weight_decay,
            settings.epsilon * factors.epsilon,
            std * factors.init_std if std and "gain" not in role else None,
        )
        for role, factors in job.plan.scaling().groups.items()
    }
    folded = {kind: (value, _FOLDED_INTO[kind]) for kind, value in job.multipliers.items()}
    return (
        constants(LR=settings.lr, BETAS=(settings.beta1, settings.beta2))
        + constants(WIDTH=size.width if size else None)
        + "# Peak rate, weight decay, epsilon, and init std (None: the model's own)\n"
        + constants(GROUPS=groups)
        + "# Each multiplier, and the names of the weights that it is folded into\n"
        + constants(MULTIPLIERS=folded)
        + f"\n{_GROUPS}"
    )


def torch_parts(job: Job) -> list[str]:
    """All that a hand-written loop needs but the optimizer. Needs `math`, `re` and `torch`."""
    z_loss = constants(Z_LOSS=job.settings.z_loss) + f"\n{_Z_LOSS}" if job.settings.z_loss else ""
    return [schedule_code(job), groups_code(job), _PREPARE, z_loss]


TORCH_IMPORTS = "import math\nimport re\n\nimport torch"
