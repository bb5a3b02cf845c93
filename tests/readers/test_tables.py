import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError
from rungwise.readers.numbers import parse_number
from rungwise.readers.reading import TABLE_COLUMNS
from rungwise.readers.tables import groups, read_runs, read_targets

CLEAN = """params,tokens,lr,batch_tokens,loss,dataset
12500000,250000000,0.003,2048,3.912,c4
50000000,1000000000,0.0005,65536,3.401,pile
"""


@pytest.fixture
def save(tmp_path):
    def write(text, name="runs.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return tmp_path / name

    return write


def assert_clean(table):
    assert table.params.tolist() == [12.5e6, 50e6]
    assert table.tokens.tolist() == [250e6, 1e9]
    assert table.lr.tolist() == [0.003, 0.0005]
    assert table.batch_tokens.tolist() == [2048, 65536]
    assert table.loss.tolist() == [3.912, 3.401]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "Runs of March, with loss\n\n" + CLEAN + ",,,,,\nTotal,,,,7.3,\nchecked twice\n",
        "Params;Tokens;LR;Batch tokens;Loss, final;Val loss\n"
        "12.500.000;2,5E+08;0,003;2.048;x;3,912\n50.000.000;1B;5e-4;65.536;x;3,401\n",
        'N,D,Learning Rate,tokens_per_step,eval/loss\n12.5M,"250,000,000",3e-3,"2,048",3.912\n'
        "50_000_000,1 000 000 000,.0005,65536.0,3.401\n",
        "Params (M),Tokens (B),lr,batch_sequences,seq_len,loss\n"
        "12.5,0.25,0.003,2,1024,3.912\n50,1,0.0005,64,1024,3.401\n",
        "params,flops,lr,batch_tokens,loss\n"
        "12.5M,1.875e16,0.003,2048,3.912\n50M,3e17,0.0005,65536,3.401\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_people_save_it_reads_like_the_clean_one(save, text, encoding):
    assert_clean(read_runs(save(text, encoding=encoding)).table)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.xlsx", lambda frame, path: frame.to_excel(path, startrow=2, startcol=1)),
        ("a.parquet", lambda frame, path: frame.to_parquet(path)),
        ("a.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        *[
            ("a.json", lambda frame, path, layout=layout: frame.to_json(path, orient=layout))
            for layout in ("records", "columns", "index", "split", "table")
        ],
    ],
)
def test_every_format_gives_the_same_table(save, tmp_path, name, write):
    frame = pd.read_csv(save(CLEAN))
    write(frame, tmp_path / name)
    assert_clean(read_runs(tmp_path / name).table)


def test_a_dataframe_may_hold_a_column_in_its_index(save):
    assert_clean(read_runs(pd.read_csv(save(CLEAN)).set_index("params")).table)


@given(st.integers(1000, 10**15))
def test_counts_survive_every_grouping(count):
    for mark in (",", " ", "_", "'", "\u00a0"):
        assert parse_number(f"{count:,}".replace(",", mark)) == count
    assert parse_number(f"{count:,}".replace(",", "."), decimal_comma=True) == count


def test_wandb_runs_that_crashed_are_set_aside_and_nan_runs_stay(save):
    reading = read_runs(
        save(
            '"Name","State","model.n_params","tokens","optim.lr","train/lr","train/loss","val/loss"\n'
            '"a","finished","1e8","2e9","0.003","1e-5","3.1","3.2"\n'
            '"b","crashed","1e8","2e9","0.001","1e-3","4.0","4.1"\n'
            '"c","finished","1e8","2e9","0.03","1e-5","NaN","NaN"\n'
            '"d","finished","1e8","2e9","0.01","1e-5","3.0","-"\n'
        )
    )
    assert reading.table.lr.tolist() == [0.003, 0.03]
    np.testing.assert_equal(reading.table.loss, [3.2, np.nan])
    assert [(rows.rows, "crashed" in rows.reason) for rows in reading.set_aside] == [
        ((3,), True),
        ((5,), False),
    ]
    json.dumps(reading.summary(), allow_nan=False)


def test_a_study_folder_keeps_diverged_runs_and_trunks(save, tmp_path):
    save(
        "params_non_embedding,params,tokens,loss,status,trunk\n"
        "800,2000,4096,5.1,finished,ab\n800,2000,8192,4.9,finished,ab\n800,2000,4096,,diverged,cd\n"
    )
    table = read_runs(tmp_path).table
    assert (table.params[0], table.params_convention) == (2000, "params")
    assert table.trunk.tolist() == [0, 0, 1]
    assert np.isnan(table.loss[2])
    other = read_runs(tmp_path, columns={"params": "params_non_embedding"}).table
    assert (other.params[0], other.params_convention) == (800, "params_non_embedding")


@pytest.mark.parametrize(
    ("columns", "cells", "options", "tokens"),
    [
        ("bs,ti", "256,1907", {}, 256 * 2048),
        ("bs,ti", "256,1907", {"columns": {"batch_sequences": "bs"}}, 256 * 2048),
        ("batch_size,steps", "524288,1907", {}, 524288),
        ("batch_size,seq_len", "256,2048", {}, 256 * 2048),
        ("batch_size", "256", {"constants": {"seq_len": "1024"}}, 256 * 1024),
        ("batch_size", "256", {"columns": {"batch_tokens": "batch_size*4096"}}, 256 * 4096),
    ],
)
def test_the_unit_of_a_batch_is_settled_by_evidence(save, columns, cells, options, tokens):
    path = save(f"params,tokens,loss,{columns}\n1e8,1e9,3,{cells}\n")
    assert read_runs(path, **options).table.batch_tokens.tolist() == [tokens]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("params,tokens,loss,batch_size\n1e8,1e9,3,256", "sequences or tokens"),
        ("params,tokens,loss,batch_size,seq_len\n1e8,1e9,3,4096,2048", "sequences or tokens"),
        ("params,tokens,loss,batch_sequences\n1e8,1e9,3,256", "seq_len"),
        ("N,D,loss,batch_size,block_size,grad_accum\n1e8,1e9,3,12,1024,40", "micro-step"),
        ("N,D,loss,batch_tokens,steps\n1e8,1e9,3,256,1907", r"batch_tokens\*2048"),
        ("params,tokens,loss\n125,2.5e9,3", r"params=params\*1e6"),
        ("params,tokens,loss\n1300,26e9,3", r"params=params\*1e6"),
        ("params,tokens,loss\n1300,26000,3", "plain count"),
        ("params,tokens,loss\n1.3e9,26000,3", r"tokens=tokens\*1e6"),
        ("params,tokens,loss,batch_tokens\n1e8,1e9,3,1.024", "row 2.*no whole count"),
        ("params,tokens,loss\n1e8,1e9,3\n1e8,2e9,about 3", "row 3: loss is 'about 3'"),
        ("params,tokens,lr,learning_rate,loss\n1e8,1e9,1e-5,1e-3,3", "could be lr"),
        ("params,tokens,loss,loss\n1e8,1e9,3,4", "two different columns"),
        ("params,tokens,score\n1e8,1e9,3", "--column loss=NAME"),
        ('params,tokens,loss\n1e8,"1e9,3\n1e8,2e9,3\n', "quote"),
        ("params,tokens,lr,loss\n1e8,1e9,0,003,3,5\n1e8,2e9,0,003,3,4\n", "row 2"),
        ('{"params": 1e8}\n{"params": \n', "line 2"),
        ("", "empty"),
    ],
)
def test_doubt_is_refused_with_its_cause(save, text, words):
    with pytest.raises(InputError, match=words):
        read_runs(save(text))


def test_a_torn_row_is_not_a_diverged_run(save):
    reading = read_runs(save(CLEAN + "90000000,20000"))
    assert_clean(reading.table)
    assert reading.set_aside[0].rows == (4,)


def test_flops_beyond_int64_are_exact_enough():
    frame = pd.DataFrame({"params": [70 * 10**9], "tokens": [15 * 10**12], "loss": [1.9]})
    assert read_runs(frame).table.flops[0] == pytest.approx(6.3e24)


@pytest.mark.parametrize(
    "test", ["dataset=C4", "dataset != pile", "params<20M", "flops<=1e17", "lr=3e-3|1e-2"]
)
def test_filters_keep_the_rows_that_pass(save, test):
    reading = read_runs(save(CLEAN), where=[test])
    assert reading.table.loss.tolist() == [3.912]
    assert reading.set_aside[0].rows == (3,)
    assert not reading.caveats


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"where": ["dataset=web"]}, "c4, pile"),
        ({"where": ["corpus=c4"]}, "no column for the filter"),
        ({"where": ["dataset<3"]}, "column of numbers"),
        ({"columns": {"loss": "smooth"}}, "no column 'smooth'"),
        ({"columns": {"los": "loss"}}, "none of"),
    ],
)
def test_a_mistyped_option_is_refused(save, options, words):
    with pytest.raises(InputError, match=words):
        read_runs(save(CLEAN), **options)


def test_mixed_experiments_are_flagged_and_can_be_grouped(save):
    reading = read_runs(save(CLEAN))
    assert "dataset=c4" in reading.caveats[0]
    parts = groups(reading.table, "dataset")
    assert {name: part.loss[0] for name, part in parts.items()} == {"c4": 3.912, "pile": 3.401}


def test_sources_join_only_when_they_count_alike(save):
    first = save(CLEAN)
    table = read_runs(first, save("N,D,loss\n1e8,2e9,3.1\n", "b.csv")).table
    assert table.trunk.tolist() == [0, 1, 2]
    assert table.extra["dataset"].tolist() == ["c4", "pile", ""]
    with pytest.raises(InputError, match="count parameters differently"):
        read_runs(first, save("params_non_embedding,tokens,loss\n1e8,2e9,3.1\n", "c.csv"))


def test_a_header_alone_and_candidates_without_losses_are_tables(save):
    empty = read_runs(save(CLEAN.splitlines()[0]), where=["dataset=c4"]).table
    assert all(getattr(empty, name).shape == (0,) for name in TABLE_COLUMNS)
    candidates = save("params,tokens,lr\n1e8,2e9,0.003\n")
    assert len(read_runs(candidates, columns={"loss": "smooth"}, require_loss=False).table) == 1


def test_targets_keep_their_order_and_the_table_s_count(save):
    path = save("params,params_non_embedding,tokens\n7B,6.5B,1.4T\n1B,0.8B,20B\n")
    assert read_targets(path, "params").params.tolist() == [7e9, 1e9]
    assert read_targets(path, "params_non_embedding").params.tolist() == [6.5e9, 0.8e9]
    with pytest.raises(InputError, match="row 3"):
        read_targets(save("params,tokens\n7B,1T\n8B,\n"))
