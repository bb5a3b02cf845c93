import math
import random

import pytest

from rungwise.core.errors import InputError
from rungwise.core.trial import Outcome
from rungwise.fit.loss import fit_loss
from rungwise.sweep.extension import continued
from rungwise.sweep.ladder import lay_out
from rungwise.sweep.search import Search
from rungwise.sweep.study import Study
from rungwise.sweep.trunks import Finished, Lattice, run_rows, table_of


def study_of(target_runs=30, **ladder):
    return Study(
        data={"paths": ["stdlib"]},
        model={"depth": 2, "head_size": 16, "seq_len": 128},
        target={"width": 128, "tokens": 2**24},
        budget={"target_runs": target_runs},
        ladder={"widths": [32, 48, 64], "longest_tokens": 2**23} | ladder,
    )


def shape_of(width, depth):
    return study_of().model.built_in(width, depth, 1024)


def begin(study):
    return Search(Lattice(ladder=lay_out(study, shape_of), precision="fp32", data_digest="x"), [])


def extend(search, study):
    return Search(continued(search.lattice, study, shape_of, "x"), search.history)


def search_to_the_end(
    start=None, *, best_lr=2**-6, best_batch=2048, curvature=0.01, noise=0.0, target_runs=30
):
    """Against a known bowl, with a cliff at four times the best rate."""
    start = start or begin(study_of(target_runs))
    lattice = start.lattice

    def outcome(trial):
        recipe = trial.recipe
        off = math.log2(recipe.lr / best_lr), math.log2(recipe.batch_tokens / best_batch)
        decay = math.log2(recipe.lr * recipe.weight_decay * 2**23 / recipe.batch_tokens) - 1
        level = 2 + 20 / trial.shape.params_non_embedding**0.3 + 60 / recipe.tokens**0.3
        excess = curvature * (off[0] ** 2 + off[1] ** 2 + decay**2 / 10)
        loss = level * math.exp(excess + random.Random(trial.seed).gauss(0, noise))
        return Outcome(
            status="finished" if off[0] < 2 else "diverged",
            loss=loss if off[0] < 2 else None,
            steps=recipe.steps if off[0] < 2 else 16,
            seconds=1,
            tokens_per_second=1,
            curve=(),
        )

    history, may_refine = list(start.history), True
    while (chosen := Search(lattice, history).next_round(may_refine=may_refine)).trunks:
        history += [Finished(trunk, tuple(map(outcome, trunk.trials))) for trunk in chosen.trunks]
        may_refine &= not chosen.is_refining
    return Search(lattice, history)


@pytest.mark.parametrize(("lr_log2", "sequences_log2"), [(-6, 4), (-2, 1), (-13, 7)])
def test_it_walks_past_every_edge_to_the_optimum(lr_log2, sequences_log2):
    search = search_to_the_end(best_lr=2.0**lr_log2, best_batch=128 << sequences_log2)
    for width in (32, 48, 64):
        best = search.best(width)
        assert (best.lr_log2, best.sequences_log2, best.decay_log2) == (lr_log2, sequences_log2, 1)
        assert search.reason_to_stop(width) == "every optimum is bracketed"
    trials = [trial for finished in search.history for trial in finished.trunk.trials]
    assert len(set(trials)) == len(trials)


def test_it_stops_when_the_gains_are_within_seed_noise():
    surface = {"best_lr": 2**-1, "best_batch": 2048, "curvature": 1e-4}
    noisy, exact = search_to_the_end(**surface, noise=0.02), search_to_the_end(**surface)
    assert "seed noise" in noisy.reason_to_stop(32)
    assert noisy.best(32).lr_log2 < exact.best(32).lr_log2 == -1
    assert 0.005 < noisy.seed_noise() < 0.05


def test_it_keeps_to_the_budget_and_says_when_that_was_short():
    search = search_to_the_end(best_lr=2**-1, best_batch=256, curvature=1e-3, target_runs=4.42)
    assert sum(finished.flops for finished in search.history) <= search.lattice.ladder.budget_flops
    assert "budget ran out" in search.reason_to_stop(32)
    assert search.best(64) is not None


def trials_of(history):
    return [trial for finished in history for trial in finished.trunk.trials]


def test_more_budget_finishes_what_was_left_open():
    surface = {"best_lr": 2**-1, "best_batch": 256, "curvature": 1e-3}
    short = search_to_the_end(**surface, target_runs=4.42)
    more = search_to_the_end(extend(short, study_of(40)), **surface)
    assert more.lattice.extension == 1
    assert not short.is_settled(32)
    assert all(map(more.is_settled, (32, 48, 64)))
    assert len(set(trials_of(more.history))) == len(trials_of(more.history))


def test_a_new_rung_starts_from_the_last_optimum_and_repeats_nothing():
    first = search_to_the_end(best_lr=2**-3)
    more = search_to_the_end(extend(first, study_of(widths=[32, 48, 64, 96])), best_lr=2**-3)
    added = more.history[len(first.history) :]
    assert (added[0].trunk.width, added[0].trunk.point) == (96, first.best(64))
    assert more.is_settled(96)
    assert not set(trials_of(added)) & set(trials_of(first.history))


def test_a_longer_horizon_goes_on_from_the_trunks():
    first = search_to_the_end()
    more = search_to_the_end(extend(first, study_of(longest_tokens=2**24)))
    assert more.lattice.ladder.lengths_tokens == (2**21, 2**22, 2**23, 2**24)
    resumed = more.history[len(first.history)]
    (trial,) = resumed.trunk.trials
    assert trial.trunk_id in {earlier.trunk_id for earlier in trials_of(first.history)}
    assert resumed.flops == pytest.approx(trial.flops * (1 - 0.8 / 2), rel=1e-3)
    assert more.best_recipe().tokens == 2**24
    assert all(map(more.is_settled, (32, 48, 64)))


def test_the_same_study_is_no_extension():
    search = begin(study_of(widths=None, longest_tokens=None))
    assert extend(search, search.lattice.ladder.study).lattice == search.lattice


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (study_of(widths=[32, 64]), "Keep those"),
        (study_of(widths=[16, 32, 48, 64]), "only widths above 32"),
        (study_of(longest_tokens=3 * 2**22), "at least 16,777,216"),
        (study_of(longest_tokens=2**22), "at least 16,777,216"),
        (study_of(5, widths=[32, 48, 64, 96]), "target_runs = "),
        (study_of(lengths=2), "ladder.lengths was 3, now 2"),
    ],
)
def test_a_change_that_would_spoil_the_runs_is_refused(study, message):
    with pytest.raises(InputError, match=message):
        extend(begin(study_of()), study)


def test_an_isoflop_ladder_has_equal_budgets_and_finds_the_best_size():
    study = study_of(100, layout="isoflop", widths=[16, 32, 48, 64, 96], longest_tokens=2**25)
    search = search_to_the_end(begin(study))
    ladder = search.lattice.ladder
    costs = [ladder.lengths_of(s.width)[-1] * s.flops_per_token(128) for s in ladder.shapes]
    assert costs == pytest.approx([costs[0]] * 5, rel=0.04)
    assert all(map(search.is_settled, ladder.widths))
    best = fit_loss(table_of(run_rows(search.history))).compute_optimal(6e12)
    # 20 / N^0.3 + 60 / D^0.3 at N x D = 1e12.
    assert best.params.low < 1e6 * (20 / 60) ** (1 / 0.6) < best.params.high
