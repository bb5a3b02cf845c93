import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

FAKE_STUDY = """
[data]
paths = ["data.txt"]
vocab = 320
[model]
depth = 1
head_size = 8
seq_len = 8
[target]
width = 64
tokens = 8192
[budget]
target_runs = 4
[ladder]
widths = [8, 16, 24]
longest_tokens = 4096
lengths = 2
[trainer]
command = ["{python}", "-SI", SCRIPT, "width={width}", "lr={lr}", "batch={batch_tokens}",
    "decay={weight_decay}", "steps={steps}", "warmup={warmup_steps}", "fork={decay_start_step}",
    "seed={seed}", "resume_from={resume_from}", "save_to={save_to}", "result={result}"]
[executor]
workers = 2
"""


@dataclass
class FakeStudy:
    """A study of the fake trainer, in a folder of its own."""

    folder: Path

    def __post_init__(self):
        self.path, self.out = self.folder / "study.toml", self.folder / "out"
        script = json.dumps(str(Path(__file__).with_name("fake_trainer.py")))
        self.path.write_text(FAKE_STUDY.replace("SCRIPT", script))
        (self.folder / "data.txt").write_text("text")

    def edit(self, old, new):
        assert old in self.path.read_text()
        self.path.write_text(self.path.read_text().replace(old, new))

    def fault(self, name):
        (self.folder / "fault.draft").write_text(name)
        (self.folder / "fault.draft").replace(self.folder / "fault")

    def mend(self):
        (self.folder / "fault").unlink()

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def results(self):
        return {path: path.read_bytes() for path in self.out.glob("trunks/*/*.json")}

    def answer(self):
        return [(self.out / name).read_text() for name in ("runs.csv", "plan.json")]

    def start(self):
        command = [sys.executable, "-m", "rungwise", "sweep", self.path, "--out", self.out]
        return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    @staticmethod
    def wait_until(condition):
        give_up = time.monotonic() + 150
        while not condition():
            assert time.monotonic() < give_up
            time.sleep(0.02)

    def wait_for_the_end_of(self, pids):
        def lives(pid):
            try:
                return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        assert pids
        self.wait_until(lambda: not any(map(lives, pids)))


@pytest.fixture
def fake(tmp_path):
    return FakeStudy(tmp_path)


@pytest.fixture(scope="session")
def untroubled(tmp_path_factory):
    """The same study, swept to its end on local workers."""
    study = FakeStudy(tmp_path_factory.mktemp("untroubled"))
    assert study.start().wait() == 0
    return study
