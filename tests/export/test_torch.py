"""The exported code trains what the plan describes."""

import copy

import pytest
import torch
from pytest import approx

from rungwise.export.trainers import export_plan


def role(name):
    if "norm" in name:
        return "block_gain" if "layers" in name else "final_gain"
    return "hidden" if "layers" in name else "embedding"


def by_the_book(model, plan):
    """muP with real multipliers in the forward pass. Returns its optimizer."""
    scaling, settings = plan.scaling(), plan.settings
    model.lm_head.register_forward_hook(lambda _, __, out: out * scaling.logit_multiplier)
    for block in model.model.layers:
        block.self_attn.scaling = scaling.attention_scale
        for last in (block.self_attn.o_proj, block.mlp.down_proj):
            last.register_forward_hook(lambda _, __, out: out * scaling.branch_multiplier)
    groups = []
    for name, weight in model.named_parameters():
        factors = scaling.groups[role(name)]
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=settings.init_std * factors.init_std)
        decay, eps = (
            settings.weight_decay * factors.weight_decay,
            settings.epsilon * factors.epsilon,
        )
        groups.append(
            {"params": [weight], "lr": settings.lr * factors.lr, "weight_decay": decay, "eps": eps}
        )
    return torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2))


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        ({"kind": "mup"}, {}),
        ({"kind": "mup", "base_head_size": 2}, {"tied_embeddings": True}),
        ({"kind": "completep", "base_depth": 1, "base_head_size": 2}, {"qk_norm": True}),
    ],
)
def test_folded_multipliers_train_the_same_function(tiny_plan, load, stock_model, rule, shape):
    # The clip binds and epsilon is large, so that a gradient at the wrong scale would show.
    loud = {"lr": 0.02, "init_std": 0.2, "clip_norm": 0.05, "epsilon": 1e-3, "weight_decay": 1.0}
    plan = tiny_plan(rule=rule | {"base_width": 8}, shape=shape, **loud)
    planned = load(export_plan(plan, "torch").config)
    folded = stock_model(plan.target.shape).double()
    reference = copy.deepcopy(folded)
    torch.manual_seed(0)
    planned.prepare(folded)
    torch.manual_seed(0)
    runs = ((reference, by_the_book(reference, plan)), (folded, planned.build_optimizer(folded)))
    tokens = torch.randint(64, (12, 4, 8))

    def plain_update(model, optimizer, scheduler):
        torch.nn.utils.clip_grad_norm_(model.parameters(), plan.settings.clip_norm)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    for (model, optimizer), update in zip(runs, (plain_update, planned.update), strict=True):
        scheduler = planned.build_scheduler(optimizer)
        for batch in tokens:
            model(batch, labels=batch).loss.backward()
            update(model, optimizer, scheduler)
    saved = stock_model(
        plan.target.shape
    ).double()  # no hook, no multiplier: what another process loads
    saved.load_state_dict(folded.state_dict())
    torch.testing.assert_close(
        saved(tokens[0]).logits, reference(tokens[0]).logits, atol=1e-5, rtol=0
    )


def test_hidden_weights_shrink_by_the_base_rate_times_the_base_decay(tiny_plan, load, stock_model):
    plan = tiny_plan("no-warmup", rule={"kind": "mup", "base_width": 4}, lr=0.01)
    planned, model = (
        load(export_plan(plan, "torch").config),
        stock_model(plan.target.shape).double(),
    )
    planned.prepare(model)
    weight = model.model.layers[0].mlp.up_proj.weight
    before, weight.grad = weight.detach().clone(), torch.zeros_like(weight)
    planned.build_optimizer(model).step()
    torch.testing.assert_close(weight.detach(), before * (1 - 1e-3))


def test_the_wrong_model_is_refused(swept_plan, load, stock_model):
    planned, shape = load(export_plan(swept_plan, "torch").config), swept_plan.target.shape
    with pytest.raises(ValueError, match="logits multiplier"):
        planned.prepare(torch.nn.Linear(32, 32))
    with pytest.raises(ValueError, match="width 32"):
        planned.prepare(stock_model(shape.replace(width=64, kv_heads=4)))
    planned.prepare(model := stock_model(shape))
    with pytest.raises(ValueError, match="fresh gain"):
        planned.prepare(model)


@pytest.mark.parametrize("ramp", [False, True])
def test_rates_and_batches(tiny_plan, schedule, ramp, load, planned_rates):
    plan = tiny_plan(schedule, ramp=ramp)
    planned = load(export_plan(plan, "torch").config)
    steps = range(planned.STEPS)
    assert [planned.LR * planned.lr_factor(step) for step in steps] == planned_rates(plan)
    batches = [planned.SEQ_LEN * planned.batch_sequences(step) for step in steps]
    assert batches == [plan.settings.batch_tokens_at(step) for step in steps]


def test_z_loss(tiny_plan, load):
    planned = load(export_plan(tiny_plan(z_loss=1e-4), "torch").config)
    assert planned.z_loss(torch.zeros(2, 50_257)).item() == approx(0.011718, rel=1e-4)
