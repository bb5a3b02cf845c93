"""A study's folder. Every file in it is written whole, so a kill at any moment tears nothing."""

from dataclasses import dataclass
from pathlib import Path

from rungwise.core.errors import InputError
from rungwise.core.trial import Outcome, Trial, TrunkFiles
from rungwise.sweep.ladder import AnyShape
from rungwise.sweep.study import Study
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

    def stored_lattice(self, study: Study, target: AnyShape, data_digest: str) -> Lattice | None:
        """What an earlier command began here, if it was the same study."""
        if not self.lattice_path.exists():
            return None
        lattice = Lattice.load(self.lattice_path)
        begun = lattice.ladder.study
        # The data may move, as long as its content stays.
        changes = begun.differences(study.replace(data=begun.data))
        if not changes and lattice.ladder.target_shape != target:
            changes.append("the model changed")
        if lattice.data_digest != data_digest:
            changes.append("the data or the tokenizer changed")
        if changes:
            raise InputError(
                f"{self.directory} holds another study: {'; '.join(changes)}. Its runs would not "
                "be comparable. Undo the change to resume it, or use another output folder."
            )
        return lattice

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
