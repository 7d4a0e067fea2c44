"""A trained agent."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fnlab.checkpoint.exports import export_path, is_export, load_export
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.models.agent import Agent, AgentConfig
from fnlab.train.text.exporting import export_language_model
from fnlab.train.text.trained import TextFunctions, TextModel


class AgentModel(TextModel):
    """A trained agent, with the weights of its run's best checkpoint or of an export."""

    def load_params(self) -> Tree:
        return load_export(self.path)["params"] if is_export(self.path) else super().load_params()

    @cached_property
    def apply(self) -> Callable[..., Any]:
        """The network as a function: `apply(model.params, tokens)` gives the logits."""
        return functional(Agent(AgentConfig(**self.config["model"])).eval())[1]

    def functions(self) -> TextFunctions:
        losses, decode = (partial(self.apply, method=name) for name in ("losses", "decode"))
        return TextFunctions(losses, decode, self.params)

    def export(self, out: str | os.PathLike[str] | None = None, adapters: bool = False) -> Path:
        """Write the weights without the optimizer's state, in the format that `out`'s suffix names.

        Args:
            out: A new `.msgpack` file, which `load_model` opens, or a `.safetensors` file. After
                `arch="llama"`, it may also be a `.gguf` file, or a folder for transformers. By
                default, `export.msgpack` in the run's folder.
            adapters: It must be false, since the agent's own network has none.

        Returns:
            The path that was written.
        """
        if adapters:
            raise ValueError(f"{self.path} has no adapters: leave out --adapters")
        path = export_path(self.path, out, "export.msgpack")
        shape = AgentConfig(**self.config["model"])
        llama = shape if shape.arch else None
        export_language_model(path, self.config, {"params": self.params}, self.params, llama)
        return path
