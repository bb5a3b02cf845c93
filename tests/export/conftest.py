import sys
import types

import pytest

from rungwise.core.estimates import Estimates
from rungwise.core.named_schedules import ScheduleChoice, with_batch_ramp
from rungwise.core.parametrization import Parametrization
from rungwise.core.plan import Plan
from rungwise.core.recipe import Recipe
from rungwise.core.shape import Scale, Shape

SEQ_LEN, STEPS = 8, 30
SHAPE = Shape(width=32, depth=2, head_size=8, kv_heads=2, mlp_width=48, vocab=64)
SCHEDULES = {
    "constant": {"name": "constant"},
    "linear": {"name": "linear"},
    "linear-floor": {"name": "linear", "floor": 0.1},
    "cosine": {"name": "cosine"},
    "cosine-floor": {"name": "cosine", "floor": 0.1},
    "no-warmup": {"name": "cosine", "warmup_steps": 0},
    "all-warmup": {"name": "cosine", "warmup_steps": STEPS},
    "offset-cosine": {"name": "cosine", "warmup": "offset-cosine"},
    "wsd": {"name": "wsd"},
    "wsd-no-decay": {"name": "wsd", "decay_share": 0},
    "wsd-floor": {"name": "wsd", "floor": 0.1},
    "wsd-cosine": {"name": "wsd", "decay_curve": "cosine"},
    "wsd-sqrt": {"name": "wsd", "decay_curve": "1-sqrt"},
    "wsd-exponential": {"name": "wsd", "decay_curve": "exponential"},
    "multistep": {"name": "multistep"},
    "deepseek-v3": {"name": "deepseek-v3"},
}


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return request.param


@pytest.fixture
def tiny_plan():
    def build(schedule="wsd", *, ramp=False, rule=None, shape=None, **settings):
        choice = ScheduleChoice(**{"warmup_steps": 5} | SCHEDULES[schedule])
        recipe = Recipe(
            **{"lr": 3e-4, "batch_tokens": 8 * SEQ_LEN, "steps": STEPS} | settings,
            schedule=choice.build(STEPS),
            parametrization=Parametrization(**rule or {}),
        )
        if ramp:
            recipe = with_batch_ramp(recipe, share=0.4, unit_tokens=2 * SEQ_LEN)
        target = Scale.of(SHAPE.replace(**shape or {}), tokens=recipe.tokens, seq_len=SEQ_LEN)
        return Plan(target=target, recipe=Estimates(), settings=recipe, sources={})

    return build


@pytest.fixture
def swept_plan(tiny_plan):
    """As a sweep leaves it: muP at four times the base width, WSD to 0."""
    return tiny_plan(rule={"kind": "mup", "base_width": 8}, lr=0.01, init_std=0.2)


@pytest.fixture
def planned_rates():
    return lambda plan: [
        plan.settings.lr * plan.settings.lr_factor_at(step) for step in range(plan.settings.steps)
    ]


@pytest.fixture
def load(monkeypatch):
    """Import exported code."""

    def run(source):
        module = types.ModuleType("planned")
        monkeypatch.setitem(sys.modules, "planned", module)
        exec(source, vars(module))
        return module

    return run


@pytest.fixture
def stock_model():
    import transformers

    def build(shape):
        config = transformers.AutoConfig.for_model(
            "qwen3" if shape.qk_norm else "llama",
            hidden_size=shape.width,
            num_hidden_layers=shape.depth,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_size,
            intermediate_size=shape.mlp_width,
            vocab_size=shape.vocab,
            tie_word_embeddings=shape.tied_embeddings,
        )
        return transformers.AutoModelForCausalLM.from_config(config)

    return build
