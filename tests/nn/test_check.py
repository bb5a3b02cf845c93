import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rungwise.core.check import CheckResult
from rungwise.core.errors import InputError
from rungwise.core.parametrization import RULES
from rungwise.nn.check import check
from rungwise.nn.models import model_builder
from rungwise.nn.parametrize import parametrize

from .architectures import FAMILIES, NanoGpt, mlp, write_config

QUICK = 32, 64, 128, 256
BUILDERS = Path(__file__).with_name("architectures.py")
FAULTS = {  # what must be named, and as what
    "initialization": ("layers.0.mlp.up_proj", "initialization does not shrink"),
    "hidden rate": ("layers.0.mlp.up_proj", "learning rate does not shrink"),
    "half the hidden rule": ("layers.0.mlp.up_proj", "learning rate does not shrink"),
    "hidden rate twice": ("layers.0.mlp.up_proj", "scaled twice"),
    "logit scale": ("lm_head", "logit scale"),
    "attention scale": ("layers.0.self_attn (attention logits)", "attention scale"),
    "one layer": ("layers.1.mlp.down_proj", "initialization does not shrink"),
}


def planted(fault, lr):
    """Right muP, but for one thing."""

    def setup(model, base):
        wider = (
            model.get_input_embeddings().embedding_dim / base.get_input_embeddings().embedding_dim
        )
        rule = replace(RULES["mup"], head_size_exponent=-0.5 if fault == "attention scale" else -1)
        scaled = parametrize(model, base, rule, verbose=False)
        groups = scaled.param_groups(lr)
        rate = {
            "hidden rate": wider,
            "half the hidden rule": wider**0.5,
            "hidden rate twice": 1 / wider,
        }
        for group in groups:
            group["lr"] *= rate.get(fault, 1) if group["role"] == "hidden" else 1
        for name, weight in model.named_parameters():
            everywhere = fault == "initialization" and scaled.roles[name] == "hidden"
            if everywhere or (fault == "one layer" and "layers.1.mlp.down_proj" in name):
                weight.data *= wider**0.5
        if fault == "logit scale":
            model.lm_head.register_forward_hook(lambda _, __, logits: logits * wider)
        return torch.optim.AdamW(groups, fused=True)

    return setup


@pytest.mark.parametrize("family", [*FAMILIES, NanoGpt, mlp])
def test_every_family_passes_and_fails_as_it_comes(tmp_path, family):
    model = write_config(tmp_path, family) if isinstance(family, str) else family
    result = check(model, widths=QUICK)
    result.require_pass()
    axes = {"width"} if family is mlp else {"width", "head_size", "depth"}
    assert {trend.axis for trend in result.trends} == axes
    assert check(model, "standard", widths=QUICK[:3], depths=(1, 2, 4)).verdict == "fail"


def test_fixed_kv_heads_and_muon_pass(tmp_path):
    config = write_config(tmp_path, "llama", num_key_value_heads=1)
    for optimizer in ("adamw", "muon"):
        check(config, "mup", optimizer=optimizer, widths=QUICK).require_pass()


@pytest.mark.filterwarnings("ignore::rungwise.nn.hazards.TransferWarning")
@pytest.mark.parametrize("lr", [1e-3, 1e-6])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_at_any_rate(tmp_path, fault, lr):
    result = check(write_config(tmp_path, "llama"), setup=planted(fault, lr), widths=QUICK)
    place, cause = FAULTS[fault]
    with pytest.raises(AssertionError, match=cause):
        result.require_pass()
    assert any(place in t.layer and cause in (t.cause or "") for t in result.trends)
    if fault in ("logit scale", "one layer"):
        assert all(place in layer for layer in result.layers_at_fault)
    if fault == "attention scale":
        assert all("attention logits" in layer for layer in result.layers_at_fault)


@pytest.mark.parametrize("lr", [0, 1e-12])
def test_a_rate_that_moves_nothing_never_passes(lr):
    assert "did not move" in check(mlp, lr=lr).faults[0]


def test_depth_fails_without_a_depth_rule_and_is_otherwise_disclaimed():
    result = check(NanoGpt, "mup", widths=QUICK[:3], depths=(2, 4, 8))
    assert result.layers_at_fault == ("h.*",) and "1/depth" in result.faults[-1]
    caveat = check(NanoGpt, "mup", widths=QUICK[:3]).caveats[0]
    assert "nothing of depth" in caveat and "run length" in caveat and "middle size" in caveat


def test_the_command(cli, tmp_path):
    page = tmp_path / "check.html"
    passed = cli("check", f"{BUILDERS}:mlp", "--json", "--plot", page)
    assert CheckResult.parse(passed.json, "the output").passed and "<svg" in page.read_text()
    failed = cli("check", f"{BUILDERS}:mlp", "--parametrization", "Standard", "--json")
    assert failed.status == 1 and json.loads(failed.stdout)["layers_at_fault"] == ["2", "4"]
    assert "FAIL" in cli("check", f"{BUILDERS}:mlp", "--parametrization", "standard").stdout


def test_bad_input_is_one_message(cli, tmp_path, monkeypatch):
    remote = write_config(tmp_path, "homemade", auto_map={"AutoConfig": "evil.Config"})
    for words, message in (
        ([tmp_path / "none.json"], "Cannot read"),
        ([remote], "remote code is never run"),
        ([write_config(tmp_path, "llama", hidden_size="wide")], "hidden_size"),
        (["no_such_module:build"], "Cannot import no_such_module"),
        ([f"{BUILDERS}:missing"], "has no function missing"),
        ([f"{BUILDERS}:write_config"], "takes no `width`"),
        ([f"{BUILDERS}:mlp", "--widths", "64,128"], "three or more"),
        ([f"{BUILDERS}:mlp", "--plot", "check.txt"], "Cannot draw"),
    ):
        finished = cli("check", *words)
        assert finished.status == 2 and message in finished.stderr
    with pytest.raises(InputError, match="grows with"):
        check(lambda width: mlp(32))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "[hf]" in cli("check", remote).stderr


def test_a_config_shrinks_in_proportion(tmp_path):
    builder = model_builder(write_config(tmp_path, "mixtral"))
    assert (builder.width, builder.depth, builder.head_size) == (4096, 32, 128)
    with torch.device("meta"):
        config = builder(1024, 1, vocab=500).config
        assert sum(weight.numel() for weight in builder(4096).parameters()) == 46_702_792_704
        kinds = model_builder(write_config(tmp_path, "gemma3_text"))(512, 7).config.layer_types
    assert (config.num_attention_heads, config.num_key_value_heads) == (8, 2)
    assert (config.intermediate_size, config.num_local_experts, config.vocab_size) == (3584, 8, 500)
    assert len(kinds) == 7 and kinds.count("full_attention") == 1
    with pytest.raises(InputError, match="multiple of 128"):
        builder(64, 1)
