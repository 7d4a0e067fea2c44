"""Writing one of fnlab's own language models, in the format that a path's suffix names."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fnlab.checkpoint.exports import IN_FOLDER, new_path, save_export, save_safetensors, suffix_of
from fnlab.core.tree import Tree
from fnlab.nn.transformer import TransformerConfig
from fnlab.train.configs import Config
from fnlab.train.text.exporting.gguf_file import write_gguf
from fnlab.train.text.exporting.llama import as_llama
from fnlab.train.text.exporting.transformers_folder import write_folder


def export_language_model(
    path: Path,
    config: Config,
    stored: Mapping[str, Tree],
    floats: Mapping[str, Tensor],
    shape: TransformerConfig | None,
    ternary_type: str = "TQ2_0",
) -> None:
    """Write a new file or folder.

    Args:
        path: Where to write. With no suffix, it is a folder for transformers.
        config: The config that fnlab needs to open the model again.
        stored: The weights as fnlab stores them, by their key in its own export.
        floats: The network's parameters by name, which every other format holds.
        shape: The shape of the model if it is a Llama, and otherwise None.
        ternary_type: The GGUF type of the matrices that are ternary.
    """
    match suffix_of(path), shape:
        case ".msgpack", _:
            save_export(path, config, stored)
        case ".safetensors", _:
            save_safetensors(path, config, floats)
        case ".gguf", TransformerConfig() as llama:
            with new_path(path) as file:
                write_gguf(file, as_llama(floats, llama, config), ternary_type)
        case "", TransformerConfig() as llama:
            with new_path(path) as folder:
                write_folder(folder, as_llama(floats, llama, config))
                save_export(folder / IN_FOLDER, config, stored)
        case _:
            raise ValueError(
                f"cannot write {path}: give --out a name that ends in .msgpack or .safetensors. A "
                "model that was trained with --arch llama may also be a .gguf file, or a folder"
            )
