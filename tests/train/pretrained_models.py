"""Tiny transformers models with random weights, and chats to tune them on."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

CHATML = (
    "{% if messages[0].role != 'system' %}<s>system\nBe kind.<end>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
IDS = {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
LAYERS = ["sliding_attention", "full_attention"]
FAMILIES = {
    "llama": SHAPE | HEADS | {"tie_word_embeddings": True},
    "qwen3": SHAPE | HEADS,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 200},
    "gemma2": SHAPE | HEADS | {"sliding_window": 60, "layer_types": LAYERS},
    "gemma3_text": SHAPE | HEADS | {"sliding_window": 60, "layer_types": LAYERS},
    "lfm2": SHAPE | HEADS | {"layer_types": ["conv", "full_attention"]},
    "bloom": SHAPE | {"n_head": 2},
    "mamba": SHAPE | {"num_hidden_layers": 1, "state_size": 2},
    "bert": SHAPE | {"intermediate_size": 24, "num_attention_heads": 2},
}


def make_tokenizer(template=CHATML):
    """A token is a byte. `<end>` closes a turn, and `</s>` a text."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    names = ["<s>", "</s>", "<end>", *sorted(byte_level.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(names)}, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(names[:3])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model(folder, family="llama", template=CHATML, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **IDS, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def chat(*texts, system=None):
    roles = ("user", "assistant") * len(texts)
    messages = [{"role": role, "content": x} for role, x in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def write_chats(path="chats.jsonl", count=20):
    rows = (json.dumps({"messages": chat(f"say {i}", "ok")}) for i in range(count))
    Path(path).write_text("\n".join(rows))
    return str(path)
