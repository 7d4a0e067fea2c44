"""Loading text or token ids: they are tokenized once into the cache, and mapped from there."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from fnlab.data.cache import digest, prepared
from fnlab.data.folders import list_files
from fnlab.data.text import files as text_files, subwords, token_arrays
from fnlab.data.text.files import Pieces
from fnlab.data.text.sources import choose_sources, name_files
from fnlab.data.text.splits import TRAIN_FRACTION, map_tokens, split_tokens
from fnlab.data.text.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer

FORMAT = 4  # Part of the cache key: raise it when the same files would give other tokens.
BATCH = 1 << 18  # Characters tokenized at once.


@dataclass(frozen=True, kw_only=True, eq=False)
class Corpus:
    """A tokenized text, as `load_text` returns it.

    Attributes:
        name: The path that was read, for messages.
        tokens: All of the token ids, with the tokenizer's separator between documents. The array
            has one axis, is read-only and memory-mapped, and has the smallest dtype that the ids
            fit.
        tokenizer: The tokenizer that made the ids.
        documents: The number of documents.
        digest: A hash of the tokens and the tokenizer. Moving or touching the files does not change
            it.
        val_start: The first token of the last 10% of the bytes, which is the same place in the text
            under any tokenizer.
        held_out: The shards that are named for validation or testing, which `tokens` leaves out.
    """

    name: str
    tokens: np.ndarray = field(repr=False)
    tokenizer: Tokenizer
    documents: int
    digest: str
    val_start: int
    held_out: Corpus | None = None

    def split(
        self, context: int, val: Corpus | None = None, *, by_content: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Split the tokens into a training part and a validation part.

        The last 10% of the text validates, unless there is `val` or `held_out`. Any document or
        long passage that validation has is removed from training.

        Args:
            context: The model's context length. Each part needs at least `context + 1` tokens.
            val: A separate corpus to validate on, loaded with this one's tokenizer. If it has a
                `held_out` part, only that validates.
            by_content: False leaves the copies in training. It is the split of release 0.1.0, which
                the runs of that release keep.

        Returns:
            The training tokens and the validation tokens, as memory-mapped arrays with one axis.

        Raises:
            ValueError: If a part is too short, or `val` has another tokenizer or all of this text.
        """
        window, val = context + 1, (val.held_out or val) if val else self.held_out
        if val is None:
            train, held_out = self.tokens[: self.val_start], self.tokens[self.val_start :]
            if (least := min(len(train), len(held_out))) < window:
                needed = window * max(10, -(-len(self.tokens) // max(1, least)))
                raise self._too_short(
                    f"a context of {context} needs about {needed:,}, as the last 10% validates"
                )
        else:
            train, held_out = self.tokens, val.tokens
            if val.tokenizer != self.tokenizer:
                raise ValueError(f"{val.name} must be loaded with the tokenizer of {self.name}")
            if len(train) < window:
                raise self._too_short(f"a context of {context} needs at least {window:,}")
            if len(held_out) < 2:
                raise val._too_short("validation needs at least 2")
        if not by_content:
            return train, held_out
        train, held_out = split_tokens(self, val)
        if val is not None and len(train) < window:
            raise ValueError(
                f"the validation data {val.name} has the same text as {self.name}, so nothing is "
                "left to train on: leave out --val_data, and the last 10% is held out"
            )
        if val is None and min(len(train), len(held_out)) < window:
            raise self._too_short(
                f"its text repeats itself, which leaves {len(train):,} to train on and "
                f"{len(held_out):,} to validate on; a context of {context} needs {window:,} of each"
            )
        return train, held_out

    def _too_short(self, need: str) -> ValueError:
        unit = "bytes" if isinstance(self.tokenizer, ByteTokenizer) else "tokens"
        state = "too short" if len(self.tokens) else "empty"
        return ValueError(f"{self.name} is {state}: it has {len(self.tokens):,} {unit}, and {need}")


def load_text(
    path: Path | str | None = None,
    *,
    tokenizer: str | Tokenizer = "bytes",
    vocab_size: int | None = None,
    text_field: str | None = None,
    token_dtype: str | None = None,
    legacy: bool = False,
) -> Corpus:
    """Read and tokenize a text, or load it from the cache if the files have not changed.

    Args:
        path: A text file, a table, an array of token ids, or a folder of them. None gives the
            built-in text, which is the topics of Python's `help()`.
        tokenizer: `"bytes"`, `"bpe"` to train one, a Hugging Face name, a path, or a `Tokenizer`.
        vocab_size: The size of the BPE to train, or of the vocabulary of a token array that has no
            tokenizer.
        text_field: The field that holds the text in a table. By default it is `text`.
        token_dtype: The integer type of a raw `.bin` file. By default it is uint16.
        legacy: Read only JSON Lines by rows, and all of a folder, as the runs of release 0.1.0 did.

    Returns:
        The tokens with their tokenizer.

    Raises:
        ValueError: If the data cannot be read. The message names the file, and the line if it can.

    Example:
        >>> corpus = load_text()
        >>> train, val = corpus.split(context=64)
        >>> corpus.tokenizer.vocab_size, train.dtype.name
        (256, 'uint8')
    """
    source = None if path is None else Path(path).expanduser()
    if source and not (source.is_file() or source.is_dir()):
        raise ValueError(f"{source}: no such file or folder")
    if isinstance(tokenizer, str) and tokenizer not in ("bytes", "bpe"):
        tokenizer = subwords.load_tokenizer(tokenizer)

    def build(folder: Path) -> None:
        train, held_out, tables = choose_sources(source, files, text_field, legacy)
        used = train + held_out
        is_ids = any(map(token_arrays.is_array, used))
        pieces = partial(text_files.read_pieces, tables=tables, field=text_field)
        if is_ids:
            chosen = _array_tokenizer(used, tokenizer, vocab_size, token_dtype)
        else:
            chosen = _text_tokenizer(partial(pieces, train), tokenizer, vocab_size)

        def write(part: str, paths: list[Path]) -> dict[str, int | str]:
            ids = chain.from_iterable(token_arrays.read_chunks(x, token_dtype) for x in paths)
            chunks = ids if is_ids else map(chosen.encode_pieces, _batches(pieces(paths)))
            return _write_tokens(folder / part, chunks, chosen)

        parts, notes = {"train": write("train", train)}, list[str]()
        if source and held_out:
            parts["held_out"] = write("held_out", held_out)
            notes.append(f"held out {name_files(source, held_out)}")
        if source and (skipped := sorted(set(files) - set(used))):
            notes.append(f"skipped {name_files(source, skipped)}")
        (folder / "tokenizer.json").write_text(chosen.to_json())
        (folder / "corpus.json").write_text(json.dumps([parts, notes]))

    name = str(source or "the built-in text")
    try:
        files = list_files(source) if source else []
        folder = prepared(
            "text",
            files,
            build,
            source=str(source.absolute()) if source else digest(*text_files.builtin_documents()),
            tokenizer=tokenizer if isinstance(tokenizer, str) else digest(tokenizer.to_json()),
            options=(FORMAT, vocab_size, text_field, token_dtype, legacy),
        )
    except OSError as error:
        raise ValueError(f"cannot prepare {name}: {error}") from error
    if isinstance(tokenizer, str):
        tokenizer = Tokenizer.from_json((folder / "tokenizer.json").read_text())
    parts, notes = json.loads((folder / "corpus.json").read_text())
    if notes:
        logging.getLogger(__name__).warning("%s: %s", name, "; ".join(notes))
    corpus, *held_out = (
        Corpus(
            name=name, tokens=map_tokens(folder / x, _dtype(tokenizer)), tokenizer=tokenizer, **y
        )
        for x, y in parts.items()
    )
    for val in held_out:
        corpus = replace(corpus, held_out=val, digest=digest(corpus.digest, val.digest))
    return corpus


def _text_tokenizer(pieces: Pieces, choice: str | Tokenizer, vocab_size: int | None) -> Tokenizer:
    if choice == "bpe":
        size = subwords.BPE_VOCAB_SIZE if vocab_size is None else vocab_size
        return subwords.train_bpe(pieces, size, TRAIN_FRACTION)
    if not isinstance(choice, str):
        return choice
    if vocab_size not in (None, 256):
        raise ValueError(f"bytes have a vocabulary of 256: for {vocab_size:,}, use tokenizer bpe")
    return ByteTokenizer()


def _array_tokenizer(
    paths: list[Path], choice: str | Tokenizer, vocab_size: int | None, token_dtype: str | None
) -> Tokenizer:
    if choice == "bpe":
        raise ValueError(f"{paths[0]} holds token ids, and a BPE is trained on text")
    largest, path = max((token_arrays.largest_id(path, token_dtype), path) for path in paths)
    if isinstance(choice, str):
        # An id of 255 would be taken for the bytes' separator, which is never scored.
        is_text = vocab_size is None and largest < ByteTokenizer.separator
        choice = ByteTokenizer() if is_text else IdTokenizer(vocab_size or largest + 1)
    if largest >= choice.vocab_size:
        raise ValueError(
            f"{path} holds id {largest}, outside a vocabulary of {choice.vocab_size:,}"
        )
    return choice


def _batches(pieces: Iterable[str | None]) -> Iterator[list[str | None]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece or "") + 16  # A tiny piece costs more than its characters.
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


def _write_tokens(
    path: Path, chunks: Iterable[np.ndarray], tokenizer: Tokenizer
) -> dict[str, int | str]:
    """Stream ids into a file, and return the fields of `Corpus` that take a pass over them."""
    dtype, weights = _dtype(tokenizer), np.maximum(tokenizer.token_bytes, 1)
    uniform = weights.max() == 1
    hasher = xxhash.xxh3_128()
    counts, sizes = [0], [0]  # The numbers of tokens and of bytes before each chunk.
    documents, is_between_documents = 0, True
    with path.open("wb") as file:
        for chunk in filter(len, chunks):
            chunk = chunk.astype(dtype, copy=False)
            file.write(chunk.data)
            hasher.update(chunk.data)
            counts.append(counts[-1] + len(chunk))
            sizes.append(sizes[-1] + (len(chunk) if uniform else int(weights[chunk].sum())))
            if tokenizer.separator is None:
                documents = 1
                continue
            is_separator = np.concatenate([[is_between_documents], chunk == tokenizer.separator])
            documents += int(np.count_nonzero(is_separator[:-1] > is_separator[1:]))
            is_between_documents = is_separator[-1]
    target, val_start = int(sizes[-1] * TRAIN_FRACTION), 0
    if target:
        at = int(np.searchsorted(sizes, target)) - 1
        chunk = np.memmap(path, dtype, "r")[counts[at] : counts[at + 1]]
        val_start = counts[at] + int(weights[chunk].cumsum().searchsorted(target - sizes[at])) + 1
    content = digest(tokenizer.to_json(), hasher.hexdigest())
    return {"documents": documents, "digest": content, "val_start": val_start}
