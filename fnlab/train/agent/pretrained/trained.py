"""A fine-tuned transformers model."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fnlab.checkpoint.exports import export_path, is_export, load_export, new_path, suffix_of
from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.data.text.chats import Chat
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.methods.generation import Generator
from fnlab.train.agent.pretrained.base import Base
from fnlab.train.agent.pretrained.examples import Examples, chat_examples, text_examples
from fnlab.train.agent.pretrained.exporting import export_adapters, export_model
from fnlab.train.agent.pretrained.network import Network
from fnlab.train.agent.pretrained.training import text_split
from fnlab.train.configs import require_same_data
from fnlab.train.text.chats import ChatSet
from fnlab.train.text.options import TextOptions
from fnlab.train.text.trained import TextModel


class TunedModel(TextModel):
    """A transformers model that `fnlab agent` has fine-tuned, from its run or its export.

    `params` holds the adapters of a LoRA run, and otherwise all of the model's parameters.
    """

    def load_params(self) -> Tree:
        if not is_export(self.path):
            return super().load_params()
        return load_export(self.path).get("params") or self._network.initial_params(0)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The pretrained model's tokenizer."""
        return self._network.base.tokenizer

    def export(self, out: str | os.PathLike[str] | None = None, adapters: bool = False) -> Path:
        """Write a folder that transformers loads, with the tokenizer and the chat template.

        Args:
            out: A new or empty folder. By default, `export` in the run's folder.
            adapters: Write only the LoRA adapters, for peft. By default they are merged.

        Returns:
            The folder's path. `load_model` opens it too.
        """
        if adapters and not self.config["lora_rank"]:
            raise ValueError(f"{self.path} has no adapters: leave out --adapters")
        path = export_path(self.path, out, "export")
        with new_path(path) as folder:
            if suffix := suffix_of(path):
                raise ValueError(f"a fine-tuned model is exported as a folder: leave out {suffix}")
            folder.mkdir()
            write = export_adapters if adapters else export_model
            write(folder, self._network, tree.to(self.params, "cpu"), self.config)
        return path

    @cached_property
    def _network(self) -> Network:
        is_whole_export = "base" not in self.config
        name = str(self.path) if is_whole_export else self.config["pretrained"]
        return Network(Base(name, self.config.get("base")), self.config["lora_rank"], self.device)

    def _encode(self, prompt: str | Chat) -> list[int]:
        template = self._network.base.template
        if isinstance(prompt, str):
            return [template.opening, *self.tokenizer.encode(prompt)]
        return template.prompt(prompt)

    def _generate(
        self, prompts: list[list[int]], max_tokens: int, settings: dict[str, Any], **options: Any
    ) -> Iterator[list[str]]:
        base, length = self._network.base, len(prompts[0])
        if base.max_length and length > base.max_length:
            raise ValueError(
                f"the prompt has {length:,} tokens, and the model reads at most {base.max_length:,}"
            )
        if base.max_length:
            max_tokens = min(max_tokens, base.max_length - length + 1)
        generator = Generator(self._network.decode, self.tokenizer, compile=False)
        return generator.stream_from_ids(self.params, prompts, max_tokens, base.stops, **options)

    def _score_text_split(self, trained: TextOptions, settings: dict[str, Any]) -> dict[str, Any]:
        task = text_split(trained, self._network.base, self.config)
        require_same_data(self.config, task.described)
        return self._score_tokens(task.val, settings)

    def _score_tokens(self, tokens: np.ndarray, settings: dict[str, Any]) -> dict[str, Any]:
        template = self._network.base.template
        return self._score(text_examples(tokens, template, self.config["context"]))

    def _score_chats(self, chats: ChatSet, settings: dict[str, Any]) -> dict[str, Any]:
        template = self._network.base.template
        return self._score(chat_examples(chats, template, self.config["context"]))

    def _score(self, examples: Examples) -> dict[str, Any]:
        return self._network.scores(self.params, [examples[i] for i in range(len(examples))])

    def _require_settings(self, settings: dict[str, Any]) -> None:
        if settings:
            raise ValueError(f"a fine-tuned model has no option {min(settings)}")
