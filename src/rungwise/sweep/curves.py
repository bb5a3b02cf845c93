"""The training curves that a study or a trained run has left in its folder."""

from pathlib import Path

from rungwise.core.errors import InputError
from rungwise.decide.curve_files import Curve, read_trained, trained_curve
from rungwise.sweep.store import Store
from rungwise.sweep.trunks import Round


def read_folder_curves(folder: str | Path) -> list[Curve]:
    """One trained run, or the branches of a study's best trunk at its largest width."""
    folder = Path(folder)

    if (folder / "result.json").exists():
        return [read_trained(folder)]
    store = Store(folder)
    trunks = [
        store.finished(trunk)
        for path in sorted(store.round_path(1).parent.glob("*.json"))
        for trunk in Round.load(path).trunks
        if trunk.point and all(map(store.is_finished, trunk.trials))
    ]
    if not (whole := [one for one in trunks if all(outcome.loss for outcome in one.outcomes)]):
        raise InputError(
            f"{folder} holds no finished run. Give a folder of `sweep` or `train`, or tables of "
            "step, lr and loss."
        )
    best = min(whole, key=lambda one: (-one.trunk.width, -len(one.runs), one.outcomes[-1].loss))
    return [trained_curve(trial.recipe, outcome) for trial, outcome in best.runs]
