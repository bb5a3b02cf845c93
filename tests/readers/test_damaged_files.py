"""Whatever a file holds, its reader gives a result or an InputError, and never a wrong number."""

import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rungwise
from rungwise import InputError
from rungwise.core.counts import format_count, parse_count
from rungwise.corpus.sources import read_documents
from rungwise.readers import sheets

RUNS = (
    "name,params,tokens,lr,batch_size,seq_len,status,loss\n"
    "a,50M,1B,0.003,128,2048,finished,3.412\nb,50M,1B,0.006,128,2048,finished,3.398\n"
    "c,125M,2.5B,3e-3,256,2048,finished,3.125\nd,125M,2.5B,6e-3,256,2048,finished,3.161\n"
)
POINTS = [{"step": 10 * n, "lr": 1e-3 / n, "loss": 2.0001 + 3 / n} for n in range(1, 13)]
CURVE = pd.DataFrame(POINTS).to_csv(index=False)
CONFIG = {"model_type": "mixtral", "vocab_size": 1000, "hidden_size": 256, "rope_theta": 1e4}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 512}
PROXY = (
    "width = 256\ndepth = 4\nhead_size = 64\nkv_heads = 4\nmlp_width = 768\nvocab = 1000\n"
    'tokens = "1B"\nseq_len = 2048\nbatch_tokens = 131072\nlr = 0.004\nbeta2 = 0.95\n'
    "weight_decay = 0.1\nwarmup_steps = 100\n"
)
PLAN = rungwise.make_plan(params="1B", tokens="20B").replace(details=None, caveats=(), sources={})
MEGATRON = "".join(
    f" iteration {p['step']}/ 120 | global batch size: 8 | lm loss: {p['loss']:.4E} |\n"
    for p in POINTS
)


def doctor(path):
    json.dumps([run.summary() for run in rungwise.diagnose_logs(path)], allow_nan=False)


def export(path):
    plan = rungwise.Plan.load(path)
    return str(plan), rungwise.export_plan(plan, "hf", with_code=True)


READERS = {
    "runs.csv": (RUNS, rungwise.read_runs),
    "runs.json": (json.dumps([{"params": 1e8, "tokens": 2e9, "loss": 3}] * 2), rungwise.read_runs),
    "columns.json": (
        '{"columns": ["N", "D", "loss"], "data": [[1e8, 2e9, 3]]}',
        rungwise.read_runs,
    ),
    "targets.csv": ("params,tokens\n7B,140B\n1.3B,26B\n", rungwise.read_targets),
    "curve.csv": (CURVE, lambda path: rungwise.read_curve(path, 10)),
    "log.csv": (CURVE, doctor),
    "log.jsonl": ("\n".join(map(json.dumps, POINTS)), doctor),
    "megatron.out": (MEGATRON, doctor),
    "trainer_state.json": (json.dumps({"max_steps": 120, "log_history": POINTS}), doctor),
    "events.out.tfevents.1": (
        Path(__file__).with_name("tensorboard") / "events.out.tfevents.1",
        doctor,
    ),
    "config.json": (json.dumps(CONFIG), lambda path: rungwise.make_plan(model=path, tokens="1B")),
    "plan.json": (PLAN.model_dump_json(), export),
    "proxy.toml": (PROXY, lambda path: str(rungwise.transfer(path, path, tokens="10B"))),
    "text.jsonl": (
        '{"text": "One."}\n{"text": "Two, 2."}\n',
        lambda path: [*read_documents([path], "text", longest=50, passage=20)],
    ),
}
ODD_VALUES = ["0", "-1", "1", "0.5", "1e-300", "1e300", "1e999", "9" * 30, "9" * 400, "NaN", "null"]
ODD_VALUES += ["true", "[]", "{}", "[[1]]", '""', '"7B"', '"', "", "\n", ",", "\0", "\ufeff", "="]
WORDS = re.compile(rb"([\w.+-]+)")
EDITS = st.lists(
    st.tuples(
        st.integers(0, 9999),
        st.sampled_from([value.encode() for value in ODD_VALUES]) | st.binary(max_size=3),
    ),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize("name", READERS)
@given(edits=EDITS, kept=st.none() | st.floats(0, 1))
def test_damage_gives_a_result_or_an_input_error(tmp_path_factory, name, edits, kept):
    sample, read = READERS[name]
    words = WORDS.split(sample.read_bytes() if isinstance(sample, Path) else sample.encode())
    for place, word in edits:
        words[1 + 2 * (place % (len(words) // 2))] = word
    data, path = b"".join(words), tmp_path_factory.getbasetemp() / name
    path.write_bytes(data if kept is None else data[: round(kept * len(data))])
    with suppress(InputError):
        read(path)


@pytest.mark.parametrize("name", READERS)
def test_the_undamaged_samples_are_read(tmp_path, name):
    sample, read = READERS[name]
    (tmp_path / name).write_bytes(
        sample.read_bytes() if isinstance(sample, Path) else sample.encode()
    )
    read(tmp_path / name)


@given(st.text("0123456789.,_eE+-kMBT ", max_size=8) | st.sampled_from(ODD_VALUES))
def test_a_count_that_parses_can_be_shown(text):
    with suppress(InputError):
        assert format_count(parse_count(text))


@given(st.text("losrtau<>=!|.1e-* ", max_size=12))
def test_any_filter_gives_rows_or_an_input_error(text):
    frame = pd.DataFrame({"params": 1e8, "tokens": 2e9, "lr": [1e-3, 2e-3], "loss": 3, "a": "u"})
    with suppress(InputError):
        assert len(rungwise.read_runs(frame, where=[text]).table) in (1, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["runs.csv", "curve.csv", "megatron.out", "config.json"])
def test_windows_encodings_and_line_ends_change_nothing(tmp_path, name, encoding):
    numbers = {
        "runs.csv": lambda path: rungwise.read_runs(path).table.loss.tolist(),
        "curve.csv": lambda path: rungwise.read_curve(path, 10).loss.tolist(),
        "megatron.out": lambda path: rungwise.read_logs(path)[0].curve.value.tolist(),
        "config.json": READERS["config.json"][1],
    }[name]
    (path := tmp_path / name).write_text(READERS[name][0])
    clean = numbers(path)
    path.write_text(READERS[name][0], encoding, newline="\r\n")
    assert numbers(path) == clean


@pytest.mark.parametrize("lost", [3, 4, 5, 12])
def test_a_torn_last_run_is_set_aside(tmp_path, lost):
    (path := tmp_path / "runs.csv").write_text(RUNS[:-lost])
    reading = rungwise.read_runs(path)
    assert reading.table.loss.tolist() == [3.412, 3.398, 3.125]
    assert "row 5: it is cut short" in str(reading)


def test_a_last_run_needs_no_line_end(tmp_path):
    (path := tmp_path / "runs.csv").write_text(RUNS.rstrip())
    assert rungwise.read_runs(path).table.loss[-1] == 3.161


@pytest.mark.parametrize(
    ("name", "end"), [("log.csv", "130,1e-5,0"), ("log.jsonl", '\n{"step": 1')]
)
def test_a_log_that_is_being_written_is_read_up_to_its_last_whole_line(tmp_path, name, end):
    (tmp_path / name).write_text(READERS[name][0] + end)
    (run,) = rungwise.diagnose_logs(tmp_path / name)
    assert (run.log.last_step, run.status) == (120, "healthy")
    assert "cut short" in run.caveats[0]


def test_no_break_spaces_lose_no_line_of_a_log(tmp_path):
    (tmp_path / "a.out").write_text(MEGATRON.replace(" ", "\xa0", 20))
    assert len(rungwise.read_logs(tmp_path / "a.out")[0].curve) == len(POINTS)


def test_letter_case_makes_no_second_group():
    frame = pd.DataFrame({"params": 1e8, "tokens": 2e9, "loss": 3, "data": ["C4", "c4", "Pile"]})
    split = rungwise.groups(rungwise.read_runs(frame).table, "data")
    assert {name: len(runs) for name, runs in split.items()} == {"C4": 2, "Pile": 1}


@pytest.mark.parametrize("name", ["runs.csv", "log.csv", "config.json", "plan.json", "proxy.toml"])
def test_a_huge_file_is_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(4_100_000_000)  # sparse, so it takes no room
    with pytest.raises(InputError, match="4,100 MB, and the limit is"):
        READERS[name][1](tmp_path / name)


def test_a_small_file_cannot_stand_for_a_huge_table(tmp_path, monkeypatch):
    (tmp_path / "r.json").write_text(json.dumps([{f"key{n}": 1} for n in range(8000)]))
    with pytest.raises(InputError, match="8,000 rows of 8,000 columns"):
        rungwise.read_runs(tmp_path / "r.json")
    monkeypatch.setattr(sheets, "MAX_FILE_BYTES", 1_000_000)
    with zipfile.ZipFile(tmp_path / "r.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("sheet.xml", bytes(2_000_000))
    with pytest.raises(InputError, match="unpacks to over 1 MB"):
        rungwise.read_runs(tmp_path / "r.xlsx")
