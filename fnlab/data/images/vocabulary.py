"""Captions as word ids for a learned encoder."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np

UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
NO_WORDS = ("",)  # The vocabulary of an unconditional model, whose table needs a row all the same.


@dataclass(frozen=True)
class Vocabulary:
    """Maps captions to word ids, for a text encoder that the model learns.

    Attributes:
        words: The known words. `words[i]` has the id `i + 1`, and 0 is padding.
        length: The number of ids in an encoded caption.

    Example:
        >>> vocabulary = Vocabulary.build(["red fox", "red hen"])
        >>> vocabulary.encode(["Red hen", "a fox"]).tolist()
        [[1, 3], [2, 0]]
    """

    words: Sequence[str]
    length: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "words", tuple(self.words))  # JSON gives a list.

    @classmethod
    def build(cls, captions: Iterable[str], *, max_words: int = 8192, max_length: int = 32) -> Self:
        """Make the vocabulary of some captions.

        Args:
            captions: The training captions.
            max_words: Only this many of the commonest words are kept.
            max_length: `length` is that of the longest caption, up to this.

        Returns:
            The vocabulary, with its commonest words first.

        Raises:
            ValueError: If the captions have no words, unless all of them are empty.
        """
        split = [split_words(caption) for caption in captions if caption]
        if not split:
            return cls(NO_WORDS, 1)
        counts = Counter(word for words in split for word in words)
        kept = sorted(counts, key=lambda word: (-counts[word], word))[:max_words]
        if not kept:
            raise ValueError("the captions hold no words")
        return cls(kept, min(max(map(len, split)), max_length))

    def __len__(self) -> int:
        """The number of ids, padding included: the rows of an embedding table."""
        return len(self.words) + 1

    def encode(self, captions: Sequence[str]) -> np.ndarray:
        """Encode each caption's known words, padded with zeros, as int64 `[n, length]`."""
        tokens = np.zeros((len(captions), self.length), dtype=np.int64)
        for row, caption in zip(tokens, captions, strict=True):
            ids = [self._ids[word] for word in split_words(caption) if word in self._ids]
            row[: len(ids)] = ids[: self.length]
        return tokens

    def unknown(self, caption: str) -> list[str]:
        """The words that `encode` does not know."""
        return [word for word in dict.fromkeys(split_words(caption)) if word not in self._ids]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words, 1)}


def split_words(caption: str) -> list[str]:
    """Case-folded words. A symbol, or a character of a script without spaces, is a word alone."""
    return "".join(map(_spaced, unicodedata.normalize("NFKC", caption).casefold())).split()


@cache
def _spaced(char: str) -> str:
    # By category, since a regular expression's \w breaks Hindi or Tamil words at their vowels.
    category, name = unicodedata.category(char), unicodedata.name(char, "")
    if category == "Cf" or name.startswith("VARIATION SELECTOR"):
        return ""
    if category[0] in "LMN":
        return f" {char} " if name.startswith(UNSPACED_SCRIPTS) else char
    return f" {char} " if category[0] == "S" or category == "Cn" or char in "#%&*@" else " "
