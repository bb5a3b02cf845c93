"""A plan as the config of a trainer. What a trainer lacks becomes code or a refusal."""

from collections.abc import Callable
from dataclasses import replace

from rungwise.core.errors import InputError
from rungwise.core.plan import Plan
from rungwise.core.recipe import OPTIMIZER_NAMES
from rungwise.export.deepspeed import export_deepspeed
from rungwise.export.hf import export_hf
from rungwise.export.job import Export, Job
from rungwise.export.litgpt import export_litgpt
from rungwise.export.megatron import export_megatron
from rungwise.export.pytorch import export_torch
from rungwise.export.torchtitan import export_torchtitan, export_torchtitan_toml
from rungwise.plan.hardware import MICRO_BATCH_TOKENS, choose_layout

EXPORTERS: dict[str, Callable[[Job], Export]] = {
    "hf": export_hf,
    "megatron": export_megatron,
    "torchtitan": export_torchtitan,
    "torchtitan-toml": export_torchtitan_toml,
    "deepspeed": export_deepspeed,
    "litgpt": export_litgpt,
    "torch": export_torch,
}
_LARGE_MODEL_PARAMS = 2e9


def export_plan(
    plan: Plan,
    trainer: str,
    *,
    data_parallel: int | None = None,
    micro_batch_sequences: int | None = None,
    with_code: bool = False,
) -> Export:
    """Pass `with_code` if you will use `Export.code`; otherwise a config that needs it is refused.

    The batch is split as in the plan unless the keywords say otherwise. It never changes size.
    """
    exporter = EXPORTERS.get(trainer.lower())
    if exporter is None:
        raise InputError(f"There is no trainer {trainer!r}. Choose from: {', '.join(EXPORTERS)}.")
    target, settings, layout = plan.target, plan.settings, plan.layout
    if settings.optimizer != "adamw" or settings.qk_clip:
        used = OPTIMIZER_NAMES[settings.optimizer] + " with QK-clip" * bool(settings.qk_clip)
        raise InputError(
            f"The plan uses {used}, and exports "
            "are for plain AdamW. Train it with `rungwise train`, or in your own loop with "
            "rungwise.parametrize(...).param_groups(optimizer=...) and rungwise.scheduler_for."
        )
    large = (target.params or target.params_non_embedding or 0) > _LARGE_MODEL_PARAMS
    most = MICRO_BATCH_TOKENS // (4 if large else 1) // target.seq_len
    chosen = choose_layout(
        [stage.batch_tokens // target.seq_len for stage in settings.batch_stages],
        data_parallel=data_parallel or (layout.data_parallel if layout else 1),
        micro_batch=micro_batch_sequences,
        most=layout.micro_batch_sequences if layout else most,
    )
    export = exporter(
        Job(plan, chosen, bool(layout or data_parallel or micro_batch_sequences), with_code)
    )
    if with_code and export.code is None:
        return replace(export, notes=(*export.notes, f"The {trainer} export needs no second file."))
    return export
