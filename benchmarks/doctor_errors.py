"""False alarms and misses of `rungwise doctor`, on seeded simulated curves.

python benchmarks/doctor_errors.py [--curves 200] [--seed 0]
"""

import argparse
from collections import Counter

import numpy as np
from scipy.signal import lfilter

from rungwise.health.diagnosis import diagnose
from rungwise.readers.logs.series import RunLog, Series


class Run:
    """A power law under noise. Each change below edits one in place."""

    def __init__(self, draw):
        self.draw = draw
        self.steps = int(10 ** draw.uniform(3, 4.5))
        self.step = np.arange(1.0, self.steps + 1)
        self.share = self.step / self.steps
        floor, power = draw.uniform(1.5, 3), draw.uniform(0.4, 0.8)
        self.trend = floor + (11 - floor) * (1 + self.share * draw.uniform(50, 400)) ** -power
        self.sigma = 10 ** draw.uniform(-2.3, -1.3)
        self.noise = self.sigma * draw.normal(size=self.steps)
        self.kept = slice(None)
        self.spikes = 0

    def somewhere(self, low=0.15, high=0.85):
        return int(self.steps * self.draw.uniform(low, high))

    def diagnosis(self):
        curve = Series(self.step, self.trend + self.noise).take(self.kept)
        return diagnose(RunLog(name="run", sources=("",), format="", series={"loss": curve}))


def small_batch(run):
    run.noise *= run.draw.uniform(0.1, 0.25) / run.sigma


def heavy_tails(run):
    run.noise = run.sigma * run.draw.standard_t(5, run.steps)


def wandering(run):
    memory = run.draw.uniform(0.8, 0.99)
    drift = lfilter([(1 - memory**2) ** 0.5], [1, -memory], run.draw.normal(size=run.steps))
    run.noise += run.sigma * drift


def smooth(run):
    run.noise = lfilter([0.02], [1, -0.98], run.noise) * run.draw.choice([0, 1])


def sampled(run):
    run.kept = np.sort(run.draw.choice(run.steps, run.draw.choice([30, 100, 500]), replace=False))


def wsd_decay(run):
    decayed = np.maximum(1 - (1 - run.share) / run.draw.uniform(0.1, 0.3), 0)
    run.trend -= run.draw.uniform(0.05, 0.3) * decayed


def cosine_end(run):
    run.trend = np.interp(np.sin(run.share * np.pi / 2), run.share, run.trend)
    run.trend -= 0.15 * (1 - np.cos(np.pi * run.share)) / 2


def batch_ramp(run):
    doublings = np.minimum(run.share // run.draw.uniform(0.03, 0.15), 4)
    run.noise *= 4 * 2 ** (-doublings / 2)
    run.trend -= 0.03 * doublings


def mixture_shift(run):
    start = run.somewhere(0.15, 0.95)
    size = run.draw.uniform(-0.15, 0.15) * run.trend[start]
    run.trend += size * np.clip((run.step - start) / run.draw.choice([1, 1, 20]), 0, 1)


def spike(run, height=None):
    start = run.somewhere(0.05, 0.9)
    height = height or max(10 * run.sigma, run.draw.uniform(0.15, 1.5) * run.trend[start])
    run.trend[start:] += height * np.exp(-np.arange(run.steps - start) / run.draw.uniform(0.3, 30))
    run.spikes = 1
    return "spikes", start + 1, 2


def spike_in_noise(run):
    small_batch(run)
    return spike(run, 10 * run.noise.std())


def small_spike(run):
    return spike(run, max(0.3, 8 * run.sigma))


def many_spikes(run):
    starts = np.linspace(0.1, 0.9, 10) + run.draw.uniform(-0.025, 0.025, 10)
    for start in (starts * run.steps).astype(int):
        height = max(10 * run.sigma, run.draw.uniform(0.4, 3))
        run.trend[start:][:20] += height * np.exp(-np.arange(20) / run.draw.uniform(0.3, 5))
    run.spikes = len(starts)
    return "spikes", int(starts[0] * run.steps) + 1, 2


def blow_up(run):
    start = run.somewhere()
    run.trend[start:] = run.draw.uniform(7, 11)
    return "divergence", start + 1, 2


def dead_run(run):
    start = run.somewhere()
    run.trend[start:], run.noise[start:] = run.draw.choice([0, np.nan]), 0
    return "divergence", start + 1, 2


def slow_divergence(run):
    start = run.somewhere(0.4, 0.8)
    run.trend[start:] = run.trend[start] + np.linspace(
        0, run.draw.uniform(0.5, 4), run.steps - start
    )
    return "divergence", start + 1, 0.1 * run.steps


def plateau(run):
    start = run.somewhere(0.05, 0.55)
    run.trend[start:] = run.trend[start]
    return "plateau", start + 1, 0.1 * run.steps


def rebounds(run):
    period = run.steps / run.draw.uniform(5, 40)
    phase = run.step / period % 1
    shape = 1 - phase if run.draw.random() < 0.5 else (1 + np.sin(2 * np.pi * phase)) / 2
    run.trend += run.draw.uniform(0.1, 0.3) * shape
    return "rebounds", period, 0.05 * period


HEALTHY = (
    small_batch, heavy_tails, wandering, smooth, sampled, wsd_decay, cosine_end, batch_ramp,
    mixture_shift,
)  # fmt: skip
FAULTS = (
    spike, spike_in_noise, small_spike, many_spikes, blow_up, dead_run, slow_divergence, plateau,
    rebounds,
)  # fmt: skip


def verdict(change, seed):
    """What was said, unless it was right."""
    run = Run(np.random.default_rng(seed))
    planted = change(run)
    found = run.diagnosis()
    if planted is None:
        return "right" if found.status == "healthy" else found.status
    kind, place, tolerance = planted
    if [finding.kind for finding in found.findings] != [kind] or len(found.spikes) != run.spikes:
        return "+".join(finding.kind for finding in found.findings) or "healthy"
    finding = found.findings[0]
    return "right" if abs((finding.period or finding.step) - place) <= tolerance else "misplaced"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for title, changes in (("false alarms", HEALTHY), ("missed or misplaced", FAULTS)):
        total = 0
        for number, change in enumerate(changes):
            seeds = ([options.seed, number, curve] for curve in range(options.curves))
            wrong = Counter(verdict(change, seed) for seed in seeds)
            del wrong["right"]
            total += wrong.total()
            print(
                f"{change.__name__:16} {wrong.total():4} of {options.curves}  {dict(wrong) or ''}"
            )
        print(f"{title}: {total / len(changes) / options.curves:.1%}\n")


if __name__ == "__main__":
    main()
