"""The built-in decoder's step: bf16 working weights, compiled blocks and a chunked head."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from rungwise.core.parametrization import Role
from rungwise.core.shape import Shape
from rungwise.core.trial import Trial, default_init_std
from rungwise.nn.muon import clip_qk
from rungwise.proxy.attention import causal_mask
from rungwise.proxy.kernels import Kernels
from rungwise.proxy.learner import Learner
from rungwise.proxy.loss import HeadLoss
from rungwise.proxy.model import Block, Decoder, role_of
from rungwise.proxy.optimizer import FlatOptimizer, Group
from rungwise.proxy.start import freeze, load_decoder

PROBE_POSITIONS = 1024  # all scores of a longer sequence would take much memory


class DecoderLearner(Learner):
    model: Decoder

    def __init__(
        self,
        trial: Trial,
        device: torch.device,
        kernels: Kernels,
        *,
        pad_id: int | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        super().__init__(trial, device, pad_id, micro_batch_tokens)
        shape, recipe, rule = trial.shape, trial.recipe, trial.recipe.parametrization
        assert isinstance(shape, Shape)
        self.model = Decoder(shape, recipe.scaling(shape), trial.seq_len, bool(recipe.qk_clip))
        base_width = shape.width if rule.kind == "standard" else rule.base_width or shape.width
        self.model.initialize(recipe.init_std or default_init_std(base_width), trial.seed)
        if trial.start:
            load_decoder(self.model, trial.start)
            freeze(self.model, trial.start)
        self.model.to(device)
        self._blocks = [block for block in self.model.blocks if isinstance(block, Block)]
        stacked = {w: rows for block in self._blocks for w, rows in block.row_splits().items()}
        self.optimizer = FlatOptimizer(self._groups(), recipe, self.dtype, stacked)
        self._head_loss = HeadLoss(self.dtype, recipe.z_loss, kernels.softmax)
        self._kernels = kernels

    @cached_property  # on first use, or it would keep alive the whole weights that FSDP replaces
    def _body(self) -> list[nn.Parameter]:
        """The loss itself adds up the head's gradient."""
        named = self.model.named_parameters()
        return [weight for name, weight in named if weight.requires_grad and name != "head"]

    def _groups(self) -> list[Group]:
        recipe, by_role = self.trial.recipe, dict[Role, list[nn.Parameter]]()
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                by_role.setdefault(role_of(name), []).append(weight)
            elif role_of(name) == "hidden":
                weight.data = weight.data.to(self.dtype)
        return [
            {
                "params": weights,
                "lr": recipe.lr * (factors := self.model.scaling.groups[role]).lr,
                "weight_decay": recipe.weight_decay * factors.weight_decay,
                "eps": recipe.epsilon * factors.epsilon,
                "use_muon": role == "hidden" and recipe.optimizer == "muon",
                "working_dtype": self.dtype if role == "hidden" else torch.float32,
            }
            for role, weights in by_role.items()
        ]

    def call_blocks_as_modules(self) -> None:
        """FSDP gathers a block's weights in its hooks, which must run outside the compiled code."""
        run_block = self._kernels.block

        def forward(block: Block, *inputs: Tensor | None) -> Tensor:
            if block.experts is None:
                return run_block(block, *inputs)
            # FSDP casts all of a block's weights, and routing is in fp32.
            with patch.dict(block.experts._parameters, router=block.experts.router.float()):
                return run_block(block, *inputs)

        for block in self._blocks:
            vars(block)["forward"] = partial(forward, block)
        self._kernels = replace(self._kernels, block=nn.Module.__call__)

    def forget_gradient(self) -> None:
        super().forget_gradient()
        self._forget_logits()

    def add_gradient(self, sequences: Tensor, shares: Tensor) -> Tensor:
        gradients, head = self.optimizer.gradients, self.model.head
        hidden = self._hidden(sequences, shares)
        loss, upstream = self._head_loss(
            hidden, head, sequences[:, 1:], shares, backward=True, head_gradient=gradients.get(head)
        )
        own = torch.autograd.grad(hidden, self._body, upstream) if self._body else ()
        for weight, gradient in zip(self._body, own, strict=True):
            gradients[weight].add_(gradient)
        return loss

    def backward(self, sequences: Tensor, shares: Tensor) -> Tensor:
        hidden = self._hidden(sequences, shares)
        head = self.model.head  # FSDP has just gathered it
        head.grad = torch.zeros_like(head) if head.requires_grad else None
        loss, upstream = self._head_loss(
            hidden, head, sequences[:, 1:], shares, backward=True, head_gradient=head.grad
        )
        hidden.backward(upstream)
        return loss

    def _hidden(self, sequences: Tensor, shares: Tensor) -> Tensor:
        balance_weights = shares * self.trial.recipe.balance_loss
        hidden: Tensor = self.model(sequences[:, :-1], self._kernels.block, balance_weights)
        return hidden

    def logits(self, tokens: Tensor, attention: Tensor | None = None) -> Tensor:
        """Each head's largest attention logit is written into `attention`."""
        end = tokens.shape[1]
        mask = causal_mask(end).to(tokens.device)

        def watched(block: Block, x: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Tensor:
            with patch.dict(block._buffers, largest_logits=None if block.linear else attention):
                return self._kernels.block(block, x, cos[:end], sin[:end], mask, *rest[1:])

        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            logits: Tensor = self.model(tokens, watched) @ self.model.head.T
        return logits

    def largest_logits(self, tokens: Tensor) -> dict[str, float]:
        attention = torch.zeros(self.model.shape.heads, device=tokens.device)
        output = self.logits(tokens[:, :PROBE_POSITIONS], attention)
        largest = {"max_output_logit": output.max().item()}
        if any(block.linear is None for block in self._blocks):
            largest["max_attention_logit"] = attention.max().item()
        return largest

    def loss(self, sequences: Tensor, shares: Tensor) -> Tensor:
        # Autograd stays on: without it, the block would be compiled a second time.
        hidden = self.model(sequences[:, :-1], self._kernels.block)
        return self._head_loss(hidden, self.model.head, sequences[:, 1:], shares)[0]

    def apply(
        self, lr_factor: float, norm: Tensor | None = None, admitted: bool | Tensor = True
    ) -> None:
        self.optimizer.step(lr_factor, norm, admitted)
        if threshold := self.trial.recipe.qk_clip:
            for block in self._blocks:
                if block.largest_logits is not None and block.qkv.requires_grad:
                    self.team.take_largest(block.largest_logits)
                    block.largest_logits.mul_(admitted).nan_to_num_(0)  # a skip clips nothing
                    q, k, _ = self.optimizer.masters[block.qkv].split(block.row_splits()[block.qkv])
                    clip_qk(q, k, block.largest_logits, threshold)
            self._forget_logits()
        self.optimizer.refresh()

    def _forget_logits(self) -> None:
        for block in self._blocks:
            if block.largest_logits is not None:
                block.largest_logits.zero_()
