"""FSDP2: each rank holds and updates a slice of every weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rungwise.proxy.decoder_learner import DecoderLearner
from rungwise.proxy.learner import Learner, State, prefixed, under
from rungwise.proxy.optimizer import FlatOptimizer, squared_norm
from rungwise.proxy.team import Team


class ShardedLearner(Learner):
    """Takes over the model of a learner that was built on the host, so it starts out the same."""

    def __init__(self, whole: Learner, device: torch.device, team: Team) -> None:
        micro_batch_tokens = whole.micro_batch_sequences * whole.trial.seq_len
        super().__init__(whole.trial, device, whole._pad_id, micro_batch_tokens)
        self._whole, self.model, self.team = whole, whole.model, team
        whole.team = team
        names = {weight: name for name, weight in self.model.named_parameters()}
        groups = [{**g, "params": [names[w] for w in g["params"]]} for g in whole.optimizer.groups]
        values = whole.weights()
        for weight, name in names.items():
            weight.data, weight.grad = values[name].clone(), None
        del whole.optimizer, names, values
        self._shard()
        self._sharded: dict[str, Any] = dict(self.model.named_parameters())
        # The optimizer works on plain copies of the slices, which then go back to FSDP.
        self._slices = {n: nn.Parameter(w.to_local().clone()) for n, w in self._sharded.items()}
        self._groups = [group["params"] for group in groups]
        for group in groups:
            group.pop("working_dtype", None)
            group["params"] = [self._slices[name] for name in group["params"]]
        self.optimizer = FlatOptimizer(groups, self.trial.recipe, self.dtype)

    def _shard(self) -> None:
        mesh = init_device_mesh(self.device.type, (self.team.size,))
        policy = MixedPrecisionPolicy()  # a user's model has autocast
        if isinstance(self._whole, DecoderLearner):
            self._whole.call_blocks_as_modules()
            policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for layer in _layers(self.model):
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        # The loss needs the head after the model's forward pass.
        fully_shard(self.model, mesh=mesh, reshard_after_forward=False)

    @property
    def _ranks_are_parts(self) -> bool:
        return False

    def begin_step(self, step: int) -> None:
        self._whole.begin_step(step)

    def add_gradient(self, sequences: Tensor, shares: Tensor) -> Tensor:
        loss = self._whole.backward(sequences, shares)
        for name, weight in self._sharded.items():
            if weight.grad is not None:  # FSDP averages over the ranks, and shares want the sum
                gradient = self.optimizer.gradients[self._slices[name]]
                gradient.add_(weight.grad.to_local(), alpha=self.team.size)
                weight.grad = None
        return loss

    def loss(self, sequences: Tensor, shares: Tensor) -> Tensor:
        with torch.no_grad():
            return self._whole.loss(sequences, shares)

    def logits(self, tokens: Tensor) -> Tensor:
        return self._whole.logits(tokens)

    def largest_logits(self, tokens: Tensor) -> dict[str, float]:
        return self._whole.largest_logits(tokens)

    def combine(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        gradient = self.optimizer.gradient
        loss, square = self.team.add_up(torch.stack([loss, squared_norm(gradient)]))
        return loss, square.sqrt()

    def apply(
        self, lr_factor: float, norm: Tensor | None = None, admitted: bool | Tensor = True
    ) -> None:
        self.optimizer.step(lr_factor, norm, admitted)
        self._publish()

    def _publish(self) -> None:
        root: Any = self.model
        root.reshard()  # a pass without backward leaves the root's weights gathered
        with torch.no_grad():
            targets = [weight.to_local() for weight in self._sharded.values()]
            torch._foreach_copy_(targets, list(self._slices.values()))

    def weights(self) -> dict[str, Tensor]:
        return {name: self._gathered(name, own.detach()) for name, own in self._slices.items()}

    def _weight_squares(self) -> dict[str, float]:
        squares = torch.stack([own.detach().square().sum() for own in self._slices.values()])
        return dict(zip(self._slices, self.team.add_up(squares).tolist(), strict=True))

    def _trained_state(self) -> State:
        moments = self._convert(self.optimizer.state(), self._slices, self._gathered)
        return prefixed("weights/", self.weights()) | prefixed("optimizer/", moments)

    def _restore_trained(self, state: State) -> None:
        for name, own in self._slices.items():
            own.detach().copy_(self._sliced(name, state[f"weights/{name}"]))
        self._publish()
        moments = under("optimizer/", state)
        self.optimizer.restore(self._convert(moments, self._sharded, self._sliced))

    def _convert(
        self, moments: State, like: dict[str, Any], change: Callable[[str, Tensor], Tensor]
    ) -> State:
        """A moment is one flat tensor per group: change the piece of each of its weights."""
        converted = dict(moments)
        for key, flat in moments.items():
            if flat.ndim:
                names = self._groups[int(key.partition(".")[0])]
                pieces = zip(names, flat.split([like[n].numel() for n in names]), strict=True)
                changed = (change(name, piece.view(like[name].shape)) for name, piece in pieces)
                converted[key] = torch.cat([piece.flatten() for piece in changed])
        return converted

    def _gathered(self, name: str, own: Tensor) -> Tensor:
        like = self._sharded[name]
        layout = {"shape": like.shape, "stride": like.stride()}
        return (
            DTensor.from_local(own, like.device_mesh, like.placements, **layout).full_tensor().cpu()
        )

    def _sliced(self, name: str, whole: Tensor) -> Tensor:
        like = self._sharded[name]
        sharded = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
        return sharded.to_local()


def _layers(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists. A model without one is gathered whole."""
    if isinstance(module, nn.ModuleList):
        return [member for child in module.children() for member in _members(child)]
    return [layer for child in module.children() for layer in _layers(child)]


def _members(module: nn.Module) -> list[nn.Module]:
    """FSDP refuses a container that is never called."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_container and type(module).forward is nn.Module.forward:
        return [member for child in module.children() for member in _members(child)]
    return [module]
