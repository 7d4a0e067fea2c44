"""A trained ARB."""

import os
from functools import cached_property
from pathlib import Path

from fnlab.checkpoint.exports import save_export
from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.methods import ternary
from fnlab.train.ternary.weights import as_floats, decoder, load_weights, network, packed_method
from fnlab.train.text.trained import TextFunctions, TextModel

# What an export keeps of the config: the network, the tokenizer and the validation split.
EXPORTED = (
    "system",
    "config",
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

    def export(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Write the packed weights and any adapters to one small file, which `load_model` opens.

        Args:
            out: A new file. By default, `export.msgpack` in the run's folder.

        Returns:
            The file's path.
        """
        if not out and self.path.is_file():
            raise ValueError(f"{self.path} is an export already: name a copy with --out")
        path = Path(out).expanduser() if out else self.path / "export.msgpack"
        config = {name: self.config[name] for name in EXPORTED if name in self.config}
        save_export(path, config, self.params)
        return path

    def initial_params(self, fresh: Tree) -> Tree:
        if "adapters" in self.params:
            raise ValueError(
                f"{self.path} has float adapters, which ternary training cannot continue: start "
                "from the ternary run that it came from"
            )
        tree.check_like(self.params["params"], fresh, f"the model of {self.path}")
        return self.params["params"]

    @cached_property
    def _floats(self) -> Tree:
        return as_floats(self.params)
