"""Known traps, without the trainers themselves. test_other_trainers.py replays with those."""

import ast
import json
import tomllib

import pytest
import yaml

from rungwise.core.errors import InputError
from rungwise.export.trainers import EXPORTERS, export_plan
from rungwise.plan.advice import make_plan


def flags(plan, **options):
    lines = export_plan(plan, "megatron", **options).config.splitlines()
    return {line.partition(" ")[0]: line.partition(" ")[2] for line in lines}


@pytest.mark.parametrize("trainer", EXPORTERS)
def test_the_default_plan_exports_everywhere_without_code(cli, tmp_path, trainer):
    plan = make_plan(params="1B", tokens="100B")
    plan.save(tmp_path / "plan.json")
    shown = cli("export", tmp_path / "plan.json", "--to", trainer)
    assert shown.status == 0
    assert repr(plan.settings.lr) in shown.stdout
    assert repr(plan.settings.weight_decay) in shown.stdout
    assert cli("export", tmp_path / "plan.json", "--to", trainer, "--json").json


@pytest.mark.parametrize("trainer", ["hf", "megatron", "deepspeed"])
def test_mup_is_never_printed_without_its_code(cli, tmp_path, swept_plan, trainer):
    swept_plan.save(tmp_path / "plan.json")
    words = ("export", tmp_path / "plan.json", "--to", trainer)
    refused = cli(*words)
    assert (refused.status, refused.stdout) == (2, "")
    assert "muP" in refused.stderr
    assert cli(*words, "--code", tmp_path / "planned.py").status == 0
    compile((tmp_path / "planned.py").read_text(), "planned.py", "exec")


@pytest.mark.parametrize(
    ("trainer", "change", "message"),
    [
        *((name, {"ramp": True}, "ramp") for name in ("hf", "torchtitan", "litgpt")),
        *(
            (name, {"z_loss": 1e-4}, "z-loss")
            for name in ("hf", "megatron", "torchtitan", "litgpt")
        ),
        ("litgpt", {"rule": {"kind": "mup", "base_width": 8}}, "muP"),
        ("torchtitan-toml", {"rule": {"kind": "mup", "base_width": 8}}, "muP"),
        ("torchtitan-toml", {"schedule": "multistep"}, "piecewise"),
        ("megatron", {"rule": {"kind": "completep", "base_width": 8, "base_depth": 1}}, "residual"),
        ("keras", {}, "no trainer"),
    ],
)
def test_what_cannot_be_expressed_is_refused(tiny_plan, trainer, change, message):
    with pytest.raises(InputError, match=message):
        export_plan(tiny_plan(**change), trainer, with_code=True)


def test_megatron_is_told_where_the_decay_ends(tiny_plan):
    found = flags(tiny_plan())
    assert (found["--lr-decay-iters"], found["--lr-wsd-decay-iters"]) == ("30", "6")
    assert (found["--lr-wsd-decay-style"], found["--hidden-dropout"]) == ("linear", "0.0")


def test_megatron_ramps_by_a_step_schedule_in_samples(tiny_plan):
    found = flags(tiny_plan(ramp=True))
    assert found["--step-batch-size-schedule"] == "0:2,384:4,768:8"
    assert found["--train-samples"] == found["--lr-decay-samples"] == "240"
    assert not [flag for flag in found if "iters" in flag or "global" in flag or "rampup" in flag]


def test_deepspeed_is_given_its_peak_and_a_linear_warmup(tiny_plan):
    params = json.loads(export_plan(tiny_plan("linear"), "deepspeed").config)["scheduler"]["params"]
    assert (params["warmup_max_lr"], params["warmup_type"]) == (3e-4, "linear")
    with pytest.raises(InputError, match="wsd"):
        export_plan(tiny_plan("wsd"), "deepspeed")


def test_small_numbers_stay_numbers_and_no_clip_is_not_a_clip_of_zero(tiny_plan):
    plan = tiny_plan("cosine", lr=4e-5, clip_norm=0)
    litgpt = yaml.safe_load(export_plan(plan, "litgpt").config)
    titan = tomllib.loads(export_plan(plan, "torchtitan-toml").config)
    assert litgpt["optimizer"]["init_args"]["lr"] == titan["optimizer"]["lr"] == 4e-5
    assert litgpt["train"]["max_norm"] == titan["training"]["max_norm"] == float("inf")


def test_other_gpus_split_the_same_batch_or_are_refused():
    plan = make_plan(params="1B", tokens="100B", hardware={"gpus": 8})
    for ranks in (None, 1, 32):
        keywords = json.loads(export_plan(plan, "hf", data_parallel=ranks).config)
        per_rank = keywords["per_device_train_batch_size"] * keywords["gradient_accumulation_steps"]
        assert per_rank * (ranks or 8) * 2048 == plan.settings.batch_tokens
    with pytest.raises(InputError, match="plan again with --gpus"):
        export_plan(plan, "hf", data_parallel=7)


@pytest.mark.parametrize("trainer", EXPORTERS)
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"optimizer": "muon"}, "Muon"),
        ({"optimizer": "lion"}, "Lion"),
        ({"optimizer": "sgd"}, "SGD"),
        ({"qk_clip": 100}, "AdamW with QK-clip"),
        ({"optimizer": "muon", "qk_clip": 100}, "Muon with QK-clip"),
    ],
)
def test_only_plain_adamw_is_exported(tiny_plan, trainer, settings, named):
    with pytest.raises(InputError, match=f"uses {named},"):
        export_plan(tiny_plan("cosine", **settings), trainer, with_code=True)


@pytest.mark.parametrize("trainer", ["hf", "deepspeed", "torchtitan", "torch"])
def test_a_swept_plan_has_the_same_groups_in_every_export(swept_plan, trainer):
    export, settings = export_plan(swept_plan, trainer, with_code=True), swept_plan.settings
    (groups,) = (
        ast.literal_eval(node.value)
        for node in ast.parse(export.code or export.config).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "GROUPS"
    )
    expected = settings.scaling(swept_plan.target.shape).groups
    assert groups.keys() == expected.keys()
    for role, by in expected.items():
        std = None if "gain" in role else 0.2 * by.init_std
        assert groups[role] == (0.01 * by.lr, 0.1 * by.weight_decay, 1e-8 * by.epsilon, std)
    assert groups["hidden"] == (0.0025, 0.4, 2.5e-9, 0.1)
    megatron = flags(swept_plan, with_code=True)  # which has one epsilon for every group
    assert {float(megatron["--adam-eps"])} == {group[2] for group in groups.values()}
