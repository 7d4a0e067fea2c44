"""Describes a byte-level BPE tokenizer to llama.cpp, in the metadata of a GGUF file."""

from typing import Any

from fnlab.core.extras import require
from fnlab.train.text.exporting.llama import Llama

_BYTES = {"type": "ByteLevel", "add_prefix_space": False}
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows each way of splitting text into words by a name. These are their steps in a
# tokenizer.json, and whether a word that is in the vocabulary skips the merges.
PRE_TOKENIZERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([_BYTES | {"use_regex": True}], False),
    "smollm": (
        [{"type": "Digits", "individual_digits": True}, _BYTES | {"use_regex": True}],
        False,
    ),
    "llama-bpe": (
        [
            {"pattern": {"Regex": _LLAMA_3_WORDS}, "behavior": "Isolated", "invert": False},
            _BYTES | {"use_regex": False},
        ],
        True,
    ),
}
UNUSED_MERGE = "ÿ ÿ"  # Two bytes 0xFF, which UTF-8 never has. llama.cpp needs at least one merge.


def add_tokenizer(writer: Any, model: Llama) -> None:
    """Add the model's tokenizer to a `gguf.GGUFWriter`, or refuse one that llama.cpp lacks."""
    spec, types = model.tokenizer, require("gguf").TokenType
    pre_tokenizer = spec and _pre_tokenizer_name(spec)
    # Without an end-of-text token, llama.cpp would stop at an ordinary one.
    if not (spec and pre_tokenizer) or model.separator is None:
        raise ValueError(
            "a .gguf file needs --tokenizer bytes or bpe, or one of the kind of GPT-2, SmolLM or "
            "Llama 3 that has an end-of-text token: export this model as a folder"
        )
    tokens = {i: (f"[PAD{i}]", types.UNUSED) for i in range(model.vocab_size)}
    tokens |= {i: (name, types.NORMAL) for name, i in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        kind = types.CONTROL if token["special"] else types.USER_DEFINED
        tokens[token["id"]] = token["content"], kind
    merges = [x if isinstance(x, str) else " ".join(x) for x in spec["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([name for name, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    writer.add_token_merges(merges or [UNUSED_MERGE])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(model.separator)
    writer.add_eos_token_id(model.separator)
    if model.chat_template:
        writer.add_chat_template(model.chat_template)


def _pre_tokenizer_name(spec: dict[str, Any]) -> str | None:
    """llama.cpp's name for a tokenizer's way of splitting text, if it has one."""
    bpe, splitter = spec["model"], spec["pre_tokenizer"] or {}
    marks_words = bpe.get("continuing_subword_prefix") or bpe.get("end_of_word_suffix")
    if "merges" not in bpe or marks_words or spec["normalizer"]:
        return None
    steps = [{"use_regex": True} | step for step in splitter.get("pretokenizers", [splitter])]
    for name, (known, skips_merges) in PRE_TOKENIZERS.items():
        same = len(known) == len(steps) and all(
            a.items() <= b.items() for a, b in zip(known, steps, strict=True)
        )
        if same and skips_merges == bpe.get("ignore_merges", False):
            return name
    return None
