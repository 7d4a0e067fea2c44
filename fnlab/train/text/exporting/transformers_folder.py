"""Writes a Llama as a folder that transformers loads."""

from pathlib import Path

from safetensors.torch import save_file

from fnlab.core.files import to_json, write_text
from fnlab.nn.layers import NORM_EPSILON
from fnlab.nn.transformer import ROPE_BASE
from fnlab.train.text.exporting.llama import Llama


def write_folder(folder: Path, model: Llama) -> None:
    """Make the folder, with the weights in float32, the config and any tokenizer."""
    folder.mkdir()
    save_file(model.weights, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": model.vocab_size,
        "hidden_size": model.shape.width,
        "intermediate_size": model.mlp_size,
        "num_hidden_layers": model.shape.layers,
        "num_attention_heads": model.shape.heads,
        "num_key_value_heads": model.shape.kv_heads,
        "max_position_embeddings": model.shape.context,
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": float(ROPE_BASE),
        "tie_word_embeddings": False,
        "bos_token_id": model.separator,
        "eos_token_id": model.separator,
    }
    write_text(folder / "config.json", to_json(config, indent=2))
    if model.tokenizer is None:
        return
    added = {token["id"]: token["content"] for token in model.tokenizer["added_tokens"]}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "eos_token": added.get(model.separator),
        "pad_token": added.get(model.separator),
    }
    write_text(folder / "tokenizer.json", to_json(model.tokenizer))
    write_text(folder / "tokenizer_config.json", to_json(settings, indent=2))
    if model.chat_template:
        write_text(folder / "chat_template.jinja", model.chat_template)
