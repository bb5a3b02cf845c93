"""The export drives a real Trainer."""

import json

import pytest
import torch
import transformers
from pytest import approx

from rungwise.core.errors import InputError
from rungwise.core.plan import Plan
from rungwise.export.trainers import export_plan

NEED_CODE = {"offset-cosine", "wsd-floor", "wsd-exponential", "multistep", "deepseek-v3"}


@pytest.fixture
def train(stock_model, tmp_path):
    def run(plan, keywords, trainer_class=transformers.Trainer):
        """The trainer, and the groups' rates as each update was made."""
        shape = plan.target.shape
        rows = torch.randint(
            shape.vocab, (2 * plan.settings.tokens // plan.target.seq_len, plan.target.seq_len)
        )
        applied = []

        class Watch(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
                applied.append([group["lr"] for group in optimizer.param_groups])

        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "use_cpu": True}
        trainer = trainer_class(
            model=stock_model(shape),
            args=transformers.TrainingArguments(
                tmp_path, include_num_input_tokens_seen="all", **quiet, **keywords
            ),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[Watch()],
        )
        trainer.train()
        return trainer, applied

    return run


def test_from_the_command_line_to_the_last_step(cli, tmp_path, train, planned_rates):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 48, "vocab_size": 64, "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    cli(
        "plan",
        "--model",
        tmp_path,
        "--tokens",
        "20K",
        "--seq-len",
        16,
        "--out",
        tmp_path / "p.json",
    )
    plan = Plan.load(tmp_path / "p.json")
    keywords = cli("export", tmp_path / "p.json", "--to", "hf", "--micro-batch", 5).json
    assert keywords["gradient_accumulation_steps"] > 1
    trainer, applied = train(plan, keywords)
    assert [rates[0] for rates in applied] == approx(planned_rates(plan), rel=1e-9)
    assert trainer.state.num_input_tokens_seen == plan.settings.tokens == plan.target.tokens
    decayed, gains = trainer.optimizer.param_groups
    assert (decayed["weight_decay"], gains["weight_decay"]) == (plan.settings.weight_decay, 0)
    assert decayed["betas"] == (plan.settings.beta1, plan.settings.beta2)


def test_every_schedule_is_exact_or_needs_code(tiny_plan, schedule, planned_rates, tmp_path):
    plan = tiny_plan(schedule)
    if schedule in NEED_CODE:
        with pytest.raises(InputError, match="--code"):
            export_plan(plan, "hf")
        return
    args = transformers.TrainingArguments(tmp_path, **json.loads(export_plan(plan, "hf").config))
    trainer = transformers.Trainer(torch.nn.Linear(1, 1), args)
    trainer.create_optimizer_and_scheduler(args.max_steps)
    applied = []
    for _ in range(args.max_steps):
        applied.append(trainer.optimizer.param_groups[0]["lr"])
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
    assert applied == approx(planned_rates(plan), rel=1e-9)


def test_a_swept_plan_trains_through_its_code(swept_plan, load, planned_rates, train):
    export = export_plan(swept_plan, "hf", with_code=True)
    keywords, planned = json.loads(export.config), load(export.code)
    trainer, applied = train(swept_plan, keywords, planned.PlannedTrainer)
    groups = trainer.optimizer.param_groups
    place = {name: n for n, group in enumerate(groups) for name in group["param_names"]}
    for name, share in (("embed_tokens", 1), ("layers.0.mlp.up_proj", 1 / 4), ("norm", 1 / 4)):
        expected = [share * rate for rate in planned_rates(swept_plan)]
        assert [rates[place[f"model.{name}.weight"]] for rates in applied] == approx(expected)
    assert trainer.state.num_input_tokens_seen == swept_plan.settings.tokens
    with pytest.raises(ValueError, match="--gpus"):
        doubled = keywords | {"gradient_accumulation_steps": 2}
        train(swept_plan, doubled, planned.PlannedTrainer)


def test_gradients_are_unfolded_once_per_update(swept_plan, load, train):
    export = export_plan(swept_plan, "hf", micro_batch_sequences=4, with_code=True)
    planned, calls = load(export.code), []
    planned.unfold_gradients = calls.append
    train(swept_plan, json.loads(export.config), planned.PlannedTrainer)
    assert len(calls) == swept_plan.settings.steps
