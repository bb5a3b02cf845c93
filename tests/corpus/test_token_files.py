import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError
from rungwise.corpus import token_files
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.shuffle import shuffled
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.tokens import Corpus, Manifest, Span


def prepared(path, **settings):
    return prepare_corpus(DataSpec(paths=(str(path),), **settings), path.parent / ".cache")


def raw(path, ids, dtype="<u2"):
    np.asarray(ids, dtype).tofile(path)
    return path


def llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.array([magic, version, len(ids), *[0] * 253], "<i4")
    path.write_bytes(header.tobytes() + np.asarray(ids, dtype).tobytes())
    return path


def megatron(prefix, documents):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = 4 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(lengths) + 1)
    marks = np.arange(len(lengths) + 1, dtype="<i8")
    index = header + lengths.tobytes() + offsets.tobytes() + marks.tobytes()
    prefix.with_suffix(".idx").write_bytes(index)
    raw(prefix.with_suffix(".bin"), np.concatenate(documents), "<i4")
    return prefix


def sides(corpus):
    """All the ids of training (shuffled) and of validation, each but the first."""
    train = corpus.train_sequences(0, corpus.train_tokens - 1, seq_len=1, seed=0)
    return train[:, 1], corpus.validation_sequences(10**9, seq_len=1)[:, 1]


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """A nanoGPT folder in which each id is its own position."""
    folder = tmp_path_factory.mktemp("nanogpt") / "data"
    folder.mkdir()
    raw(folder / "train.bin", range(40_001))
    raw(folder / "val.bin", range(50_000, 60_001))
    return prepared(folder, max_epochs=2)


def test_nanogpt_files_are_mapped_and_not_copied(counting):
    assert (counting.train_tokens, counting.validation_tokens) == (40_001, 10_001)
    assert (counting.vocab, counting.bytes_per_token) == (60_001, None)
    assert sum(file.stat().st_size for file in counting.directory.parent.rglob("*.*")) < 10_000


def test_an_epoch_has_every_sequence_once_and_the_next_a_new_order(counting):
    rows = counting.train_sequences(0, 10_000, seq_len=8, seed=1)
    first, second = rows[:5000, 0], rows[5000:, 0]
    assert rows.dtype == np.int64
    assert (rows == rows[:, :1] + np.arange(9)).all()
    assert sorted(first) == sorted(second) == list(range(0, 40_000, 8))
    other_seed = counting.train_sequences(0, 5000, seq_len=8, seed=2)[:, 0]
    correlations = np.corrcoef([np.arange(5000), first, second, other_seed, np.roll(first, 1)])
    assert np.abs(correlations - np.eye(5)).max() < 0.06


@given(st.integers(0, 9000), st.integers(0, 1000))
def test_the_order_does_not_depend_on_the_batch(counting, first, count):
    everything = counting.train_sequences(0, 10_000, seq_len=8, seed=3)
    batch = Corpus.open(counting.directory).train_sequences(first, count, seq_len=8, seed=3)
    assert np.array_equal(batch, everything[first : first + count])


def test_the_order_is_the_same_in_every_release():
    assert shuffled(np.arange(5), 1000, seed=0, epoch=0).tolist() == [78, 469, 91, 110, 454]


@given(st.integers(1, 3000), st.integers(-5, 2**70))
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, seed=seed, epoch=0)) == list(range(size))


def test_a_trillion_tokens_need_no_table(tmp_path):
    ids = raw(tmp_path / "a.bin", np.arange(10**7) % 1000)
    span = Span(path=str(ids), dtype="<u2", tokens=10**7)
    manifest = Manifest(
        digest="", vocab=1000, pad_id=None, bytes_per_token=None,
        train=(span,) * 100_000, validation=(span,),
    )  # fmt: skip
    corpus = Corpus(tmp_path, manifest)
    rows = corpus.train_sequences(5 * 10**9, 200, seq_len=127, seed=0)
    assert corpus.train_tokens == 10**12
    assert (np.diff(rows) % 1000 == 1).all()
    assert len(set(rows[:, 0])) > 150


def test_data_never_repeats_silently(counting):
    counting.require(80_000, 8)
    with pytest.raises(InputError, match=r"set max_epochs to 2\.1"):
        counting.require(80_001, 8)
    with pytest.raises(InputError, match="max_epochs is 2"):
        counting.train_sequences(9999, 2, seq_len=8, seed=0)
    with pytest.raises(InputError, match="too few for one sequence"):
        counting.validation_sequences(4, seq_len=20_000)


def test_validation_is_spread_evenly(counting):
    rows = counting.validation_sequences(4, seq_len=10)
    assert rows[:, 0].tolist() == [50_000, 52_500, 55_000, 57_500]
    assert counting.validation_sequences(5000, seq_len=10).shape == (1000, 11)


def test_llmc_shards_without_validation_are_split_and_keep_large_ids(tmp_path):
    for shard in range(3):
        ids = np.arange(shard * 100_000, (shard + 1) * 100_000)
        llmc(tmp_path / f"web_train_{shard}.bin", ids, 20240801, 7, "<u4")
    train, validation = sides(prepared(tmp_path))
    assert len(np.union1d(train, validation)) == 300_000 - 2
    assert len(validation) == 30_000 - 1
    assert set(validation // 100_000) == {0, 1, 2}


def test_megatron_holds_out_whole_documents_that_have_no_copy(tmp_path):
    numbers = [*range(1, 3000), *range(2, 3000, 2)]
    np.random.default_rng(0).shuffle(numbers)
    documents = [np.full(20 + number % 50, 70_000 + number) for number in numbers]
    corpus = prepared(megatron(tmp_path / "web_text_document", documents))
    train, validation = sides(corpus)
    assert corpus.vocab == 73_000
    assert len(validation) > 3000
    assert not set(train) & set(validation)
    assert corpus.train_tokens + corpus.validation_tokens == sum(map(len, documents))


def test_the_digest_ignores_the_container(tmp_path):
    digest = prepared(raw(tmp_path / "a.bin", range(5000))).digest
    assert prepared(llmc(tmp_path / "b.bin", range(5000))).digest == digest
    assert prepared(raw(tmp_path / "c.bin", range(4999, -1, -1))).digest != digest


@pytest.mark.parametrize(
    ("ids", "dtype", "settings", "message"),
    [
        ([], "<u2", {}, "holds no tokens"),
        ([7] * 999, "<u2", {"pad_id": 7}, "nothing but padding"),
        ([0] * 999, "<u2", {}, "all padding"),
        (range(999), "<u2", {"vocab": 998}, "id 998.*vocabulary is 998"),
        (range(999), "<u2", {"pad_id": 2000, "vocab": 1000}, "pad_id is 2,000"),
        (range(65), "<u4", {}, 'token_dtype to "uint32"'),
        (range(0, 128_000, 7), "<u4", {}, 'token_dtype to "uint32"'),
        (range(1000), "<u2", {"token_dtype": "uint32"}, "no vocabulary has"),
        (range(-100, 100), "<i4", {"token_dtype": "int32"}, "from -100"),
        (range(99), "u1", {}, "not a whole number"),
    ],
)
def test_bad_ids_are_refused_with_their_cause(tmp_path, ids, dtype, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(raw(tmp_path / "a.bin", ids, dtype), **settings)


def test_cut_files_are_refused(tmp_path):
    shard = llmc(tmp_path / "a.bin", range(999))
    index = megatron(tmp_path / "b", [range(99)] * 9).with_suffix(".idx")
    for path, message in ((shard, "999 tokens take"), (index, "not a complete Megatron index")):
        path.write_bytes(path.read_bytes()[:-10])
        with pytest.raises(InputError, match=message):
            prepared(path)


def test_validation_that_is_the_training_file_is_refused(tmp_path):
    copy = raw(tmp_path / "b.bin", range(999))
    with pytest.raises(InputError, match="copy of a training file"):
        prepared(raw(tmp_path / "a.bin", range(999)), validation_paths=(str(copy),))


def test_an_id_that_sampling_missed_is_refused_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "BLOCK_TOKENS", 100)
    monkeypatch.setattr(token_files, "MOST_BLOCKS", 2)
    ids = np.arange(10_000) % 50
    ids[3000] = 999
    corpus = prepared(raw(tmp_path / "a.bin", ids), vocab=50)
    with pytest.raises(InputError, match="ids from 0 to 999"):
        sides(corpus)
