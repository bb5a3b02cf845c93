import gzip
import json
import random
import subprocess
import sys

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

from rungwise.core.errors import InputError
from rungwise.corpus import encoding, sources, split, text
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec

WORDS = [
    "the",
    "loss",
    "of",
    "a",
    "run",
    "isn't",
    "café",
    "3e-4",
    "(rate)",
    "batch,",
    "→",
    "x\n\ny",
]


def documents(count=200, words=60, seed=0):
    rng = random.Random(seed)
    return [f"doc {seed}-{i} " + " ".join(rng.choices(WORDS, k=words)) for i in range(count)]


def json_lines(texts, field="text"):
    return "".join(json.dumps({field: document}) + "\n" for document in texts).encode()


@pytest.fixture
def prepare(tmp_path):
    def run(content, name="data.jsonl", **settings):
        (tmp_path / name).write_bytes(content)
        spec = DataSpec(paths=(str(tmp_path / name),), **{"vocab": 300, **settings})
        return prepare_corpus(spec, tmp_path / "cache")

    return run


def decoded(corpus, side):
    store = corpus.directory.parent
    tokenizer = Tokenizer.from_file(str(store / "tokenizer.json"))
    ids = np.fromfile(store / f"{side}.ids", "<u2").tolist()
    return tokenizer.decode(ids, skip_special_tokens=False).split(encoding.END_OF_TEXT)


def test_every_document_lands_whole_on_one_side(prepare):
    corpus = prepare(json_lines(documents()))
    train, validation = decoded(corpus, "train")[:-1], decoded(corpus, "validation")[:-1]
    assert sorted(train + validation) == sorted(documents())
    assert 0.08 < len(validation) / 200 < 0.12
    assert corpus.bytes_per_token == len("".join(validation).encode()) / corpus.validation_tokens


def test_copies_stay_on_one_side(prepare):
    corpus = prepare(json_lines(documents() * 3))
    train, validation = decoded(corpus, "train")[:-1], decoded(corpus, "validation")[:-1]
    assert validation
    assert not set(train) & set(validation)


def test_given_validation_text_is_kept_out_of_training(prepare, tmp_path):
    held_out = documents()[:5] + documents(5, seed=1)
    (tmp_path / "held.jsonl").write_bytes(json_lines(held_out))
    corpus = prepare(json_lines(documents()), validation_paths=(str(tmp_path / "held.jsonl"),))
    assert decoded(corpus, "validation")[:-1] == held_out
    assert decoded(corpus, "train")[:-1] == documents()[5:]


def test_one_text_file_is_split_by_passages(prepare, monkeypatch):
    monkeypatch.setattr(sources, "READ_CHARS", 10_000)
    book = "\n\n".join(documents(1000))
    corpus = prepare(book.encode(), "book.txt")
    train, validation = "".join(decoded(corpus, "train")), "".join(decoded(corpus, "validation"))
    assert sorted(train + validation) == sorted(book)
    assert 0.08 < len(validation) / len(book) < 0.14


def test_a_large_corpus_gives_two_percent_from_a_bounded_survey(monkeypatch):
    monkeypatch.setattr(split, "MOST_CANDIDATES", 1000)
    texts = [b"%06d" % number * 200 for number in range(20_000)]
    found = split.survey(texts, sample_bytes=12_000)
    assert (len(found.sizes), len(found.sample)) == (1000, 10)
    assert len(split.choose_validation(found)) == 400
    assert split.survey(reversed(texts), sample_bytes=12_000) == found


def test_the_digest_follows_content_and_not_the_container(prepare, tmp_path, monkeypatch):
    plain = json_lines(documents())
    digest = prepare(plain).digest
    parquet.write_table(pyarrow.table({"body": [None, *documents()]}), tmp_path / "t")
    windows = b"\xef\xbb\xbf" + plain.replace(b"\n", b"\r\n\r\n")
    monkeypatch.setattr(text, "BATCH_BYTES", 9000)
    assert prepare(gzip.compress(plain), "C4.JSON.GZ").digest == digest
    assert prepare(pyarrow.compress(plain, "zstd", asbytes=True), "a.jsonl.zst").digest == digest
    assert prepare(windows, "windows.jsonl").digest == digest
    assert prepare((tmp_path / "t").read_bytes(), "a.parquet", text_field="body").digest == digest
    assert prepare(plain, vocab=280).digest != digest
    assert prepare(json_lines(documents(seed=1))).digest != digest


def test_work_is_done_once_until_a_source_changes(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_bytes(json_lines(documents()))
    spec = DataSpec(paths=(str(tmp_path / "data"),), vocab=300)
    first = prepare_corpus(spec, tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(text, "tokenize_text", pytest.fail)
        assert prepare_corpus(spec, tmp_path / "cache").directory == first.directory
        repeating = prepare_corpus(spec.replace(max_epochs=3), tmp_path / "cache")
    assert (repeating.digest, repeating.max_epochs) == (first.digest, 3)
    (tmp_path / "data/b.jsonl").write_bytes(json_lines(documents(seed=1)))
    assert prepare_corpus(spec, tmp_path / "cache").train_tokens > 1.8 * first.train_tokens


def test_a_killed_preparation_leaves_nothing_that_is_trusted(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines(documents()))
    spec = DataSpec(paths=(str(tmp_path / "a.jsonl"),), vocab=300)
    script = (
        "import os, sys, pathlib; from rungwise.corpus import prepare, spec;"
        "os.fsync = lambda _: os._exit(9);"
        "prepare.prepare_corpus(spec.DataSpec.model_validate_json(sys.argv[1]),"
        " pathlib.Path(sys.argv[2]))"
    )
    command = [sys.executable, "-c", script, spec.model_dump_json(), tmp_path / "killed"]
    assert subprocess.run(command, check=False).returncode == 9
    assert next(tmp_path.glob("killed/*/validation.ids")).stat().st_size
    resumed, clean = (prepare_corpus(spec, tmp_path / name) for name in ("killed", "clean"))
    assert (resumed.digest, resumed.train_tokens) == (clean.digest, clean.train_tokens)


def test_a_users_tokenizer_keeps_large_ids_and_whole_documents(prepare, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "END": 1, "loss": 70_000, "run": 5}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "END"}}')
    corpus = prepare(json_lines(documents()), tokenizer=str(tmp_path), vocab=None)
    assert corpus.vocab == 70_001
    assert set(corpus.train_sequences(0, 20, seq_len=64, seed=0).flat) == {0, 1, 5, 70_000}
    words = sum(len(document.split()) + 1 for document in documents())
    assert corpus.train_tokens + corpus.validation_tokens == words
    with pytest.raises(InputError, match="needs 70,001"):
        prepare(json_lines(documents()), tokenizer=str(tmp_path), vocab=65_536)
    with pytest.raises(InputError, match="only padding"):
        prepare(b"unknown words\n" * 999, "a.txt", tokenizer=str(tmp_path), vocab=None, pad_id=0)


PIECES = [*"as tdm'lre 19.(_\n\t\r\x1f\xa0é²→", "'s", "'ll", "  ", encoding.END_OF_TEXT]


@pytest.fixture(scope="module")
def encoder():
    rng = random.Random(0)
    return encoding.train_bpe(["".join(rng.choices(PIECES, k=40_000)).encode()], 3000)


@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=80), min_size=1))
def test_encoding_each_word_once_gives_the_tokenizers_own_ids(encoder, pieces):
    texts = ["".join(row) for row in pieces]
    expected = [[*encoder.tokenizer.encode(row).ids, encoder.end_id] for row in texts]
    ids = encoder.encode([row.encode() for row in texts], [True] * len(texts))
    assert encoder.by_words
    assert ids.tolist() == [token for row in expected for token in row]
    assert (ids == encoder.end_id).sum() == len(texts)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "there is no text"),
        ("a.txt", b" \n" * 5000, "there is no text"),
        ("a.jsonl", b'{"text": ""}\n{"text": null}\n', "there is no text"),
        ("a.jsonl", json_lines(["the same"] * 50), "kept apart"),
        ("a.jsonl", json_lines(["x"], "content"), "line 1.*'content'.*text_field"),
        ("a.jsonl", b'{"text": "x"}\n{"text": "to', "line 2"),
        ("a.json", b'[{"text": "x"}]', "not one whole JSON object"),
        ("a.txt", "café".encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(json_lines(documents()), mtime=0)[:500], "Cannot read"),
        ("a.parquet", b"not parquet", "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_its_cause(prepare, name, content, message):
    with pytest.raises(InputError, match=message):
        prepare(content, name)


@pytest.mark.parametrize(
    ("names", "data"),
    [
        ("input.txt meta.pkl train.bin val.bin", "train.bin val.bin"),
        ("README.md info.json a.parquet b.json.gz", "a.parquet b.json.gz"),
        ("README.md a.json", "a.json"),
        ("a.md b.txt c.png .hidden.txt", "a.md b.txt"),
    ],
)
def test_a_folder_stands_for_its_data_files(tmp_path, names, data):
    for name in names.split():
        (tmp_path / name).touch()
    assert [file.name for file in sources.find_files([str(tmp_path)])] == data.split()


def test_the_standard_library_comes_without_installed_packages():
    files = sources.find_files(["stdlib"])
    assert "argparse.py" in {file.name for file in files}
    assert not any("site-packages" in file.parts for file in files)
