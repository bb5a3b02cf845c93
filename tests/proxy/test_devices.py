"""The paths for other hardware, as far as any CPU can follow them."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rungwise.nn.guard import step_if
from rungwise.proxy import loop, readiness
from rungwise.proxy.checkpoint import Checkpoint
from rungwise.proxy.decoder_learner import DecoderLearner
from rungwise.proxy.gpu import Graphed, find_knee, measure_micro_batch
from rungwise.proxy.kernels import Kernels
from rungwise.proxy.loop import LoopOptions, train_trial
from rungwise.proxy.onednn import onednn_products
from rungwise.proxy.optimizer import squared_norm

CPU = torch.device("cpu")
EAGER = LoopOptions(device=CPU, compile=False)
SMALL = {"depth": 1}


class Reads(TorchDispatchMode):
    """Counts the operations that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += bool(waits & set(operation.tags))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("settings", [{}, {"optimizer": "muon", "qk_clip": 3}])
def test_a_step_reads_nothing_back(make_trial, corpus, monkeypatch, settings):
    run = loop._Run(make_trial(shape=SMALL, **settings), corpus, EAGER, None, None)
    with Reads() as on_host:
        run._update(0)
    run.watch.history()
    monkeypatch.setattr("rungwise.nn.guard.READ_AT_NO_COST", ())
    with Reads() as on_device:
        run._update(1)
        run._update(15)  # with a noise sample
    assert (on_host.count, on_device.count) == (2, 0)


class FakeRecorder:
    """Like a graph, a replay reads the tensors that it was captured with, and has one result."""

    captures = 0

    def warm_up(self, work):
        return work()

    def capture(self, work):
        self.captures += 1
        result = torch.zeros(())
        return lambda: result.copy_(work())


def test_replayed_passes_equal_plain_ones(make_trial):
    plain, graphed = (
        DecoderLearner(make_trial(shape=SMALL), CPU, Kernels(), pad_id=0, micro_batch_tokens=32)
        for _ in range(2)
    )
    recorder = FakeRecorder()
    graphed.replay = Graphed(graphed.add_gradient, recorder)
    for seed in range(6):
        batch = torch.randint(9, (5, 17), generator=torch.Generator().manual_seed(seed))
        assert graphed.accumulate(batch) == plain.accumulate(batch)
    assert torch.equal(graphed.optimizer.gradient, plain.optimizer.gradient)
    assert recorder.captures == 2


@given(st.integers(0, 500), st.integers(1, 3000), st.integers(1, 64), st.integers(1, 3000))
def test_the_knee_fits_and_doubling_it_would_not_pay(overhead, memory, least, most):
    def speed(size):
        if size > memory:
            raise torch.OutOfMemoryError
        return size / (size + overhead)

    knee = find_knee(speed, least=least, most=most)
    assert 1 <= knee <= min(memory, most)
    if 2 * knee + 1 <= min(memory, most):
        assert speed(2 * knee) < 1.05 * speed(knee)
    if knee > least and knee < most:
        assert speed(knee) >= 1.05 * speed(knee // 2)


def test_a_measured_micro_batch_is_kept_by_branches(make_trial, corpus, tmp_path, monkeypatch):
    def measured(learner, most):
        assert measure_micro_batch(learner, most) == 4
        return answers.pop()

    answers = [1, 3]
    monkeypatch.setattr(readiness, "MEASURED_ON", ("cpu",))
    monkeypatch.setattr(readiness, "measure_micro_batch", measured)
    paths = {"checkpoint": tmp_path / "branch", "trunk_checkpoint": tmp_path / "trunk"}
    for steps in (14, 20):
        monkeypatch.setattr(readiness, "_knees", {})  # as in a new worker
        trial = make_trial(shape=SMALL, steps=steps)
        branch = train_trial(trial, corpus, EAGER, **paths)
    assert Checkpoint.load(tmp_path / "trunk").micro_batch_tokens == 48
    fixed = replace(EAGER, micro_batch_tokens=48)
    assert branch.loss == train_trial(trial, corpus, fixed, checkpoint=tmp_path / "fixed").loss


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
def test_onednn_takes_the_large_fp32_products_and_then_leaves(make_trial):
    def gradient_and_products():
        trial = make_trial(shape={"depth": 1, "width": 96, "mlp_width": 96})
        learner = DecoderLearner(trial, CPU, Kernels())
        batch = torch.randint(320, (32, 17), generator=torch.Generator().manual_seed(0))
        with torch.profiler.profile() as profile:
            learner.accumulate(batch)
        products = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
        return learner.optimizer.gradient, products

    with onednn_products():
        gradient, products = gradient_and_products()
        for size in (4, 200):  # compiled code passes `out`
            left, out = torch.rand(size, size), torch.empty(size, size)
            torch.mm(left, left.T, out=out)
            torch.testing.assert_close(out, (left.double() @ left.T.double()).float())
    expected, afterwards = gradient_and_products()
    assert (products, afterwards) == (3 * (4 + 1), 0)
    torch.testing.assert_close(gradient, expected)


def test_a_gradient_too_long_for_one_dot_has_the_same_norm(monkeypatch):
    monkeypatch.setattr("rungwise.proxy.optimizer.LONGEST_DOT", 4)
    assert squared_norm(torch.arange(10.0)) == 285


def test_a_skipped_first_step_leaves_fused_sgd_no_momentum(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    weight = torch.ones(3)
    weight.grad = torch.ones(3)
    optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.9, fused=True)
    for admitted in (False, True):
        step_if(optimizer, torch.tensor(admitted))
    assert weight.tolist() == [0.5] * 3
