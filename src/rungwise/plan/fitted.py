"""A saved fit as the source of a plan. What the user's runs do not answer, published laws do."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, get_args

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.parametrization import Optimizer
from rungwise.core.recipe import OPTIMIZER_NAMES
from rungwise.core.runs import Floats
from rungwise.fit.loss.forms import log_loss
from rungwise.fit.result import Fit, Prediction
from rungwise.laws.loss import effective_tokens
from rungwise.laws.sizes import RunSize
from rungwise.plan.published import PublishedLaws
from rungwise.plan.request import Request

_COUNTS = {"params": "params", "params_non_embedding": "non_embedding", "active_params": "active"}


@dataclass(frozen=True)
class FittedLaws:
    fit: Fit
    published: PublishedLaws
    _seen: dict[tuple[RunSize, int | None], Prediction] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path, published: PublishedLaws) -> Self:
        return cls(Fit.load(path), published)

    @property
    def optimizer(self) -> Optimizer:
        known: dict[str, Optimizer] = {name: name for name in get_args(Optimizer)}
        if (name := self.fit.optimizer or "adamw") not in known:
            raise InputError(
                f"The fit's runs used {name!r}, and a plan can name only {', '.join(known)}. Take "
                "the rate, batch and decay from `rungwise fit --params N --tokens D`."
            )
        return known[name]

    def _params(self, run: RunSize) -> float:
        return float(getattr(run.model, _COUNTS[self.fit.params_convention]))

    def _predict(self, run: RunSize, batch_tokens: int | None = None) -> Prediction:
        if (run, batch_tokens) not in self._seen:
            found = self.fit.predict(self._params(run), run.tokens, batch_tokens=batch_tokens)
            self._seen[run, batch_tokens] = found
        return self._seen[run, batch_tokens]

    def _has_rate(self, run: RunSize) -> bool:
        """Without a fitted rate, the batch is not taken either: both come from one law."""
        return self._predict(run).lr is not None

    def batch(self, run: RunSize) -> Estimate:
        prediction, usual = self._predict(run), self.published.batch(run)
        if not prediction.lr:
            return usual
        if prediction.batch_tokens:
            return prediction.batch_tokens
        if not (held := prediction.at_batch_tokens):
            return usual
        return Estimate(value=held, low=min(usual.low, held), high=max(usual.high, held))

    def lr(self, run: RunSize, batch_tokens: int) -> Estimate:
        fitted = self._has_rate(run) and self._predict(run, batch_tokens).lr
        return fitted or self.published.lr(run, batch_tokens)

    def weight_decay(self, run: RunSize, batch_tokens: int, lr: float) -> Estimate:
        usual = self.published.weight_decay(run, batch_tokens, lr)
        if not self._has_rate(run):
            return usual
        if fitted := self._predict(run, batch_tokens).weight_decay:
            return fitted
        if (held := self._held_decay) is None:
            return usual
        return Estimate(value=held, low=min(usual.low, held), high=max(usual.high, held))

    @property
    def _held_decay(self) -> float | None:
        return self.fit.optima.fixed_weight_decay if self.fit.optima else None

    @property
    def _curve(self) -> Floats | None:
        """The loss law's coefficients, if the runs separate the effects of size and of tokens."""
        law = self.fit.loss
        return np.array(law.draws[:1]) if law and law.coefficients and not law.frontier else None

    def loss(self, run: RunSize) -> Estimate | None:
        return self._predict(_fresh(run)).loss

    def loss_value(self, run: RunSize) -> float:
        if (curve := self._curve) is None:
            return self.published.loss_value(run)
        size = np.log([[self._params(run)], [_fresh(run).tokens]])
        return float(np.exp(log_loss(curve, *size)[0][0, 0]))

    def final_lr_share(self, lr: float) -> float:
        return self.published.final_lr_share(lr)

    def sources(self, run: RunSize) -> dict[str, str]:
        origin = f"your {self.fit.runs} runs (data digest {self.fit.data_digest[:12]})"
        found = self.published.sources(run) | {"loss": f"{origin}, in their unit"}
        if not self._has_rate(run):
            return found
        prediction = self._predict(run)
        name = OPTIMIZER_NAMES[self.optimizer]
        base = "muP's base rate" if self.takes_base_rate else f"{name}'s peak rate"
        found["lr"] = f"{origin}: {base}, at the plan's batch"
        if prediction.at_batch_tokens:
            found["batch_tokens"] = f"{origin}: tokens per optimizer step, over all GPUs"
        if prediction.weight_decay or self._held_decay is not None:
            found["weight_decay"] = f"{origin}: weights shrink by rate x decay per step"
        return found

    def caveats(self, run: RunSize, batch_tokens: int) -> list[str]:
        counted = f"{format_count(self._params(run))} {self.fit.params_convention}"
        found = [*self._predict(run, batch_tokens).caveats, *self.fit.caveats]
        if self._has_rate(run):
            found.append(
                f"The fit was asked about {counted}. Its rate holds for the schedule, warm-up and "
                "betas of your runs, which it does not record: give the same ones."
            )
            found += self._optimizer_caveats()
            if not self._predict(run).weight_decay:
                held = "that of your runs" if self._held_decay is not None else "a published one"
                found.append(f"The plan's weight decay is {held}, with a published interval.")
        else:
            found.append(
                "The fit has no rate here, so rate, batch and decay are the published ones."
            )
            found += self.published.rate_caveats(run, batch_tokens)
        if self._curve is None:
            found.append(
                "The fit cannot compare sizes, so any choice of size and the table of other sizes "
                "rest on a published loss law, from another laboratory's data and tokenizer."
            )
        return list(dict.fromkeys(found))

    def _optimizer_caveats(self) -> list[str]:
        if self.fit.optimizer is None:
            return [
                "The runs name no optimizer, so the plan says AdamW. If they used another, fit "
                "again with an optimizer column, or as in --set optimizer=muon."
            ]
        if self.optimizer == "adamw":
            return []
        scaling = " So is Muon's rms scaling, which decides what its rate means."
        scaling *= self.optimizer == "muon"
        return [
            f"The plan is for {OPTIMIZER_NAMES[self.optimizer]}, and the published laws beside it "
            f"are for AdamW. Its betas and epsilon are defaults.{scaling} Edit the plan's "
            "settings to match your runs."
        ]

    @property
    def takes_base_rate(self) -> bool:
        return self.fit.optima is not None and self.fit.optima.prior == "mup"

    def _reasons(self, run: RunSize) -> str:
        return " ".join((*self._predict(run).caveats, *self.fit.caveats))

    def check(self, request: Request, run: RunSize) -> None:
        """Refuse what would put a fitted number to a use that it is not for."""
        if self.optimizer != "adamw" and not self._has_rate(run):
            raise InputError(
                f"The fit has no rate for {OPTIMIZER_NAMES[self.optimizer]} here, and the "
                f"published ones are for AdamW. {self._reasons(run)}"
            )
        if request.loss and (self._curve is None or self.loss(run) is None):
            raise InputError(
                f"The fit cannot say which run reaches a loss of {request.loss:g}. "
                + self._reasons(run)
            )
        if (self.takes_base_rate or request.base_width) and not self._has_rate(run):
            raise InputError(f"The fit has no muP base rate for this run. {self._reasons(run)}")
        if self.takes_base_rate and not request.base_width:
            raise InputError(
                "The fit's rates are muP base rates, far too high for a standard model. Give "
                "--base-width, the runs' base width, and the target's --model."
            )


def _fresh(run: RunSize) -> RunSize:
    """The run on fresh data that is worth as much, by Muennighoff's law."""
    return replace(run, tokens=effective_tokens(run.tokens, run.unique_tokens))
