"""With the loss w . x, each example's gradient is x itself, so the noise scale is known."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from rungwise.nn.noise import NoiseMeter
from rungwise.nn.noise_callback import NoiseScaleCallback

SIZE = 200


def examples(count, noise_scale):
    return 1 + noise_scale**0.5 * torch.randn(count, SIZE)


def measure(model, noise_scale, *, steps, micro_batches, ranks=1):
    meter = NoiseMeter(model.parameters())
    for _ in range(steps):
        for _ in range(micro_batches):
            (model(examples(8, noise_scale)).mean() / micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        model.zero_grad()
        meter.step(8 * micro_batches * ranks)
    return meter.estimate()


@pytest.mark.parametrize("noise_scale", [2, 20, 200])
def test_it_recovers_a_known_scale_in_spite_of_clipping(noise_scale):
    torch.manual_seed(0)
    model = torch.nn.Linear(SIZE, 1, bias=False)
    estimate = measure(model, noise_scale, steps=200, micro_batches=8)
    assert estimate.value == pytest.approx(noise_scale, rel=0.1)


def test_the_interval_covers_nine_times_in_ten():
    torch.manual_seed(0)
    models = (torch.nn.Linear(SIZE, 1, bias=False) for _ in range(100))
    estimates = [measure(model, 30, steps=20, micro_batches=2) for model in models]
    assert 82 <= sum(one.low <= 30 <= one.high for one in estimates) <= 97


def test_one_micro_batch_or_pure_noise_gives_no_estimate():
    torch.manual_seed(0)
    assert measure(torch.nn.Linear(SIZE, 1), 20, steps=20, micro_batches=1) is None
    assert measure(torch.nn.Linear(SIZE, 1), 1e8, steps=20, micro_batches=2) is None


def test_two_ddp_ranks_without_accumulation(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = ([sys.executable, __file__, str(rank), tmp_path / "meeting"] for rank in range(2))
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    first, second = (
        json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks
    )
    assert first == second == pytest.approx(20, rel=0.1)


def test_the_callback_logs_it_in_a_real_trainer(tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=100,
        logging_steps=50,
        gradient_accumulation_steps=4,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        Model(SIZE, 1, bias=False),
        arguments,
        train_dataset=[{"x": x} for x in examples(3200, 20)],
        callbacks=[NoiseScaleCallback(seq_len=10)],
    )
    trainer.train()
    assert trainer.state.log_history[1]["noise_scale_tokens"] == pytest.approx(200, rel=0.1)


if __name__ == "__main__":
    rank = int(sys.argv[1])
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", world_size=2, rank=rank)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(SIZE, 1, bias=False))
    print(measure(model, 20, steps=200, micro_batches=1, ranks=2).value, flush=True)
    torch.distributed.destroy_process_group()
