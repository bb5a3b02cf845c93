import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from rungwise.core.errors import InputError
from rungwise.core.parametrization import RULES, Parametrization, scaling_for
from rungwise.nn.hazards import TransferWarning
from rungwise.nn.models import logits_of
from rungwise.nn.muon import Muon
from rungwise.nn.parametrize import parametrize

from .architectures import FAMILIES, NanoGpt, mlp

TOKENS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))
QUERY = "model.layers.0.self_attn.q_proj.weight"


def setting(scaled, key="lr", **options):
    groups = scaled.param_groups(**{"lr": 1.0, "weight_decay": 0.1, **options})
    by_id = {id(weight): group[key] for group in groups for weight in group["params"]}
    return {name: by_id[id(weight)] for name, weight in scaled.model.named_parameters()}


def spread(model, name):
    return model.get_parameter(name).std().item()


def curve(model, optimizer, inputs, targets, steps=8):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = functional.cross_entropy(logits_of(model, inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("family", [*FAMILIES, "nanogpt"])
def test_nothing_changes_at_the_base_shape(build, family):
    model = build(family, 32)
    before, logits = copy.deepcopy(model.state_dict()), logits_of(model, TOKENS)
    scaled = parametrize(model, base=build(family, 32), rule="completep")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(logits_of(model, TOKENS), logits)
    assert set(setting(scaled).values()) == {1.0}
    assert scaled.roles == parametrize(build(family, 128), base=build(family, 32)).roles


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("family", [*FAMILIES, "nanogpt"])
def test_hidden_matrices_shrink_and_embeddings_stay(build, family, device):
    with torch.device(device):
        base = build(family, 32)
    model, stock = build(family, 256), build(family, 256)
    scaled = parametrize(model, base=base)
    for name, rate in setting(scaled).items():
        hidden = scaled.roles[name] in ("hidden", "router")
        assert rate == pytest.approx(1 / 8 if hidden else 1, rel=0.03), name
        expected = spread(stock, name) * (8**-0.5 if hidden else 1)
        assert spread(model, name) == pytest.approx(expected, rel=0.1), name


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_draw_by_fan_in_is_not_shrunk_twice(device):
    with torch.device(device):
        base = mlp(32)
    model = mlp(512)
    roles = parametrize(model, base=base).roles
    assert [roles[f"{index}.weight"] for index in (0, 2, 4)] == ["embedding", "hidden", "head"]
    assert spread(model, "2.weight") == pytest.approx((3 * 512) ** -0.5, rel=0.02)
    assert spread(model, "2.bias") == pytest.approx((3 * 32) ** -0.5, rel=0.1)
    assert spread(model, "4.weight") == pytest.approx((3 * 64) ** -0.5, rel=0.03)


@pytest.mark.parametrize("family", ["llama", "nanogpt", "mlp"])
def test_a_trained_base_still_gives_the_initial_spread(build, family):
    new = mlp if family == "mlp" else lambda width: build(family, width)
    base, model = new(32), new(256)
    expected = parametrize(copy.deepcopy(model), base).model
    for weight in base.parameters():
        weight.data += torch.randn_like(weight) * 0.2
    parametrize(model, base)
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()))


def test_a_draw_by_fan_in_is_not_taken_for_one_by_depth():
    base, model = NanoGpt(32, 1, 16), NanoGpt(128, 4, 16)
    for layer in (*base.h.modules(), *model.h.modules()):
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    parametrize(model, base)
    assert spread(model, "h.3.attn.c_proj.weight") == pytest.approx(128**-0.5, rel=0.03)


def test_a_meta_base_whose_draw_cannot_be_told_is_refused():
    model = mlp(128)
    nn.init.xavier_normal_(model[2].weight)
    with torch.device("meta"):
        base = mlp(32)
    with pytest.raises(InputError, match=r"2\.weight.*base on the CPU"):
        parametrize(model, base=base)


def test_tied_embeddings_stay_tied_and_the_logits_are_scaled_once(build):
    model = build("gpt2", 256)
    parametrize(model, base=build("gpt2", 32))
    parametrize(model, base=build("gpt2", 32))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert spread(model, "transformer.wte.weight") == pytest.approx(0.02, rel=0.03)
    assert spread(model, "transformer.h.0.mlp.c_fc.weight") == pytest.approx(0.00707, rel=0.02)
    unscaled = model.transformer(TOKENS).last_hidden_state @ model.lm_head.weight.T
    torch.testing.assert_close(logits_of(model, TOKENS), unscaled / 8)


def test_fan_in_is_read_from_the_right_axis_of_conv1d(build):
    model = build("gpt2", 64, n_embd=64, n_head=4, n_inner=512)
    rates = setting(parametrize(model, base=build("gpt2", 32, n_embd=32, n_head=2, n_inner=64)))
    assert rates["transformer.h.0.mlp.c_fc.weight"] == 1 / 2
    assert rates["transformer.h.0.mlp.c_proj.weight"] == 1 / 8


@pytest.mark.parametrize("kv_heads", [2, None])
def test_keys_get_the_rate_of_queries(build, kv_heads):
    base = build("qwen3", 32, kv_heads=kv_heads)
    rates = setting(parametrize(build("qwen3", 256, kv_heads=kv_heads), base=base))
    assert rates[QUERY] == rates[QUERY.replace("q_proj", "k_proj")] == 1 / 8


def test_attention_scale_follows_the_head_size(build):
    model = build("llama", 128, head_size=64)
    parametrize(model, base=build("llama", 32, head_size=16))
    assert model.model.layers[1].self_attn.scaling == pytest.approx(0.0625)


def test_depth_rules(build):
    name = "transformer.h.7.attn.c_proj.weight"  # GPT-2 itself draws it as 1/sqrt(2 depth)
    for rule, rate, layers in (("completep", 1 / 4, 2), ("depth-mup", 1 / 8, 2), ("mup", 1 / 4, 8)):
        model = build("gpt2", 128, 8)
        scaled = parametrize(model, base=build("gpt2", 32, 2), rule=rule)
        assert setting(scaled)[name] == pytest.approx(rate)
        assert spread(model, name) == pytest.approx(0.01 / math.sqrt(2 * layers), rel=0.03)
        assert ("completep" in str(scaled)) == (rule == "mup")


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lion", "sgd"])
def test_the_built_in_trainer_has_the_same_rules(build, optimizer):
    scaled = parametrize(build("llama", 128, 4), base=build("llama", 32, 1), rule="completep")
    rule = Parametrization(kind="completep", base_width=32, base_depth=1)
    groups = scaling_for(rule, width=128, depth=4, head_size=16, optimizer=optimizer).groups
    rates, decays = (setting(scaled, key, optimizer=optimizer) for key in ("lr", "weight_decay"))
    names = {"hidden": QUERY, "head": "lm_head.weight", "embedding": "model.embed_tokens.weight"}
    for role, name in names.items():
        assert rates[name] == pytest.approx(groups[role].lr)
        assert rates[name] * decays[name] == pytest.approx(0.1)
    assert rates[QUERY] == pytest.approx({"muon": 1 / 2, "sgd": 4}.get(optimizer, 1 / 4))


def test_everetts_exponents(build):
    scaled = parametrize(build("llama", 128), base=build("llama", 32), rule="everett")
    names = "model.embed_tokens.weight", QUERY, "lm_head.weight"
    assert [setting(scaled)[name] for name in names] == [1, 1 / 4, 1 / 4]
    assert [setting(scaled, "eps", eps=1)[name] for name in names] == [1 / 2, 1 / 2, 1]
    assert [setting(scaled, optimizer="sgd")[name] for name in names] == [2, 1 / 2, 1 / 4]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_three_forms_of_mup_train_alike(build, optimizer):
    base, stock = build("llama", 32), build("llama", 128).double()
    curves = []
    for rule in ("mup", "mup-table3", "mup-table9"):
        model = copy.deepcopy(stock)
        groups = parametrize(model, base, rule).param_groups(0.02, 0.1, 1e-4, optimizer=optimizer)
        kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.AdamW
        curves.append(curve(model, kind(groups), TOKENS, TOKENS.roll(1)))
    assert curves[0][-1] < curves[0][0] - 0.05
    assert curves[1] == pytest.approx(curves[0], rel=1e-5)
    assert curves[2] == pytest.approx(curves[0], rel=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_mup_package_gives_the_same_curve(optimizer):
    peer = pytest.importorskip("mup")
    torch.manual_seed(0)
    base, ours = mlp(32), mlp(256)
    theirs = copy.deepcopy(ours)
    theirs[4] = peer.MuReadout(512, 10)
    theirs.load_state_dict(ours.state_dict())
    peer.set_base_shapes(theirs, base)
    groups = parametrize(ours, base).param_groups(0.01, 0, 1e-30, optimizer=optimizer)
    if optimizer == "sgd":
        pair = torch.optim.SGD(groups), peer.MuSGD(theirs.parameters(), lr=0.01)
    else:
        pair = (
            torch.optim.AdamW(groups),
            peer.MuAdamW(theirs.parameters(), lr=0.01, weight_decay=0, eps=1e-30),
        )
    batch = torch.randn(256, 24), torch.randint(10, (256,))
    expected = curve(theirs, pair[1], *batch, steps=30)
    assert expected[-1] < expected[0]
    assert curve(ours, pair[0], *batch, steps=30) == pytest.approx(expected, rel=1e-4)


def test_decay_shrinks_hidden_weights_as_in_the_base(build):
    model = build("llama", 256)
    scaled = parametrize(model, base=build("llama", 32))
    optimizer = torch.optim.AdamW(scaled.param_groups(lr=0.01, weight_decay=0.1))
    before = model.get_parameter(QUERY).clone()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    torch.testing.assert_close(model.get_parameter(QUERY), before * (1 - 1e-3), rtol=1e-6, atol=0)
    assert setting(scaled, "weight_decay", weight_decay=None)["lm_head.weight"] == 0.01


@pytest.mark.parametrize("scaling", ["rms", "original", "spectral"])
def test_muon_updates_keep_their_spectral_norm(build, scaling):
    norms = []
    for width in (64, 512):
        model = build("llama", width, 1)
        scaled = parametrize(model, base=build("llama", 64, 1))
        options = {"optimizer": "muon", "muon_scaling": scaling}
        before = model.get_parameter(QUERY).clone()
        curve(model, Muon(scaled.param_groups(0.01, **options)), TOKENS, TOKENS.roll(1), steps=1)
        norms.append(torch.linalg.matrix_norm(model.get_parameter(QUERY) - before, 2).item())
        use_muon = setting(scaled, "use_muon", **options)
        assert not use_muon["model.embed_tokens.weight"] and not use_muon["lm_head.weight"]
    assert norms[1] == pytest.approx(norms[0], rel=0.1)


class Unusual(NanoGpt):
    def __init__(self, width):
        super().__init__(width, depth=1, head_size=16)
        self.router, self.value_head = nn.Linear(width, 4), nn.Linear(width, 1)
        self.mixer = nn.Parameter(torch.randn(width, 3, 5))


def test_unknown_parameters_raise_until_they_are_named(capsys):
    with pytest.raises(InputError, match=r'mixer \(\[64, 3, 5\].*roles=\{"mixer"'):
        parametrize(Unusual(64), base=Unusual(32))
    for roles, message in (({"mixor": "vector"}, "matches nothing"), ({"*": "x"}, "not a role")):
        with pytest.raises(InputError, match=message):
            parametrize(Unusual(64), base=Unusual(32), roles=roles)
    scaled = parametrize(Unusual(64), base=Unusual(32), roles={"mix*": "vector"})
    names = "mixer", "router.weight", "value_head.weight", "lm_head.weight"
    assert [scaled.roles[name] for name in names] == ["vector", "router", "head", "head"]
    printed = capsys.readouterr().err
    assert all(name in printed for name in names) and "Learned norm gains" in printed


def test_what_cannot_be_done_is_refused_and_changes_nothing(build):
    model, base = build("gpt2", 64), build("gpt2", 32)
    before = copy.deepcopy(model.state_dict())
    for options, message in (
        ({"base": base, "rule": "mup-table3"}, "is tied to"),
        ({"base": base, "rule": "mu"}, ", ".join(RULES)),
        ({"base": build("llama", 32)}, "no parameter like"),
        ({"base": base.config}, "must be torch modules"),
    ):
        with pytest.raises(InputError, match=message):
            parametrize(model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    scaled = parametrize(model, base)
    with pytest.raises(InputError, match="already parametrized"):
        parametrize(model, build("gpt2", 16))
    with pytest.raises(InputError, match="lr is nan"):
        scaled.param_groups(math.nan)


class Lion(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "schedule", "message"),
    [
        (torch.optim.AdamW, lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.1 + step / 9), None),
        (torch.optim.AdamW, lambda o: lr_scheduler.CosineAnnealingLR(o, 4), None),
        (torch.optim.AdamW, lambda o: lr_scheduler.CosineAnnealingLR(o, 4, 1e-3), "ratios"),
        (torch.optim.AdamW, lambda o: lr_scheduler.OneCycleLR(o, 0.01, 10), "ratios"),
        (torch.optim.Adam, None, "couples weight decay"),
        (torch.optim.SGD, None, "the rates for adamw"),
        (Lion, None, "Under Lion"),
        ("no groups", None, "one rate"),
    ],
)
def test_what_breaks_transfer_is_named_once(kind, schedule, message):
    model = mlp(256)
    groups = parametrize(model, base=mlp(32)).param_groups(0.01, 0.1)
    optimizer = torch.optim.AdamW(model.parameters()) if kind == "no groups" else kind(groups)
    scheduler = schedule and schedule(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            optimizer.step()
            if scheduler:
                scheduler.step()
    told = [str(warning.message) for warning in caught if warning.category is TransferWarning]
    assert [message in text for text in told] == ([True] if message else [])


@pytest.mark.parametrize("name", ["cosine", "cosine_with_min_lr", "warmup_stable_decay"])
def test_transformers_schedules_keep_the_ratios(name):
    from transformers import get_scheduler

    optimizer = torch.optim.AdamW(parametrize(mlp(256), base=mlp(32)).param_groups(0.01))
    extra = {
        "cosine_with_min_lr": {"min_lr_rate": 0.1},
        "warmup_stable_decay": {"num_decay_steps": 4},
    }
    scheduler = get_scheduler(name, optimizer, 2, 10, extra.get(name))
    for _ in range(9):
        optimizer.step()
        scheduler.step()
        assert max(scheduler.get_last_lr()) == pytest.approx(8 * min(scheduler.get_last_lr()))
