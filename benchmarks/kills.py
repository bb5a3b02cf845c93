"""SIGKILL a sweep's coordinator or workers at random moments, and compare with a sweep left alone.

python benchmarks/kills.py [--kills 50] [--seed 0]

The study is tiny and uncompiled, on the built-in trainer. Most kills fall at a random moment of
training, and the rest at a random moment after a start. It fails unless the runs and the plan are
the same, no finished run was made again, and no process was left behind. Most of its time goes
into starting PyTorch again.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

STUDY = """
data = { paths = ["stdlib"], vocab = 320 }
model = { depth = 1, head_size = 8, seq_len = 8 }
target = { width = 48, tokens = 8192 }
budget = { target_runs = 4 }
ladder = { widths = [8, 16, 24], longest_tokens = 4096 }
"""


def start(folder, name):
    options = ["--out", folder / name, "--no-compile", "--workers", "2"]
    command = [sys.executable, "-m", "rungwise", "sweep", folder / "study.toml", *options]
    with (folder / f"{name}.log").open("a") as log:
        return psutil.Popen(command, stdout=log, stderr=log)


def results(out):
    """A run that was made again would differ in its seconds."""
    return {path: path.read_bytes() for path in out.glob("trunks/*/*.json")}


def lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def workers_of(sweep):
    with suppress(psutil.NoSuchProcess):
        return [child for child in sweep.children() if "spawn_main" in " ".join(child.cmdline())]
    return []


def sweep_with_kills(folder, name, kills, draw, tally):
    out, kept, sweep = folder / name, {}, start(folder, name)
    while sum(tally[victim] for victim in ("coordinator", "worker", "all")) < kills:
        if draw.random() < 0.8:
            while len(results(out)) <= len(kept) and sweep.poll() is None:
                time.sleep(0.02)
            time.sleep(draw.uniform(0, 0.3))
        else:
            time.sleep(draw.uniform(0, 3))
        if sweep.poll() is not None:
            break
        family, workers = sweep.children(recursive=True), workers_of(sweep)
        victim = draw.choice(["coordinator", "worker", "all"]) if workers else "coordinator"
        tally[victim] += 1
        doomed = {"coordinator": [sweep], "all": [sweep, *family]}.get(victim)
        for process in doomed or [draw.choice(workers)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if doomed:
            sweep.wait()
            give_up = time.monotonic() + 30
            while any(map(lives, family)) and time.monotonic() < give_up:
                time.sleep(0.05)
            tally["orphans"] += sum(map(lives, family))
            sweep = start(folder, name)
        tally["repeated"] += len(kept.items() - (now := results(out)).items())
        kept = now
    if sweep.wait():
        sys.exit((folder / f"{name}.log").read_text()[-2000:])
    tally["repeated"] += len(kept.items() - results(out).items())
    for file in ("runs.csv", "plan.json"):
        tally["different"] += (out / file).read_bytes() != (folder / "whole" / file).read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, tally = random.Random(args.seed), Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "study.toml").write_text(STUDY)
        if start(folder, "whole").wait():
            sys.exit((folder / "whole.log").read_text()[-2000:])
        # A sweep may end before the kills do. Then another takes the rest.
        while tally["coordinator"] + tally["worker"] + tally["all"] < args.kills:
            tally["sweeps"] += 1
            sweep_with_kills(folder, f"killed-{tally['sweeps']}", args.kills, draw, tally)
            print(dict(tally), file=sys.stderr, flush=True)
        runs = len(results(folder / "whole"))
    print(
        f"Killed the coordinator {tally['coordinator']} times, a worker {tally['worker']} times "
        f"and everything {tally['all']} times, in {tally['sweeps']} sweep(s) of {runs} runs.\n"
        f"Files that differ: {tally['different']}. Finished runs repeated: {tally['repeated']}. "
        f"Orphans: {tally['orphans']}."
    )
    sys.exit(bool(tally["different"] + tally["repeated"] + tally["orphans"]))


if __name__ == "__main__":
    main()
