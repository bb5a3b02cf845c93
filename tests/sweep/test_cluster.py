"""Ray for real, on loopback. Slurm through real submitit, with three scripts for its commands."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError, RunError
from rungwise.core.recipe import Recipe
from rungwise.core.trial import Trial, TrunkFiles
from rungwise.sweep import on_slurm
from rungwise.sweep.execution import ExecutorSpec
from rungwise.sweep.jobs import Job
from rungwise.sweep.on_local import free_slot
from rungwise.sweep.run import Listener, run_sweep
from rungwise.sweep.study import Architecture
from rungwise.sweep.workers import Workers


@pytest.fixture
def ray_cluster(monkeypatch):
    home = tempfile.mkdtemp(prefix="ray")  # short, since it holds sockets
    for name, value in {
        "HOME": home,
        "RAY_TMPDIR": home,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, and no probe for an address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }.items():
        monkeypatch.setenv(name, value)
    script = Path(__file__).with_name("ray_cluster.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, script], text=True, **pipes) as cluster:
        yield cluster, cluster.stdout.readline().strip()
    shutil.rmtree(home, ignore_errors=True)


def test_ray_gives_the_local_plan_through_a_kill_and_a_lost_node(ray_cluster, fake, untroubled):
    cluster, address = ray_cluster
    fake.edit("workers = 2", f'kind = "ray"\naddress = "{address}"\ngpus = 0')
    fake.edit('"seed={seed}"', '"seed={seed}", "on_cpus=yes"')
    fake.fault("hang")
    sweep = fake.start()
    fake.wait_until(lambda: len(fake.lines("hanging")) == 4 or sweep.poll() is not None)
    listening = {
        connection.laddr.ip
        for process in (sweep, *cluster.children(recursive=True))
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    for beat in fake.out.glob("running/*.json"):  # by the next one, all of them have been noted
        seen = beat.stat().st_mtime
        fake.wait_until(lambda beat=beat, seen=seen: beat.stat().st_mtime > seen + 3)
    sweep.kill()
    fake.wait_for_the_end_of(fake.lines("hanging"))

    fake.fault("wait")
    sweep = fake.start()
    fake.wait_until(lambda: len(fake.lines("launches")) == 4)  # one on each node
    print(file=cluster.stdin, flush=True)
    assert cluster.stdout.readline() == "lost\n"
    fake.mend()
    assert sweep.wait() == 0
    assert fake.answer() == untroubled.answer()


SLURM = {
    "sbatch": """grep -q partition=none "$1" && { echo "invalid partition" >&2; exit 1; }
cat "$1" >> "$JOBS/scripts"
setsid sh -c 'touch "$JOBS/$$.id"; echo Submitted batch job $$; SLURM_JOB_ID=$$ exec bash -c "$(
    cat "$0")" > /dev/null 2>&1' "$1" &""",
    "srun": """[ "$SRUN_CPUS_PER_TASK" = 1 ] && [ -z "$SLURM_CPU_BIND_LIST" ] || exit 1
shift 3; exec "$@" """,
    "squeue": """cd "$JOBS"; [ -z "$SQUEUE_PARTITION" ] || exit 0
for id in *.id; do grep -qs '^State:.[RSD]' "/proc/${id%.id}/status" && echo "${id%.id}"; done
exit 0""",
}


@pytest.fixture
def slurm(fake, monkeypatch):
    (jobs := fake.folder / "jobs").mkdir()
    for name, script in SLURM.items():
        (jobs / name).write_text(f"#!/bin/sh\n{script}\n")
        (jobs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{jobs}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("JOBS", str(jobs))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")  # as sbatch sets it
    monkeypatch.setenv("SLURM_CPU_BIND_LIST", "0x8")
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    monkeypatch.setattr(on_slurm, "QUEUE_SECONDS", 0.2)
    fake.edit("workers = 2", 'kind = "slurm"\ngpus = 0\nsbatch = { account = "a b; c" }')
    fake.edit('"seed={seed}"', '"seed={seed}", "on_cpus=yes"')
    return jobs


class EnoughError(Exception):
    pass


def test_a_slurm_job_is_packed_adopted_and_replaced_when_lost(slurm, fake, untroubled):
    fake.fault("wait")
    sweep = fake.start()
    fake.wait_until(lambda: fake.lines("launches") and any(fake.out.glob("slurm/*.job")))
    sweep.kill()
    sweep.wait()
    (stored,) = fake.out.glob("slurm/*.job")  # six trunks in one job
    job, submitted, said = psutil.Process(int(stored.stem)), [], []

    def lose_the_job(running):
        if not submitted:
            submitted.append(len(list(slurm.glob("*.id"))))
            for process in (job, *job.children()):
                process.kill()
            fake.mend()

    def listen(sentence):
        said.append(sentence)
        if sentence.startswith("Round 2"):
            raise EnoughError

    with pytest.raises(EnoughError):
        run_sweep(
            fake.path, fake.out, listener=Listener(on_message=listen, on_progress=lose_the_job)
        )
    assert submitted == [2]  # the probe and the adopted job
    assert any("started again" in sentence for sentence in said)
    assert len(fake.results()) == 12
    assert fake.lines("out/rounds/0002.json") == untroubled.lines("out/rounds/0002.json")
    assert "#SBATCH --account='a b; c'" in (slurm / "scripts").read_text()


def test_slurm_passes_on_a_refusal_and_a_failure(slurm, fake):
    fake.edit("gpus = 0", 'gpus = 0\npartition = "none"')
    with pytest.raises(InputError, match=r"Slurm refused a job: .*invalid partition"):
        run_sweep(fake.path, fake.out)
    fake.edit('"none"', '"main"')
    fake.fault("exit")
    with pytest.raises(RunError, match=r"^The run at width 8.*no such dataset") as failed:
        run_sweep(fake.path, fake.out)
    assert (str(failed.value).count("The run at"), fake.results()) == (1, {})


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"kind": "ray"}, "address of a running cluster"),
        ({"address": "head:6379"}, 'is for kind = "ray"'),
        ({"kind": "slurm", "sbatch": {"comment": "a\nrm x"}}, "one line"),
    ],
)
def test_an_executor_that_cannot_work_is_refused(fields, fault):
    with pytest.raises(InputError, match=fault):
        ExecutorSpec.parse(fields, "executor")


def job_of(width, *, vocab=2048, is_target=False, **executor):
    trial = Trial(
        shape=Architecture(depth=8, head_size=64, seq_len=1024).built_in(width, 8, vocab),
        recipe=Recipe(lr=0.01, batch_tokens=2**16, steps=1000),
        seq_len=1024,
        precision="bf16",
        data_digest="",
    )
    return Job("", [trial], TrunkFiles(Path()), (), is_target, executor=ExecutorSpec(**executor))


def test_only_small_trials_share_a_gpu_or_a_slurm_job():
    large, small = 80 * 2**30, 8 * 2**30
    assert [job_of(width).per_gpu(large) for width in (128, 512, 1024)] == [4, 2, 1]
    assert job_of(128).per_gpu(small) == job_of(128, vocab=256_000).per_gpu(large) == 1
    assert job_of(128, is_target=True).per_gpu(large) == 1
    assert job_of(1024, trials_per_gpu=3).per_gpu(large) == 3
    wide = {"processes": 4, "processes_from_width": 256}
    assert [job_of(width, **wide).processes for width in (128, 256)] == [1, 4]
    assert job_of(256, **wide).per_gpu(large) == 1
    jobs = [job_of(width) for width in (1024, 1024, 128, 128, 128, 64)]
    packed = on_slurm.packs(jobs, most_flops=2 * jobs[2].trials[0].flops)
    assert list(map(len, packed)) == [1, 1, 2, 1, 1]


def test_a_trunk_that_waits_in_an_advancing_pack_is_not_given_up(tmp_path):
    jobs = [replace(job_of(64), files=TrunkFiles(tmp_path / str(n))) for n in range(5)]

    class OneTrunkPerTimeLimit:
        def start(self, waiting):
            first = min(waiting, key=lambda job: job.files.directory)
            first.files.directory.mkdir()
            (result := first.files.result(first.trials[0])).touch()
            os.utime(result, (0, 10 - len(waiting)))
            (future := Future()).set_exception(RunError("time limit"))
            return {future: list(waiting)}

        def poll(self):
            pass

    with Workers() as pool:
        pool._executor = OneTrunkPerTimeLimit()
        pool.run(jobs)
    assert all(job.is_finished for job in jobs)


@given(st.lists(st.sampled_from([(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (4, 1), None])))
def test_no_gpu_is_ever_overbooked(events):
    claims = {}
    for claim in events:
        if claim is None:
            claims.pop(min(claims, default=0), None)
        elif (slot := free_slot(claim, claims, devices=4)) is not None:
            assert slot not in claims and slot % 4 + claim[0] <= 4
            claims[slot] = claim
        else:
            assert claims
        for gpu in range(4):
            shares = (1 / n for slot, (span, n) in claims.items() if 0 <= gpu - slot % 4 < span)
            assert sum(shares) <= 1.001
