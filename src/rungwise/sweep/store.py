"""A study's folder. Every file in it is written whole, so a kill at any moment tears nothing."""

import os
from dataclasses import dataclass
from pathlib import Path

from rungwise.core.trial import Outcome, Trial, TrunkFiles
from rungwise.sweep.trunks import Finished, Lattice, Round, Trunk


@dataclass(frozen=True)
class Store:
    directory: Path

    @property
    def tokens(self) -> Path:
        return self.directory / "tokens"

    @property
    def lattice_path(self) -> Path:
        return self.directory / "study.json"

    @property
    def plan_path(self) -> Path:
        return self.directory / "plan.json"

    @property
    def runs_path(self) -> Path:
        return self.directory / "runs.csv"

    def of_variant(self, name: str) -> "Store":
        return Store(self.directory / "variants" / name)

    def share_tokens_with(self, variant: "Store") -> None:
        for folder in (self.tokens, variant.directory):
            folder.mkdir(parents=True, exist_ok=True)
        if not variant.tokens.exists():
            variant.tokens.symlink_to(os.path.relpath(self.tokens, variant.directory))

    def stored_lattice(self) -> Lattice | None:
        return Lattice.load(self.lattice_path) if self.lattice_path.exists() else None

    def adopt(self, lattice: Lattice) -> None:
        """Store the study. If it was extended, its earlier answer is set aside first."""
        stored = self.stored_lattice()
        if stored and stored.extension != lattice.extension:
            earlier = self.directory / "earlier" / str(lattice.extension)
            for name in ("plan.json", "fit.json", "runs.csv", "report.html"):
                if (path := self.directory / name).exists():
                    earlier.mkdir(parents=True, exist_ok=True)
                    path.replace(earlier / name)
        if stored != lattice:
            lattice.save(self.lattice_path)

    def round_path(self, number: int) -> Path:
        return self.directory / "rounds" / f"{number:04d}.json"

    def stored_round(self, number: int) -> Round | None:
        path = self.round_path(number)
        return Round.load(path) if path.exists() else None

    def files(self, trial: Trial) -> TrunkFiles:
        return TrunkFiles(self.directory / "trunks" / trial.trunk_id)

    def is_finished(self, trial: Trial) -> bool:
        return self.files(trial).result(trial).exists()

    def outcome(self, trial: Trial) -> Outcome:
        return Outcome.load(self.files(trial).result(trial))

    def finished(self, trunk: Trunk) -> Finished:
        return Finished(trunk, tuple(map(self.outcome, trunk.trials)))
