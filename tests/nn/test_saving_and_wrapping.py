"""A parametrized model computes the same, whatever is done to it."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from rungwise.core.errors import InputError
from rungwise.nn.models import logits_of
from rungwise.nn.parametrize import parametrize

from .architectures import FAMILIES

TOKENS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def pair(build):
    """Builders of a model that is wider, deeper and has larger heads, and of its base."""
    return lambda family: (lambda: build(family, 96, 3, head_size=48), build(family, 32, 1))


def trained(new, base):
    """Weights large enough for every multiplier to matter, attention's too."""
    model = new()
    scaled = parametrize(model, base, "completep")
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.15)
    return model, scaled


def assert_same(model, other):
    expected = logits_of(other, TOKENS)
    torch.testing.assert_close(logits_of(model, TOKENS), expected, rtol=1e-4, atol=1e-4)


def layout(scaled):
    groups = scaled.param_groups(0.01, 0.1)
    return [{**group, "params": [w.shape for w in group["params"]]} for group in groups]


@pytest.mark.parametrize("family", [*FAMILIES, "nanogpt", "torch", "falcon", "gpt_oss", "phi3"])
def test_a_state_dict_suits_the_plain_model_and_the_parametrized(pair, family):
    new, base = pair(family)
    model, _ = trained(new, base)
    plain, resumed = new(), trained(new, base)[0]
    for other in (plain, resumed):
        other.load_state_dict(model.state_dict())
        assert_same(other, model)
    parametrize(plain, base, "completep")  # sees that the weights were loaded
    assert_same(plain, model)
    for other in (plain, resumed):
        torch.testing.assert_close(list(other.parameters()), list(model.parameters()))


LOAD = """
import sys, torch, transformers
sys.modules["rungwise"] = None
for folder in sys.argv[1:]:
    tokens, expected = torch.load(folder + "/logits.pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
"""


def test_save_pretrained_needs_no_rungwise_to_load(pair, tmp_path):
    families = *FAMILIES, "olmo"
    for family in families:
        model, _ = trained(*pair(family))
        model.save_pretrained(tmp_path / family)
        torch.save((TOKENS, logits_of(model, TOKENS)), tmp_path / family / "logits.pt")
    folders = [tmp_path / family for family in families]
    subprocess.run([sys.executable, "-c", LOAD, *folders], check=True)


def test_a_tied_head_with_no_gain_before_it_is_saved_untied(build, tmp_path):
    new = lambda width: build("olmo", width, tie_word_embeddings=True)  # noqa: E731
    model, _ = trained(lambda: new(128), new(32))
    model.save_pretrained(tmp_path / "saved")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_pretrained_model_is_not_scaled_twice(pair, family, tmp_path):
    new, base = pair(family)
    model = new()
    parametrize(model, base, "completep")
    model.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    parametrize(loaded, base, "completep")
    torch.testing.assert_close(list(loaded.parameters()), list(model.parameters()))


def test_transformers_trainer_resumes_from_its_checkpoint(pair, tmp_path):
    new, base = pair("llama")
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    options = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "report_to": "none"}
    arguments = transformers.TrainingArguments(str(tmp_path / "run"), **options)
    models = []
    for checkpoint in (None, str(tmp_path / "run/checkpoint-2")):
        model, scaled = trained(new, base)
        optimizers = torch.optim.AdamW(scaled.param_groups(0.01)), None
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers)
        trainer.train(checkpoint)
        models.append(model)
    assert_same(*models)


def assigned(model):
    other = copy.deepcopy(model)
    other.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return other


def emptied(model):
    other = copy.deepcopy(model).to("meta").to_empty(device="cpu")
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize(
    "change", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), assigned, emptied]
)
def test_copies_keep_their_groups_and_logits(pair, change):
    new, base = pair("gpt2")
    model, scaled = trained(new, base)
    other = change(model)
    assert layout(parametrize(other, base, "completep")) == layout(scaled)
    assert_same(other, model)


@pytest.mark.parametrize("family", ["llama", "gemma", "nanogpt"])
def test_initializing_after_to_empty(build, family):
    with torch.device("meta"):
        model = build(family, 256)
    scaled = parametrize(model, base=build(family, 64))
    model.to_empty(device="cpu")
    with pytest.raises(InputError, match="no weights yet"):
        model(TOKENS)
    scaled.initialize()
    usual = parametrize(build(family, 256), base=build(family, 64))
    assert layout(scaled) == layout(usual)
    torch.testing.assert_close(list(model.buffers()), list(usual.model.buffers()))
    for weight, expected in zip(model.parameters(), usual.model.parameters(), strict=True):
        assert weight.norm().item() == pytest.approx(expected.norm().item(), rel=0.06)
    assert logits_of(model, TOKENS).isfinite().all()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_resizing_the_vocabulary_keeps_the_logit_scale(pair, family):
    model, _ = trained(*pair(family))
    before = logits_of(model, TOKENS)
    model.resize_token_embeddings(128, mean_resizing=False)
    for _ in range(2):
        torch.testing.assert_close(logits_of(model, TOKENS)[..., :96], before)


def test_half_precision(pair):
    model, _ = trained(*pair("gpt2"))
    before = logits_of(model, TOKENS)
    torch.testing.assert_close(
        logits_of(model.bfloat16(), TOKENS).float(), before, atol=0.05, rtol=0
    )


@pytest.mark.parametrize("family", ["nanogpt", "llama"])
def test_compiling_before_or_after(pair, family):
    new, base = pair(family)
    early = new()
    late = copy.deepcopy(early)
    compiled = torch.compile(early, backend="eager", fullgraph=True)
    logits_of(compiled, TOKENS)  # a graph with no multipliers is now cached
    assert layout(parametrize(compiled, base)) == layout(parametrize(late, base))
    assert_same(compiled, late)
    assert_same(torch.compile(late, backend="eager", fullgraph=True), late)


def test_two_ranks_train_as_one_does(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    subprocess.run([sys.executable, script, tmp_path / "rendezvous"], check=True, timeout=240)
