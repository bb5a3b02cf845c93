"""Experts, and linear and hybrid attention."""

import math

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.models.minimax.modeling_minimax import MiniMaxLightningAttention
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from rungwise.core.parametrization import GroupFactors, Parametrization
from rungwise.core.schedules import Schedule
from rungwise.core.shape import Scale
from rungwise.plan.architecture import architecture_of
from rungwise.proxy.checkpoint import Checkpoint
from rungwise.proxy.decoder_learner import DecoderLearner
from rungwise.proxy.kernels import Kernels, compiled_kernels
from rungwise.proxy.linear_attention import LinearAttention, decay_rates
from rungwise.proxy.loop import LoopOptions, train_trial
from rungwise.proxy.model import rms_norm

CPU = torch.device("cpu")
EXPERTS = {"experts": 4, "top_k": 2}
EVERYTHING = EXPERTS | {"shared_experts": 1, "attention": "hybrid"}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """So that sequences of 16 take the state through several chunks, and end within one."""
    monkeypatch.setattr("rungwise.proxy.linear_attention.LINEAR_ATTENTION_CHUNK", 5)
    torch.manual_seed(0)


@pytest.fixture
def make_learner(make_trial):
    def make(shape, *, pad_id=None, micro_batch_tokens=None, **recipe):
        trial = make_trial(shape=shape, **recipe)
        return DecoderLearner(
            trial, CPU, Kernels(), pad_id=pad_id, micro_batch_tokens=micro_batch_tokens
        )

    return make


def random_sequences(count=4):
    return torch.randint(1, 320, (count, 17), generator=torch.Generator().manual_seed(count))


def train(learner, steps, sequences):
    for _ in range(steps):
        learner.accumulate(sequences)
        learner.apply(1.0)


def assert_same_function(ours, theirs, our_inputs, their_inputs, their_loss=0):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    upstream = torch.randn_like(ours)
    found = torch.autograd.grad(ours, our_inputs, upstream)
    expected = torch.autograd.grad((theirs * upstream).sum() + their_loss, their_inputs)
    for one, other in zip(found, expected, strict=True):
        assert other.abs().max() > 0.01
        torch.testing.assert_close(one.flatten(), other.flatten(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("experts", "top_k", "shared", "mlp_width"), [(4, 2, 0, 48), (3, 1, 2, 13), (64, 3, 1, 8)]
)
def test_experts_match_a_loop_over_tokens(make_learner, experts, top_k, shared, mlp_width):
    shape = {"experts": experts, "top_k": top_k, "shared_experts": shared, "mlp_width": mlp_width}
    block = make_learner(shape).model.blocks[0]
    x, routed = torch.randn(2, 16, 32, requires_grad=True), block.experts

    def mlp(token, gate_up, out):
        gate, up = (gate_up @ token).chunk(2)
        return out @ (functional.silu(gate) * up)

    matrices = list(zip(routed.gate_up.chunk(experts), routed.mlp_out.chunk(experts), strict=True))
    outputs, balancing_loss = [], 0
    for sequence in rms_norm(x, block.mlp_gain):
        probabilities = (sequence @ routed.router.T).softmax(-1)
        gates, chosen = probabilities.topk(top_k)
        gates = gates / gates.mean(-1, keepdim=True) if top_k > 1 else gates
        load = chosen.flatten().bincount(minlength=experts) / chosen.numel()
        balancing_loss += 3 * experts * load @ probabilities.mean(0)
        for token, own_gates, own in zip(sequence, gates, chosen, strict=True):
            routes = zip(own_gates, own, strict=True)
            output = sum(gate * mlp(token, *matrices[index]) for gate, index in routes)
            outputs.append(output + (mlp(token, block.gate_up, block.mlp_out) if shared else 0))
    inputs = [x, *routed.parameters()] + ([block.gate_up, block.mlp_out] if shared else [])
    ours = block.add_mlp(x, torch.full((2, 16), 3 / 16))
    assert_same_function(ours, x + torch.stack(outputs).view_as(x), inputs, inputs, balancing_loss)


@pytest.mark.parametrize("top_k", [1, 2])
def test_experts_match_qwen3_moe_times_top_k(make_learner, top_k):
    ours = make_learner({"experts": 4, "top_k": top_k}).model.blocks[0].experts
    config = transformers.Qwen3MoeConfig(
        hidden_size=32,
        moe_intermediate_size=48,
        num_experts=4,
        num_experts_per_tok=top_k,
        norm_topk_prob=top_k > 1,
        experts_implementation="eager",
    )
    twin = Qwen3MoeSparseMoeBlock(config)
    weights = twin.gate.weight, twin.experts.gate_up_proj, twin.experts.down_proj
    for theirs, own in zip(weights, ours.parameters(), strict=True):
        theirs.data = own.detach().view_as(theirs)
    x = torch.randn(3, 16, 32, requires_grad=True)
    found = ours(x, torch.zeros(3, 16))
    assert_same_function(found, top_k * twin(x), [x, *ours.parameters()], [x, *weights])


@pytest.mark.parametrize(("positions", "kv_heads"), [(1, 4), (5, 4), (6, 2), (20, 1), (48, 2)])
def test_linear_attention_matches_its_recurrence(positions, kv_heads):
    inputs = [torch.randn(2, n, positions, 8, requires_grad=True) for n in (4, kv_heads, kv_heads)]
    q, k, v = (x.repeat_interleave(4 // x.shape[1], dim=1) for x in inputs)
    rates, state, outputs = decay_rates(4), 0, []
    for t in range(positions):
        state = state * (-rates).exp()[:, None, None] + k[:, :, t, :, None] * v[:, :, t, None]
        outputs.append(0.3 * q[:, :, t, None] @ state)
    ours = LinearAttention(rates, positions, 0.3)(*inputs)
    assert_same_function(ours, torch.cat(outputs, dim=2), inputs, inputs)


def test_without_rotation_the_linear_layer_is_minimaxs(make_learner):
    model = make_learner({"attention": "linear", "kv_heads": 4}, init_std=0.3).model
    block = model.blocks[0]
    config = transformers.MiniMaxConfig(hidden_size=32, num_attention_heads=4, head_dim=8)
    twin = MiniMaxLightningAttention(config, 0)
    twin.slope_rate = decay_rates(4)[:, None, None]
    twin.query_decay, twin.key_decay, twin.diagonal_decay = twin.decay_factors(twin.slope_rate)
    twin.norm.variance_epsilon = 1e-6 / block.attention_scale**2
    twin.qkv_proj.weight.data = block.qkv.detach().view(3, 4, 8, 32).transpose(0, 1).flatten(0, 2)
    twin.output_gate.weight, twin.out_proj.weight = block.output_gate, block.attention_out
    x = torch.randn(2, 16, 32, requires_grad=True)
    ours = block(x, torch.ones_like(model.cos), torch.zeros_like(model.sin), model.mask)
    theirs = block.add_mlp(x + twin(rms_norm(x, 1.0), None, None)[0], None)
    assert_same_function(ours, theirs, [x, block.output_gate], [x, block.output_gate])


def test_a_token_sees_neither_later_tokens_nor_other_sequences(make_learner):
    model, tokens = make_learner(EVERYTHING).model, random_sequences()[:, :-1]
    changed = torch.ones_like(tokens)
    changed[1, :8] = tokens[1, :8]
    before, after = model(tokens)[1], model(changed)[1]
    torch.testing.assert_close(after[:8], before[:8])
    assert (after[8:] - before[8:]).abs().mean() > 0.1


@pytest.mark.parametrize(
    ("shape", "linear"),
    [
        (EXPERTS, "--"),
        ({"attention": "linear", "tied_embeddings": True, "qk_norm": True}, "LL"),
        (EVERYTHING | {"depth": 6}, "LLL-L-"),
        ({"attention": "hybrid", "depth": 4, "softmax_every": 2}, "L-L-"),
    ],
)
def test_counts_are_those_of_the_built_model(make_learner, shape, linear):
    model = make_learner(shape).model
    shape, sizes = model.shape, {name: w.numel() for name, w in model.named_parameters()}
    assert "".join("L" if block.linear else "-" for block in model.blocks) == linear
    routed = sum(size for name, size in sizes.items() if "experts." in name and "rout" not in name)
    active = sum(sizes.values()) - routed * (1 - shape.top_k / shape.experts)
    planned = architecture_of(shape)
    assert planned.shape == shape
    assert shape.params == planned.counts.params == sum(sizes.values())
    assert shape.active_params == planned.counts.active == active
    assert Scale.of(shape, tokens=1, seq_len=1).active_params == (active if routed else None)
    per_position = (shape.flops_per_token(2000) - shape.flops_per_token(1000)) / 1000
    assert per_position == 12 * 32 * linear.count("-")


def test_the_balanced_gradient_does_not_depend_on_the_split_or_on_padding(make_learner):
    sequences = random_sequences()
    sequences[0, 3:] = sequences[1, 9:] = 0
    whole, split, unbalanced = (
        make_learner(EVERYTHING, pad_id=0, micro_batch_tokens=tokens, balance_loss=weight)
        for tokens, weight in ((None, 1.0), (16, 1.0), (None, 0.0))
    )
    loss = whole.accumulate(sequences)
    assert unbalanced.accumulate(sequences) == loss
    split.accumulate(functional.pad(sequences, (0, 0, 0, 1)))
    torch.testing.assert_close(split.optimizer.gradient, whole.optimizer.gradient)
    assert (whole.optimizer.gradient - unbalanced.optimizer.gradient).norm() > 0.1


def router_logits(learner, sequences):
    seen = []
    hook = learner.model.blocks[-1].experts.register_forward_pre_hook(
        lambda experts, inputs: seen.append(inputs[0] @ experts.router.T)
    )
    learner.model(sequences[:, :-1])
    hook.remove()
    return seen[0].detach()


def test_the_balancing_loss_evens_out_the_load(make_learner):
    def busiest_over_mean(**recipe):
        learner = make_learner({"experts": 8, "top_k": 2, "depth": 1}, **recipe)
        for _ in range(60):
            train(learner, 1, torch.randint(1, 320, (8, 17)))
        load = router_logits(learner, random_sequences(64)).topk(2).indices.flatten().bincount()
        return load.max() / load.sum() * 8

    assert busiest_over_mean(balance_loss=0.1) < 1.4 < 1.7 < busiest_over_mean(balance_loss=0)


@pytest.mark.parametrize(
    ("kind", "optimizer"), [("mup", "adamw"), ("mup", "muon"), ("standard", "adamw")]
)
def test_only_mup_keeps_router_and_linear_attention_steady(make_learner, kind, optimizer):
    def changes(width):
        sizes = {"width": width, "mlp_width": width, "kv_heads": width // 16}
        learner = make_learner(
            EXPERTS | sizes | {"attention": "linear"},
            parametrization=Parametrization(kind=kind, base_width=32),
            optimizer=optimizer,
            lr=0.001,
        )
        model, sequences = learner.model, random_sequences()

        def probe():
            x = model.embedding[sequences[:, :-1]]
            attended = model.blocks[0]._add_attention(x, model.cos, model.sin, model.mask) - x
            return router_logits(learner, sequences), attended

        before = probe()
        train(learner, 3, sequences)
        return torch.stack([(new - old).std() for new, old in zip(probe(), before, strict=True)])

    growth = changes(384) / changes(64)
    assert (0.7 < growth.min() <= growth.max() < 1.3) if kind == "mup" else growth.min() > 1.3


def test_the_router_follows_the_rule_of_parametrize(make_learner):
    mup = Parametrization(kind="mup", base_width=32)
    model = make_learner(EXPERTS | {"width": 128}, parametrization=mup, init_std=0.2).model
    assert model.blocks[0].experts.router.std().item() == pytest.approx(0.1, rel=0.1)
    assert model.scaling.groups["router"] == GroupFactors(init_std=0.5, lr=0.25, weight_decay=4)


def test_a_dense_softmax_proxy_is_no_stand_in(make_trial):
    dense, other = (architecture_of(make_trial(shape=s).shape).design for s in ({}, EVERYTHING))
    differing = {trait for trait in dense if dense[trait] != other[trait]}
    assert differing == {"experts", "shared experts", "attention"}


def test_train_takes_the_options(cli, text_file, tmp_path):
    sizes = "--width 32 --depth 3 --vocab 320 --seq-len 16 --steps 3 --no-compile --threads 1"
    words = ["train", *sizes.split(), "--data", text_file, "--out", tmp_path]
    refused = cli(*words, "--top-k", "2")
    assert refused.status == 2
    options = "--experts 4 --shared-experts 1 --attention hybrid --softmax-every 2 --balance-loss 1"
    assert cli(*words, *options.split()).status == 0
    trial = Checkpoint.load(tmp_path / "checkpoint.safetensors").trial
    shape = trial.shape
    assert (shape.experts, shape.top_k, shape.shared_experts, shape.mlp_width) == (4, 2, 1, 32)
    assert (shape.linear_layers, trial.recipe.balance_loss) == (1, 1)


def test_muon_takes_each_expert_alone_and_leaves_the_router_to_adamw(make_learner):
    learner = make_learner(EXPERTS, optimizer="muon", muon_scaling="spectral", weight_decay=0)
    experts = learner.model.blocks[0].experts
    before = [weight.detach().clone() for weight in experts.parameters()]
    train(learner, 1, random_sequences())
    router, gate_up, out = (w - old for w, old in zip(experts.parameters(), before, strict=True))
    assert router.abs().median().item() == pytest.approx(0.01, rel=0.01)
    for moves in (gate_up.view(8, 48, 32), out.view(4, 32, 48)):
        expected = 0.01 * math.sqrt(moves.shape[1] / moves.shape[2])
        assert (torch.linalg.matrix_norm(moves, 2) / expected).tolist() == pytest.approx(
            [1.15] * len(moves), abs=0.1
        )


def test_compiled_gradients_match_eager_ones_at_any_batch(make_trial, make_learner):
    shape = EVERYTHING | {"attention": "linear"}
    compiled = DecoderLearner(make_trial(shape=shape), CPU, compiled_kernels())
    compiled.warm_up()
    eager = make_learner(shape)
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (1, 2, 5, 40):
            for learner in (compiled, eager):
                learner.accumulate(random_sequences(count))
        assert compiled.evaluate(random_sequences()) == pytest.approx(
            eager.evaluate(random_sequences())
        )
    torch.testing.assert_close(compiled.optimizer.gradient, eager.optimizer.gradient)


@pytest.mark.parametrize(
    "settings", [{"precision": "bf16"}, {"optimizer": "muon", "qk_clip": 3}], ids=["adamw", "muon"]
)
def test_a_branch_from_a_checkpoint_equals_the_run_from_scratch(
    make_trial, corpus, tmp_path, settings
):
    seen, trunk = [], tmp_path / "trunk"
    options = LoopOptions(device=CPU, compile=False, on_progress=seen.append)
    for steps in (25, 40):
        schedule = Schedule(warmup_steps=4, decay_steps=steps // 5)
        trial = make_trial(shape=EVERYTHING, steps=steps, schedule=schedule, **settings)
        seen.clear()
        branch = train_trial(
            trial, corpus, options, checkpoint=tmp_path / "branch", trunk_checkpoint=trunk
        )
    assert seen[0] > 20 * 64
    scratch = train_trial(trial, corpus, options, checkpoint=tmp_path / "scratch")
    assert (branch.loss, branch.curve) == (scratch.loss, scratch.curve)
    assert branch.loss < math.log(320) - 0.8
