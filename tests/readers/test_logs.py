import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError
from rungwise.core.trial import Outcome
from rungwise.readers.logs.ending import final_training_loss, find_divergence
from rungwise.readers.logs.files import read_logs
from rungwise.readers.tables import read_runs

# Written by tensorboard 2.22 through PyTorch's SummaryWriter, with a text and a histogram each.
# The first has simple values, 8 - step / 64. The second resumes at 150 with tensors, 1/8 lower.
EVENTS = Path(__file__).parent / "tensorboard"


def loss_at(step):
    return round(2 + 9 * (1 + step / 10) ** -0.5, 4)


def megatron(step, loss, planned=100):
    loss = "" if loss is None else f" lm loss: {loss:.6E} |"
    return (
        f" [2026-01-02 03:04:05.123456] iteration {step:8}/ {planned:7} | consumed samples: "
        f"{step * 512:12} | elapsed time per iteration (ms): 812.3 | learning rate: "
        f"{min(step, 10) * 3e-5:.6E} | global batch size:   512 |{loss} loss scale: 1.0 | "
        "grad norm: 0.912 | number of skipped iterations:   0 | number of nan iterations:   0 |"
    )


def megatron_validation(step, loss, on=""):
    return (
        f" validation loss at iteration {step}{on} | lm loss value: {loss:.6E} | lm loss PPL: 6 |"
    )


PRINTERS = {
    "megatron": (megatron, megatron_validation),
    "llm.c": ("s:{} trl:{} lr:0.000600 norm:0.91".format, "s:{} tel:{}".format),
    "llm.c console": (
        "step {:4}/100 | loss {} (+nanz)| norm 0.9 (+nanz)| lr 6.00e-04 | 45 ms".format,
        "val loss {1}".format,
    ),
    "nanoGPT": (
        "iter {}: loss {}, time 12.1ms, mfu 9.1%".format,
        "step {}: train loss 9.9, val loss {}".format,
    ),
    "speedrun": ("step:{}/100 train_loss:{} ".format, "step:{}/100 val_loss:{} ".format),
    "build-nanogpt": ("{} train {}".format, "{} val {}".format),
    "torchtitan": (
        "[titan] INFO - \x1b[31mstep: {:2}  \x1b[32mloss: {:8.5f}  \x1b[33mgrad_norm:  0.9".format,
        "[titan] INFO - \x1b[33mvalidate step: {:2}  \x1b[32mloss: {:7.4f}  \x1b[39m".format,
    ),
}


@pytest.fixture
def write(tmp_path):
    def to_file(name, lines, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines) + "\n", **options)
        return path

    return to_file


def table(steps, offset=0.0):
    return ["step,loss", *(f"{step},{loss_at(step) + offset}" for step in steps)]


def chart(runs, stride=10):
    ends = ("", "__MIN", "__MAX")
    header = ["Step", *(f"{run} - {m}{e}" for run in runs for m in ("_step", "loss") for e in ends)]
    rows = [
        [step]
        + [
            cell if step in steps else ""
            for steps, offset in runs.values()
            for cell in [step] * 3 + [loss_at(step) + offset, 0.1, 99]
        ]
        for step in range(0, 1000, stride)
    ]
    return [",".join(f'"{cell}"' for cell in row) for row in [header, *rows]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("trainer", PRINTERS)
def test_a_printed_log_gives_both_losses_and_forgets_what_a_restart_replaced(
    write, trainer, encoding
):
    train, validate = PRINTERS[trainer]
    lines = ["starting: loss scale 1"]
    for steps, offset in ((range(1, 71), 0.01), (range(51, 101), 0)):
        for step in steps:
            lines.append(train(step, loss_at(step) + offset))
            lines += [validate(step, 4 + offset)] * (step % 20 == 0)
    (run,) = read_logs(write("run.log", lines, encoding=encoding, newline="\r\n"))
    assert run.curve.step.tolist() == list(range(1, 101))
    assert run.curve.value == pytest.approx([loss_at(s) + 0.01 * (s < 51) for s in range(1, 101)])
    assert run.series["val_loss"].step.tolist() == [20, 40, 60, 80, 100]
    assert run.series["val_loss"].value == pytest.approx([4.01, 4.01, 4, 4, 4])
    assert run.restarts == (51,)


def test_megatron_leaves_out_a_nan_loss_and_calls_its_test_set_validation(write):
    lines = [megatron(step, loss_at(step) if step < 90 else None) for step in range(1, 101)]
    ending = [
        megatron_validation(100, v, f" on {s} set") for s, v in (("validation", 3), ("test", 5))
    ]
    (run,) = read_logs(write("run.log", ["  seq_length ...... 2048", *lines, *ending]))
    assert find_divergence(run).step == 90
    assert run.series["val_loss"].value.tolist() == [3]
    assert run.series["tokens"].value[-1] == 100 * 512 * 2048


@pytest.mark.parametrize("trainer", ["megatron", "llm.c", "build-nanogpt", "nanoGPT"])
def test_a_line_torn_anywhere_gives_no_wrong_loss(tmp_path, trainer):
    lines = [PRINTERS[trainer][0](step, loss_at(step)) for step in range(1, 31)]
    for cut in range(1, len(lines[-1]), 1 + len(lines[-1]) // 40):
        (tmp_path / "run.log").write_text("\n".join(lines)[:-cut])
        (run,) = read_logs(tmp_path / "run.log")
        assert run.curve.value[-1] == pytest.approx(loss_at(run.curve.step[-1]))


def test_lines_that_every_rank_prints_are_no_restarts(write):
    order = [step for first in range(1, 100, 2) for step in (first, first + 1) * 2]
    (run,) = read_logs(write("run.log", [PRINTERS["torchtitan"][0](s, loss_at(s)) for s in order]))
    assert (len(run.curve), run.restarts) == (100, ())


def trainer_state(steps, dead_from=np.inf):
    history = [
        {"step": s, "loss": loss_at(s), "grad_norm": 0.5, "learning_rate": 1e-3}
        if s < dead_from
        else {"step": s, "loss": 0.0, "grad_norm": float("nan"), "learning_rate": 1e-3}
        for s in range(10, steps + 1, 10)
    ]
    summary = [{"step": steps, "train_loss": 7.7}] * (steps == 500)
    state = {"global_step": steps, "max_steps": 500, "num_input_tokens_seen": 0}
    return [json.dumps({**state, "log_history": history + summary})]


def test_the_trainers_mean_over_the_run_is_not_its_final_loss(write):
    (run,) = read_logs(write("a/trainer_state.json", trainer_state(500)))
    assert (run.name, run.finished, final_training_loss(run)) == ("a", True, loss_at(500))
    assert "tokens" not in run.series and run.batch_tokens is None


def test_a_loss_of_zero_is_a_dead_run(write):
    (run,) = read_logs(write("trainer_state.json", trainer_state(500, dead_from=300)))
    assert find_divergence(run).step == 300


def test_the_checkpoints_of_one_run_are_one_run(write, tmp_path):
    for steps in (100, 200, 400):
        write(f"checkpoint-{steps}/trainer_state.json", trainer_state(steps))
    (run,) = read_logs(tmp_path)
    assert (len(run.curve), run.restarts, run.finished) == (40, (), False)


def test_a_charts_extremes_are_dropped_and_its_blanks_are_not_zero(write, cli):
    path = write("chart.csv", chart({"a - b": (range(1000), 0), "c": (range(0, 400, 20), 0.1)}))
    whole, short = read_logs(path)
    assert (whole.name, len(whole.curve), short.name, len(short.curve)) == ("a - b", 100, "c", 20)
    assert short.curve.value == pytest.approx([loss_at(s) + 0.1 for s in range(0, 400, 20)])
    statuses = [run["status"] for run in cli("doctor", path, "--json").json["runs"]]
    assert statuses == ["healthy", "cut_short"]


def test_each_run_of_a_chart_gets_its_own_restarts(write):
    parts = {"2": range(400, 1000), "1": range(450)}
    runs = {
        f"{name}-{n}": (parts[n], up) for name, up in (("big", 0), ("small", 0.02)) for n in parts
    }
    big, small = read_logs(write("chart.csv", chart(runs)))
    assert (big.name, small.name, big.restarts) == ("big", "small", (400,))
    assert small.curve.value - big.curve.value == pytest.approx([0.02] * 100)


@pytest.mark.parametrize(
    ("first", "second", "offset", "joined"),
    [
        (("slurm-812", range(600)), ("slurm-907", range(500, 1000)), 0, True),
        (("misty-sun-4", range(600)), ("red-fog-9", range(600, 1000)), 0, True),
        (("run-1", range(600)), ("run-2", range(1000)), 0.001, False),
        (("run-1", range(600)), ("run-2", range(5, 1000)), 0.001, False),
        (("run-1", range(600)), ("run-2", range(600, 1000)), 0.5, False),
        (("run-1", range(1000)), ("run-2", range(500, 700)), 0, False),
        (("run-1", range(300)), ("run-2", range(800, 1000)), 0, False),
        (("lr1e-3", range(600)), ("lr3e-3", range(600, 1000)), 0, False),
    ],
)
def test_only_a_restart_joins_two_files(write, first, second, offset, joined):
    paths = (
        write(f"{second[0]}.csv", table(second[1], offset)),
        write(f"{first[0]}.csv", table(first[1])),
    )
    assert [len(run.sources) for run in read_logs(*paths)] == ([2] if joined else [1, 1])
    assert len(read_logs(*paths, separate=True)) == 2


def test_a_file_that_starts_again_from_scratch_holds_two_runs(write):
    runs = read_logs(write("a.csv", table(range(100)) + table(range(80), 0.1)[1:]))
    assert [(run.name, len(run.curve)) for run in runs] == [("a #1", 100), ("a #2", 80)]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(20, 60)), min_size=1, max_size=6))
def test_whatever_the_restarts_the_last_attempt_at_each_step_is_kept(tmp_path_factory, attempts):
    lines, expected, start = ["step,loss"], {}, 1
    for number, (lost, length) in enumerate(attempts):
        start -= lost * bool(number)
        expected |= dict.fromkeys(range(start, start + length), number + 1)
        lines += [f"{step},{number + 1}" for step in range(start, start + length)]
        start += length
    path = tmp_path_factory.mktemp("logs") / "run.csv"
    path.write_text("\n".join(lines))
    (run,) = read_logs(path)
    assert dict(zip(run.curve.step, run.curve.value, strict=True)) == expected


def test_event_files_of_the_real_writer_are_read_in_both_forms_and_joined():
    (run,) = read_logs(EVENTS)
    steps = np.arange(0, 300, 10)
    assert run.curve.step.tolist() == steps.tolist()
    assert run.curve.value.tolist() == (8 - steps / 64 - (steps >= 150) / 8).tolist()
    assert run.series["lr"].value == pytest.approx((steps + 1) * 1e-6)
    assert run.series["val_loss"].step.tolist() == [0, 100, 200]
    assert run.restarts == (150,)


def test_a_cut_off_event_file_keeps_its_whole_records(tmp_path):
    whole = (EVENTS / "events.out.tfevents.1").read_bytes()
    (tmp_path / "events.out.tfevents.1").write_bytes(whole[:-7])
    (tmp_path / "events.out.tfevents.2").touch()
    (run,) = read_logs(tmp_path)
    assert (len(run.curve), len(run.series["lr"])) == (20, 19)
    assert "no whole record" in run.caveats[0]


@pytest.mark.parametrize(
    "lines",
    [
        ["Wall time,Step,Value", "1.5,10,3.5", "2.5,2000,3.25"],
        ["My run", "", "Step;Train Loss", "10;3,5", ";", "2.000;3,25"],
        ["_step,train/global_step,train/loss,eval/loss", "0,10,3.5,", "1,10,,4", "2,2000,3.25,"],
        ['{"step": 10, "loss": 3.5}', '{"step": 2000, "loss": 3.25}'],
        ["step,loss", "2000,3.25", "10,3.5"],
    ],
)
def test_tables_of_step_and_loss(write, lines):
    (run,) = read_logs(write("run.txt", lines))
    assert (run.curve.step.tolist(), run.curve.value.tolist()) == ([10, 2000], [3.5, 3.25])


def test_a_long_table_names_its_runs(write):
    rows = [f"{run},{step},{loss}" for step in range(9) for run, loss in (("a", 3), ("b", 4))]
    runs = read_logs(write("all.csv", ["run,step,loss", *rows]))
    assert [(run.name, *set(run.curve.value)) for run in runs] == [("a", 3), ("b", 4)]


def test_the_built_in_trainers_result(tmp_path):
    curve = [(2048 * step, loss_at(step)) for step in range(5, 105, 5)]
    fields = {"steps": 100, "seconds": 1, "tokens_per_second": 1, "curve": curve}
    Outcome(status="finished", loss=4.5, **fields).save(tmp_path / "a" / "result.json")
    Outcome(status="diverged", loss=None, **fields).save(tmp_path / "b" / "result.json")
    good, bad = read_logs(tmp_path)
    assert (good.step_unit, good.batch_tokens, find_divergence(good)) == ("tokens", 2048, None)
    assert find_divergence(bad)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([""], "is empty"),
        (["step,loss"], "no row with a step"),
        (["hello world"], "no step column"),
        (["step,accuracy", "1,0.5"], "holds no loss"),
        (["step,loss", "1,3", "2,oops"], "row 3: loss is 'oops'"),
        (['{"log_history": [{"step": 1, "loss": "x"}]}'], "log_history must be"),
        (['{"log_history": [{"step": 1, '], "not valid JSON"),
    ],
)
def test_bad_logs_are_refused_with_the_cause(write, lines, message):
    with pytest.raises(InputError, match=message):
        read_logs(write("bad.log", lines))


def test_a_table_of_runs_is_completed_from_their_logs(write):
    def log(name, steps, dead_from=101):
        lines = [megatron(s, loss_at(s) if s < dead_from else None) for s in range(1, steps + 1)]
        write(name, ["  seq_length ...... 2048", *lines, megatron_validation(steps, 3.25)])

    log("good.log", 100)
    log("dead.log", 60, dead_from=50)
    log("short.log", 60)
    rows = ["10M,good.log,,", "20M,dead.log,,", "30M,short.log,,", "40M,gone.log,3.5,1B"]
    reading = read_runs(write("runs.csv", ["params,log,loss,tokens", *rows]))
    runs = reading.table
    assert runs.params.tolist() == [1e7, 2e7, 4e7]
    assert runs.loss == pytest.approx([3.25, np.nan, 3.5], nan_ok=True)
    assert runs.tokens.tolist() == [100 * 512 * 2048] * 2 + [1e9]
    assert (runs.lr[0], runs.batch_tokens[0]) == (3e-4, 512 * 2048)
    assert [(rows.rows, rows.reason) for rows in reading.set_aside] == [
        ((4,), "the run did not finish (unfinished)")
    ]


def test_validation_and_training_losses_are_never_mixed(write):
    write("a.log", [*(f"s:{s} trl:3.5" for s in range(200)), "s:200 tel:3.75"])
    write("b.log", [f"s:{s} trl:{3 + 5 * (s == 999)}" for s in range(1000)])
    write("c.log", [f"s:{s} trl:3.25" for s in range(500)])
    rows = ["10M,1B,200,a.log", "20M,1B,1000,b.log", "30M,1B,1000,c.log"]
    reading = read_runs(write("runs.csv", ["params,tokens,steps,log", *rows]))
    assert reading.table.loss.tolist() == [3.5, 3]
    assert "training loss" in reading.caveats[0]


def test_a_run_that_died_in_its_warm_up_gives_no_peak_rate(write):
    write("a.log", [megatron(step, 9 if step < 4 else None) for step in range(1, 8)])
    runs = read_runs(write("runs.csv", ["params,tokens,log", "10M,1B,a.log"])).table
    assert np.isnan([runs.lr, runs.loss]).all() and len(runs) == 1


@pytest.mark.parametrize("spelling", ["nan", "-nan", "NaN", "inf", "+inf", "Infinity", "0.0000"])
def test_every_spelling_of_a_dead_loss(write, spelling):
    (run,) = read_logs(write("a.log", [f"s:{s} trl:{3 if s < 9 else spelling}" for s in range(12)]))
    assert find_divergence(run).step == 9


def test_a_missing_log_names_its_row(write):
    with pytest.raises(InputError, match=r"runs\.csv, row 2: Cannot read .*gone\.log"):
        read_runs(write("runs.csv", ["params,tokens,log", "10M,1B,gone.log"]))
