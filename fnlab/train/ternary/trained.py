"""A trained ARB."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from fnlab.checkpoint.exports import export_path, suffix_of
from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.methods import ternary
from fnlab.methods.generation import Generator
from fnlab.models.arb import ArbConfig
from fnlab.train.ternary.weights import (
    as_floats,
    decoder,
    for_sampling,
    load_weights,
    network,
    packed_method,
)
from fnlab.train.text.exporting import export_language_model
from fnlab.train.text.exporting.gguf_file import TERNARY_TYPES
from fnlab.train.text.trained import TextFunctions, TextModel

# What an export keeps of the config: the network, the tokenizer and the validation split.
EXPORTED = (
    "system",
    "config",
    "arch",
    "model",
    "tokenizer",
    "vocab_size",
    "saved_tokenizer",
    "data",
    "val_data",
    "data_digest",
    "val_digest",
    "text_field",
    "token_dtype",
    "split_by",
    "readers",
    "chats",
)


class TernaryModel(TextModel):
    """A trained ARB, from a run's best checkpoint or from an export.

    `params["params"]` holds the packed weights. A fine-tuned model also has `params["adapters"]`.
    """

    def load_params(self) -> Tree:
        return load_weights(self.path)

    @property
    def num_weights(self) -> int:
        """The number of ternary weights."""
        return ternary.count(self.params["params"])

    def functions(self, backend: str = "auto") -> TextFunctions:
        apply = network(self.config["model"])
        losses, decode = packed_method(apply, "losses", backend), decoder(apply, backend)
        return TextFunctions(losses, decode, self._floats)

    def export(
        self, out: str | os.PathLike[str] | None = None, gguf_type: str | None = None
    ) -> Path:
        """Write the weights, in the format that the suffix of `out` names.

        Args:
            out: A new `.msgpack` file, which holds the packed weights and which `load_model` opens,
                or a `.safetensors` file of floats. After `arch="llama"`, it may also be a `.gguf`
                file, or a folder for transformers. By default, `export.msgpack` in the run.
            gguf_type: How a `.gguf` file holds trits: `"TQ2_0"`, the default, or `"TQ1_0"`.

        Returns:
            The path that was written.
        """
        path = export_path(self.path, out, "export.msgpack")
        if gguf_type and (gguf_type not in TERNARY_TYPES or suffix_of(path) != ".gguf"):
            raise ValueError("--gguf_type is TQ2_0 or TQ1_0, for an --out that ends in .gguf")
        config = {name: self.config[name] for name in EXPORTED if name in self.config}
        shape = ArbConfig(**config["model"])
        # The packed file needs no floats, which take twenty times the memory.
        floats = {} if suffix_of(path) == ".msgpack" else as_floats(self.params)
        llama = shape.body if shape.arch else None
        export_language_model(path, config, self.params, floats, llama, gguf_type or "TQ2_0")
        return path

    def initial_params(self, fresh: Tree) -> Tree:
        if "adapters" in self.params:
            raise ValueError(
                f"{self.path} has float adapters, which ternary training cannot continue: start "
                "from the ternary run that it came from"
            )
        tree.check_like(self.params["params"], fresh, f"the model of {self.path}")
        return self.params["params"]

    def _generator(self, max_tokens: int, settings: dict[str, Any]) -> tuple[Generator, Tree]:
        if settings.get("backend", "auto") != "auto" or self._two_bit_weights is None:
            return super()._generator(max_tokens, settings)
        decode = packed_method(network(self.config["model"]), "decode", "auto")
        return Generator(decode, self.tokenizer, compile=False), self._two_bit_weights

    @cached_property
    def _two_bit_weights(self) -> Tree | None:
        return for_sampling(self.params)

    @cached_property
    def _floats(self) -> Tree:
        return as_floats(self.params)
