"""The gradient noise scale, from squared gradient norms of many steps."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

from rungwise.core.estimates import LEVEL, Estimate
from rungwise.laws.optimizer import gradient_noise

_FEWEST_SAMPLES = 5


class NoiseSample(NamedTuple):
    """One step, whose gradient is the sum of `parts` equal micro-batches' contributions."""

    batch_tokens: float
    parts: float
    part_squares: float  # the contributions' squared norms, added up
    total_square: float


def noise_scale(samples: Sequence[NoiseSample]) -> Estimate | None:
    """tr(covariance) / |gradient|^2 in tokens, as a ratio of means: single steps can be negative.

    The interval covers the sampling error only. None unless both means are clearly positive.
    """
    pairs = [
        gradient_noise(
            small_batch=sample.batch_tokens / sample.parts,
            small_square=sample.parts * sample.part_squares,
            large_batch=sample.batch_tokens,
            large_square=sample.total_square,
        )
        for sample in samples
        if math.isfinite(sample.part_squares + sample.total_square)
    ]
    if len(pairs) < _FEWEST_SAMPLES:
        return None
    signal, trace = map(fmean, zip(*pairs, strict=True))
    if min(signal, trace) <= 0:
        return None
    relative_error = stdev(one[1] / trace - one[0] / signal for one in pairs) / len(pairs) ** 0.5
    margin = NormalDist().inv_cdf((1 + LEVEL) / 2) * relative_error
    if margin >= 1:
        return None
    scale = trace / signal
    return Estimate(value=scale, low=scale / (1 + margin), high=scale / (1 - margin))
