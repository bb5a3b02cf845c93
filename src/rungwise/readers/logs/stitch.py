"""Restarts joined into runs. A restart takes up a run's steps and its loss; a new run does not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import takewhile

import numpy as np

from rungwise.readers.logs.series import Metric, Records, RunLog, Series

_COUNTERS = re.compile(r"\d+|[\W_]|re(start|sumed?|try)|cont(inued)?|part|attempt", re.IGNORECASE)
_SETTINGS = re.compile(r"(?<![a-z])(?:lr|seed|bs|wd|batch)[-_=]?\d(?:[\d.]*e-?\d+|\.?\d)*")
_SEAM_POINTS = 5


def stitch(sources: Sequence[tuple[str, Records]], *, across: bool = True) -> list[RunLog]:
    """The runs of these (stream, records). With `across` off, streams are never joined."""
    chains: list[list[RunLog]] = []
    latest: dict[str, list[RunLog]] = {}
    for stream, records in sources:
        for attempt in _attempts(records):
            chain = latest.get(stream)
            resumes = chain and attempt.curve.step[0] > chain[0].curve.step[0]
            if chain and (resumes or _repeats(chain[-1], attempt)):
                chain.append(attempt)
            else:
                latest[stream] = [attempt]
                chains.append(latest[stream])
    runs = [_join(chain) for chain in chains]
    return _join_streams(runs) if across else runs


def _attempts(records: Records) -> Iterator[RunLog]:
    logged = {
        metric: (rows[known], Series(records.step[rows[known]], values[known]))
        for metric, (rows, values) in records.metrics.items()
        if (known := np.isfinite(records.step[rows])).any()
    }
    if not (lead := logged.get("loss") or logged.get("val_loss")):
        return
    rows, curve = lead
    rewinds = np.flatnonzero(np.diff(curve.step) < 0) + 1
    if len(rewinds) > len(curve) / 4:  # no order at all, as in a table sorted by loss
        ordered = {m: s.take(np.argsort(s.step, kind="stable")) for m, (_, s) in logged.items()}
        yield replace(records.about, series={m: _latest(s) for m, s in ordered.items()})
        return
    rewinds = rewinds[[not _is_echo(curve, rewind) for rewind in rewinds.tolist()]]
    # Between two attempts, what was logged beyond the point of restart is the earlier one's.
    cuts = {metric: [0] for metric in logged}
    for rewind in rewinds:
        for metric, (own_rows, series) in logged.items():
            low, high = np.searchsorted(own_rows, [rows[rewind - 1] + 1, rows[rewind]])
            cuts[metric].append(int(low + (series.step[low:high] > curve.step[rewind]).sum()))
    for number in range(len(rewinds) + 1):
        parts = {
            metric: series.take(slice(*[*cuts[metric][number : number + 2], None][:2]))
            for metric, (_, series) in logged.items()
        }
        yield replace(records.about, series={m: _latest(s) for m, s in parts.items() if len(s)})


def _is_echo(curve: Series, row: int) -> bool:
    """Whether another rank has just printed this same line."""
    recent = curve.take(slice(max(row - 256, 0), row))
    same = (recent.step == curve.step[row]) & (recent.value == curve.value[row])
    return bool(same.any()) and len(np.unique(recent.step[recent.step > curve.step[row]])) <= 2


def _latest(series: Series) -> Series:
    """Without the points that a later one repeats or goes back behind."""
    later = np.minimum.accumulate(series.step[:0:-1])[::-1]
    return series.take(series.step < np.append(later, np.inf))


def _repeats(early: RunLog, late: RunLog) -> bool:
    """Whether `late` holds all of `early` again, as a later checkpoint's state does."""
    old, new = early.curve, late.curve.take(slice(len(early.curve)))
    return np.array_equal(old.step, new.step) and np.allclose(
        old.value, new.value, rtol=1e-5, equal_nan=True
    )


def _join(chain: Sequence[RunLog]) -> RunLog:
    if len(chain) == 1:
        return chain[0]
    parts: dict[Metric, list[Series]] = {}
    restarts: list[float] = []
    caveats = [caveat for log in chain for caveat in log.caveats]
    horizon = np.inf
    for log, before in zip(chain[::-1], [*chain[-2::-1], None], strict=True):
        for metric, series in log.series.items():
            parts.setdefault(metric, []).append(series.take(series.step < horizon))
        restarts += [step for step in log.restarts if step < horizon]
        horizon = min(horizon, float(log.curve.step[0]))
        if before and not _repeats(before, log):
            restarts.append(float(log.curve.step[0]))
            caveats += _abandoned_trouble(before.curve, log.curve.step[0])
    joined = {
        metric: _latest(
            Series(
                np.concatenate([part.step for part in own[::-1]]),
                np.concatenate([part.value for part in own[::-1]]),
            )
        )
        for metric, own in parts.items()
    }
    names = list(dict.fromkeys(log.name for log in chain))
    common = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    shared = "".join(letters[0] for letters in common).rstrip("0123456789").rstrip("-_./ ")
    return replace(
        chain[-1],
        name=shared if len(names) > 1 and len(shared) > 2 else names[0],
        sources=tuple(dict.fromkeys(source for log in chain for source in log.sources)),
        series={metric: series for metric, series in joined.items() if len(series)},
        restarts=tuple(sorted(restarts)),
        caveats=tuple(dict.fromkeys(caveats)),
    )


def _abandoned_trouble(curve: Series, restart: float) -> list[str]:
    kept, lost = curve.value[curve.step < restart], curve.take(curve.step >= restart)
    wild = ~(lost.value < 1.5 * kept[-20:].max(initial=0))
    if not len(kept) or not wild.any():
        return []
    return [
        f"The loss blew up at {lost.step[wild][0]:,.0f}, and the run was rolled back to "
        f"{restart:,.0f}. Only what came after the rollback is judged."
    ]


def _join_streams(runs: Sequence[RunLog]) -> list[RunLog]:
    chains: dict[int, list[RunLog]] = {}  # by the position of the first part
    for position in sorted(range(len(runs)), key=lambda n: tuple(runs[n].curve.step[[0, -1]])):
        run = runs[position]
        fitting = [chain for chain in chains.values() if _continues(chain, run)]
        likeness = [SequenceMatcher(None, chain[-1].name, run.name).ratio() for chain in fitting]
        if fitting and likeness.count(max(likeness)) == 1:
            fitting[likeness.index(max(likeness))].append(run)
        else:
            chains[position] = [run]
    return [_join(chains[position]) for position in sorted(chains)]


def _continues(chain: Sequence[RunLog], run: RunLog) -> bool:
    last = chain[-1]
    if (last.metric, last.step_unit) != (run.metric, run.step_unit):
        return False
    if _SETTINGS.findall(last.name.lower()) != _SETTINGS.findall(run.name.lower()):
        return False
    alike = _COUNTERS.sub("", last.name) == _COUNTERS.sub("", run.name)
    if _repeats(last, run):
        return alike and last.format == "Hugging Face Trainer"
    begun, ended = chain[0].curve.step[0], last.curve.step[-1]
    start, span = run.curve.step[0], ended - begun
    if last.finished or run.curve.step[-1] <= ended or start <= begun:
        return False
    # Names that differ by more than a counter are weak evidence, so the seam has to be tight.
    overlap, gap = (0.8, 0.25) if alike else (0.25, 0.02)
    interval = max(last.curve.interval, run.curve.interval)
    if not ended - overlap * span <= start <= ended + max(gap * span, 3 * interval):
        return False
    return _seam_holds(last, run, last.metric, 0.02) and (
        alike or _seam_holds(last, run, "lr", 0.1)
    )


def _seam_holds(early: RunLog, late: RunLog, metric: Metric, tolerance: float) -> bool:
    """Whether the values on both sides of the restart agree, given how much they move anyway."""
    if metric not in early.series or metric not in late.series:
        return True
    old, new = early.series[metric].alive(), late.series[metric].alive()
    if not len(old) or not len(new):
        return False
    seam = max(int(np.searchsorted(old.step, new.step[0])), 1)
    before, after = old.value[:seam][-_SEAM_POINTS:], new.value[:_SEAM_POINTS]
    level = np.median(before)
    movement = _SEAM_POINTS * np.median(np.abs(np.diff(before))) if len(before) > 1 else 0
    return bool(abs(np.median(after) - level) <= tolerance * level + movement)
