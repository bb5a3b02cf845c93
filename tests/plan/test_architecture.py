import json

import pytest
import torch
import transformers

from rungwise.core.errors import InputError
from rungwise.plan.architecture import parse_architecture, read_architecture

SMALL = {
    "hidden_size": 96,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "intermediate_size": 200,
    "vocab_size": 60_000,
}
GQA = SMALL | {"num_key_value_heads": 2}
LATENT = SMALL | {"num_key_value_heads": 6}
LLAMA3 = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "rope_theta": 500000.0,
}
CONFIGS = [
    ("llama", SMALL),
    ("llama", GQA | {"tie_word_embeddings": True, "head_dim": 32}),
    ("llama", GQA | {"attention_bias": True, "mlp_bias": True}),
    ("gpt2", {"n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}),
    ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 50257, "n_inner": 100}),
    ("qwen3", GQA),
    ("qwen3", GQA | {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True}),
    ("qwen3_moe", GQA | {"decoder_sparse_step": 2, "mlp_only_layers": [1], "num_experts": 16}),
    ("mixtral", GQA),
    ("mixtral", GQA | {"num_local_experts": 4, "num_experts_per_tok": 1}),
    ("deepseek_v3", LATENT),
    ("deepseek_v3", LATENT | {"q_lora_rank": None, "n_shared_experts": 2, "v_head_dim": 32}),
    ("deepseek_v3", LATENT | {"attention_bias": True, "first_k_dense_replace": 1}),
    *((family, GQA) for family in ("mistral", "qwen2", "phi3", "olmo2", "gemma", "gemma2")),
    ("gpt_neox", SMALL),
]


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("family", "fields"), CONFIGS)
def test_counts_equal_those_of_transformers(family, fields, tmp_path):
    config = transformers.AutoConfig.for_model(family, **fields)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight
    tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)} | {head}
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    as_typed = parse_architecture(fields | {"model_type": family}, "config")
    for found in (read_architecture(tmp_path), as_typed):
        assert found.counts.params == count(model)
        assert found.counts.embedding_params == sum(table.numel() for table in tables)
        assert found.counts.head_params == head.numel()
        assert found.counts.idle_params == pytest.approx(experts * (1 - 1 / found.counts.experts))
        assert found.shape is None or found.shape.params == count(model)


def test_full_size_mixtures():
    mixtral = parse_architecture(transformers.MixtralConfig().to_dict(), "config").counts
    assert (mixtral.params, mixtral.active) == (46_702_792_704, 12_879_925_248)
    deepseek = parse_architecture(transformers.DeepseekV3Config().to_dict(), "config")
    assert (deepseek.counts.params // 10**9, deepseek.counts.active // 10**9) == (671, 37)
    kimi = transformers.DeepseekV3Config(n_routed_experts=384).to_dict()
    assert parse_architecture(kimi, "config").counts.experts == 48
    assert deepseek.kv_values_per_token == 61 * (512 + 64)


def test_a_shape_is_given_only_for_what_the_built_in_trainer_builds():
    shape = parse_architecture(LLAMA3, "config").shape
    assert (shape.params, shape.kv_heads, shape.rope_theta) == (8_030_261_248, 8, 500_000)
    saved = transformers.LlamaConfig(rope_theta=5e5).to_dict()
    assert parse_architecture(saved, "config").shape.rope_theta == 5e5
    for change in ({"head_dim": 64}, {"mlp_bias": True}, {"rope_scaling": {"rope_type": "llama3"}}):
        assert parse_architecture(LLAMA3 | change, "config").shape is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "mamba.*--params"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": None}, "intermediate_size is missing"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_a_config_that_cannot_be_counted_is_refused(change, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA3 | change))
    with pytest.raises(InputError, match=message):
        read_architecture(tmp_path)


def test_a_key_that_the_family_ignores_is_not_counted():
    stray = {"num_local_experts": 8, "kv_lora_rank": 512, "sliding_window": 128}
    assert parse_architecture(LLAMA3 | stray, "config") == parse_architecture(LLAMA3, "config")
