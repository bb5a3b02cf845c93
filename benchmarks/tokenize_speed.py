"""Time to prepare a corpus from cold, beside the usual script on the tokenizers library.

    python benchmarks/tokenize_speed.py [PATH ...] [--vocab 2048]

The peer is given the trained tokenizer and the documents in memory. It calls encode_batch_fast on
all cores and writes the ids. rungwise's time also has reading, the split and training the BPE.
"""

import argparse
import resource
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.sources import find_files, read_documents
from rungwise.corpus.spec import DataSpec


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def peer(tokenizer, texts, path):
    with path.open("wb") as file:
        for start in range(0, len(texts), 256):
            rows = tokenizer.encode_batch_fast(texts[start : start + 256])
            np.fromiter(chain.from_iterable([*row.ids, 0] for row in rows), np.uint16).tofile(file)
    return path.stat().st_size // 2


def read_batches(corpus, calls):
    for call in range(calls):
        corpus.train_sequences(16 * call, 16, seq_len=128, seed=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", default=["stdlib"])
    parser.add_argument("--vocab", type=int, default=2048)
    options = parser.parse_args()
    spec = DataSpec(paths=options.paths, vocab=options.vocab)
    with tempfile.TemporaryDirectory() as cache:
        corpus, cold_seconds = timed(prepare_corpus, spec, Path(cache))
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        _, warm_seconds = timed(prepare_corpus, spec, Path(cache))
        calls = min(2000, corpus.usable_tokens(128) // 2048)
        _, batch_seconds = timed(read_batches, corpus, calls)
        whole = read_documents(find_files(spec.paths), "text", longest=2**62, passage=2**62)
        texts = [text.decode() for text, _ in whole]
        tokenizer = Tokenizer.from_file(str(corpus.directory.parent / "tokenizer.json"))
        peer_tokens, peer_seconds = timed(peer, tokenizer, texts, Path(cache, "peer.bin"))
    tokens = corpus.train_tokens + corpus.validation_tokens
    print(f"rungwise, cold   {cold_seconds:6.2f} s  {tokens:,} tokens  {peak_megabytes:.0f} MB")
    print(f"peer, encoding   {peer_seconds:6.2f} s  {peer_tokens:,} tokens")
    print(f"speed-up         {peer_seconds / cold_seconds:6.2f} x")
    print(f"rungwise, again  {warm_seconds:6.2f} s")
    print(f"16 x 128 tokens  {1e6 * batch_seconds / calls:6.1f} microseconds")


if __name__ == "__main__":
    main()
