"""The peer: transformers' Llama in its fastest configuration, on rungwise's own batches.

That is bf16 autocast, torch.compile of the whole model with its loss, and fused AdamW, with eager
attention on a CPU, and fused attention and CUDA graphs on a GPU. It is given the trial's
initialization scale, muP groups and schedule, so that both trainers solve the same problem. For
Muon it takes torch's own. It reads no loss until the end.
"""

import time

import torch
import transformers

from rungwise.core.trial import default_init_std
from rungwise.proxy.loop import VALIDATION_SEQUENCES


class PeerLlama:
    """One compiled model per shape, drawn afresh for each trial."""

    def __init__(self, shape, seq_len, device="cpu", attention="eager"):
        config = transformers.LlamaConfig(
            vocab_size=shape.vocab,
            hidden_size=shape.width,
            intermediate_size=shape.mlp_width,
            num_hidden_layers=shape.depth,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            max_position_embeddings=seq_len,
            use_cache=False,
            attn_implementation=attention,
        )
        self.device = device
        self.model = transformers.LlamaForCausalLM(config).to(device)
        mode = "default" if device == "cpu" else "reduce-overhead"
        self.compiled = torch.compile(self.model, dynamic=False, mode=mode)

    def start(self, trial):
        shape, recipe, rule = trial.shape, trial.recipe, trial.recipe.parametrization
        scaling = recipe.scaling(shape)
        std = recipe.init_std or default_init_std(rule.base_width or shape.width)
        torch.manual_seed(trial.seed)
        by_role = {}
        for name, weight in self.model.named_parameters():
            role = "head" if "lm_head" in name else "embedding" if "embed" in name else "hidden"
            by_role.setdefault("block_gain" if weight.ndim == 1 else role, []).append(weight)
        groups = {}
        for role, weights in by_role.items():
            factors = scaling.groups[role]
            # The stock model has no logit multiplier; scaling the head is the same under Adam.
            fold = scaling.logit_multiplier if role == "head" else 1.0
            for weight in weights:
                if role == "block_gain":
                    torch.nn.init.ones_(weight)
                else:
                    torch.nn.init.normal_(weight, std=std * factors.init_std * fold)
            groups[role] = {
                "params": weights,
                "peak_lr": recipe.lr * factors.lr * fold,
                "weight_decay": recipe.weight_decay * factors.weight_decay / fold,
            }
        self.optimizers = []
        if recipe.optimizer == "muon":
            hidden = [groups.pop("hidden")]
            self.optimizers.append(torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw"))
        betas = recipe.beta1, recipe.beta2
        self.optimizers.append(torch.optim.AdamW([*groups.values()], betas=betas, fused=True))
        self.in_bf16 = trial.precision == "bf16"
        self.clip_norm = recipe.clip_norm

    def loss(self, sequences):
        if self.device != "cpu":
            sequences = sequences.pin_memory().to(self.device, non_blocking=True)
            torch.compiler.cudagraph_mark_step_begin()
        inputs, targets = sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous()
        with torch.autocast(self.device, torch.bfloat16, self.in_bf16):
            return self.compiled(input_ids=inputs, labels=targets, shift_labels=targets).loss

    def update(self, sequences, lr_factor):
        loss = self.loss(sequences)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_factor
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach().clone()  # a graph overwrites its result

    def train(self, trial, corpus):
        """Training losses, validation loss, and seconds in optimizer steps after compilation."""
        recipe, seq_len = trial.recipe, trial.seq_len
        count = recipe.batch_tokens // seq_len

        def batch(step):
            ids = corpus.train_sequences(step * count, count, seq_len=seq_len, seed=trial.seed)
            return torch.from_numpy(ids)

        self.start(trial)
        self.loss(batch(0)).backward()
        self.model.zero_grad()
        torch.get_device_module(self.device).synchronize()
        started = time.perf_counter()
        losses = [self.update(batch(s), recipe.lr_factor_at(s)) for s in range(recipe.steps)]
        losses = torch.stack(losses).tolist()
        seconds = time.perf_counter() - started
        held_out = corpus.validation_sequences(VALIDATION_SEQUENCES, seq_len=seq_len)
        # Whole batches with autograd on, so that the peer is not compiled a second time.
        parts = [part for part in torch.from_numpy(held_out).split(count) if len(part) == count]
        return losses, sum(self.loss(part).item() for part in parts) / len(parts), seconds
