"""Writes a Llama as a GGUF file, which llama.cpp runs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnlab.core.extras import require
from fnlab.nn.layers import NORM_EPSILON
from fnlab.nn.transformer import ROPE_BASE
from fnlab.train.text.exporting.gguf_tokenizer import add_tokenizer
from fnlab.train.text.exporting.llama import Llama

TERNARY_TYPES = ("TQ2_0", "TQ1_0")


def write_gguf(path: Path, model: Llama, ternary_type: str) -> None:
    """Write the shape, the tokenizer and the weights. No weight is quantised further."""
    gguf, shape = require("gguf"), model.shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(model.vocab_size)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(model.mlp_size)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_tokenizer(writer, model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, weight in model.weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Our RoPE pairs feature i with i + head_size / 2, and llama.cpp pairs neighbours.
            halves = weight.unflatten(0, (-1, 2, shape.head_size // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        kind = _smallest_type(weight, ternary_type)
        data = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _smallest_type(weight: Tensor, ternary_type: str) -> Any:
    """The first type that holds the weight: the ternary one, float16 for trits, or float32.

    The first two round a row's scale to float16. That is finer than the 256 steps in an octave that
    a packed scale has, so the packed weight can be recovered exactly.
    """
    gguf = require("gguf")
    types, sizes = gguf.GGMLQuantizationType, weight.abs()
    scales = sizes.amax(-1, keepdim=True)
    is_ternary = weight.ndim == 2 and bool(((sizes == scales) | (sizes == 0)).all())
    if not (is_ternary and torch.allclose(scales.half().float(), scales, rtol=2**-10, atol=0)):
        return types.F32
    return types[ternary_type] if weight.shape[1] % gguf.QK_K == 0 else types.F16
