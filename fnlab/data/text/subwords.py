"""Where a subword tokenizer comes from: training, a file or the Hugging Face hub."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fnlab.core.extras import require
from fnlab.data.text.files import Pieces
from fnlab.data.text.tokenizer import END_OF_TEXT, SubwordTokenizer, Tokenizer

BPE_VOCAB_SIZE = 4096
BPE_SAMPLE_BYTES = 1 << 24  # The trainer holds every distinct word, so it sees at most this much.
SEPARATOR_NAMES = re.compile(r"end.?of.?(text|sentence)|\beos\b|</s>|\[sep\]", re.IGNORECASE)


def train_bpe(pieces: Pieces, vocab_size: int, fraction: float) -> Tokenizer:
    """A byte-level BPE, learned from the first `fraction` of the bytes of `pieces()`.

    The vocabulary is smaller than asked when the text runs out of pairs that occur twice.
    """
    if vocab_size <= 256:
        raise ValueError(f"a BPE needs a vocab_size of at least 257, not {vocab_size}")
    tokenizers = require("tokenizers")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1,
        min_frequency=2,
        initial_alphabet=byte_level.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    size = sum(1 if piece is None else len(piece.encode()) for piece in pieces())
    backend.train_from_iterator(_sample(pieces(), int(size * fraction)), trainer)
    backend.add_special_tokens([END_OF_TEXT])
    return SubwordTokenizer(backend.to_str(), backend.token_to_id(END_OF_TEXT))


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer in a `tokenizer.json`, in a folder that has one, or on the hub."""
    tokenizers = require("tokenizers")
    path = Path(name).expanduser()
    local = (
        path.exists() or path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    )
    path = path / "tokenizer.json" if path.is_dir() else path
    if local and not path.is_file():
        raise ValueError(f"cannot load the tokenizer {name}: there is no file {path}")
    try:
        if local:
            spec = path.read_text(encoding="utf-8-sig")
        else:
            spec = tokenizers.Tokenizer.from_pretrained(name).to_str()
        fields = json.loads(spec)
        if fields.get("kind") == "subwords":  # A new run reads special tokens as text.
            return SubwordTokenizer(json.dumps(fields["spec"]), fields["separator"])
        if "kind" in fields:
            return Tokenizer.from_json(spec)
        special = (token for token in fields.get("added_tokens", []) if token["special"])
        ends = (token["id"] for token in special if SEPARATOR_NAMES.search(token["content"]))
        return SubwordTokenizer(spec, next(ends, None))
    except Exception as error:  # The tokenizers package raises the bare class.
        cause = (
            f"not a tokenizer.json ({str(error)[:100]})"
            if local
            else "expected bytes, bpe, a path, or a Hugging Face model with a tokenizer.json "
            "that can be fetched"
        )
        raise ValueError(f"cannot load the tokenizer {name}: {cause}") from error


def _sample(pieces: Iterable[str | None], size: int) -> Iterator[str]:
    """Yield pieces spread evenly over the first `size` bytes. A separator counts as one byte."""
    seen = taken = 0
    for piece in pieces:
        if seen >= size:
            return
        data = b" " if piece is None else piece.encode()[: size - seen]
        if piece is not None and taken * size <= seen * BPE_SAMPLE_BYTES:
            taken += len(data)
            yield data.decode(errors="ignore")  # The last piece may end inside a character.
        seen += len(data)
