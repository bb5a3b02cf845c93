import json

import pytest
from pytest import approx

from rungwise.core.plan import Plan
from rungwise.core.plan_text import recipe_table
from rungwise.core.recipe import adamw_timescale

SHAPE = {"width": 256, "depth": 4, "head_size": 64, "kv_heads": 4, "mlp_width": 768, "vocab": 1000}
CONTEXT = {"tokenizer": "llama2", "data": "fineweb", "precision": "bf16"}
TUNED = {"tokens": 2**33, "seq_len": 2048, "batch_tokens": 2**18, "lr": 3e-4, "warmup_steps": 500}


@pytest.fixture
def run(cli, tmp_path):
    def transfer(*options, proxy=None, **target):
        files = {"proxy.toml": TUNED | (proxy or {}), "target.toml": {"tokens": 2**33} | target}
        for name, fields in files.items():
            lines = (f"{k} = {json.dumps(v)}\n" for k, v in (SHAPE | CONTEXT | fields).items())
            (tmp_path / name).write_text("".join(lines))
        return cli("transfer", tmp_path / "proxy.toml", "--to", tmp_path / "target.toml", *options)

    return transfer


@pytest.fixture
def moved(run):
    return lambda *options, **fields: Plan.parse(run("--json", *options, **fields).json, "stdout")


def test_the_same_run_transfers_to_itself(moved):
    plan = moved()
    settings = plan.settings
    assert (settings.lr, settings.weight_decay, settings.batch_tokens) == (3e-4, 0.1, 2**18)
    assert (settings.beta1, settings.beta2, settings.schedule.warmup_steps) == (0.9, 0.95, 500)
    assert plan.details["stand_in"] == {"mismatches": [], "unchecked": []}
    assert plan.recipe.loss is None


def test_four_times_the_batch(moved):
    settings = moved("--exact-betas", batch_tokens=2**20).settings
    found = (settings.lr, settings.beta1, settings.beta2, settings.epsilon, settings.weight_decay)
    assert found == approx((6e-4, 0.6, 0.8, 5e-9, 0.2), rel=1e-9, abs=0)
    assert (settings.schedule.warmup_steps, settings.steps) == (125, 2**13)  # the same tokens
    assert settings.clip_norm == 1
    linear = moved("--batch-rule", "linear", batch_tokens=2**20).settings
    assert (linear.lr, linear.weight_decay) == approx((1.2e-3, 0.1))


def test_warmup_is_counted_in_tokens(moved):
    gpt3 = {"tokens": "300B", "seq_len": 1000, "batch_tokens": "500K", "warmup_steps": 750}
    settings = moved(proxy=gpt3, tokens="300B", batch_tokens="1.5M").settings
    warmup_tokens = settings.tokens_before(settings.schedule.warmup_steps)
    assert (warmup_tokens, warmup_tokens / settings.tokens) == (375e6, 0.00125)


def test_betas_stop_at_the_usual_values_or_are_refused(moved, run):
    settings = moved(proxy={"beta2": 0.999}, batch_tokens=2**22).settings
    assert (settings.beta1, settings.beta2) == (0.9, 0.984)
    refused = run("--exact-betas", batch_tokens=2**22)
    assert refused.status == 2
    assert "under one step" in refused.stderr


def test_a_longer_run_never_just_copies_the_rate(moved):
    before, after = moved().settings, moved(tokens=100 * 2**33, batch_tokens=2**18).settings
    assert after.lr == approx(3e-4 * 100**-0.32)
    short, long = (
        adamw_timescale(lr=s.lr, weight_decay=s.weight_decay, steps=s.steps)
        for s in (before, after)
    )
    assert long / short == approx(100**-0.527)


def test_completedp(moved):
    settings = moved("--horizon", "completedp", tokens=2**37, batch_tokens=2**20).settings
    found = (settings.lr, settings.weight_decay, settings.epsilon, settings.beta2)
    assert found == approx((1.5e-4, 0.05, 2e-8, 0.9875), rel=1e-9, abs=0)


def test_width_scales_the_hidden_decay_once(moved):
    plan = moved(proxy={"lr": 0.01}, width=2048, mlp_width=6144)
    settings, hidden = plan.settings, plan.scaling().groups["hidden"]
    assert (settings.lr, settings.lr * hidden.lr) == (0.01, 0.00125)
    decay = settings.weight_decay * hidden.weight_decay
    found = adamw_timescale(lr=0.00125, weight_decay=decay, steps=settings.steps)
    growth = plan.target.params / moved().target.params
    assert found == approx(growth**0.527 / (0.01 * 0.1 * 2**15))


def test_width_depth_and_tokens_together_ask_for_a_run_in_between(moved):
    plan = moved(width=1024, depth=16, head_size=128, tokens="100B")
    scaling = plan.scaling()
    assert (scaling.branch_multiplier, scaling.logit_multiplier) == (1 / 4, 1 / 4)
    assert scaling.attention_scale == 8 / 128
    assert any("with a run of about" in caveat for caveat in plan.caveats)
    assert plan.recipe.lr.high / plan.settings.lr > moved().recipe.lr.high / 3e-4


def test_a_result_far_from_every_published_law_is_pointed_out(moved):
    plans = (moved(proxy={"lr": lr}) for lr in (8e-3, 1e-5))
    assert [any("hidden matrices" in line for line in plan.caveats) for plan in plans] == [
        False,
        True,
    ]


def test_a_mup_proxy_keeps_its_own_base(moved):
    plan = moved(proxy={"parametrization": "mup", "base_width": 64}, width=512)
    assert plan.scaling().groups["hidden"].lr == 1 / 8


@pytest.mark.parametrize("schedule", ["wsd", "multistep", "deepseek-v3"])
def test_the_schedule_keeps_its_shares(moved, schedule):
    proxy = {"schedule": schedule}
    before, after = (
        moved(proxy=proxy).settings,
        moved(proxy=proxy, width=512, tokens="77B").settings,
    )
    for share in (0.5, 0.85, 0.95, 1):
        expected = before.lr_factor_at(round(share * before.steps))
        assert after.lr_factor_at(round(share * after.steps)) == approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "trait"),
    [
        ({"rope_theta": 5e5}, "RoPE base"),
        ({"qk_norm": True}, "QK norm"),
        ({"tied_embeddings": True}, "tied embeddings"),
        ({"vocab": 2000}, "vocabulary"),
        ({"tokenizer": "gpt2"}, "tokenizer"),
        ({"data": "c4"}, "data"),
        ({"precision": "fp8"}, "precision"),
    ],
)
def test_each_mismatch_is_named(moved, change, trait):
    plan = moved(**{"precision": "BFloat16"} | change)
    assert len(plan.details["stand_in"]["mismatches"]) == 1
    assert f"Mismatch in {trait}:" in plan.caveats[0]


def test_another_optimizer_is_refused_and_dropout_does_not_transfer(run):
    refused = run(proxy={"optimizer": "muon"})
    assert refused.status == 2
    assert "Mismatch in optimizer" in refused.stderr
    assert "Dropout (the proxy has 0.1, the target 0)" in run(proxy={"dropout": 0.1}).stdout


def test_a_plan_transfers_to_a_config_of_another_design(run, cli, tmp_path):
    run("--out", tmp_path / "plan.json")
    gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 4, "n_head": 12, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps(gpt2))
    words = ("transfer", tmp_path / "plan.json", "--to", tmp_path / "config.json")
    assert "--tokens" in cli(*words).stderr
    plan = Plan.parse(cli(*words, "--tokens", "20B", "--gpus", 8, "--json").json, "stdout")
    assert "Mismatch in block design" in plan.caveats[0]
    assert plan.scaling().logit_multiplier == 1 / 3
    assert plan.layout.data_parallel == 8


def test_a_misspelt_key_is_refused(run):
    assert "weigth_decay is not a known key" in run(proxy={"weigth_decay": 0.2}).stderr


def test_a_batch_in_round_figures_is_made_to_divide(moved):
    plan = moved("--batch-tokens", "1M")
    assert plan.settings.batch_tokens == 488 * 2048
    assert any("1,000,000 tokens became" in caveat for caveat in plan.caveats)


@pytest.mark.parametrize(("name", "shown"), [("muon", "Muon"), ("lion", "Lion"), ("sgd", "SGD")])
def test_a_plan_for_another_optimizer_never_passes_as_adamw(moved, cli, tmp_path, name, shown):
    plan, plain, other = moved(), tmp_path / "plain.json", tmp_path / "other.json"
    changed = plan.replace(settings=plan.settings.replace(optimizer=name))
    plan.save(plain)
    changed.save(other)
    assert recipe_table(changed).text == f"Recipe ({shown})"
    for proxy, target in ((plain, other), (other, plain)):
        refused = cli("transfer", proxy, "--to", target)
        assert refused.status == 2
        assert name in refused.stderr


def test_qk_clip_is_shown_and_never_dropped_in_silence(moved, cli, tmp_path):
    plan, plain, clipped = moved(), tmp_path / "plain.json", tmp_path / "clipped.json"
    plan.save(plain)
    plan.replace(settings=plan.settings.replace(qk_clip=100)).save(clipped)
    assert "attention logits up to 100" in cli("transfer", clipped, "--to", clipped).stdout
    assert "Mismatch in QK-clip" in cli("transfer", plain, "--to", clipped).stdout


@pytest.mark.parametrize(("proxy_warmup", "planned"), [(50, 2000), (0, 0)])
def test_a_long_run_warms_up_as_long_as_plan_would(moved, proxy_warmup, planned):
    tiny = {"tokens": "20M", "batch_tokens": 8192, "warmup_steps": proxy_warmup}
    large = {"width": 4096, "depth": 32, "kv_heads": 8, "mlp_width": 14336}
    settings = moved(proxy=tiny, tokens="15T", batch_tokens="16M", **large).settings
    assert settings.schedule.warmup_steps == planned
