"""One run of a rungwise sweep with the Hugging Face Trainer: a Llama on the bytes of a text file.

Put your own model and data in `build_model` and `load_data`. The rest is the whole contract.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

MICRO_BATCH_SEQUENCES = 32  # a power of two, as a ladder's batches are


def build_model(run):
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=run["vocab"],
            hidden_size=run["width"],
            intermediate_size=run["mlp_width"],
            num_hidden_layers=run["depth"],
            num_attention_heads=run["heads"],
            num_key_value_heads=run["kv_heads"],
            max_position_embeddings=run["seq_len"],
            initializer_range=run["init_std"],
            tie_word_embeddings=run["tied_embeddings"],
            rope_parameters={"rope_type": "default", "rope_theta": run["rope_theta"]},
        )
    )


def load_data(run):
    """Neither the sets nor their order may depend on the run's length."""
    ids = torch.frombuffer(bytearray(Path(run["data"]).read_bytes()), dtype=torch.uint8).long()
    rows = ids[: len(ids) // run["seq_len"] * run["seq_len"]].view(-1, run["seq_len"])
    examples = [{"input_ids": row, "labels": row} for row in rows]
    held_out = min(512, len(examples) // 20)
    if (len(examples) - held_out) * run["seq_len"] < run["tokens"]:
        raise SystemExit(f"{run['data']} is too short for {run['tokens']:,} tokens.")
    return examples[held_out:], examples[:held_out]


class SaveAtFork(TrainerCallback):
    """Longer runs go on from the last step before the decay."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == self.step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--trial", "--result", "--resume-from", "--save-to"):
        parser.add_argument(name, required=True)
    args = parser.parse_args()
    run = json.loads(Path(args.trial).read_text())["settings"]
    if run["optimizer"] != "adamw" or run["z_loss"] or run["qk_norm"] or run["experts"] > 1:
        raise SystemExit("This script trains a plain dense Llama with AdamW.")
    set_seed(run["seed"])
    batch = run["batch_sequences"]
    micro_batch = max(n for n in range(1, MICRO_BATCH_SEQUENCES + 1) if batch % n == 0)
    training = TrainingArguments(
        output_dir=args.save_to,
        max_steps=run["steps"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        per_device_eval_batch_size=MICRO_BATCH_SEQUENCES,
        learning_rate=run["lr"],
        weight_decay=run["weight_decay"],
        adam_beta1=run["beta1"],
        adam_beta2=run["beta2"],
        adam_epsilon=run["epsilon"],
        max_grad_norm=run["clip_norm"],
        warmup_steps=run["warmup_steps"],
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": run["decay_steps"], "decay_type": "linear"},
        bf16=run["precision"] == "bf16",
        seed=run["seed"],
        save_strategy="no",
        report_to="none",
    )
    train_set, validation_set = load_data(run)
    trainer = Trainer(
        model=build_model(run),
        args=training,
        train_dataset=train_set,
        eval_dataset=validation_set,
        callbacks=[SaveAtFork(run["decay_start_step"])],
    )
    fork = next(Path(args.resume_from).glob("checkpoint-*")) if args.resume_from else None
    trainer.train(resume_from_checkpoint=fork and str(fork))
    # A NaN is written as it is, and read as a divergence.
    Path(args.result).write_text(json.dumps({"loss": trainer.evaluate()["eval_loss"]}))


if __name__ == "__main__":
    main()
