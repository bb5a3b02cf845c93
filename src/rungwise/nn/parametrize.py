"""muP and its relatives for a model whose code stays as it is."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import nn

from rungwise.core import parametrization
from rungwise.core.errors import InputError
from rungwise.core.parametrization import LayerRole, MuonScaling, Optimizer, Rule, factors_for
from rungwise.nn import hazards, initialization
from rungwise.nn.anatomy import Anatomy, Part, any_layer, classify, plain_name
from rungwise.nn.multipliers import Wiring
from rungwise.nn.sites import wire

_ATTRIBUTE = "_rungwise"


@dataclass(frozen=True)
class _Applied:
    """Kept on the model, by name, so that its copies carry it."""

    rule: Rule
    parts: dict[str, Part]
    spreads: dict[str, initialization.Spread]
    wiring: Wiring
    notes: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Parametrized:
    """A model that `parametrize` has set up. Print it to see each parameter's role."""

    model: nn.Module

    @property
    def _applied(self) -> _Applied:
        applied: _Applied = getattr(self.model, _ATTRIBUTE)
        return applied

    @property
    def roles(self) -> dict[str, LayerRole]:
        return {name: part.role for name, part in self._applied.parts.items()}

    @property
    def notes(self) -> tuple[str, ...]:
        """What in this model is known to break transfer."""
        return self._applied.notes

    def param_groups(
        self,
        lr: float,
        weight_decay: float | None = None,
        eps: float = 1e-8,
        *,
        optimizer: Optimizer = "adamw",
        muon_scaling: MuonScaling = "rms",
    ) -> list[dict[str, Any]]:
        """Groups for the named optimizer, from the values that were tuned on the base model.

        Call it once the model is sharded or moved. Frozen parameters are left out, and gains and
        biases are not decayed. The default decay is torch's: 0.01 for AdamW, else 0.
        """
        if weight_decay is None:
            weight_decay = 0.01 if optimizer == "adamw" else 0.0
        _require_settings(optimizer, muon_scaling, lr=lr, weight_decay=weight_decay, eps=eps)
        groups: dict[object, dict[str, Any]] = {}
        for name, weight in self.model.named_parameters():
            if not weight.requires_grad:
                continue
            if (part := self._applied.parts.get(plain_name(name))) is None:
                raise InputError(f"{name} was added after parametrize. Parametrize the model last.")
            factors = factors_for(
                self._applied.rule, part.role, part.growth, optimizer, muon_scaling
            )
            settings: dict[str, Any] = {
                "lr": lr * factors.lr,
                "weight_decay": weight_decay * factors.weight_decay,
                "role": part.role,
                "lr_factor": factors.lr,
                "made_for": optimizer,
            }
            if optimizer in ("adamw", "muon"):
                settings["eps"] = eps * factors.epsilon
            if optimizer == "muon":
                settings["use_muon"] = part.role == "hidden"
                settings |= {"muon_scaling": muon_scaling, "transposed": part.transposed}
            group = groups.setdefault(tuple(settings.values()), {"params": [], **settings})
            group["params"].append(weight)
        return list(groups.values())

    def initialize(self) -> None:
        """Draw new weights: for a model that was on the meta device, after `to_empty`."""
        applied = self._applied
        if not applied.spreads:
            raise InputError("The model was parametrized with init=False. Load a state dict.")
        applied.wiring.after_load(self.model)
        initialization.draw(Anatomy(self.model), applied.spreads, applied.parts, applied.rule)

    def __repr__(self) -> str:
        applied = self._applied
        rows = {("parameter", "role", "fan-in", "fan-out", "init", "AdamW rate"): None}
        for name, part in applied.parts.items():
            factors = factors_for(applied.rule, part.role, part.growth)
            numbers = part.growth.fan_in, part.growth.fan_out, factors.init_std, factors.lr
            role = part.role + " (tied)" * (name in applied.wiring.ties)
            label = any_layer(name) if name.count(".") > 2 else name
            rows[(label, role, *(f"x{number:.4g}" for number in numbers))] = None  # type: ignore[index]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"Factors on the base model's values ({applied.rule.source})"]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for multiplier in applied.wiring.multipliers:
            lines.append(
                f"Multiplier {multiplier.factor.value:.4g} on {any_layer(multiplier.module)}"
            )
        for name, value in applied.wiring.attributes.items():
            lines.append(f"{any_layer(name)} = {value:.4g}")
        return "\n".join(dict.fromkeys([*lines, *(f"Note: {note}" for note in applied.notes)]))


def parametrize(
    model: nn.Module,
    base: nn.Module,
    rule: str | Rule = "mup",
    *,
    init: bool | None = None,
    roles: Mapping[str, LayerRole] | None = None,
    branches: Sequence[str] = (),
    verbose: bool = True,
) -> Parametrized:
    """Set up `model`, in place, so that the settings tuned on the smaller `base` carry over.

    `init=True` scales newly drawn weights. `init=False` keeps the function that the weights
    compute, and is the default for weights that were loaded. `roles` overrides parameters' roles
    and `branches` names the last layer of each residual branch, both with * as a wildcard.
    `verbose` prints the roles on stderr.

    From here on `state_dict()` has the multipliers folded in, so the plain model class computes
    the same from it, and `load_state_dict` takes them out again.
    """
    rule = parametrization.rule_named(rule) if isinstance(rule, str) else rule
    if not isinstance(model, nn.Module) or not isinstance(base, nn.Module):
        kinds = f"{type(model).__name__} and {type(base).__name__}"
        raise InputError(f"The model and its base must be torch modules, and are {kinds}.")
    anatomy, base_anatomy = Anatomy(model), Anatomy(base)
    parts = classify(anatomy, base_anatomy, roles or {})
    if (earlier := getattr(anatomy.model, _ATTRIBUTE, None)) is not None:
        if (earlier.rule, earlier.parts) != (rule, parts):
            raise InputError(
                "The model is already parametrized, with another rule, base or roles. Load its "
                "state dict into a new model, and parametrize that with init=False."
            )
        if earlier.wiring.awaits_weights and init is not False and not _on_meta(anatomy):
            Parametrized(anatomy.model).initialize()
        return Parametrized(anatomy.model)
    _require_plain_base(base_anatomy)
    _require_equal_ties(anatomy, parts, rule)
    wiring = wire(anatomy, base_anatomy, parts, rule, branches)
    spreads = _prepare_weights(anatomy, base_anatomy, parts, rule, wiring, init)
    _agree_across_ranks(model)
    wiring.install(anatomy)
    notes = hazards.model_notes(anatomy, parts, rule)
    setattr(anatomy.model, _ATTRIBUTE, _Applied(rule, parts, spreads, wiring, notes))
    scaled = Parametrized(anatomy.model)
    if len({factors_for(rule, part.role, part.growth).lr for part in parts.values()}) > 1:
        hazards.watch_optimizers_of(anatomy.model)
    if verbose and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        print(scaled, file=sys.stderr)
    return scaled


def _prepare_weights(
    model: Anatomy,
    base: Anatomy,
    parts: dict[str, Part],
    rule: Rule,
    wiring: Wiring,
    init: bool | None,
) -> dict[str, initialization.Spread]:
    wiring.awaits_weights = _on_meta(model)
    spreads = {} if init is False else initialization.base_spreads(base, model)
    if wiring.awaits_weights:
        return spreads
    if init is False or (
        init is None and initialization.looks_loaded(model, spreads, wiring.folds)
    ):
        wiring.unfold_in_place(model)
    elif rule.scales_width:
        initialization.rescale(model, spreads, parts, rule)
    return spreads


def _agree_across_ranks(model: nn.Module) -> None:
    """DDP has already sent its weights round, and each rank has measured a base of its own."""
    for wrapper in model.modules():
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            for weight in wrapper.parameters():
                torch.distributed.broadcast(weight.data, group=wrapper.process_group, group_src=0)


def _on_meta(model: Anatomy) -> bool:
    return any(weight.is_meta for weight in model.weights.values())


def _require_plain_base(base: Anatomy) -> None:
    applied = getattr(base.model, _ATTRIBUTE, None)
    if applied and (applied.wiring.multipliers or applied.wiring.attributes):
        raise InputError("The base is itself scaled from a smaller model. Pass that one as base.")


def _require_equal_ties(model: Anatomy, parts: dict[str, Part], rule: Rule) -> None:
    for name, first in model.first_names.items():
        one, other = (
            factors_for(rule, parts[key].role, parts[key].growth) for key in (name, first)
        )
        if not (math.isclose(one.lr, other.lr) and math.isclose(one.init_std, other.init_std)):
            raise InputError(
                f"{name} is tied to {first}, and this rule ({rule.source}) gives them different "
                'rates. Untie them, or use rule="mup".'
            )


def _require_settings(optimizer: str, muon_scaling: str, **numbers: float) -> None:
    for value, kind in ((optimizer, Optimizer), (muon_scaling, MuonScaling)):
        if value not in get_args(kind):
            raise InputError(f"{value!r} is not known. Choose from {', '.join(get_args(kind))}.")
    for name, number in numbers.items():
        if not 0 <= number < math.inf:
            raise InputError(f"{name} is {number}. Give a finite number that is not negative.")
