"""Text to token ids and back, for bytes, subwords and bare ids."""

import codecs
import copy
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fnlab.core.extras import require
from fnlab.data.text.special_tokens import plain_text_backend

DOCUMENT_BREAK = "\n\n"  # A separator's text. It joins documents if there is no separator.
END_OF_TEXT = "<|endoftext|>"


class Tokenizer(ABC):
    """Converts between text and token ids. Each id stands for some bytes.

    Get one from `load_text(...).tokenizer`, or from `Tokenizer.from_json`.

    Attributes:
        vocab_size: The number of ids.
        separator: The id between documents, or None. `encode` never produces it.

    Example:
        >>> tokenizer = Tokenizer.from_json('{"kind": "bytes"}')
        >>> tokenizer.encode("hi"), tokenizer.decode([104, 105])
        ([104, 105], 'hi')
    """

    vocab_size: int
    separator: int | None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no special token added."""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of any ids. A broken character becomes U+FFFD, and a separator a blank line."""
        stream = self.stream()
        return "".join(map(stream, ids)) + stream.flush()

    def opening(self) -> list[int]:
        """The ids that a model is given in place of an empty prompt."""
        return self.encode("\n") or [0]

    def stream(self) -> TextStream:
        """A decoder to call with one id at a time."""
        return TextStream(self._bytes_of)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The number of bytes in each id, int64 `[vocab_size]`, for a loss in nats per byte."""
        return np.array([len(piece) for piece in self._pieces], np.int64)

    def encode_pieces(self, pieces: Sequence[str | None]) -> np.ndarray:
        """The ids of consecutive pieces of a corpus, where None lies between two documents."""
        raise ValueError("a run on bare token ids cannot read text: give it a token array")

    @abstractmethod
    def to_json(self) -> str:
        """Serialise the whole tokenizer, with no reference to a file or a hub."""

    def to_spec(self) -> dict[str, Any] | None:
        """The contents of a `tokenizer.json` that gives the same ids, or None for bare ids."""
        return None

    @staticmethod
    def from_json(text: str) -> Tokenizer:
        """The tokenizer that `to_json` described."""
        match fields := json.loads(text):
            case {"kind": "bytes"}:
                return ByteTokenizer()
            case {"kind": "ids", "vocab_size": int(vocab_size)}:
                return IdTokenizer(vocab_size)
            case {"kind": "subwords", "separator": int() | None as separator, "spec": dict(spec)}:
                return SubwordTokenizer(json.dumps(spec), separator, "plain_text" in fields)
        raise ValueError("not a tokenizer that fnlab saved")

    @property
    def _pieces(self) -> Sequence[bytes]:
        raise NotImplementedError

    def _bytes_of(self, token: int) -> bytes:
        if not 0 <= token < self.vocab_size:
            raise ValueError(f"id {token} is outside the vocabulary of {self.vocab_size:,}")
        return DOCUMENT_BREAK.encode() if token == self.separator else self._pieces[token]


class TextStream:
    """An incremental decoder. Called with an id, it returns the characters that it completes."""

    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self._bytes_of = bytes_of
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def __call__(self, token: int) -> str:
        return self._decoder.decode(self._bytes_of(int(token)))

    def flush(self) -> str:
        """Return what is left at the end: U+FFFD if a character is incomplete."""
        return self._decoder.decode(b"", final=True)


@dataclass
class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. The separator is 0xFF, which UTF-8 never uses."""

    vocab_size = 256
    separator = 0xFF

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_pieces(self, pieces: Sequence[str | None]) -> np.ndarray:
        joined = b"".join(b"\xff" if piece is None else piece.encode() for piece in pieces)
        return np.frombuffer(joined, np.uint8)

    def to_json(self) -> str:
        return json.dumps({"kind": "bytes"})

    def to_spec(self) -> dict[str, Any]:
        tokenizers = require("tokenizers")
        spelling = {value: chr(character) for character, value in _BYTE_LEVEL.items()}
        names = [*(spelling.get(value, chr(value)) for value in range(0xFF)), END_OF_TEXT]
        vocab = {name: token for token, name in enumerate(names)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([END_OF_TEXT])
        return json.loads(backend.to_str())

    @cached_property
    def _pieces(self) -> list[bytes]:
        return [*(bytes([value]) for value in range(0xFF)), b""]


@dataclass
class IdTokenizer(Tokenizer):
    """Ids whose text is unknown, written as numbers between spaces. Each counts as one byte."""

    vocab_size: int
    separator = None

    def encode(self, text: str) -> list[int]:
        words = re.findall(r"[^\s,\[\]]+", text)
        for word in words:
            if not word.isdecimal() or int(word) >= self.vocab_size:
                raise ValueError(
                    f"this run has no tokenizer, so it reads ids from 0 to {self.vocab_size - 1} "
                    f"with spaces between them, not {word[:40]!r}"
                )
        return [int(word) for word in words]

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(ids).lstrip()

    @cached_property
    def token_bytes(self) -> np.ndarray:
        return np.ones(self.vocab_size, np.int64)

    def to_json(self) -> str:
        return json.dumps({"kind": "ids", "vocab_size": self.vocab_size})

    @cached_property
    def _pieces(self) -> list[bytes]:
        return [b" %d" % token for token in range(self.vocab_size)]


class SubwordTokenizer(Tokenizer):
    """A tokenizer of the tokenizers package, given as the text of its `tokenizer.json`.

    A text that quotes `</s>` or `<|endoftext|>` stays text. `plain_text` is False only for a
    tokenizer that release 0.1.0 saved, whose model may find such a token among its own pieces.
    """

    def __init__(self, spec: str, separator: int | None, plain_text: bool = True) -> None:
        self._spec: dict[str, Any] = json.loads(spec)
        self._plain_text = plain_text
        load = plain_text_backend if plain_text else require("tokenizers").Tokenizer.from_str
        self._backend = backend = load(spec)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.separator = separator

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SubwordTokenizer) and self.to_json() == other.to_json()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer.from_json, (self.to_json(),)

    def encode(self, text: str) -> list[int]:
        text.encode()  # A lone surrogate is a ValueError here, but a TypeError in the backend.
        return self.encode_pieces([text]).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        # SentencePiece and WordPiece begin a text with a space that was not in it.
        adds_space = super().decode(self.encode("a")).startswith(" ")
        return super().decode(ids).removeprefix(" " if adds_space else "")

    def encode_pieces(self, pieces: Sequence[str | None]) -> np.ndarray:
        texts = [DOCUMENT_BREAK if piece is None else piece for piece in pieces]
        encoded = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids: list[int] = []
        for piece, encoding in zip(pieces, encoded, strict=True):
            ids += (
                [self.separator] if piece is None and self.separator is not None else encoding.ids
            )
        return np.array(ids, np.int64)

    def to_json(self) -> str:
        fields = {"kind": "subwords", "separator": self.separator, "spec": self._spec}
        return json.dumps(fields | {"plain_text": True} if self._plain_text else fields)

    def to_spec(self) -> dict[str, Any]:
        spec = copy.deepcopy(self._spec)
        spec |= {"truncation": None, "padding": None, "post_processor": None}
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        return spec

    @cached_property
    def _pieces(self) -> list[bytes]:
        backend = self._backend
        names = [backend.id_to_token(token) or "" for token in range(self.vocab_size)]
        if '"ByteLevel"' in json.dumps([self._spec["pre_tokenizer"], self._spec["decoder"]]):
            pieces = [name.translate(_BYTE_LEVEL).encode("latin-1", "replace") for name in names]
        else:  # What a token adds after another one, which includes the space before a word.
            first = self.encode("a")[:1]
            skip = len(backend.decode(first))
            texts = backend.decode_batch([[*first, token] for token in range(len(names))])
            pieces = [
                bytes.fromhex(name[3:5]) if _BYTE_NAME.fullmatch(name) else text[skip:].encode()
                for name, text in zip(names, texts, strict=True)
            ]
        for token, added in backend.get_added_tokens_decoder().items():
            pieces[token] = b"" if added.special else added.content.encode()
        return pieces


# GPT-2 writes a byte that is blank or unprintable in Latin-1 as a character from U+0100 on.
_BYTE_LEVEL = dict(enumerate([*range(33), *range(127, 161), 173], 256))
_BYTE_NAME = re.compile(r"<0x[0-9A-F]{2}>")
