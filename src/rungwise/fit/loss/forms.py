"""One family holds every parametric form: L = E + ((A/N^alpha)^(1/k) + (B/D^beta)^(1/k))^k.

k says how the limits of size and of data combine: they add at k = 1, and the worse of the two
decides as k nears 0. Coefficient arrays hold (ln E, ln A, ln B, alpha, beta, k) in each row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rungwise.core.runs import Floats

LN_E, LN_A, LN_B, ALPHA, BETA, K = range(6)
NO_FLOOR = -30.0
BOUNDS = np.array([NO_FLOOR, -20, -20, 0.01, 0.01, 0.01]), np.array([1.0, 5, 5, 2, 2, 2])
_CONSTRAINT_PRECISION = 1e12
_EARLY_TO_ORDINARY_TOKENS = 1e7, 3e8
_EARLY_LN_E, _EARLY_DRIFT = -1.4, 0.024


@dataclass(frozen=True, kw_only=True)
class Form:
    """A member of the family, and how it is fitted.

    The prior is on coefficients scaled so that the runs' typical N, D and loss are all 1.
    """

    name_coefficients: Callable[[Floats], dict[str, float]]
    centre: tuple[float, ...] = (-0.6, -1.3, -1.3, 0.28, 0.28, 1.0)
    spread: tuple[float, ...] = (2.0, 3.0, 3.0, 0.5, 0.5, 0.0)  # 0 fixes a coefficient
    tied: tuple[int, int] | None = None
    huber_delta: float = 1e-3
    for_extrapolation: bool = False  # favour large runs, and lean on the prior where the form errs
    drift: float = 0.012  # usual error of ln L, per e-fold of compute beyond the runs
    draw_spread: float = 1.0  # of the bootstrap's noise; set so that intervals cover in simulation

    @property
    def free_count(self) -> int:
        return int(np.count_nonzero(self.spread)) - (self.tied is not None)

    def precision(self) -> Floats:
        precision = np.diag([sd**-2 if sd else _CONSTRAINT_PRECISION for sd in self.spread])
        if self.tied:
            difference = np.subtract(*np.eye(len(self.spread))[list(self.tied)])
            precision += _CONSTRAINT_PRECISION * np.outer(difference, difference)
        return precision


def log_loss(theta: Floats, log_params: Floats, log_tokens: Floats) -> tuple[Floats, Floats]:
    """ln L as [row of theta, run], and its Jacobian as [row, coefficient, run]."""
    ln_e, ln_a, ln_b, alpha, beta, k = theta.T[:6, :, None]
    size_term, data_term = (ln_a - alpha * log_params) / k, (ln_b - beta * log_tokens) / k
    both = np.maximum(size_term, data_term) + np.log1p(np.exp(-np.abs(size_term - data_term)))
    reducible = np.exp(k * both)
    loss = np.exp(ln_e) + reducible
    share = reducible / loss
    by_size = share * np.exp(size_term - both)
    by_data = share - by_size
    by_k = share * both - by_size * size_term - by_data * data_term
    slopes = [1 - share, by_size, by_data, -by_size * log_params, -by_data * log_tokens, by_k]
    return np.log(loss), np.stack(slopes, axis=1)


def optimal_log_params(theta: Floats, flops: float) -> Floats:
    """Per row, the ln N with the least loss at 6ND = flops."""
    _, ln_a, ln_b, alpha, beta, k = theta.T[:6]
    balance = ln_a - ln_b + k * np.log(alpha / beta)
    return np.asarray((balance + beta * np.log(flops / 6)) / (alpha + beta))


def _chinchilla(theta: Floats) -> dict[str, float]:
    e, a, b = np.exp(theta[:3]).tolist()
    return {"E": e, "A": a, "B": b, "alpha": float(theta[ALPHA]), "beta": float(theta[BETA])}


def _coupled(theta: Floats) -> dict[str, float]:
    return {**_chinchilla(theta), "k": float(theta[K])}


def _kaplan(theta: Floats) -> dict[str, float]:
    n_c, d_c = np.exp(np.minimum(theta[[LN_A, LN_B]] / theta[[ALPHA, BETA]], 700)).tolist()
    return {"N_c": n_c, "D_c": d_c, "alpha_N": float(theta[ALPHA]), "alpha_D": float(theta[BETA])}


def _overtraining(theta: Floats) -> dict[str, float]:
    e, a, b = np.exp(theta[:3]).tolist()
    eta = float(theta[ALPHA]) / 2
    return {"E": e, "a": a * 6**eta, "b": b * 6**eta, "eta": eta}


def _repeated(theta: Floats) -> dict[str, float]:
    r_d, r_n = np.exp(theta[6:]).tolist()
    return {**_chinchilla(theta), "R_D": r_d, "R_N": r_n}


FORMS = {
    "default": Form(
        name_coefficients=_coupled,
        centre=(-0.6, -1.3, -1.3, 0.28, 0.28, 0.5),
        spread=(0.35, 3.0, 3.0, 0.12, 0.12, 0.25),
        huber_delta=0.01,
        for_extrapolation=True,
        drift=0.002,
        draw_spread=0.75,
    ),
    # Hoffmann et al. 2022 (arXiv:2203.15556), approach 3.
    "chinchilla": Form(name_coefficients=_chinchilla),
    # Kaplan et al. 2020 (arXiv:2001.08361): ((N_c/N)^(alpha_N/alpha_D) + D_c/D)^alpha_D.
    "kaplan": Form(
        name_coefficients=_kaplan,
        centre=(NO_FLOOR, -0.1, -0.1, 0.1, 0.1, 0.1),
        spread=(0.0, 3.0, 3.0, 0.5, 0.5, 0.5),
        tied=(BETA, K),
        drift=0.02,
    ),
    # Gadre et al. 2024 (arXiv:2403.08540): E + (a M^eta + b M^-eta) C^-eta, with M = D/N.
    "overtraining": Form(name_coefficients=_overtraining, tied=(ALPHA, BETA), huber_delta=0.05),
    # Muennighoff et al. 2023 (arXiv:2305.16264), in effective parameters and tokens.
    "repeated-data": Form(name_coefficients=_repeated, tied=(ALPHA, BETA)),
}


def form_for(law: str, longest_tokens: float) -> Form:
    """The default's prior describes models of ordinary scale, and gives way on very short runs.

    Those are far from their floor, and still gain abilities in steps, such as copying from the
    context, that no smooth law foresees.
    """
    form = FORMS.get(law, FORMS["default"])
    if not form.for_extrapolation:
        return form
    lengths, place = np.log(_EARLY_TO_ORDINARY_TOKENS), np.log(longest_tokens)

    def blend(early: float, ordinary: float) -> float:
        return float(np.interp(place, lengths, [early, ordinary]))

    return replace(
        form,
        centre=(blend(_EARLY_LN_E, form.centre[LN_E]), *form.centre[1:]),
        drift=blend(_EARLY_DRIFT, form.drift),
    )
