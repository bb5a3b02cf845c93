"""Wall time and peak memory of every command that trains nothing, and of its Python function.

    python benchmarks/commands.py [--only fit,doctor] [--sizes small,large] [--repeats 1]

`large` is ten times the usual input: 20,000 runs, 20 variants, 720 runs of experts, 120 runs with
30 tasks, three curves of 200,000 steps, a log of a million steps, and a plan of 100T tokens. A
command is timed as a whole process. A function is timed in a process of its own, from the files to
the result, after a call on the small input has loaded its libraries; its memory includes those.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

COMMAND = Path(sys.executable).with_name("rungwise")
TARGET = "--params 70B --tokens 2T"
SIZES = {
    "small": {"width": 768, "tokens": "2B", "runs": 60, "variants": 2, "ladder": 4, "tasks": 2},
    "large": {
        "width": 16384,
        "tokens": "100T",
        "runs": 20_000,
        "variants": 20,
        "ladder": 40,
        "tasks": 30,
    },
}
STEPS = {"small": (2000, 2000), "large": (200_000, 1_000_000)}  # of a curve, and of a log


def cases(size):
    """Per case, the command's words and the same in Python, where `r` is rungwise."""
    tokens, runs = SIZES[size]["tokens"], "r.read_runs('runs.csv').table"
    budget = 1e24 * SIZES[size]["runs"] / 60
    curves = [f"{name}.csv" for name in ("constant", "cosine", "wsd")]
    return {
        "start-up": ("--help", None),
        "plan": (
            f"plan --model config.json --tokens {tokens} --gpus 64",
            f"r.make_plan(model='config.json', tokens='{tokens}', hardware=dict(gpus=64))",
        ),
        "laws": (
            f"laws step-law --model config.json --tokens {tokens}",
            f"run = r.requested_run(r.Request(model='config.json', tokens='{tokens}')); "
            "r.get_law('step-law').predict(run)",
        ),
        "transfer": (
            "transfer proxy.json --to plan.json",
            "r.transfer('proxy.json', 'plan.json')",
        ),
        "export": (
            "export plan.json --to megatron",
            "r.export_plan(r.Plan.load('plan.json'), 'megatron')",
        ),
        "schedule": (
            "schedule plan.json --plot out.png",
            "r.schedule_figure(r.Plan.load('plan.json').settings).savefig('out.png')",
        ),
        "fit": (f"fit runs.csv {TARGET}", f"r.fit_runs({runs}).predict(7e10, 2e12)"),
        "fit-report": (
            f"fit runs.csv {TARGET} --report out.html",
            f"t = {runs}; f = r.fit_runs(t); "
            "r.write_fit_report('out.html', f, t, [f.predict(7e10, 2e12)])",
        ),
        "suggest": (
            f"suggest runs.csv {TARGET} --budget {budget}",
            f"r.suggest({runs}, r.RunTable.of(params=7e10, tokens=2e12), budget_flops={budget})",
        ),
        "compare": (
            "compare variants.csv",
            "r.compare_variants(r.groups(r.read_runs('variants.csv').table, 'variant'))",
        ),
        "sparsity": (
            "sparsity experts.csv",
            "r.best_sparsity(r.fit_sparsity(r.read_runs('experts.csv').table))",
        ),
        "downstream": (
            f"downstream tasks.csv {TARGET}",
            "r.forecast_accuracy(r.read_runs('tasks.csv').table, 7e10, 2e12)",
        ),
        "curve": (
            f"curve {' '.join(curves)}",
            f"r.predict_curve(r.fit_curves([r.read_curve(name) for name in {curves}]))",
        ),
        "doctor": ("doctor megatron.log", "r.diagnose_logs('megatron.log')"),
    }


def write_inputs(folder, size):
    import numpy as np
    from doctor_logs import long_rows, write_log
    from fit_speed import large_table, write

    import rungwise
    from rungwise.decide.curve_files import planned_curve
    from rungwise.decide.simulate import simulated_ladder

    rng, sizes, (curve_steps, log_steps) = np.random.default_rng(0), SIZES[size], STEPS[size]
    for name, width, tokens in (("proxy", 256, "200M"), ("plan", sizes["width"], sizes["tokens"])):
        config = {"model_type": "llama", "vocab_size": 32_000, "hidden_size": width}
        config |= {"num_hidden_layers": width // 64, "num_attention_heads": width // 64}
        (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 3 * width}))
        rungwise.make_plan(model=folder, tokens=tokens).save(folder / f"{name}.json")
    large_table(folder / "runs.csv", rng, rows=sizes["runs"], on_a_grid=True)

    ladders = [simulated_ladder(rng, multiplier=1.05**n) for n in range(sizes["variants"])]
    columns = {
        name: np.concatenate([getattr(ladder, name) for ladder in ladders])
        for name in ("params", "tokens", "lr", "loss")
    }
    names = np.repeat(range(len(ladders)), len(ladders[0]))
    write(folder / "variants.csv", variant=names, **columns)

    def loss(params, tokens):
        return (1.7 + 400 / params**0.34 + 410 / tokens**0.28) * rng.normal(1, 0.002, len(params))

    ladder = np.geomspace(3e7, 1e9, sizes["ladder"]).round()
    n, d, x = np.array([*product(ladder, (1e9, 4e9, 1.6e10), (1, 2, 4, 8, 16, 32))]).T
    sparse = {"params": (n * (0.4 + 0.6 * x)).round(), "active_params": n, "num_experts": x}
    write(folder / "experts.csv", **sparse, tokens=d, loss=loss(n * x**0.3, d))

    n, ratio = np.array([*product(ladder, (20, 50, 120))]).T
    tasks = {"loss": loss(n, n * ratio)}
    for task in range(sizes["tasks"]):
        own = tasks[f"nll_task{task}"] = loss(n, n * ratio)
        tasks[f"acc_task{task}"] = 0.25 + 0.75 / (1 + np.exp(3 * (own - rng.uniform(2.3, 3))))
    write(folder / "tasks.csv", params=n, tokens=n * ratio, **tasks)

    for name in ("constant", "cosine", "wsd"):
        schedule = rungwise.ScheduleChoice(name=name).build(curve_steps, warmup_steps=100)
        lr = planned_curve(schedule, 3e-4, curve_steps).rates
        curve = 2.6 + 0.5 * (np.cumsum(lr) + 0.01) ** -0.45 + 300 * lr
        curve += rng.normal(0, 0.005, curve_steps)
        write(folder / f"{name}.csv", step=range(curve_steps), lr=lr, loss=curve)
    write_log(folder / "megatron.log", "Megatron", long_rows(log_steps))


def call(root, size, case):
    import rungwise

    for which in ("small", size):
        os.chdir(root / which)
        started = time.perf_counter()
        exec(cases(which)[case][1], {"r": rungwise})
    print(time.perf_counter() - started)


def run(words, folder):
    """Seconds, peak MB and output. This process stays small, since a child inherits its peak."""
    started = time.perf_counter()
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, words))}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(cases("small")))
    parser.add_argument("--sizes", default="small,large")
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        root, size, *case = options.child
        return call(Path(root), size, *case) if case else write_inputs(Path(root, size), size)
    sizes, repeats = options.sizes.split(","), range(options.repeats)
    with tempfile.TemporaryDirectory() as root:
        child = [sys.executable, Path(__file__).resolve(), "--child", root]
        for size in {"small", *sizes}:
            Path(root, size).mkdir()
            run([*child, size], root)
        print("| Case | Input | Command, s | Command, MB | Function, s | Function, MB |")
        print("|---|---|--:|--:|--:|--:|")
        for case, size in product(options.only.split(","), sizes):
            words, code = cases(size)[case]
            seconds, peak, _ = min(
                run([COMMAND, *words.split()], Path(root, size)) for _ in repeats
            )
            function = " | "
            if code:
                calls = [run([*child, size, case], root) for _ in repeats]
                function = f"{min(float(call[2]) for call in calls):.3f} | {calls[0][1]:.0f}"
            print(f"| {case} | {size} | {seconds:.2f} | {peak:.0f} | {function} |", flush=True)
    return None


if __name__ == "__main__":
    main()
