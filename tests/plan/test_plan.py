import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rungwise.core.plan import Plan
from rungwise.core.recipe import adamw_timescale
from rungwise.laws.catalogue import get_law
from rungwise.laws.optimizer import step_law_batch, step_law_lr
from rungwise.laws.sizes import ModelCounts, RunSize
from rungwise.plan.advice import advise, make_plan
from rungwise.plan.request import Request

RUN = ("plan", "--params", "1B", "--tokens", "100B")
LLAMA_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
}


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_7B))
    return tmp_path / "config.json"


def timescale(settings):
    steps = settings.tokens / settings.batch_tokens
    return adamw_timescale(lr=settings.lr, weight_decay=settings.weight_decay, steps=steps)


def test_the_json_is_a_plan_whose_settings_are_its_estimates(cli, tmp_path):
    printed = cli(*RUN, "--json", "--out", tmp_path / "plan.json").json
    plan = Plan.load(tmp_path / "plan.json")
    assert plan == Plan.parse(printed, "stdout")
    for name in ("lr", "batch_tokens", "weight_decay"):
        estimate = getattr(plan.recipe, name)
        assert estimate.low < estimate.value == getattr(plan.settings, name) < estimate.high
    assert plan.settings.lr == approx(1.6325e-3, rel=1e-4)
    assert plan.settings.batch_tokens == approx(1.108e6, rel=0.01)
    assert plan.target.tokens == plan.settings.tokens == approx(1e11, rel=1e-5)
    assert any("another laboratory's data and tokenizer" in caveat for caveat in plan.caveats)


@pytest.mark.parametrize("law", ["step-law", "deepseek", "porian", "bjorck", "kaplan"])
def test_rate_and_batch_come_from_the_same_law(law):
    own = get_law(law).predict(RunSize(ModelCounts(params=1e9), 1e11))
    settings = make_plan(params="1B", tokens="100B", law=law).settings
    assert settings.lr == own["lr"]
    assert settings.batch_tokens == approx(own["batch_tokens"], rel=0.01)


def test_a_batch_from_elsewhere_moves_the_rate_and_the_decay_but_not_the_clip():
    small, large = (
        make_plan(params="1B", tokens="100B", batch_tokens=2**n).settings for n in (19, 21)
    )
    assert large.lr == approx(2 * small.lr)
    assert large.weight_decay == approx(2 * small.weight_decay)
    assert large.clip_norm == small.clip_norm == 1
    other = make_plan(params="1B", tokens="100B", law="minicpm").settings
    assert other.lr == approx(small.lr * math.sqrt(other.batch_tokens / 2**19))


def test_past_the_critical_batch_the_rate_stops_growing():
    plans = [make_plan(params="7B", tokens="100B", batch_tokens=2**n) for n in (25, 26)]
    assert plans[0].settings.lr == plans[1].settings.lr
    assert any("above the critical" in caveat for caveat in plans[0].caveats)


def test_unverified_rules_are_used_only_by_name(cli):
    assert "by-size" not in cli(*RUN, "--json").stdout
    small, large = (make_plan(params=n, tokens="1T").settings for n in ("1B", "13B"))
    assert small.batch_tokens == large.batch_tokens
    asked = make_plan(params="1B", tokens="100B", law="decay-by-size")
    assert asked.settings.weight_decay == 0.1
    assert "unverified" in asked.caveats[0]


def test_a_far_target_is_told_how_far_and_gets_wider_intervals():
    near, far = make_plan(params="1B", tokens="100B"), make_plan(params="70B", tokens="15T")
    assert "65x above in parameters, 150x above in tokens" in far.caveats[0]
    for name in ("lr", "batch_tokens"):
        inside, outside = getattr(near.recipe, name), getattr(far.recipe, name)
        assert outside.high / outside.low > 1.5 * inside.high / inside.low


def test_the_default_rate_stays_among_the_tested_ones():
    assert make_plan(params="50M", tokens="500B").settings.lr == 7.8e-3
    assert make_plan(params="50M", tokens="500B", law="step-law").settings.lr > 0.02


def test_the_decay_stays_sane_far_outside_its_law():
    assert make_plan(params="10K", tokens="30T").settings.weight_decay == 1


def test_a_schedule_that_holds_its_peak_gets_half_the_cosine_rate():
    cosine, wsd = (
        make_plan(params="1B", tokens="100B", schedule={"name": n}) for n in ("cosine", "wsd")
    )
    assert wsd.settings.lr == cosine.settings.lr / 2
    assert cosine.settings.lr * cosine.settings.schedule.floor == approx(1e-5, rel=1e-3)


@given(
    log_params=st.floats(7.5, 11.5),
    log_ratio=st.floats(1.3, 3),
    gpus=st.sampled_from([None, 1, 3, 8]),
    seq_len=st.sampled_from([512, 1000, 2048]),
    schedule=st.sampled_from(["cosine", "wsd", "deepseek-v3"]),
    ramp=st.sampled_from([None, 0.05]),
)
def test_every_plan_is_coherent(log_params, log_ratio, gpus, seq_len, schedule, ramp):
    params, tokens = round(10**log_params), round(10 ** (log_params + log_ratio))
    options = {"schedule": {"name": schedule}, "hardware": {"gpus": gpus}, "ramp_share": ramp}
    plan = make_plan(params=params, tokens=tokens, seq_len=seq_len, **options)
    settings = plan.settings
    assert abs(settings.tokens - tokens) <= settings.batch_tokens / 2
    assert timescale(settings) == approx(1.084 * (tokens / params) ** -0.527, rel=1e-3)
    unit = seq_len * (gpus * plan.layout.micro_batch_sequences if gpus else 1)
    assert all(stage.batch_tokens % unit == 0 for stage in settings.batch_stages)
    for law in plan.details["laws"]:
        rate = law["lr_at_plan_batch"]
        assert rate is None or plan.recipe.lr.low < rate < plan.recipe.lr.high


def test_a_config_is_counted_in_the_laws_own_convention_and_fills_the_shape(llama):
    advice = advise(Request(model=llama, tokens="1T"))
    target, settings = advice.plan.target, advice.plan.settings
    assert target.params == target.shape.params == 6_738_415_616
    assert settings.lr == step_law_lr(target.params - 2 * 32000 * 4096, 1e12)
    assert advice.cost.kv_cache_bytes_per_token == 2 * 32 * 4096 * 2
    assert settings.schedule.warmup_steps == 2000


def test_experts_all_count_for_the_rate_and_only_the_active_ones_for_the_budget():
    plan = make_plan(params="16B", active_params="2B", flops=6 * 2e9 * 1e11)
    assert plan.target.tokens == approx(1e11, rel=1e-4)
    assert plan.settings.lr == approx(step_law_lr(16e9, 1e11))
    assert "ludziejewski" in plan.sources["loss"]


def test_budgets(cli, llama):
    target = cli("plan", "--flops", "5.76e23", "--json").json["target"]
    assert (target["params"], target["tokens"]) == approx((72.35e9, 1.327e12), rel=1e-3)
    assert advise(Request(model=llama, gpu_hours=5000)).cost.gpu_hours == approx(5000, rel=1e-4)
    assert make_plan(loss=2.2, tokens_per_param=200).recipe.loss.value == approx(2.2)
    assert (
        make_plan(loss=2.2, inference_tokens="10T").target.params
        < make_plan(loss=2.2).target.params
    )
    short = make_plan(flops=1e22, unique_tokens="25B")
    assert short.recipe.loss.value > make_plan(flops=1e22, unique_tokens="25T").recipe.loss.value
    assert any("passes over the data" in caveat for caveat in short.caveats)


@pytest.mark.parametrize(
    ("params", "tokens", "ratio"),
    [("70B", "1.4T", 20), ("7B", "1T", 142.9), ("65B", "1.4T", 21.5), ("7B", "2T", 285.7),
     ("8B", "15T", 1875), ("70B", "15T", 214.3)],
)  # fmt: skip
def test_tokens_per_parameter_of_known_models(params, tokens, ratio):
    by_ratio = make_plan(params=params, tokens_per_param=ratio).target.tokens
    assert by_ratio == approx(make_plan(params=params, tokens=tokens).target.tokens, rel=2e-3)


def test_the_rate_and_the_decay_follow_the_batch_that_the_gpus_round():
    hardware = {"gpus": 768, "model_parallel": 2, "micro_batch_sequences": 2}
    plan = make_plan(params="1B", tokens="100B", hardware=hardware)
    assert plan.settings.batch_tokens == 2 * 384 * 2048
    ratio = plan.settings.batch_tokens / step_law_batch(1e11)
    assert plan.settings.lr == approx(step_law_lr(1e9, 1e11) * math.sqrt(ratio))
    assert timescale(plan.settings) == approx(1.084 * 100**-0.527, rel=1e-4)


@pytest.mark.parametrize(("gpus", "step", "hours"), [(256, 2.734, 65.10), (64, 10.94, 260.4)])
def test_time_is_tokens_over_throughput(gpus, step, hours):
    hardware = {"gpus": gpus, "model_parallel": 32, "tokens_per_gpu_second": 5000}
    hardware["price_per_gpu_hour"] = 2
    fields = {"params": "7B", "tokens": "300B", "batch_tokens": "3.5M", "seq_len": 3500}
    advice = advise(Request(**fields, hardware=hardware))
    assert advice.plan.settings.steps == 85_714
    assert (advice.cost.seconds_per_step, advice.cost.hours) == approx((step, hours), rel=1e-3)
    assert advice.cost.price == approx(2 * gpus * hours, rel=1e-3)
    assert (advice.cost.weights_gb, advice.cost.states_gb_per_gpu) == (14, 112 / gpus)


def test_a_trillion_tokens_at_a_thousand_a_second_take_decades():
    request = Request(params="1B", tokens="1T", hardware={"tokens_per_gpu_second": 1000})
    assert advise(request).cost.hours / 24 == approx(11_574, abs=1)


@pytest.mark.parametrize(
    ("micro", "gpus", "rounds", "tokens"),
    [
        (32, 4, 4, 512 * 4096),
        (16, 8, 16, 2048 * 4096),
        (3, 1024, 1, 12_582_912),
        (3, 1024, 5, 62_914_560),
    ],
)
def test_micro_batch_times_accumulation_times_gpus(cli, micro, gpus, rounds, tokens):
    options = ("--micro-batch", micro, "--gpus", gpus, "--batch-tokens", tokens, "--seq-len", 4096)
    assert f"micro-batch {micro} x accumulation {rounds} x {gpus:,} " in cli(*RUN, *options).stdout


def test_a_model_that_does_not_fit_is_told_so(llama):
    plans = [make_plan(model=llama, tokens="1T", hardware={"gpus": gpus}) for gpus in (1, 64)]
    assert [any("GB per GPU" in line for line in plan.caveats) for plan in plans] == [True, False]


def test_the_table_of_batches_passes_through_the_plan():
    advice = advise(Request(params="1B", tokens="100B"))
    options, settings = advice.batches.options, advice.plan.settings
    assert (options[2].steps, options[2].batch_tokens) == (settings.steps, settings.batch_tokens)
    assert sorted(options, key=lambda o: o.tokens) == sorted(options, key=lambda o: -o.steps)


def test_the_grid_surrounds_the_law_at_a_size_that_is_cheap():
    grid = advise(Request(params="7B", tokens="1T")).grid
    middle, small = grid.runs[13], make_plan(params=grid.params, tokens=grid.tokens).settings
    assert (middle.lr, middle.batch_tokens) == approx((small.lr, small.batch_tokens), rel=0.02)
    assert {run.lr / middle.lr for run in grid.runs} == {0.5, 1, 2}
    assert len({round(run.lr * run.weight_decay / run.batch_tokens, 15) for run in grid.runs}) == 3
    assert grid.share_of_flops < 0.03


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--params 7 --tokens 1T", "write 7B"),
        ("--params -1 --tokens 1T", "whole count"),
        ("--params 7B --tokens 300", "--tokens is 300"),
        ("--params 1T --tokens 7B", "swapped"),
        ("--params 1e30 --tokens 1T", "outside"),
        ("--params 1B --active-params 2B", "--active-params"),
        ("--params 1B --law chinchilla", "no rate"),
        ("--params 70B --law kaplan", "negative"),
        ("--params 1B --batch-tokens 512", "whole number of sequences"),
        ("--params 1B --batch-tokens 100K --gpus 64", "131072"),
        ("--params 1B --batch-tokens 1048576 --gpus 7", "does not split"),
        ("--params 1B --gpus 6 --model-parallel 4", "does not divide"),
        ("--params 1M --seq-len 1e9", "steps"),
        ("--params 1B --schedule spiral", "spiral"),
        ("--params 1B --mfu 40", "mfu"),
        ("--loss nan", "finite"),
        ("--flops 1e21 --gpu-hours 5", "one budget"),
        ("--model nowhere.json", "nowhere.json"),
        ("", "Say how large"),
    ],
)
def test_nonsense_is_refused(cli, words, message):
    refused = cli("plan", *words.split())
    assert (refused.status, refused.stdout) == (2, "")
    assert message in refused.stderr


def test_the_report_has_the_numbers_and_the_pictures(cli, tmp_path):
    assert cli(*RUN, "--ramp", "0.05", "--report", tmp_path / "plan.html").status == 0
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<svg") == 4
    assert "0.00163" in page


@pytest.mark.parametrize("words", ["--help", "plan --params 7B --tokens 1T --gpus 8"])
def test_nothing_heavy_is_imported(words):
    script = "from rungwise.cli.app import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", script, *words.split()]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "scipy", "matplotlib", "numpy"}


@pytest.mark.parametrize(("gpus", "sequences"), [(1, 1952), (8, 1952), (7, 1960), (64, 1984)])
def test_a_batch_in_round_figures_is_made_to_divide(cli, gpus, sequences):
    plan = cli("plan", "--params", "7B", "--batch-tokens", "4M", "--gpus", gpus, "--json").json
    assert plan["settings"]["batch_tokens"] == sequences * 2048
    assert any("4,000,000 tokens became" in caveat for caveat in plan["caveats"])
