import math

import pytest
import torch
import transformers

from rungwise.core.parametrization import Parametrization
from rungwise.proxy.decoder_learner import DecoderLearner as Learner
from rungwise.proxy.kernels import Kernels, compiled_kernels
from rungwise.proxy.loss import HeadLoss
from rungwise.proxy.model import role_of

CPU = torch.device("cpu")


def random_sequences(count=4, seed=0):
    return torch.randint(1, 320, (count, 17), generator=torch.Generator().manual_seed(seed))


def update(learner, sequences):
    loss = learner.accumulate(sequences)
    learner.apply(1.0)
    return loss


def flat_gradient(learner):
    return learner.optimizer.gradient


def transformers_twin(learner, shape):
    """The same weights in transformers' own Llama, or in Qwen3, which adds the QK norm."""
    family = transformers.Qwen3Config if shape.qk_norm else transformers.LlamaConfig
    config = family(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.depth,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        tie_word_embeddings=shape.tied_embeddings,
    )
    model = learner.model
    state = {"model.embed_tokens": model.embedding, "model.norm": model.final_gain}
    state["lm_head"] = model.head
    for number, block in enumerate(model.blocks):
        q, k, v = block.qkv.split([heads * shape.head_size for heads in block.head_counts])
        gate, up = block.gate_up.chunk(2)
        attention = {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": block.attention_out}
        if shape.qk_norm:
            attention |= {"q_norm": block.qk_gains[0], "k_norm": block.qk_gains[1]}
        layer = {f"self_attn.{name}": weight for name, weight in attention.items()}
        layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": block.mlp_out}
        layer["input_layernorm"] = block.attention_gain
        layer["post_attention_layernorm"] = block.mlp_gain
        state |= {f"model.layers.{number}.{name}": weight for name, weight in layer.items()}
    twin = transformers.AutoModelForCausalLM.from_config(config)
    twin.load_state_dict({f"{name}.weight": weight for name, weight in state.items()})
    return twin


@pytest.mark.parametrize(
    "shape", [{}, {"kv_heads": 4, "tied_embeddings": True}, {"kv_heads": 1, "qk_norm": True}]
)
def test_training_matches_transformers_with_torch_adamw(make_trial, shape):
    trial = make_trial(shape=shape, z_loss=0.01, clip_norm=0.5, weight_decay=1.0)
    learner = Learner(trial, CPU, Kernels())
    twin = transformers_twin(learner, trial.shape)
    assert twin.num_parameters() == trial.shape.params
    groups = [
        {"params": [w for w in twin.parameters() if w.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 1.0), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    for step in range(8):
        sequences = random_sequences(seed=step % 3)
        logits = twin(sequences[:, :-1]).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, sequences[:, 1:].flatten())
        (loss + 0.01 * logits.logsumexp(-1).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert update(learner, sequences).item() == pytest.approx(loss.item(), abs=2e-4)


def test_fused_attention_equals_plain(make_trial, monkeypatch):
    plain, fused = (Learner(make_trial(), CPU, Kernels()) for _ in range(2))
    plain.accumulate(random_sequences())
    monkeypatch.setattr("rungwise.proxy.attention.PLAIN_ATTENTION_MAX_POSITIONS", 0)
    fused.accumulate(random_sequences())
    torch.testing.assert_close(flat_gradient(fused), flat_gradient(plain))


def test_accumulation_weighs_tokens_and_not_micro_batches(make_trial):
    sequences = random_sequences()
    sequences[0, 3:] = sequences[1, 2:] = sequences[2, 14:] = 0  # 3 and 29 counted tokens
    whole = Learner(make_trial(), CPU, Kernels(), pad_id=0)
    split = Learner(make_trial(), CPU, Kernels(), pad_id=0, micro_batch_tokens=32)
    logits = whole.model(sequences[:, :-1]) @ whole.model.head.T
    expected = torch.nn.functional.cross_entropy(logits.mT, sequences[:, 1:], ignore_index=0)
    for learner in (whole, split):
        assert learner.accumulate(sequences).item() == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(flat_gradient(split), flat_gradient(whole), atol=1e-6, rtol=0)


@pytest.mark.parametrize("width", [32, 256])
def test_weight_decay_does_not_depend_on_width(make_trial, width):
    mup = Parametrization(kind="mup", base_width=32)
    learner = Learner(make_trial(shape={"width": width}, parametrization=mup), CPU, Kernels())
    before = {name: weight.clone() for name, weight in learner.model.named_parameters()}
    learner.apply(1.0)
    for name, weight in learner.model.named_parameters():
        kept = 1 if "gain" in role_of(name) else 1 - 0.01 * 0.1
        torch.testing.assert_close(weight, before[name] * kept, atol=0, rtol=1e-6)


@pytest.mark.parametrize(("kind", "low", "high"), [("mup", 0.5, 2), ("standard", 5, 1e6)])
def test_only_mup_keeps_updates_the_same_size_at_any_width(make_trial, kind, low, high):
    def change_of_stream(width):
        trial = make_trial(
            shape={"width": width, "mlp_width": 2 * width, "kv_heads": width // 8},
            parametrization=Parametrization(kind=kind, base_width=32),
        )
        learner, sequences = Learner(trial, CPU, Kernels()), random_sequences()
        model = learner.model

        def stream():
            return model.blocks[0](
                model.embedding[sequences[:, :-1]], model.cos, model.sin, model.mask
            )

        before = stream()
        for _ in range(2):
            update(learner, sequences)
        return (stream() - before).std().item()

    assert low < change_of_stream(256) / change_of_stream(32) < high


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03)])
def test_compiled_gradients_match_eager_fp32_at_any_batch(make_trial, precision, tolerance):
    settings = {"shape": {"qk_norm": True}, "z_loss": 0.01}
    compiled = Learner(make_trial(precision=precision, **settings), CPU, compiled_kernels())
    compiled.warm_up()
    eager = Learner(make_trial(**settings), CPU, Kernels())
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (2, 5, 40):
            for learner in (compiled, eager):
                learner.accumulate(random_sequences(count))
    error = (flat_gradient(compiled) - flat_gradient(eager)).norm() / flat_gradient(eager).norm()
    assert error < tolerance


def test_the_z_loss_of_even_logits_is_palms():
    head, target, share = torch.zeros(50_257, 1), torch.tensor([0]), torch.ones(1)
    gradient = torch.zeros_like(head)
    head_loss = HeadLoss(torch.float32, z_loss=1e-4)
    head_loss(torch.ones(1, 1, 1), head, target, share, backward=True, head_gradient=gradient)
    # The cross-entropy's gradient sums to 0, and that of z x log^2 to 2 z log.
    assert gradient.double().sum() / 2 * math.log(50_257) == pytest.approx(0.011718, rel=1e-3)


@pytest.mark.parametrize("scaling", ["rms", "original", "spectral"])
def test_muon_moves_each_matrix_equally_at_any_width(make_trial, scaling):
    def spectral_norms(width):
        trial = make_trial(
            shape={"width": width, "mlp_width": 2 * width, "kv_heads": width // 16},
            parametrization=Parametrization(kind="mup", base_width=32),
            optimizer="muon",
            muon_scaling=scaling,
            weight_decay=0,
        )
        learner = Learner(trial, CPU, Kernels())
        block = learner.model.blocks[0]
        before = block.qkv.clone()
        update(learner, random_sequences())
        moves = (block.qkv - before).split(block.row_splits()[block.qkv])
        return [torch.linalg.matrix_norm(move, 2).item() for move in moves]

    assert spectral_norms(256) == pytest.approx(spectral_norms(32), rel=0.15)


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_qk_clip_brings_the_logits_down_to_its_threshold(make_trial, kv_heads):
    trial = make_trial(shape={"kv_heads": kv_heads, "depth": 1}, qk_clip=2.0, lr=1e-9, init_std=0.5)
    learner = Learner(trial, CPU, Kernels())
    largest = learner.model.blocks[0].largest_logits
    learner.accumulate(random_sequences())
    assert largest.min() > 10
    learner.apply(1.0)
    learner.accumulate(random_sequences())
    assert largest.tolist() == pytest.approx([2.0] * 4, rel=1e-4)


def test_measuring_the_noise_leaves_the_gradient_as_it_is(make_trial):
    plain, measured = (Learner(make_trial(), CPU, Kernels()) for _ in range(2))
    sequences = random_sequences(8)
    plain.accumulate(sequences)
    _, sample = measured.accumulate_with_noise(sequences)
    torch.testing.assert_close(flat_gradient(measured), flat_gradient(plain))
    halves = [Learner(make_trial(), CPU, Kernels()) for _ in range(2)]
    for half, part in zip(halves, sequences.chunk(2), strict=True):
        half.accumulate(part)
    squares = [flat_gradient(one).square().sum().item() for one in halves]
    assert sample.tolist() == pytest.approx([128, 2, sum(squares) / 4], rel=1e-4)
