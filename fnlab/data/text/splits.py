"""Splitting tokens by content, so that no held-out document or passage is also trained on."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from fnlab.data.cache import prepared
from fnlab.data.text.tokenizer import ByteTokenizer
lazy from fnlab.data.text.corpus import Corpus

FORMAT = 2  # Part of the cache key.
TRAIN_FRACTION = 0.9
PASSAGE_BYTES, PASSAGE_TOKENS = 200, 50  # Text this long is not the same by chance.
MIN_HELD_OUT_PASSAGES = 5  # The shortest that the validation part of a repetitive text is made.
CHUNK = 1 << 18  # Tokens handled at once.
MAX_INDEXED = 1 << 22  # Beyond this many held-out passages, evenly spaced ones are looked for.
FILTER_BITS = 26
BASE = 0x9E3779B97F4A7C15  # Of the rolling hash. It is odd, so it has an inverse modulo 2**64.

type Spans = np.ndarray  # int64 [n, 2]: where each stretch of tokens starts, and where it stops.


def split_tokens(corpus: Corpus, val: Corpus | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and the validation tokens, memory-mapped.

    Without `val`, the last 10% of the distinct documents validates. The documents and the long
    passages that validation has are removed from training.
    """
    tokens = corpus.tokens

    def build(entry: Path) -> None:
        spans, hashes = _documents(corpus)
        if val is None:
            repeats = np.delete(spans, np.unique(hashes, return_index=True)[1], axis=0)
            repeats[:, 0] -= 1  # Include the separator before each.
            cut = _distinct_cut(corpus, repeats) if len(repeats) else corpus.val_start
            held = _write_without(entry / "val.bin", tokens[cut:], repeats - cut)
            dropped = _shared_passages(corpus, cut, held)
            size = _validation_size(corpus, cut, held, dropped)
            if size is None:  # Leave the document that the cut goes through as it is.
                searched = min([cut, *spans[spans[:, 1] > cut, 0][:1].tolist()])
                dropped = _shared_passages(corpus, searched, held)
            elif size < len(held):
                dropped = _shared_passages(corpus, cut, held[-size:])
            layout = {"cut": cut, "val_size": size or len(held), "leaks": size is None}
        else:
            copies = spans[np.isin(hashes, _documents(val)[1])]
            copies[:, 1] += 1  # Include the separator after each.
            dropped = np.concatenate([copies, _shared_passages(corpus, len(tokens), val.tokens)])
            layout = {"cut": len(tokens)}
        _write_without(entry / "train.bin", tokens[: layout["cut"]], dropped)
        (entry / "split.json").write_text(json.dumps(layout))

    settings = {"corpus": corpus.digest, "val": val and val.digest, "format": FORMAT}
    entry = prepared("text_splits", [], build, **settings)
    layout = json.loads((entry / "split.json").read_text())
    train = _read(entry / "train.bin", tokens[: layout["cut"]])
    if val is not None:
        return train, val.tokens
    if layout["leaks"]:
        logging.getLogger(__name__).warning(
            "%s repeats itself throughout, so no part of it can be held out: the validation loss "
            "is measured on text that is also trained on",
            corpus.name,
        )
    return train, _read(entry / "val.bin", tokens[layout["cut"] :])[-layout["val_size"] :]


def map_tokens(path: Path, dtype: np.dtype) -> np.ndarray:
    """A file of raw ids, read-only. It may be empty, which a memory map may not."""
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


def _validation_size(corpus: Corpus, cut: int, held: np.ndarray, copies: Spans) -> int | None:
    """Choose how many of the last tokens of `held` validate. `copies` are its copies before `cut`.

    The last 10% of a text that was pasted ten times holds all of it, which would leave nothing to
    train on. For such a text, the size is 10% of the distinct text instead. The result is None if
    there is too little distinct text for two parts.
    """
    previous_stops = np.r_[0, copies[:-1, 1]]
    copied = (copies[:, 1] - np.maximum(copies[:, 0], previous_stops)).sum()
    if copied <= cut / 8:  # The usual case, which needs no further pass over the corpus.
        return len(held)
    distinct = _distinct_length(corpus, corpus.tokens)
    if _distinct_length(corpus, held) <= distinct / 4:  # The copies are boilerplate.
        return len(held)
    shortest = MIN_HELD_OUT_PASSAGES * _passage_length(corpus)
    size = min(len(held), max(shortest, int(distinct * (1 - TRAIN_FRACTION))))
    return size if size <= distinct / 2 else None


def _distinct_length(corpus: Corpus, tokens: np.ndarray) -> int:
    """Estimate how many tokens would be left if each passage of `tokens` were kept only once."""
    # To bound the memory, only the hashes in the lowest 1 / `rate` of their range are counted.
    rate = 1 + len(tokens) // MAX_INDEXED
    passages, sampled = 0, [np.empty(0, np.uint64)]
    for _, hashes in _passages(corpus, tokens):
        passages += len(hashes)
        sampled.append(np.unique(hashes[hashes <= (2**64 - 1) // rate]))
    return len(tokens) - passages + rate * len(np.unique(np.concatenate(sampled)))


def _passage_length(corpus: Corpus) -> int:
    return PASSAGE_BYTES if isinstance(corpus.tokenizer, ByteTokenizer) else PASSAGE_TOKENS


def _separator(corpus: Corpus) -> int:
    """The id between documents, or one that never occurs."""
    return -1 if corpus.tokenizer.separator is None else corpus.tokenizer.separator


def _documents(corpus: Corpus) -> tuple[Spans, np.ndarray]:
    """The documents that are not empty, and a hash of each."""
    tokens, separator = np.asarray(corpus.tokens), _separator(corpus)
    gaps = [
        start + np.flatnonzero(tokens[start : start + CHUNK] == separator)
        for start in range(0, len(tokens), CHUNK)
    ]
    edges = np.concatenate([[-1], *gaps, [len(tokens)]])
    spans = np.stack([edges[:-1] + 1, edges[1:]], 1)
    spans = spans[spans[:, 0] < spans[:, 1]]
    hashes = (xxhash.xxh3_64_intdigest(tokens[start:stop].data) for start, stop in spans)
    return spans, np.fromiter(hashes, np.uint64, len(spans))


def _distinct_cut(corpus: Corpus, repeats: Spans) -> int:
    """The first token of the last 10% of the bytes, not counting the documents in `repeats`."""
    weights = np.maximum(corpus.tokenizer.token_bytes, 1)

    def sizes() -> Iterator[np.ndarray]:
        return (weights[chunk] * kept for chunk, kept in _masked_chunks(corpus.tokens, repeats))

    left, position = int(sum(int(size.sum()) for size in sizes()) * TRAIN_FRACTION), 0
    for size in sizes():
        if left <= size.sum():
            return position + int(size.cumsum().searchsorted(left)) + 1
        left, position = left - int(size.sum()), position + len(size)
    return position


def _masked_chunks(tokens: np.ndarray, spans: Spans) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The tokens in pieces, each with a mask that is true outside all of `spans`."""
    starts, stops = np.sort(spans, axis=0).T.copy()
    for first in range(0, len(tokens), CHUNK):
        chunk = tokens[first : first + CHUNK]
        places = np.arange(first, first + len(chunk))
        yield chunk, starts.searchsorted(places, "right") == stops.searchsorted(places, "right")


def _write_without(path: Path, tokens: np.ndarray, spans: Spans) -> np.ndarray:
    """The tokens outside `spans`. They are written to `path` only if that leaves any out."""
    if ((spans[:, 1] > 0) & (spans[:, 0] < len(tokens))).any():
        with path.open("wb") as file:
            file.writelines(chunk[kept].data for chunk, kept in _masked_chunks(tokens, spans))
    return _read(path, tokens)


def _read(path: Path, unchanged: np.ndarray) -> np.ndarray:
    return map_tokens(path, unchanged.dtype) if path.exists() else unchanged


def _shared_passages(corpus: Corpus, stop: int, held: np.ndarray) -> Spans:
    """The stretches of the corpus' first `stop` tokens whose passages occur in `held`."""
    length = _passage_length(corpus)
    stride = min(length, 1 + len(held) // MAX_INDEXED)
    parts = [hashes[::stride].copy() for _, hashes in _passages(corpus, held)]
    known = np.sort(np.concatenate([np.empty(0, np.uint64), *parts]))
    # A table of the hashes' first bits rules most passages out, far faster than a search does.
    bits = min(FILTER_BITS, len(known).bit_length() + 5)
    may_be_known = np.zeros(1 << bits, bool)
    may_be_known[known >> (64 - bits)] = True
    found = [np.empty((0, 2), np.int64)]
    for starts, hashes in _passages(corpus, corpus.tokens[:stop]):
        likely = np.flatnonzero(may_be_known[hashes >> (64 - bits)])
        matches = known.take(known.searchsorted(hashes[likely]), mode="clip") == hashes[likely]
        if len(starts := starts[likely[matches]]):
            is_apart = np.diff(starts) > length  # Passages that overlap make one stretch.
            firsts, lasts = starts[np.r_[True, is_apart]], starts[np.r_[is_apart, True]]
            found.append(np.stack([firsts, lasts + length], 1))
    return np.concatenate(found)


def _passages(corpus: Corpus, tokens: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, a chunk at a time, the start and hash of every passage within a document."""
    length, separator = _passage_length(corpus), _separator(corpus)
    size = min(len(tokens), CHUNK + length)
    powers, inverses = (
        np.full(size, base, np.uint64).cumprod() for base in (BASE, pow(BASE, -1, 2**64))
    )
    for first in range(0, len(tokens) - length + 1, CHUNK):
        chunk = np.asarray(tokens[first : first + CHUNK + length - 1])
        sums = _window_sums((chunk.astype(np.uint64) + 1) * powers[: len(chunk)], length)
        hashes = sums * inverses[: len(sums)] * BASE
        starts = np.flatnonzero(_window_sums(chunk == separator, length) == 0)
        yield first + starts, hashes[starts]


def _window_sums(values: np.ndarray, length: int) -> np.ndarray:
    totals = np.cumulative_sum(values, include_initial=True)
    return totals[length:] - totals[:-length]
