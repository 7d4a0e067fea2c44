"""A trained agent."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fnlab.checkpoint.exports import export_path, is_export, load_export, save_export
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.models.agent import Agent, AgentConfig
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
        """Write the weights without the optimizer's state to one file, which `load_model` opens.

        Args:
            out: A new `.msgpack` file. By default, `export.msgpack` in the run's folder.
            adapters: It must be false, since the agent's own network has none.

        Returns:
            The file's path.
        """
        path = export_path(self.path, out, "export.msgpack")
        if adapters or path.suffix != ".msgpack":
            raise ValueError(
                "transformers and peft do not have the agent's own network: give --out a name "
                "that ends in .msgpack, and leave out --adapters"
            )
        save_export(path, self.config, {"params": self.params})
        return path
