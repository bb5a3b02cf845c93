"""`rungwise train`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rungwise.cli.common import (
    JsonFlag,
    count_option,
    estimate_cells,
    print_json,
    print_list,
    print_table,
)
from rungwise.core.counts import format_count
from rungwise.core.errors import require_train_extra
from rungwise.core.parametrization import MuonScaling, Optimizer

app = typer.Typer()

Size = int | None
Setting = float | None


def _option(help: str) -> Any:
    return typer.Option(help=help, show_default=False)


@app.command()
def train(
    plan: Annotated[
        Path | None, typer.Argument(help="A PLAN.json to follow. Options override it.")
    ] = None,
    *,
    data: Annotated[list[str], _option("Text or token files, a folder, or stdlib. Repeatable.")],
    out: Annotated[Path, _option("Folder for the checkpoint and the result.")],
    validation_data: Annotated[list[str] | None, _option("Default: split from --data.")] = None,
    tokenizer: Annotated[str | None, _option("A tokenizer.json. Default: train a BPE.")] = None,
    text_field: Annotated[str | None, _option("The text's key in JSONL and Parquet.")] = None,
    token_dtype: Annotated[str | None, _option("Of raw token files: uint16 or uint32.")] = None,
    pad_id: Annotated[Size, _option("A token that is left out of the loss.")] = None,
    max_epochs: Annotated[Setting, _option("Allow the data to repeat. Default: 1.")] = None,
    token_cache: Annotated[Path | None, _option("Default: OUT/tokens.")] = None,
    width: Annotated[Size, count_option("Default: 64.")] = None,
    depth: Annotated[Size, count_option("Default: 4.")] = None,
    head_size: Annotated[Size, count_option("Default: 32.")] = None,
    kv_heads: Annotated[Size, count_option("Default: one per query head.")] = None,
    mlp_width: Annotated[
        Size, count_option("Of one expert. Default: 3 x width, over those visited.")
    ] = None,
    experts: Annotated[Size, count_option("Routed experts. Default: 1, a dense MLP.")] = None,
    top_k: Annotated[
        Size, count_option("Experts per token. Default: 2, from 3 experts on.")
    ] = None,
    shared_experts: Annotated[Size, _option("Visited by every token. Default: 0.")] = None,
    attention: Annotated[
        Literal["softmax", "linear", "hybrid"] | None, _option("Default: softmax.")
    ] = None,
    softmax_every: Annotated[Size, count_option("In a hybrid, in layers. Default: 4.")] = None,
    vocab: Annotated[Size, count_option("Default: 2048, or what the tokens need.")] = None,
    qk_norm: Annotated[bool | None, _option("Normalize queries and keys.")] = None,
    tied_embeddings: Annotated[bool | None, _option("Use the embedding as the head.")] = None,
    seq_len: Annotated[Size, count_option("Default: 128.")] = None,
    batch_tokens: Annotated[Size, count_option("Default: 16 sequences.")] = None,
    steps: Annotated[Size, count_option("Default: 200.")] = None,
    optimizer: Annotated[Optimizer | None, _option("Default: adamw.")] = None,
    muon_scaling: Annotated[MuonScaling | None, _option("Default: rms.")] = None,
    qk_clip: Annotated[Setting, _option("Cap attention logits here, such as 100.")] = None,
    lr: Annotated[Setting, _option("Peak rate. Default for AdamW: 0.5 / width.")] = None,
    weight_decay: Annotated[Setting, _option("As in PyTorch's AdamW. Default: 0.1.")] = None,
    beta1: Annotated[Setting, _option("Default: 0.9.")] = None,
    beta2: Annotated[Setting, _option("Default: 0.95.")] = None,
    clip_norm: Annotated[Setting, _option("0 turns clipping off. Default: 1.")] = None,
    z_loss: Annotated[Setting, _option("Default: 0.")] = None,
    balance_loss: Annotated[Setting, _option("Per expert layer. Default: 0.01.")] = None,
    init_std: Annotated[Setting, _option("Default: 0.64 / sqrt(base width).")] = None,
    schedule: Annotated[
        Literal["wsd", "cosine", "linear", "constant"] | None, _option("Default: wsd.")
    ] = None,
    warmup_steps: Annotated[Size, _option("Default: 5% of the steps.")] = None,
    decay_steps: Annotated[Size, _option("For wsd. Default: 20% of the steps.")] = None,
    parametrization: Annotated[
        Literal["standard", "mup", "completep"] | None,
        _option("Default: as the --base options imply."),
    ] = None,
    base_width: Annotated[Size, count_option("For mup: the width that --lr is for.")] = None,
    base_depth: Annotated[Size, count_option("For completep: the depth that --lr is for.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the weights and the data's order.")] = 0,
    precision: Annotated[Literal["bf16", "fp32"] | None, _option("Default: the faster.")] = None,
    threads: Annotated[Size, count_option("CPU threads. Default: all cores.")] = None,
    micro_batch_tokens: Annotated[Size, count_option("Lower it to save memory.")] = None,
    guard: Annotated[bool, typer.Option(help="Skip and roll back loss spikes.")] = True,
    processes: Annotated[int, typer.Option(min=1, help="On this machine, one per GPU.")] = 1,
    sharding: Annotated[
        Literal["ddp", "fsdp"], typer.Option(help="fsdp splits the weights among processes.")
    ] = "ddp",
    compile: Annotated[bool, typer.Option(help="Compile the model first.")] = True,
    json: JsonFlag = False,
) -> None:
    """Train one model. The same command resumes an interrupted run."""
    require_train_extra("torch", "safetensors")
    from rungwise.cli.progress import live_display
    from rungwise.core.plan import Plan
    from rungwise.corpus.prepare import prepare_corpus
    from rungwise.corpus.spec import DataSpec
    from rungwise.proxy import api
    from rungwise.proxy.settings import given, resolve_recipe, resolve_shape

    followed = Plan.load(plan) if plan else None
    planned_shape = followed.target.shape if followed else None
    if seq_len is None:
        seq_len = followed.target.seq_len if followed else 128
    spec = given(
        paths=data,
        validation_paths=validation_data,
        tokenizer=tokenizer,
        vocab=vocab or (planned_shape.vocab if planned_shape else None),
        text_field=text_field,
        token_dtype=token_dtype,
        pad_id=pad_id,
        max_epochs=max_epochs,
    )
    with live_display() as display:
        say = display.say if api.is_leader() else lambda sentence: None
        say("Preparing the data.")
        corpus = prepare_corpus(DataSpec.parse(spec, "The data"), token_cache or out / "tokens")
        shape = resolve_shape(
            followed,
            width=width,
            depth=depth,
            head_size=head_size,
            kv_heads=kv_heads,
            mlp_width=mlp_width,
            experts=experts,
            top_k=top_k,
            shared_experts=shared_experts,
            attention=attention,
            softmax_every=softmax_every,
            vocab=spec.get("vocab", corpus.vocab),
            qk_norm=qk_norm,
            tied_embeddings=tied_embeddings,
        )
        recipe = resolve_recipe(
            followed,
            width=shape.width,
            seq_len=seq_len,
            schedule=given(kind=schedule, warmup_steps=warmup_steps, decay_steps=decay_steps),
            parametrization=given(
                kind=parametrization, base_width=base_width, base_depth=base_depth
            ),
            optimizer=optimizer,
            muon_scaling=muon_scaling,
            qk_clip=qk_clip,
            batch_tokens=batch_tokens,
            steps=steps,
            lr=lr,
            weight_decay=weight_decay,
            beta1=beta1,
            beta2=beta2,
            clip_norm=clip_norm,
            z_loss=z_loss,
            balance_loss=balance_loss,
            init_std=init_std,
        )
        say(
            f"Training {format_count(shape.params)} parameters on {format_count(recipe.tokens)} "
            f"tokens at rate {recipe.lr:.3g}."
        )
        outcome = api.train(
            corpus,
            shape,
            recipe,
            seq_len=seq_len,
            out=out,
            seed=seed,
            precision=precision,
            threads=threads,
            compile=compile,
            micro_batch_tokens=micro_batch_tokens,
            guard=guard,
            processes=processes,
            sharding=sharding,
            on_progress=lambda tokens: display.show("run", "Training", tokens, recipe.tokens),
            on_notice=display.say,
        )
    if not api.is_leader():
        return
    if json:
        print_json(outcome.model_dump(mode="json"))
    else:
        loss = "none" if outcome.loss is None else f"{outcome.loss:.4f}"
        print_table(
            ("status", "validation loss (nats per token)", "steps", "tokens per second"),
            [(outcome.status, loss, outcome.steps, f"{outcome.tokens_per_second:,.0f}")],
        )
        if outcome.noise_scale_tokens:
            scale, interval = estimate_cells(outcome.noise_scale_tokens, count=True)
            print(f"\nGradient noise scale: {scale} tokens (90% interval {interval}).")
        acts = [str(intervention) for intervention in outcome.interventions]
        rest = [f"And {len(acts) - 10:,} more, in result.json."] * (len(acts) > 10)
        print_list("Guard", acts[:10] + rest)
        print_list("Caveats", outcome.caveats)
        print(
            "\nLower --lr, or lengthen the warm-up."
            if outcome.loss is None
            else f"\nSaved in {out}."
        )
    if outcome.status == "diverged":
        raise typer.Exit(1)
