"""Each kind of trouble ends in recovery or a clear message, and none is recorded as a loss."""

import errno
import multiprocessing
import os
import random
import shutil
import subprocess
import sys

import pytest

from rungwise.core.errors import InputError, RunError
from rungwise.sweep.run import run_sweep
from rungwise.sweep.status import sweep_status
from rungwise.sweep.workers import Workers


def workers_of(sweep):
    return [child for child in sweep.children() if "spawn_main" in " ".join(child.cmdline())]


def test_kills_change_nothing_and_repeat_nothing(fake, untroubled):
    draw, kept = random.Random(0), {}
    for _ in range(3):
        sweep, due = fake.start(), len(kept) + draw.randint(3, 12)
        fake.wait_until(lambda due=due: len(fake.results()) >= due)
        draw.choice(workers_of(sweep)).kill()
        fake.wait_until(lambda due=due: len(fake.results()) >= due + 4)
        family = [member.pid for member in sweep.children(recursive=True)]
        sweep.kill()
        sweep.wait()
        fake.wait_for_the_end_of(family)
        assert kept.items() <= fake.results().items()  # a repeat would differ in its seconds
        kept = fake.results()
    run_sweep(fake.path, fake.out)
    assert kept.items() <= fake.results().items()
    assert fake.answer() == untroubled.answer()


def test_a_running_sweep_shows_its_status_and_keeps_a_second_one_out(fake, cli):
    fake.fault("hang")
    sweep = fake.start()
    try:
        fake.wait_until(lambda: len(fake.lines("hanging")) == 4)
        status = cli("status", fake.out, "--json").json
        assert (status["state"], status["runs_open"], status["best"]) == ("running", 12, None)
        assert [beat["tokens"] for beat in status["running"]] == [4096, 4096]
        assert "width 8, rate" in cli("status", fake.out).stdout
        second = cli("sweep", fake.path, "--out", fake.out)
        assert (second.status, "Another rungwise process" in second.stderr) == (2, True)
    finally:
        sweep.kill()
    fake.wait_for_the_end_of(fake.lines("hanging"))  # those in a session of their own too


def test_status_gives_the_spend_and_the_best_run_without_torch(untroubled, tmp_path):
    status, rows = sweep_status(untroubled.out), untroubled.lines("out/runs.csv")[1:]
    assert (status.state, status.runs_finished, status.runs_open) == ("finished", len(rows), 0)
    assert status.runs_unstable == sum("diverged" in row for row in rows) > 0
    assert 0.2 < status.spent_flops / status.budget_flops <= 1
    assert (status.best.width, status.best.recipe.lr, status.best.recipe.tokens) == (
        24,
        2**-6,
        4096,
    )
    blocked = "import sys; sys.modules['torch'] = None; from rungwise.cli.app import main; main()"
    for words in (["status"], ["sweep", untroubled.path, "--dry-run", "--out"]):
        subprocess.run([sys.executable, "-c", blocked, *words, untroubled.out], check=True)
    with pytest.raises(InputError, match="holds no sweep"):
        sweep_status(tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", "printed nothing for 0.03 minutes"),
        ("memory", "ran out of memory"),
        ("exit", "exited with status 1.*rungwise tell.*no such dataset"),
        ("silent", "left no usable result"),
    ],
)
def test_a_failing_trainer_gives_a_message_and_no_loss(fake, fault, message):
    fake.fault(fault)
    fake.edit("workers = 2", "workers = 1" + "\nsilent_minutes = 0.03" * (fault == "hang"))
    with pytest.raises(RunError, match=message):
        run_sweep(fake.path, fake.out)
    assert (fake.results(), len(fake.lines("launches"))) == ({}, 1)
    if fault == "hang":
        fake.wait_for_the_end_of(fake.lines("hanging"))


def test_torn_files_and_a_full_disk_lose_nothing(fake, untroubled, monkeypatch):
    shutil.copytree(untroubled.out, fake.out)
    (fake.out / "plan.json").unlink()
    for path in (min(fake.results()), fake.out / "rounds" / "0003.json"):
        path.write_bytes(path.read_bytes()[:40])

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="disk has no room"):
        patch.setattr(os, "fsync", full)
        run_sweep(fake.path, fake.out)
    assert not list(fake.out.rglob(".*.draft"))
    run_sweep(fake.path, fake.out)
    assert (fake.answer(), len(fake.lines("launches"))) == (untroubled.answer(), 1)


def test_changed_data_or_a_changed_command_is_refused(fake, untroubled):
    shutil.copytree(untroubled.out, fake.out)
    (fake.folder / "data.txt").write_text("test")
    fake.edit('"-SI"', '"-I"')
    with pytest.raises(InputError, match=r"trainer.command was .* the data or the tokenizer"):
        run_sweep(fake.path, fake.out)


def test_a_worker_killed_while_it_starts_is_replaced():
    others = set(multiprocessing.active_children())
    with Workers(with_torch=False) as pool:
        pool.start()
        (worker,) = set(multiprocessing.active_children()) - others
        worker.kill()
        assert pool.call("os:getpid") != worker.pid
