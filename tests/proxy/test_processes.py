import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from rungwise.core.errors import InputError
from rungwise.core.trial import Outcome, TrunkFiles
from rungwise.proxy.api import train, train_trunk
from rungwise.proxy.checkpoint import Checkpoint
from rungwise.proxy.loop import LoopOptions, train_trial
from rungwise.proxy.own_model import describe

EAGER = LoopOptions(device=torch.device("cpu"), compile=False)
STEADY = {"lr": 0.003, "epsilon": 1e-4}  # Adam would blow rounding errors up


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_ranks_equal_one_process(make_trial, corpus, tmp_path, sharding):
    """One launch serves all trials. Each begins on one process, and so does its checkpoint."""
    config = transformers.LlamaConfig(intermediate_size=6144)
    config.save_pretrained(tmp_path)
    sizes = {"depth": 1, "vocab": 321, "tied_embeddings": True, "experts": 3, "top_k": 2}
    ramp = [{"steps": 18, "batch_tokens": 48}, {"steps": 2, "batch_tokens": 16}]
    own = describe(str(tmp_path / "config.json"), 32, 1, 8, 320, 16)
    whole_matrices = {"optimizer": "muon", "qk_clip": 1} if sharding == "ddp" else {}
    trials = [
        make_trial(steps=33, batch_tokens=128, shape=sizes, batch_ramp=ramp, **STEADY),
        make_trial(steps=34, batch_tokens=48, **STEADY).replace(shape=own),
        make_trial(steps=35, batch_tokens=16, shape={"depth": 1}, **STEADY | whole_matrices),
    ]
    files, seen = TrunkFiles(tmp_path / "team"), []

    def interrupt(tokens_seen):
        if files.checkpoint(trials[0]).exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stopping = replace(EAGER, checkpoint_seconds=0, on_progress=interrupt)
        train_trial(trials[0], corpus, stopping, checkpoint=files.checkpoint(trials[0]))
    settings = {"slot": 0, "threads": 1, "compile": False, "keep_weights": True, "processes": 2}
    train_trunk(
        trials, files, corpus.directory, on_progress=seen.append, sharding=sharding, **settings
    )
    assert seen[-1] == trials[-1].recipe.tokens
    for trial in trials:
        paths = {"checkpoint": tmp_path / trial.trunk_id, "metrics_log": tmp_path / "metrics"}
        alone = train_trial(trial, corpus, EAGER, **paths)
        assert Outcome.load(files.result(trial)).loss == pytest.approx(alone.loss, rel=1e-5)
        one, two = map(Checkpoint.load, (paths["checkpoint"], files.checkpoint(trial)))
        torch.testing.assert_close(two.state, one.state, rtol=1e-3, atol=1e-4)
        assert two.history == pytest.approx(one.history, rel=1e-3)
        logs = paths["metrics_log"], files.metrics_log(trial)
        first, second = (json.loads(log.read_text().splitlines()[-1]) for log in logs)
        assert second == pytest.approx(first, rel=1e-3)
        if trial is trials[0]:  # of 8 sequences, in 2 parts: DDP's are those of one process
            compared = [0, 1, 2, 3] if sharding == "ddp" else [0, 1, 3]
            assert two.noise[1, compared] == pytest.approx(one.noise[1, compared], rel=1e-3)


def test_fsdp_refuses_muon(make_trial, corpus, tmp_path):
    trial = make_trial(optimizer="muon")
    with pytest.raises(InputError, match="Use ddp"):
        train(
            corpus,
            trial.shape,
            trial.recipe,
            seq_len=16,
            out=tmp_path,
            processes=2,
            sharding="fsdp",
        )


def descendants(pid):
    listed = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for path in listed for word in path.read_text().split()]
    return children + [further for child in children for further in descendants(child)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_die_with_a_killed_parent(text_file, tmp_path):
    words = "--width 32 --depth 1 --vocab 320 --seq-len 16 --steps 1M --max-epochs 1e6 --no-compile"
    command = [sys.executable, "-m", "rungwise", "train", *words.split(), "--processes", "2"]
    log = tmp_path / "metrics.jsonl"
    with subprocess.Popen([*command, "--data", text_file, "--out", tmp_path]) as parent:
        try:
            wait_until(lambda: parent.poll() or (log.exists() and log.stat().st_size))
            family = set(descendants(parent.pid))
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    assert len(family) >= 3  # torchrun and its ranks
    wait_until(lambda: not any(map(is_running, family)))


def test_the_command_joins_a_users_torchrun(text_file, tmp_path):
    """This process plays torchrun, whose own store would listen beyond loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    shared = os.environ | {
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    words = "--width 32 --depth 1 --experts 3 --vocab 320 --seq-len 16 --steps 20 --precision bf16"
    command = [sys.executable, "-m", "rungwise", "train", *words.split(), "--data", text_file]
    command += ["--out", tmp_path, "--sharding", "fsdp", "--threads", "1", "--no-compile", "--json"]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        first, second = (rank.communicate(timeout=300)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert ([rank.returncode for rank in ranks], second) == ([0, 0], b"")
    assert json.loads(first)["loss"] == Outcome.load(tmp_path / "result.json").loss < 5.5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_leaves_no_thread_to_abort_its_exit(make_trial, corpus, tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr("rungwise.proxy.api.launch", lambda _, work, *rest: requests.append(work))
    settings = {"slot": 0, "threads": 1, "compile": False, "keep_weights": False, "processes": 2}
    trials = [make_trial(steps=14, shape={"depth": 1})]
    train_trunk(trials, TrunkFiles(tmp_path), corpus.directory, on_progress=print, **settings)
    script = (
        "import pathlib, sys; from rungwise.proxy.api import _as_rank\n"
        "_as_rank(*sys.argv[1:], lambda *event: None)\n"
        "print([p.read_text() for p in pathlib.Path('/proc/self/task').glob('*/comm')])"
    )
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", script, *requests, f"file://{tmp_path}/ranks"]
    threads = subprocess.check_output(command, env=os.environ | alone, text=True)
    assert "python" in threads and "gloo" not in threads
