"""Plain PyTorch: one module that expresses any plan."""

from rungwise.export import code
from rungwise.export.job import Export, Job

_USAGE = """
    prepare(model)
    optimizer = build_optimizer(model)
    scheduler = build_scheduler(optimizer)
    for step in range(STEPS):
        ...  # backward on the mean loss{z} over batch_sequences(step) sequences of SEQ_LEN tokens
        update(model, optimizer, scheduler)
"""

_UPDATE = """
def update(model, optimizer, scheduler):
    unfold_gradients(model)
    if CLIP_NORM:
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
"""


def export_torch(job: Job) -> Export:
    usage = _USAGE.format(z=" plus z_loss(logits)" if job.settings.z_loss else "")
    update = code.constants(CLIP_NORM=job.settings.clip_norm) + f"\n{_UPDATE}"
    parts = (*code.torch_parts(job), code.BUILD_OPTIMIZER, update)
    return Export(code.module(usage, code.TORCH_IMPORTS, *parts))
