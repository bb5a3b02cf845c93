"""What it costs to coordinate a sweep.

python benchmarks/coordination.py [--only scaling|resume] [--tokens 131072] [--trials 10000]

scaling: one whole sweep of the built-in trainer, uncompiled, on one worker and then on two. With
one worker, every second in which that worker has no job is coordination: choosing rounds, files,
polling, the fit and the report. Starting Python and PyTorch, up to the first job, is shown apart.

resume: a study of many trials, finished but for one round that gives each of 256 workers a trunk.
The clock runs in a new process, imports included, until all 256 jobs are with the executor. The
results are made up, and the executor only takes the jobs.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rungwise.core.trial import Outcome
from rungwise.corpus.prepare import prepare_corpus
from rungwise.sweep.on_local import LocalExecutor
from rungwise.sweep.run import price_sweep, run_sweep
from rungwise.sweep.store import Store
from rungwise.sweep.study import Study
from rungwise.sweep.trunks import Lattice, Point, Round

WORKERS = 256


def study_of(tokens):
    return Study(
        data={"paths": ["stdlib"], "vocab": 512},
        model={"depth": 2, "head_size": 16, "seq_len": 32},
        target={"width": 128, "tokens": 2 * tokens},
        budget={"target_runs": 4},
        ladder={"widths": [32, 48, 64], "longest_tokens": tokens},
    )


def scaling(folder, tokens):
    start, seconds = LocalExecutor.start, {}
    for workers in (1, 2):
        spans = []

        def timed_start(executor, waiting, spans=spans):
            started = start(executor, waiting)
            for future in started:
                began = time.perf_counter()
                future.add_done_callback(lambda _, t=began: spans.append((t, time.perf_counter())))
            return started

        LocalExecutor.start, out = timed_start, folder / f"on-{workers}"
        price_sweep(study_of(tokens), out)  # tokenizes
        began = time.perf_counter()
        result = run_sweep(study_of(tokens), out, workers=workers, compile=False)
        seconds[workers] = time.perf_counter() - began
        start_up, busy = min(spans)[0] - began, sum(end - first for first, end in spans)
        print(f"{workers} worker(s): {result.runs} runs in {seconds[workers]:.1f} s")
        if workers == 1:
            idle, ending = seconds[1] - start_up - busy, began + seconds[1] - max(spans)[1]
            print(
                f"  start-up {start_up:.1f} s; coordination {idle:.1f} s, {idle / seconds[1]:.1%} "
                f"of the sweep, of which {ending:.1f} s after the last job"
            )
    print(f"Two workers are {seconds[1] / seconds[2]:.2f}x as fast as one.")


def simulate(folder, tokens, trials):
    study, store = study_of(tokens), Store(folder)
    ladder, digest = (
        price_sweep(study, folder).ladder,
        prepare_corpus(study.data, store.tokens).digest,
    )
    lattice = Lattice(ladder=ladder, precision="fp32", data_digest=digest)
    lattice.save(store.lattice_path)
    curve = [(step, 5 - step / 200) for step in range(200)]  # as long as a real one
    made_up = Outcome(
        status="finished", loss=4, steps=64, seconds=1, tokens_per_second=1, curve=curve
    ).model_dump_json(indent=2)
    trunks = [
        lattice.trunk(
            32, Point(lr_log2=-7, sequences_log2=2, decay_log2=1, replica=n), ladder.lengths_tokens
        )
        for n in range(-(-trials // len(ladder.lengths_tokens)) + WORKERS)
    ]
    for number, end in enumerate(reversed(range(len(trunks), 0, -WORKERS)), start=1):
        Round(trunks=trunks[max(0, end - WORKERS) : end]).save(store.round_path(number))
    for trunk in trunks[:-WORKERS]:
        files = store.files(trunk.trials[0])
        files.directory.mkdir(parents=True)
        for trial in trunk.trials:
            files.result(trial).write_text(made_up)


def resume(folder, tokens):
    def take(executor, waiting):
        sys.exit(0 if len(waiting) == WORKERS else f"{len(waiting)} jobs")

    LocalExecutor.start, LocalExecutor.warm_up = take, lambda executor: None
    run_sweep(study_of(tokens), folder, workers=WORKERS)
    sys.exit("No job was started.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["scaling", "resume"])
    parser.add_argument("--tokens", type=int, default=131_072, help="of the longest run")
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--resume-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.resume_in:
        resume(args.resume_in, args.tokens)
    with tempfile.TemporaryDirectory() as name:
        if args.only != "scaling":
            simulate(Path(name, "simulated"), args.tokens, args.trials)
            options = ["--tokens", str(args.tokens), "--resume-in", Path(name, "simulated")]
            began = time.perf_counter()
            subprocess.run([sys.executable, __file__, *options], check=True)
            print(f"{args.trials:,} trials resume in {time.perf_counter() - began:.1f} s.")
        if args.only != "resume":
            scaling(Path(name), args.tokens)


if __name__ == "__main__":
    main()
