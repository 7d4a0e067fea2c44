"""Captions as word ids for a learned encoder, or as embeddings from a pretrained one."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fnlab.core.cache import cached
from fnlab.core.extras import require
from fnlab.data.cache import digest, save_rows
from fnlab.data.pretrained import full_name, loading, model_key, require_weights

LONGEST_DEFAULT = 77
CAPTIONS_A_BATCH = 64
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


@dataclass(frozen=True)
class Vocabulary:
    """The words of the training captions. `words[i]` has the id `i + 1`, and 0 is padding."""

    words: Sequence[str]
    length: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "words", tuple(self.words))  # JSON gives a list.

    @classmethod
    def build(cls, captions: Iterable[str], *, max_words: int = 8192, max_length: int = 32) -> Self:
        """Keep the commonest words, and room for the longest caption."""
        split = [split_words(caption) for caption in captions]
        counts = Counter(word for words in split for word in words)
        kept = sorted(counts, key=lambda word: (-counts[word], word))[:max_words]
        if not kept:
            raise ValueError("the captions hold no words")
        return cls(kept, min(max(map(len, split)), max_length))

    def __len__(self) -> int:
        """The number of ids, padding included: the rows of an embedding table."""
        return len(self.words) + 1

    def encode(self, captions: Sequence[str]) -> np.ndarray:
        """int64 [n, length]: the first known words of each caption, then zeros."""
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


def embed_captions(
    name_or_folder: Path | str,
    captions: Sequence[str],
    *,
    length: int | None = None,
    device: torch.device | str = "cpu",
) -> tuple[np.ndarray, np.ndarray]:
    """A transformers encoder's last hidden states, cached and memory-mapped.

    Returns float32 [n, length, dim], zero at padding, and bool [n, length], true at real tokens.
    By default `length` is that of the longest caption, at most 77 tokens.
    """
    if not len(captions):
        raise ValueError("there are no captions to embed")
    name = full_name(name_or_folder)

    @torch.no_grad()
    def build(entry: Path) -> None:
        tokenizer, model = _load_encoder(name)
        model.to(device)
        positions = getattr(model.config, "max_position_embeddings", 512)
        limit = min(tokenizer.model_max_length, positions)
        least = tokenizer.num_special_tokens_to_add() + 1
        if length is not None and not least <= length <= limit:
            raise ValueError(f"{name} takes {least} to {limit} tokens a caption, not {length}")
        longest = length or min(limit, LONGEST_DEFAULT)
        rows = tokenizer(list(captions), truncation=True, max_length=longest)["input_ids"]
        counts = np.array([len(row) for row in rows])
        mask = np.arange(length or counts.max()) < counts[:, None]
        ids = np.full(mask.shape, tokenizer.pad_token_id or 0)
        ids[mask] = np.concatenate(rows)
        parts = (slice(i, i + CAPTIONS_A_BATCH) for i in range(0, len(ids), CAPTIONS_A_BATCH))
        states = (_hidden_states(model, ids[part], mask[part]) for part in parts)
        save_rows(entry / "embeddings.npy", len(ids), states)
        np.save(entry / "mask.npy", mask)

    entry = cached("captions", model_key(name, captions=digest(*captions), length=length), build)
    return np.load(entry / "embeddings.npy", mmap_mode="r"), np.load(entry / "mask.npy")


def _hidden_states(model: Any, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    used = max(1, mask.sum(1).max())
    tokens, real = (torch.tensor(x[:, :used], device=model.device).long() for x in (ids, mask))
    states = model(input_ids=tokens, attention_mask=real).last_hidden_state * real[..., None]
    return np.pad(states.cpu().numpy(), ((0, 0), (0, ids.shape[1] - used), (0, 0)))


def _load_encoder(name: str) -> tuple[Any, Any]:
    hf = require("transformers")
    weights = words = name
    if Path(name, "text_encoder").is_dir():  # A diffusers pipeline.
        weights, words = str(Path(name, "text_encoder")), str(Path(name, "tokenizer"))
    with loading(hf, "text encoder", name):
        config = hf.AutoConfig.from_pretrained(weights, trust_remote_code=False)
        if config.model_type in ("clip", "clip_text_model"):
            kind = hf.CLIPTextModel
        elif type(config) in hf.MODEL_FOR_TEXT_ENCODING_MAPPING:  # Leaves out T5's decoder.
            kind = hf.AutoModelForTextEncoding
        else:
            kind = hf.AutoModel
        model, info = kind.from_pretrained(
            weights, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        require_weights(key for key in info["missing_keys"] if "pooler" not in key)
        tokenizer = hf.AutoTokenizer.from_pretrained(words, trust_remote_code=False)
        # Without its files, a tokenizer loads empty and reads every word as unknown.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no tokenizer files")
    return tokenizer, model.eval()
