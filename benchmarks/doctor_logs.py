"""`rungwise doctor` on real logs, and its time on a million steps in each format.

python benchmarks/doctor_logs.py LOGS_FOLDER [--steps 1000000]

The folder holds W&B's exports of LLM360's K2 and Ai2's OLMo 7B (from IBM/ColPret), and llm.c's
GPT-2 124M log (from KellerJordan/modded-nanogpt). `--steps 0` leaves the timing out.
"""

import argparse
import json
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LIMIT_SECONDS = 5
LINES = {
    "llm.c": "s:{0} trl:{1:.4f} lr:{2:.6f} norm:{3:.2f}\n",
    "nanoGPT": "iter {0}: loss {1:.4f}, time 812.31ms, mfu 41.20%\n",
    "torchtitan": "[rank0]:[titan] 2026-01-02 03:04:05,123 - root - INFO - \x1b[31mstep: {0}  "
    "\x1b[32mloss: {1:7.4f}  \x1b[33mgrad_norm: {3:7.4f}  \x1b[36mmemory: 47.10GiB(49.6%)  "
    "\x1b[34mtps: 6,012  \x1b[35mmfu: 35.20%\x1b[39m\n",
    "Megatron": " [2026-01-02 03:04:05] iteration {0:8}/ 9000000 | consumed samples: {0:12} | "
    "elapsed time per iteration (ms): 812.3 | learning rate: {2:.6E} | global batch size:   512 | "
    "lm loss: {1:.6E} | loss scale: 1.0 | grad norm: {3:.3f} | number of skipped iterations:   0 | "
    "number of nan iterations:   0 |\n",
    "CSV": "{0},{1},{2},{3}\n",
    "W&B chart": '"{0}","{1}","{1}","{1}"\n',
    "trainer_state": '{{"step": {0}, "loss": {1:.4f}, "learning_rate": {2}, "grad_norm": {3}}},\n',
}
AROUND = {
    "CSV": ("step,loss,lr,grad_norm\n", ""),
    "W&B chart": ('"Step","run - loss","run - loss__MIN","run - loss__MAX"\n', ""),
    "trainer_state": ('{"log_history": [', "{}]}"),
}


def doctor(path):
    command = [Path(sys.executable).with_name("rungwise"), "doctor", path, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["runs"]


def real_logs(folder):
    k2 = {run["name"]: run for run in doctor(folder / "wandb_k2_65b_loss_spikes.csv")}
    spikes = k2["training spikes"]["spikes"]
    print("K2 spikes:", ", ".join(f"{s['step']:,} (to {s['peak_loss']:.1f})" for s in spikes))
    yield "K2 blows up near 164.0M", any(abs(s["step"] - 164e6) < 1e5 for s in spikes)
    yield "K2's two series stay apart", len(k2) == 2
    (llmc,) = doctor(folder / "llmc_gpt2_124m.log")
    yield "llm.c is healthy", llmc["status"] == "healthy"
    olmo = doctor(folder / "wandb_olmo_7b_restarts.csv")
    whole = [(run["first_step"], run["last_step"], len(run["sources"])) for run in olmo]
    yield "OLMo's 36 columns are one curve", whole == [(21_000, 556_000, 36)]


def event(step, tag, value):
    """One scalar's record. Its checksums are zero, since doctor reads none."""
    entry = b"\n%c%b\x15%b" % (len(tag), tag, struct.pack("<f", value))
    digits = [step >> shift & 127 for shift in range(0, step.bit_length(), 7)]
    varint = bytes([digit | 128 for digit in digits[:-1]] + digits[-1:])
    payload = b"\t%b\x10%b*%c\n%c%b" % (bytes(8), varint, len(entry) + 2, len(entry), entry)
    return struct.pack("<QI", len(payload), 0) + payload + bytes(4)


def write_log(path, form, rows):
    if form == "TensorBoard":
        tags = b"train/loss", b"train/learning_rate", b"train/grad_norm"
        with path.open("wb") as file:
            for step, *values in rows:
                file.writelines(map(event, [step] * 3, tags, values))
        return
    before, after = AROUND.get(form, ("", ""))
    with path.open("w") as file:
        file.write(before)
        file.writelines(LINES[form].format(*row) for row in rows)
        file.write(after)


def long_rows(steps):
    """Step, loss, rate and gradient norm, with one spike in the middle."""
    draw, step = np.random.default_rng(0), np.arange(1, steps + 1)
    loss = 2 + 9 * (1 + step / 500) ** -0.4 + draw.normal(0, 0.03, steps)
    loss[steps // 2 :][:50] += 3
    columns = step, loss, 3e-4 * (1 - 0.9 * step / steps), draw.uniform(0.2, 0.4, steps)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def long_logs(steps):
    rows = long_rows(steps)
    for form in (*LINES, "TensorBoard"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "events.out.tfevents.1" if form == "TensorBoard" else "run.log")
            write_log(path, form, rows)
            started = time.perf_counter()
            (run,) = doctor(path)
            seconds, megabytes = time.perf_counter() - started, path.stat().st_size / 1e6
        found = [spike["step"] for spike in run["spikes"]] == [steps // 2 + 1]
        label = (
            f"{form}, {steps:,} steps, {megabytes:.0f} MB: {seconds:.2f} s, spike found: {found}"
        )
        yield label, found and run["points"] == steps and seconds < LIMIT_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    missed = 0
    for checks in (real_logs(options.folder), long_logs(options.steps) if options.steps else ()):
        for label, met in checks:
            print("met   " if met else "MISSED", label, flush=True)
            missed += not met
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
