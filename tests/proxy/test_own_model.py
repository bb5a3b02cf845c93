import math

import pytest
import torch
import transformers

from rungwise.core.errors import InputError
from rungwise.core.parametrization import Parametrization
from rungwise.core.trial import Start
from rungwise.proxy.checkpoint import Checkpoint
from rungwise.proxy.loop import LoopOptions, train_trial
from rungwise.proxy.own_model import describe

EAGER = LoopOptions(device=torch.device("cpu"), compile=False)
MUP = Parametrization(kind="mup", base_width=16)
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 320}


def described(config, folder, width=32):
    config.save_pretrained(folder)
    return describe(str(folder / "config.json"), width, 2, 8, 320, 16)


def test_a_shrunk_llama_counts_like_the_built_in_model(make_trial, tmp_path):
    config = transformers.LlamaConfig(intermediate_size=6144, num_key_value_heads=16)
    shape, twin = described(config, tmp_path), make_trial().shape
    assert (shape.params, shape.params_non_embedding) == (twin.params, twin.params_non_embedding)
    assert shape.flops_per_token(16) == twin.flops_per_token(16)


def test_only_active_experts_cost_flops(tmp_path):
    config = transformers.MixtralConfig(**SIZES, intermediate_size=64, num_key_value_heads=4)
    shape = described(config, tmp_path)
    assert shape.params_non_embedding - shape.active_non_embedding == 2 * (8 - 2) * 3 * 32 * 64


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_branch_equals_scratch_with_dropout_on(make_trial, corpus, tmp_path, optimizer):
    shape = described(transformers.GPT2Config(**SIZES, resid_pdrop=0.1), tmp_path)
    short, long = (
        make_trial(steps=steps, parametrization=MUP, optimizer=optimizer).replace(shape=shape)
        for steps in (20, 40)
    )
    paths = {"checkpoint": tmp_path / "branch", "trunk_checkpoint": tmp_path / "trunk"}
    *_, branch = (train_trial(trial, corpus, EAGER, **paths) for trial in (short, long))
    scratch = train_trial(long, corpus, EAGER, checkpoint=tmp_path / "scratch")
    assert branch.loss == scratch.loss < math.log(320) - 0.8


def test_it_goes_on_from_a_transformers_folder_with_layers_frozen(make_trial, corpus, tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=48))
    model.save_pretrained(tmp_path)
    start = Start(checkpoint=str(tmp_path), freeze=("model.layers.0", "*embed*"))
    trial = make_trial().replace(shape=described(model.config, tmp_path), start=start)
    train_trial(trial, corpus, EAGER, checkpoint=tmp_path / "after")
    after = Checkpoint.load(tmp_path / "after").weights
    for name, weight in model.named_parameters():
        assert torch.equal(after[name], weight) == ("layers.0." in name or "embed" in name), name


def test_it_goes_on_from_a_mup_checkpoint_at_the_same_loss(make_trial, corpus, tmp_path):
    rule = Parametrization(kind="completep", base_width=16, base_depth=1)
    first = train_trial(make_trial(parametrization=rule), corpus, EAGER, checkpoint=tmp_path / "a")
    start = Start(checkpoint=str(tmp_path / "a"), freeze=("blocks.0", "head"))
    resting = make_trial(lr=1e-9).replace(start=start)
    second = train_trial(resting, corpus, EAGER, checkpoint=tmp_path / "b")
    assert second.loss == pytest.approx(first.loss, rel=1e-5)
    for faulty, message in (
        (resting.replace(start=start.replace(freeze=("layer9",))), "matches no parameter"),
        (resting.replace(start=start.replace(freeze=("*",))), "nothing to train"),
        (make_trial(shape={"depth": 3}).replace(start=start), "depth was 2, now 3"),
    ):
        with pytest.raises(InputError, match=message):
            train_trial(faulty, corpus, EAGER, checkpoint=tmp_path / "c")


CENTRED = """
import torch

class Centred(torch.nn.Module):
    def __init__(self, width, vocab):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(vocab, width), torch.nn.Linear(width, vocab)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.training:
            self.mean = self.mean.lerp(x.detach().mean((0, 1)), 0.02)
        return self.head(x - self.mean)

def build(width, depth, vocab):
    return Centred(width, vocab)
"""


def test_a_branch_keeps_the_models_buffers(make_trial, corpus, tmp_path, monkeypatch):
    (tmp_path / "centred.py").write_text(CENTRED)
    monkeypatch.syspath_prepend(tmp_path)
    shape = describe("centred:build", 32, 1, 8, 320, 16)
    short, long = (make_trial(steps=steps).replace(shape=shape) for steps in (20, 40))
    paths = {"checkpoint": tmp_path / "branch", "trunk_checkpoint": tmp_path / "trunk"}
    *_, branch = (train_trial(trial, corpus, EAGER, **paths) for trial in (short, long))
    assert branch.loss == train_trial(long, corpus, EAGER, checkpoint=tmp_path / "scratch").loss
