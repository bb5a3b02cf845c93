"""The GPU path against the CPU's, on machines that have a GPU."""

from dataclasses import replace

import pytest
import torch
import transformers

from rungwise.proxy import loop
from rungwise.proxy.checkpoint import Checkpoint
from rungwise.proxy.loop import LoopOptions, train_trial
from rungwise.proxy.own_model import describe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

ON_CPU = LoopOptions(device=torch.device("cpu"), compile=False)
ON_GPU = LoopOptions(device=torch.device("cuda", 0))
CASES = {
    "dense": {},
    "tied": {"shape": {"qk_norm": True, "tied_embeddings": True}, "z_loss": 1e-3},
    "muon": {"optimizer": "muon", "qk_clip": 3},
    "lion": {"optimizer": "lion", "lr": 0.003},
    "sgd": {"optimizer": "sgd", "lr": 0.3},
    "experts": {"shape": {"experts": 4, "top_k": 2, "shared_experts": 1}},
    "hybrid": {"shape": {"attention": "hybrid"}},
    "ramp": {"batch_ramp": [{"steps": 6, "batch_tokens": 32}, {"steps": 6, "batch_tokens": 96}]},
}


@pytest.mark.parametrize(
    ("case", "precision"), [(case, "bf16") for case in CASES] + [("dense", "fp32")]
)
def test_it_learns_as_the_cpu_does_and_resumes(make_trial, corpus, tmp_path, case, precision):
    def interrupt(tokens_seen):
        if tokens_seen > 16 * 64:
            raise KeyboardInterrupt

    expected = train_trial(make_trial(**CASES[case]), corpus, ON_CPU, checkpoint=tmp_path / "cpu")
    trial = make_trial(precision=precision, **CASES[case])
    paths = {"checkpoint": tmp_path / "whole", "metrics_log": tmp_path / "log"}
    whole = train_trial(trial, corpus, ON_GPU, **paths)
    assert whole.caveats == ()
    assert whole.loss == pytest.approx(expected.loss, rel=0.02 if precision == "bf16" else 1e-3)
    stopping = replace(ON_GPU, checkpoint_seconds=0, on_progress=interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_trial(trial, corpus, stopping, checkpoint=tmp_path / "resumed")
    assert train_trial(trial, corpus, ON_GPU, checkpoint=tmp_path / "resumed").loss == whole.loss


def test_a_users_model_learns_as_on_the_cpu(make_trial, corpus, tmp_path):
    transformers.LlamaConfig(intermediate_size=6144).save_pretrained(tmp_path)
    shape = describe(str(tmp_path / "config.json"), 32, 2, 8, 320, 16)
    expected, found = (
        train_trial(
            make_trial(precision=precision).replace(shape=shape),
            corpus,
            options,
            checkpoint=tmp_path / precision,
        )
        for precision, options in (("fp32", ON_CPU), ("bf16", ON_GPU))
    )
    assert found.loss == pytest.approx(expected.loss, rel=0.02)


@pytest.mark.parametrize("case", ["dense", "muon"])
def test_a_step_never_waits_for_the_device(make_trial, corpus, tmp_path, case):
    run = loop._Run(make_trial(precision="bf16", **CASES[case]), corpus, ON_GPU, None, None)
    run.advance(16, tmp_path / "checkpoint", save_last=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(16, 32):
            run._update(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.watch.history()[16:, 2].tolist() == [1] * 16


@pytest.mark.parametrize("case", ["dense", "sgd"])
def test_a_spoilt_update_is_skipped(make_trial, corpus, tmp_path, case):
    run = loop._Run(make_trial(precision="bf16", **CASES[case]), corpus, ON_GPU, None, None)
    run.advance(20, tmp_path / "before", save_last=True)
    run.learner.optimizer.gradient[0] = torch.nan
    run.advance(21, tmp_path / "after", save_last=True)
    before, after = (Checkpoint.load(tmp_path / name).weights for name in ("before", "after"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
