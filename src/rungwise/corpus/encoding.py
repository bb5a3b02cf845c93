"""Tokenizers: the user's, or a byte-level BPE trained on the spot."""

import json
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rungwise.core.errors import InputError
from rungwise.core.files import read_json

END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
SMALLEST_VOCAB = 257  # every byte, and the end of a document
TEXT_BYTES_PER_CALL = 1 << 20  # the library holds about 100 bytes per token while it encodes

Ids = NDArray[np.uint32]


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    end_id: int | None  # follows each document
    by_words: bool  # whether a word's ids are the same wherever it stands

    @property
    def vocab(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def encode(self, texts: Sequence[bytes], ends: Sequence[bool]) -> Ids:
        """The ids of all the texts in a row, with the end mark after those that end a document."""
        ids, counts = (_encode_by_words if self.by_words else _encode)(self.tokenizer, texts)
        if self.end_id is None:
            return ids
        return np.insert(ids, np.cumsum(counts)[np.array(ends)], self.end_id)


def train_bpe(sample: Iterable[bytes], vocab: int) -> Encoder:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((text.decode(errors="ignore") for text in sample), trainer)
    return _encoder(tokenizer, [END_OF_TEXT])


def load_encoder(path: Path) -> Encoder:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{path} is not a tokenizer.json ({error}). "
            "A transformers tokenizer writes one with save_pretrained(folder)."
        ) from None
    config_path = path.with_name("tokenizer_config.json")
    config = read_json(config_path) if config_path.exists() else {}
    stated = config.get("eos_token") if isinstance(config, dict) else None
    stated = stated.get("content") if isinstance(stated, dict) else stated
    return _encoder(tokenizer, [stated, *USUAL_END_TOKENS] if stated else USUAL_END_TOKENS)


def _encoder(tokenizer: Tokenizer, end_tokens: Sequence[str]) -> Encoder:
    # Settings saved for inference would cut documents short or fill them with padding.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # a document that quotes the end mark does not end
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    end_ids = (tokenizer.token_to_id(str(token)) for token in end_tokens)
    end_id = next((found for found in end_ids if found is not None), None)
    return Encoder(tokenizer, end_id, _splits_like_gpt2(json.loads(tokenizer.to_str())))


def _splits_like_gpt2(settings: dict[str, Any]) -> bool:
    splitter = settings["pre_tokenizer"] or {}
    return (
        splitter.get("type") == "ByteLevel"
        and splitter["use_regex"]
        and not splitter["add_prefix_space"]
        and settings["normalizer"] is None
        and all(token["special"] for token in settings["added_tokens"])
    )


def _encode(tokenizer: Tokenizer, texts: Sequence[bytes]) -> tuple[Ids, NDArray[np.int64]]:
    """The ids in a row, and how many each text has. The library uses every core."""
    # Each text costs the library about as much again as 32 bytes do.
    calls = np.cumsum([len(text) + 32 for text in texts]) // TEXT_BYTES_PER_CALL
    stops = [*(np.flatnonzero(np.diff(calls)) + 1), len(texts)]
    parts = []
    counts: list[int] = []
    for start, stop in zip([0, *stops], stops, strict=False):
        batch = [text.decode() for text in texts[start:stop]]
        rows = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        parts.append(np.fromiter(chain.from_iterable(row.ids for row in rows), np.uint32))
        counts += map(len, rows)
    return np.concatenate(parts), np.array(counts)


def _encode_by_words(tokenizer: Tokenizer, texts: Sequence[bytes]) -> tuple[Ids, NDArray[np.int64]]:
    """The same as `_encode`, but each distinct word goes through the tokenizer only once."""
    joined = b"".join(texts)
    text_edges = np.cumsum([0, *map(len, texts)])
    kinds = np.frombuffer(joined.translate(_BYTE_KINDS), np.uint8)
    is_edge = np.ones(len(joined) + 1, bool)
    is_edge[1:-1] = np.frombuffer((kinds[:-1] * 8 + kinds[1:]).tobytes().translate(_SPLITS), bool)
    is_edge[text_edges] = True
    edges = np.flatnonzero(is_edge)
    buffers = [None, pyarrow.py_buffer(edges), pyarrow.py_buffer(joined)]
    words = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(edges) - 1, buffers)
    words = words.dictionary_encode()
    ids, counts = _encode(tokenizer, words.dictionary.to_pylist())
    by_word = pyarrow.LargeListArray.from_arrays(np.append(0, np.cumsum(counts)), ids)
    in_order = by_word.take(words.indices)
    ids_before = in_order.offsets.to_numpy()[edges.searchsorted(text_edges)]
    return in_order.flatten().to_numpy(), np.diff(ids_before)


# GPT-2's pattern always splits where a run of ASCII letters, digits or punctuation ends before
# another ASCII character, except after an apostrophe. The tokenizer finds the remaining splits.
_OTHER, _SPACE, _APOSTROPHE, _LETTER, _DIGIT, _PUNCTUATION = range(6)
_MEMBERS = {
    _SPACE: " \t\r\n",
    _APOSTROPHE: "'",
    _LETTER: string.ascii_letters,
    _DIGIT: string.digits,
    _PUNCTUATION: string.punctuation,
}
_BYTE_KINDS = bytes(
    next((kind for kind, members in _MEMBERS.items() if chr(byte) in members), _OTHER)
    for byte in range(256)
)
_SPLITS = bytes(
    before >= _LETTER
    and after not in (_OTHER, before)
    and (before, after) != (_PUNCTUATION, _APOSTROPHE)
    for before, after in (divmod(pair, 8) for pair in range(256))
)
