import copy
import io
import json
import math
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import RunError
from rungwise.core.schedules import Schedule
from rungwise.core.sentry import Sentry
from rungwise.health.diagnosis import diagnose
from rungwise.nn.guard import Guard, Watch
from rungwise.proxy.checkpoint import Checkpoint
from rungwise.proxy.loop import LoopOptions, train_trial
from rungwise.readers.logs.files import read_logs

EAGER = LoopOptions(device=torch.device("cpu"), compile=False)
SMALL = {"depth": 1}


def result(outcome):
    return outcome.replace(seconds=0, tokens_per_second=0)


def corrupted(corpus, batches, sequences=4):
    def train_sequences(first, count, **settings):
        ids = corpus.train_sequences(first, count, **settings)
        noise = np.random.default_rng(first).integers(corpus.vocab, size=ids.shape)
        return noise if first // sequences in batches else ids

    twin = copy.copy(corpus)
    twin.train_sequences = train_sequences
    return twin


def test_on_a_clean_run_the_guard_changes_no_bit(make_trial, corpus, tmp_path):
    trial = make_trial(shape=SMALL, steps=80, batch_tokens=16)
    on = train_trial(trial, corpus, EAGER, checkpoint=tmp_path / "on", metrics_log=tmp_path / "m")
    off = train_trial(trial.replace(guard=False), corpus, EAGER, checkpoint=tmp_path / "off")
    assert result(on) == result(off)
    assert on.status == "finished"
    states = (Checkpoint.load(tmp_path / name).state for name in ("on", "off"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_corrupt_batches_cost_under_one_percent(make_trial, corpus, tmp_path):
    schedule = Schedule(warmup_steps=4, decay_steps=40)
    trial = make_trial(shape=SMALL, steps=160, batch_tokens=256, schedule=schedule)
    bad = corrupted(corpus, range(115, 150), sequences=16)
    clean = train_trial(trial, corpus, EAGER, checkpoint=tmp_path / "clean")
    guarded = train_trial(trial, bad, EAGER, checkpoint=tmp_path / "guarded")
    bare = train_trial(trial.replace(guard=False), bad, EAGER, checkpoint=tmp_path / "bare")
    assert guarded.loss == pytest.approx(clean.loss, rel=0.01)
    assert (bare.loss or math.inf) > 1.05 * clean.loss
    assert (guarded.status, guarded.stable_loss) == ("rescued", None)
    assert {one.kind for one in guarded.interventions} <= {
        "rollback",
        "skip",
    }  # not the rate's fault


def test_rollbacks_across_a_fork_and_a_restart_change_nothing(make_trial, corpus, tmp_path):
    bad = corrupted(corpus, range(84, 104))
    short, long = (make_trial(shape=SMALL, steps=steps) for steps in (98, 120))  # forks: 90, 112
    paths = {"checkpoint": tmp_path / "branch", "trunk_checkpoint": tmp_path / "trunk"}
    whole = {}
    for trial in (short, long):
        own = {"checkpoint": tmp_path / f"whole{trial.recipe.steps}"}
        whole = train_trial(trial, bad, EAGER, metrics_log=tmp_path / "whole.jsonl", **own)
        assert any(one.step == 96 and one.kind == "rollback" for one in whole.interventions)
        assert result(train_trial(trial, bad, EAGER, **paths)) == result(whole)

    def interrupt(tokens_seen, windows=count(1)):  # noqa: B008
        if next(windows) == 7:
            raise KeyboardInterrupt

    paths = {"checkpoint": tmp_path / "resumed", "metrics_log": tmp_path / "metrics.jsonl"}
    with pytest.raises(KeyboardInterrupt):
        train_trial(long, bad, replace(EAGER, checkpoint_seconds=0, on_progress=interrupt), **paths)
    with paths["metrics_log"].open("a") as log:
        log.write('{"step": 1')
    assert result(train_trial(long, bad, EAGER, **paths)) == result(whole)
    assert paths["metrics_log"].read_text() == (tmp_path / "whole.jsonl").read_text()

    last = json.loads(paths["metrics_log"].read_text().splitlines()[-1])
    head = Checkpoint.load(tmp_path / "resumed").weights["head"]
    assert last["weight_norm/head"] == pytest.approx(head.norm().item(), rel=1e-5)
    assert min(last["max_attention_logit"], last["max_output_logit"]) > 0 <= last["clip_share"]
    (log,) = read_logs(paths["metrics_log"])
    assert log.curve.step.tolist() == list(range(1, 121))
    assert log.series.keys() == {"loss", "lr", "grad_norm", "tokens"}
    assert "rolled back" in log.caveats[0]
    assert diagnose(log).status != "diverged"


def watched(losses, **settings):
    """A run whose losses are a function of (step, batch, rate factor)."""
    watch = Watch(dict, lambda state: None, Sentry(**settings))
    for batch in range(3000):
        watch.admits(torch.tensor(losses(watch.steps, batch, watch.lr_factor)), torch.tensor(1.0))
        watch.review()
        if watch.steps == 400 or watch.sentry.memory.diverged:
            return watch.sentry.memory, batch + 1
    pytest.fail("It neither ended nor stopped.")


def test_a_recurring_spike_lowers_the_rate_and_a_hopeless_one_stops():
    def unstable_above(safe):
        return lambda step, batch, factor: 9.0 if step > 200 and factor > safe else 3.0

    memory, _ = watched(unstable_above(0.3))
    cuts = [one.lr_factor for one in memory.interventions if one.kind == "rate cut"]
    assert (cuts, memory.diverged) == ([0.5, 0.25], False)
    for most_rate_cuts, most_batches in ((3, 600), (0, 350)):
        memory, batches = watched(unstable_above(0), most_rate_cuts=most_rate_cuts)
        assert memory.diverged and batches < most_batches


@given(st.integers(32, 380), st.integers(1, 300), st.sampled_from([9.0, math.nan, math.inf]))
def test_bad_data_never_lower_the_rate(start, length, loss):
    memory, _ = watched(lambda step, batch, _: loss if 0 <= batch - start < length else 3.0)
    assert (memory.rate_cuts, memory.diverged) == (0, False)


def test_data_that_stay_bad_end_the_run():
    memory, batches = watched(lambda step, batch, _: 9.0 if batch > 100 else 3.0)
    assert memory.diverged and batches < 700


class Regression:
    def __init__(self, fused=False):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.02, fused=fused)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 200)
        self.guard = Guard(self.model, self.optimizer, self.scheduler)
        self.parts = self.model, self.optimizer, self.scheduler, self.guard

    def run(self, batches, shift=lambda batch: 0, guarded=True):
        for batch in batches:
            x = torch.randn(256, 5, generator=torch.Generator().manual_seed(batch))
            loss = (self.model(x[:, :4])[:, 0] - x[:, 0] - x[:, 4] - shift(batch)).square().mean()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            if guarded:
                self.guard.step(loss, norm)
            else:
                self.optimizer.step()
                self.scheduler.step()
            self.optimizer.zero_grad()
        return self.model.weight.tolist()


def test_in_any_loop_a_rollback_is_as_if_its_batches_had_never_been():
    def shift(batch):
        return 100 * (96 <= batch < 112)

    loop, resumed, stored = Regression(), Regression(), io.BytesIO()
    loop.run(range(101), shift)
    torch.save([part.state_dict() for part in loop.parts], stored)
    stored.seek(0)
    for part, state in zip(resumed.parts, torch.load(stored, weights_only=True), strict=True):
        part.load_state_dict(state)
    weights = loop.run(range(101, 150), shift)
    (rollback,) = loop.guard.interventions
    kept = [*range(rollback.to_step), *range(112, 150)]
    assert weights == resumed.run(range(101, 150), shift) == Regression().run(kept, guarded=False)
    assert loop.guard.steps == loop.scheduler.last_epoch == len(kept)


@pytest.mark.parametrize("fused", [True, False])
def test_the_device_can_skip_by_itself(monkeypatch, fused):
    def shift(batch):
        return {3: math.nan, 40: 1000}.get(batch, 0)

    on_host = Regression(fused).run(range(50), shift)
    monkeypatch.setattr("rungwise.nn.guard.READ_AT_NO_COST", ())
    loop = Regression(fused)
    assert loop.run(range(50), shift)[0] == pytest.approx(on_host[0], abs=0 if fused else 0.05)
    assert [(one.kind, one.step) for one in loop.guard.interventions] == [("skip", 4), ("skip", 41)]


def test_a_dead_loop_raises():
    with pytest.raises(RunError, match="diverged by step 16"):
        Regression().run(range(50), lambda batch: math.nan)
