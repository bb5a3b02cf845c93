"""Each export, replayed by its trainer's own parser and scheduler. Skipped where that is absent.

docs/export.md says how to install them, and which versions were checked.
"""

import json
import shlex
import sys
import typing
from types import SimpleNamespace

import pytest
import torch
import typing_extensions
from pytest import approx

from rungwise.core.errors import InputError
from rungwise.export.trainers import export_plan


def export(plan, trainer):
    """Without code wherever the trainer can do without."""
    try:
        return export_plan(plan, trainer, micro_batch_sequences=2)
    except InputError:
        return export_plan(plan, trainer, micro_batch_sequences=2, with_code=True)


def assert_within_a_step_in_warmup(applied, expected, plan):
    warmup = plan.settings.schedule.warmup_steps
    assert applied[warmup + 1 :] == approx(expected[warmup + 1 :], rel=1e-9)
    slack = 1.001 * plan.settings.lr / max(1, warmup)
    assert applied[: warmup + 1] == approx(expected[: warmup + 1], abs=slack)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def megatron(monkeypatch, load):
    """Parses and validates an export, runs its code, and returns Megatron's arguments."""
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)  # 3.11
    training = pytest.importorskip("megatron.training.training")
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import transformer_config
    from megatron.training import arguments

    for owner, name in (  # so that what the code patches is put back
        (OptimizerParamScheduler, "get_lr"),
        (training, "get_mup_config_overrides"),
        (transformer_config, "scaled_init_method_normal"),
        (transformer_config, "mup_scaled_init_method_normal"),
        (sys, "path"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))

    def parse(plan):
        exported = export(plan, "megatron")
        if exported.code:
            load(exported.code)
        own = "--tokenizer-type NullTokenizer --vocab-size 64 --no-rope-fusion"
        monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *shlex.split(exported.config + own)])
        return arguments.validate_args(arguments.parse_args())

    return parse


@pytest.mark.parametrize("ramp", [False, True])
def test_megatron(megatron, tiny_plan, schedule, ramp, planned_rates, monkeypatch):
    from megatron.core import num_microbatches_calculator as batches
    from megatron.training import training
    from megatron.training.argument_utils import pretrain_cfg_container_from_args

    plan = tiny_plan(schedule, ramp=ramp)
    args = megatron(plan)
    batches.destroy_num_microbatches_calculator()
    batches.init_num_microbatches_calculator(
        rank=1,
        global_batch_size=args.global_batch_size,
        micro_batch_size=args.micro_batch_size,
        data_parallel_size=1,
        step_batch_size_schedule=args.step_batch_size_schedule,
        seq_length=args.seq_length,
    )
    config = pretrain_cfg_container_from_args(args)
    config.validate()
    config.finalize()
    monkeypatch.setattr(training, "get_run_config", lambda: config)
    monkeypatch.setattr(training, "get_args", lambda: args)
    optimizer = SimpleNamespace(param_groups=[{}])
    scheduler = training.get_optimizer_param_scheduler(optimizer)
    applied, samples = [], 0
    for _ in range(config.train.train_iters):
        applied.append(optimizer.param_groups[0]["lr"])
        batches.update_num_microbatches(samples)
        samples += batches.get_current_global_batch_size()
        scheduler.step(batches.get_current_global_batch_size())
    assert applied == approx(planned_rates(plan), rel=1e-9)
    assert samples * args.seq_length == plan.settings.tokens


def test_megatron_mup(megatron, swept_plan, one_rank):
    from megatron.core.optimizer import OptimizerConfig, _get_param_groups
    from megatron.training import training
    from megatron.training.argument_utils import core_transformer_config_from_args

    args = megatron(swept_plan)
    model = core_transformer_config_from_args(args)
    assert (model.mup_output_mult, model.softmax_scale) == approx((1 / 4, 8**-0.5))
    draws = (model.embedding_init_method, model.init_method, model.output_layer_init_method)
    assert [draw.keywords["std"] for draw in draws] == approx([0.2, 0.1, 0.1])
    config = OptimizerConfig(lr=args.lr, min_lr=args.min_lr, adam_eps=args.adam_eps)
    overrides = training.get_mup_config_overrides(
        config=config, mup_width_mult=model.mup_width_mult, optimizer_type="adam"
    )
    layers = torch.nn.ModuleDict(
        {name: torch.nn.Linear(2, 2, False) for name in ("embedding", "mlp")}
    )
    outer, hidden = _get_param_groups([layers], config, overrides)
    assert [(g["max_lr"], g["wd_mult"]) for g in (outer, hidden)] == [(0.01, 1), (0.0025, 4)]
    assert hidden.get("eps", args.adam_eps) == 1e-8 / 4


def test_deepspeed(tiny_plan, schedule, planned_rates, load):
    lr_schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
    from deepspeed.runtime.config import DeepSpeedConfig

    plan = tiny_plan(schedule)
    exported = export(plan, "deepspeed")
    config = DeepSpeedConfig(json.loads(exported.config))
    assert config.train_batch_size * plan.target.seq_len == plan.settings.batch_tokens
    optimizer = torch.optim.AdamW(torch.nn.Linear(1, 1).parameters(), **config.optimizer_params)
    if exported.code:
        assert config.scheduler_name is None
        scheduler = load(exported.code).build_scheduler(optimizer)
    else:
        scheduler = getattr(lr_schedules, config.scheduler_name)(
            optimizer, **config.scheduler_params
        )
    applied = []
    for _ in range(plan.settings.steps):
        applied.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert_within_a_step_in_warmup(applied, planned_rates(plan), plan)


def test_litgpt(tiny_plan, schedule, planned_rates, load, monkeypatch, tmp_path):
    pretrain = pytest.importorskip("litgpt.pretrain")
    from jsonargparse import ArgumentParser

    monkeypatch.setattr(pretrain, "get_lr", pretrain.get_lr)
    plan = tiny_plan(schedule)
    exported = export(plan, "litgpt")
    if exported.code:
        load(exported.code)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(pretrain.setup)
    config = parser.instantiate_classes(
        parser.parse_string(exported.config + "model_name: pythia-14m")
    )
    train = config.train
    pretrain.validate_args(train, config.eval, None, False)
    optimizer = pretrain.instantiate_torch_optimizer(config.optimizer, [torch.zeros(1)])
    rounds = train.gradient_accumulation_iters(config.devices, config.num_nodes)
    iters = train.max_tokens // (train.micro_batch_size * train.max_seq_length)
    warmup = train.warmup_iters(config.devices, config.num_nodes, iters, None)
    # The rate of a step's last micro-batch is the one applied, which is exact only with code.
    applied = [
        pretrain.get_lr(optimizer.defaults["lr"], it, warmup, iters, train.min_lr)
        for it in range(rounds - 1 if exported.code else 0, iters, rounds)
    ]
    assert applied == approx(planned_rates(plan), rel=1e-9)


def titan_optim(plan, load):
    """Builds torchtitan's own small Llama on the CPU, and the optimizer that the export sets."""
    llama3 = pytest.importorskip("torchtitan.models.llama3.flavors")
    from torchtitan.components.optim import Optim
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig

    model_config = llama3.build_model_config(
        "debugmodel", parallelism=ParallelismConfig(), seq_len=8
    )
    shape = plan.target.shape.replace(width=model_config.dim, depth=len(model_config.layers))
    plan = plan.replace(target=plan.target.replace(shape=shape))
    config = SimpleNamespace(model=model_config, training=TrainingConfig(), optim=Optim.Config())
    load(export(plan, "torchtitan").config).apply_plan(config)
    assert config.training.steps * config.training.num_tokens_per_train_step == plan.settings.tokens
    model = model_config.build()
    model.init_states()
    alone = SimpleNamespace(pp_enabled=False, get_optional_mesh=lambda _: None)
    return model, config.optim.build(
        model_parts=[model],
        parallelism_context=alone,
        training_steps=config.training.steps,
        pp_has_last_stage=True,
    )


def test_torchtitan(tiny_plan, schedule, planned_rates, load):
    plan = tiny_plan(schedule)
    _, optim = titan_optim(plan, load)
    gains, matrices = (optimizer.param_groups[0] for optimizer in optim.optimizers)
    assert {p.ndim for p in gains["params"]} == {1}
    assert (gains["weight_decay"], matrices["weight_decay"]) == (0, 0.1)
    applied = []
    for _ in range(plan.settings.steps):
        applied.append(matrices["lr"])
        optim.optimizers.step()
        optim.lr_schedulers.step()
    assert_within_a_step_in_warmup(applied, planned_rates(plan), plan)


def test_torchtitan_mup(tiny_plan, load):
    rule = {"kind": "completep", "base_width": 64, "base_depth": 3}
    model, optim = titan_optim(
        tiny_plan("no-warmup", rule=rule, lr=0.01, init_std=0.1, clip_norm=0), load
    )
    wider, deeper = model.config.dim / 64, len(model.layers) / 3
    (optimizer,) = optim.optimizers
    rates = {name: group["lr"] for group in optimizer.param_groups for name in group["param_names"]}
    weights = dict(model.named_parameters())
    for name, lr, size in (
        ("lm_head.weight", 0.01, 0.1),
        ("norm.weight", 0.01 / wider, 1 / wider),
        ("layers.0.feed_forward.w13.weight", 0.01 / wider, 0.1 / wider**0.5),
        ("layers.0.attention.wo.weight", 0.01 / wider / deeper, 0.1 / wider**0.5 / deeper),
    ):
        assert (rates[name], weights[name].square().mean().sqrt().item()) == approx(
            (lr, size), rel=0.02
        )
    for weight in weights.values():
        weight.grad = torch.ones_like(weight)
    optim.step(torch.ones(()), current_step=1)
    assert model.norm.weight.grad[0] == 1 / wider


def test_torchtitan_toml(tiny_plan, planned_rates, tmp_path):
    manager = pytest.importorskip("torchtitan.config.manager")
    from torchtitan.components.lr_scheduler import build_lr_schedulers

    for schedule in ("constant", "linear-floor", "cosine-floor", "wsd", "wsd-floor", "wsd-sqrt"):
        plan = tiny_plan(schedule)
        (tmp_path / "job.toml").write_text(export(plan, "torchtitan-toml").config)
        config = manager.ConfigManager().parse_args(
            ["--job.config_file", str(tmp_path / "job.toml")]
        )
        training = config.training
        assert (
            training.steps * training.global_batch_size * training.seq_len == plan.settings.tokens
        )
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.optimizer.lr)
        schedulers = build_lr_schedulers([optimizer], config.lr_scheduler, training.steps)
        applied = []
        for _ in range(training.steps):
            applied.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedulers.step()
        assert_within_a_step_in_warmup(applied, planned_rates(plan), plan)
