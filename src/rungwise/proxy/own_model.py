"""A model of the user's in place of the built-in one, trained with plain autograd."""

import hashlib
import inspect
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import Tensor, nn

from rungwise.core.errors import InputError
from rungwise.core.shape import OwnShape
from rungwise.core.trial import Start, Trial
from rungwise.nn.models import logits_of, model_builder
from rungwise.nn.parametrize import parametrize
from rungwise.proxy.learner import Learner
from rungwise.proxy.optimizer import FlatOptimizer
from rungwise.proxy.start import freeze

_builder = cache(model_builder)


def describe(
    source: str, width: int, depth: int, head_size: int, vocab: int, seq_len: int
) -> OwnShape:
    """Count the model at one size, without allocating it."""
    builder = _builder(source)
    with torch.device("meta"):
        model = builder(width, depth, head_size=head_size, vocab=vocab, seq_len=seq_len)
    config = getattr(model, "config", None)
    tables = {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Embedding)
        or (
            isinstance(module, nn.Linear)
            and module.out_features == vocab
            and not _in_block(model, module)
        )
    }
    body = [weight for weight in model.parameters() if weight not in tables]
    routed = getattr(config, "num_experts_per_tok", None)
    active = sum(
        w.numel() * routed // len(w) if routed and w.ndim == 3 else w.numel() for w in body
    )
    defined_in = builder.name if config else inspect.getsourcefile(builder.build)
    text = Path(defined_in).read_bytes() if defined_in and Path(defined_in).is_file() else b""
    return OwnShape(
        source=source,
        source_digest=hashlib.sha256(text).hexdigest()[:16],
        width=width,
        depth=depth,
        head_size=head_size,
        vocab=vocab,
        params=sum(weight.numel() for weight in model.parameters()),
        params_non_embedding=sum(weight.numel() for weight in body),
        active_non_embedding=active,
        init_std=getattr(config, "initializer_range", None),
    )


def _in_block(model: nn.Module, layer: nn.Module) -> bool:
    name = next(name for name, module in model.named_modules() if module is layer)
    return any(part.isdigit() for part in name.split(".")[:-1])


class OwnLearner(Learner):
    def __init__(
        self,
        trial: Trial,
        device: torch.device,
        *,
        pad_id: int | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        super().__init__(trial, device, pad_id, micro_batch_tokens)
        shape, recipe, rule = trial.shape, trial.recipe, trial.recipe.parametrization
        assert isinstance(shape, OwnShape)
        sizes = {"head_size": shape.head_size, "vocab": shape.vocab, "seq_len": trial.seq_len}
        build = _builder(shape.source)
        torch.manual_seed(trial.seed)
        self.model = build(shape.width, shape.depth, **sizes)
        base = self.model
        if trial.start:
            _load(self.model, trial.start)
            freeze(self.model, trial.start)
        elif rule.kind != "standard":
            base = build(rule.base_width or shape.width, rule.base_depth or shape.depth, **sizes)
        scaled = parametrize(self.model, base, rule.kind, init=not trial.start, verbose=False)
        self.model.to(device).train()
        groups = scaled.param_groups(
            recipe.lr,
            recipe.weight_decay,
            recipe.epsilon,
            optimizer=recipe.optimizer,
            muon_scaling=recipe.muon_scaling,
        )
        self.optimizer = FlatOptimizer(groups, recipe, self.dtype)
        for weight, gradient in self.optimizer.gradients.items():
            weight.grad = gradient  # backward then adds to the flat buffer in place

    def add_gradient(self, sequences: Tensor, shares: Tensor) -> Tensor:
        loss, log_totals = self._loss(sequences, shares)
        (loss + self.trial.recipe.z_loss * (log_totals.square() * shares).sum()).backward()
        return loss.detach()

    def loss(self, sequences: Tensor, shares: Tensor) -> Tensor:
        with torch.no_grad():
            return self._loss(sequences, shares)[0]

    def begin_step(self, step: int) -> None:
        # Dropout then resumes exactly. A CPU's generator reads only the low 32 bits.
        key = f"{self.trial.seed} {step} {self.team.rank}"
        torch.manual_seed(zlib.crc32(key.encode()))

    def logits(self, tokens: Tensor) -> Tensor:
        self.model.eval()
        with torch.no_grad():
            logits = self._logits(tokens)
        self.model.train()
        return logits

    def _logits(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            return logits_of(self.model, tokens).float()

    def _loss(self, sequences: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(sequences[:, :-1])
        log_totals = logits.logsumexp(-1)
        losses = log_totals - logits.gather(-1, sequences[:, 1:, None])[..., 0]
        return (losses * shares).sum(), log_totals


def _load(model: nn.Module, start: Start) -> None:
    """A transformers folder, whose names its own loader knows, or one safetensors state dict."""
    path = Path(start.checkpoint)
    try:
        if not path.is_dir():
            load_model(model, path)
            return
        family: Any = type(model)
        stored, report = family.from_pretrained(
            path, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise RuntimeError(f"it lacks {', '.join(sorted(missing)[:3])}")
        model.load_state_dict(stored.state_dict())
    except (AttributeError, OSError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"Cannot start from {path}: {error!s:.300}. Give safetensors weights of the study's "
            "model: its width, depth and vocabulary must be the checkpoint's."
        ) from None
