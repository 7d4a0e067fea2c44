"""Captions as the hidden states of a pretrained transformers model."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fnlab.core.extras import require
from fnlab.data.batching import in_order
from fnlab.data.cache import digest, prepared, save_rows
from fnlab.data.images.pretrained import full_name, loading, model_files, require_weights
from fnlab.data.text.special_tokens import plain_text_backend

DEFAULT_MAX_TOKENS = 77
CAPTIONS_PER_BATCH = 64
# By model type, classes that load the text half of an image-text model without the other half.
TEXT_TOWERS = {"clip": "CLIPTextModel", "siglip": "SiglipTextModel", "siglip2": "Siglip2TextModel"}


def embed_captions(
    name_or_folder: Path | str,
    captions: Sequence[str],
    *,
    length: int | None = None,
    device: torch.device | str = "cpu",
    legacy: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Embed captions as the last hidden states of a pretrained text encoder, through the cache.

    Of an encoder-decoder only the encoder is used, and of an image-text model only the text tower.
    This needs the `transformers` package.

    Args:
        name_or_folder: A Hugging Face name, a model's folder, or a diffusers pipeline's folder.
        captions: The texts. The spelling of a special token, such as `</s>`, is read as text.
        length: The number of tokens in each row. By default it is that of the longest caption, and
            at most 77.
        device: Where the encoder runs.
        legacy: Embed as release 0.1.0 did, for its runs. It took BART's decoder states, masked
            SigLIP's padding, and read a special token's spelling as that token.

    Returns:
        The embeddings, as memory-mapped float32 `[n, length, dim]` with zeros at padding, and a
            bool mask `[n, length]` that is true at real tokens.

    Raises:
        ValueError: If the model cannot be loaded, or cannot take `length` tokens.

    Example:
        >>> embeddings, mask = embed_captions("google-t5/t5-small", ["a red fox"])  # doctest: +SKIP
    """
    if not len(captions):
        raise ValueError("there are no captions to embed")
    name = full_name(name_or_folder)

    @torch.no_grad()
    def build(entry: Path) -> None:
        tokenizer, model = _load_encoder(name, legacy)
        model.to(device)
        positions = getattr(model.config, "max_position_embeddings", 512)
        limit = min(tokenizer.model_max_length, positions if positions > 0 else 512)  # XLNet: -1.
        shortest = tokenizer.num_special_tokens_to_add() + 1
        if length is not None and not shortest <= length <= limit:
            raise ValueError(f"{name} takes {shortest} to {limit} tokens a caption, not {length}")
        rows = _tokenize(
            tokenizer, list(captions), length or min(limit, DEFAULT_MAX_TOKENS), legacy
        )
        counts = np.array([len(row) for row in rows])
        mask = np.arange(length or max(1, int(counts.max()))) < counts[:, None]
        # SigLIP was trained on rows padded to its full length, with no attention mask.
        sees_padding = model.config.model_type.startswith("siglip") and not legacy
        ids = np.full(
            (len(rows), positions if sees_padding else mask.shape[1]), tokenizer.pad_token_id or 0
        )
        ids[:, : mask.shape[1]][mask] = np.concatenate(rows)
        parts = in_order(len(ids), CAPTIONS_PER_BATCH)
        states = (_hidden_states(model, ids[part], mask[part], sees_padding) for part in parts)
        save_rows(entry / "embeddings.npy", len(ids), states)
        np.save(entry / "mask.npy", mask)

    settings = {"name": name, "captions": digest(*captions), "length": length, "legacy": legacy}
    entry = prepared("captions", model_files(name), build, **settings)
    return np.load(entry / "embeddings.npy", mmap_mode="r"), np.load(entry / "mask.npy")


def _tokenize(tokenizer: Any, captions: list[str], longest: int, legacy: bool) -> list[list[int]]:
    """Each caption's ids, with the special tokens that the model expects around them."""
    if legacy or not hasattr(tokenizer, "backend_tokenizer"):
        options = {} if legacy else {"split_special_tokens": True}
        return tokenizer(captions, truncation=True, max_length=longest, **options)["input_ids"]
    backend = plain_text_backend(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.enable_truncation(longest)
    return [encoding.ids for encoding in backend.encode_batch(captions)]


def _hidden_states(model: Any, ids: np.ndarray, mask: np.ndarray, sees_padding: bool) -> np.ndarray:
    used = max(1, mask.sum(1).max())
    tokens, real = (torch.tensor(x, device=model.device).long() for x in (ids, mask[:, :used]))
    if sees_padding:
        output = model(input_ids=tokens)
    else:
        output = model(input_ids=tokens[:, :used], attention_mask=real)
    states = output.last_hidden_state[:, :used] * real[..., None]
    return np.pad(states.cpu().numpy(), ((0, 0), (0, mask.shape[1] - used), (0, 0)))


def _load_encoder(name: str, legacy: bool) -> tuple[Any, Any]:
    hf = require("transformers")
    is_pipeline = Path(name, "text_encoder").is_dir()
    model_source = f"{name}/text_encoder" if is_pipeline else name
    tokenizer_source = f"{name}/tokenizer" if is_pipeline else name
    with loading(hf, "text encoder", name):
        config = hf.AutoConfig.from_pretrained(model_source, trust_remote_code=False)
        if tower := TEXT_TOWERS.get(config.model_type.removesuffix("_text_model")):
            kind = getattr(hf, tower)
        elif type(config) in hf.MODEL_FOR_TEXT_ENCODING_MAPPING:  # Leaves out T5's decoder.
            kind = hf.AutoModelForTextEncoding
        else:
            kind = hf.AutoModel
        model, info = kind.from_pretrained(
            model_source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        encoder = model if legacy else _text_encoder(model)
        used = set(map(id, encoder.state_dict(keep_vars=True).values()))
        needed = {key for key, x in model.state_dict(keep_vars=True).items() if id(x) in used}
        require_weights(key for key in needed & set(info["missing_keys"]) if "pooler" not in key)
        tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_source, trust_remote_code=False)
        # Without its files, a tokenizer loads empty and reads every word as unknown.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no tokenizer files")
    return tokenizer, encoder.eval()


def _text_encoder(model: Any) -> Any:
    """The part of a model that reads text."""
    if hasattr(model, "get_text_features"):  # It has a tower for images or sound too.
        return getattr(model, "text_model", model)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    if "input_ids" not in inspect.signature(encoder.forward).parameters:
        raise ValueError("its encoder does not read text")
    return encoder
