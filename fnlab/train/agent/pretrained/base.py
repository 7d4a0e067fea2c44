"""Loading a pretrained model with its tokenizer, and recognising it again later."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from fnlab.core.extras import require
from fnlab.data.cache import digest
from fnlab.data.images.pretrained import loading, require_weights
from fnlab.data.text.tokenizer import SubwordTokenizer, Tokenizer
from fnlab.train.agent.pretrained.template import Template


class Base:
    """A causal language model of transformers, in float32. No code that comes with it is run.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        recorded: The `described` of an earlier run, whose model this must still be.

    Attributes:
        model: The module.
        template: Its tokenizer, with its chat template.
        described: JSON that identifies the model: its commit on the hub, and a hash.
    """

    def __init__(self, name: str, recorded: Mapping[str, Any] | None = None) -> None:
        transformers, revision = require("transformers"), (recorded or {}).get("revision")
        with loading(transformers, "model", name):
            if not Path(name).is_dir():  # The commit is kept, since the hub's model may change.
                config = transformers.utils.cached_file(name, "config.json", revision=revision)
                revision = Path(config).parent.name
            source = {"revision": revision, "trust_remote_code": False}
            self.model, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **source
            )
            require_weights(report["missing_keys"])
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
            if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
                raise ValueError("it needs a tokenizer.json with an end-of-text token")
            self._spec = tokenizer.backend_tokenizer.to_str()
            self.template = Template(tokenizer)
        self.described = {"revision": revision, "hash": self._hash()}
        if recorded and recorded["hash"] != self.described["hash"]:
            raise ValueError(
                f"{name} has changed since the run started from it: put back the model as it was"
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer in fnlab's form, which reads plain text and knows each token's bytes."""
        return SubwordTokenizer(self._spec, self.template.tokenizer.eos_token_id)

    @property
    def max_length(self) -> int | None:
        """The most tokens that the model can read, if it has a limit."""
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def stops(self) -> set[int]:
        """The tokens that end a sample."""
        own = self.model.generation_config.eos_token_id
        ends = {self.template.end_of_turn, self.template.tokenizer.eos_token_id}
        return ends | set(own if isinstance(own, list) else [] if own is None else [own])

    def _hash(self) -> str:
        hasher = xxhash.xxh3_128()
        for _, weight in sorted(self.model.named_parameters()):
            hasher.update(weight.detach().contiguous().numpy().data)
        tokenizer = self.template.tokenizer
        vocabulary = str(sorted(tokenizer.get_vocab().items()))
        return digest(hasher.hexdigest(), vocabulary, str(tokenizer.chat_template))
