"""A trained language model: sampling from it, and scoring text with it."""

import inspect
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree
from fnlab.data.text.chats import Chat
from fnlab.data.text.corpus import load_text
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.methods.generation import Decode, Generator, Sampling, is_decoding_worth_compiling
from fnlab.train.configs import require_same_data, stored_options
from fnlab.train.in_memory import as_path, is_in_memory
from fnlab.train.text.chat_task import chat_rows, prompt_ids, score_rows
from fnlab.train.text.chats import ChatSet, ChatSplit, are_chats, as_chat
from fnlab.train.text.in_memory import write_text
from fnlab.train.text.options import TextOptions
from fnlab.train.text.task import Losses, TextTask, saved_tokenizer, score_tokens
from fnlab.train.trained import TrainedModel


class TextFunctions(NamedTuple):
    """A language model as pure functions, and the weights that they take."""

    losses: Losses
    decode: Decode
    weights: Tree


class TextModel(TrainedModel):
    """A trained language model of the agent, ARB or Nova.

    Example:
        ```python
        model = fnlab.load_model("runs/agent-1")
        (text,) = model.sample("ROMEO:", max_tokens=100)
        scores = model.evaluate("other.txt")
        ```
    """

    @property
    def answers_chats(self) -> bool:
        """Whether the model learned the answers in chats, so that `sample` answers its prompt."""
        return self.config.get("chats") == "answers"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that the model was trained with."""
        return saved_tokenizer(self.config)

    def functions(self, *args: Any, **settings: Any) -> TextFunctions:
        """The model as pure functions. Each system defines this, with any settings of its own."""
        raise NotImplementedError

    def sample(self, prompt: str | Chat = "", num: int = 1, **options: Any) -> list[str]:
        """Continue a prompt, or answer it if the model was tuned on chats.

        Args:
            prompt: The text to continue. For a chat, the user's message or a list of messages.
            num: The number of samples.
            **options: Those of `stream`, such as `max_tokens`, `temperature` and `seed`.

        Returns:
            `num` strings, each of which starts with the prompt. For a chat, the answers alone.
        """
        return [
            "".join(pieces) for pieces in zip(*self.stream(prompt, num, **options), strict=True)
        ]

    def stream(
        self,
        prompt: str | Chat = "",
        num: int = 1,
        *,
        system: str | None = None,
        max_tokens: int = 400,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        **settings: Any,
    ) -> Iterator[list[str]]:
        """Continue a prompt one token at a time.

        Args:
            prompt: The text to continue. For a chat, the user's message or a list of messages.
            num: The number of samples, which are drawn together.
            system: The system message of a chat.
            max_tokens: The most new tokens in a sample. It ends sooner if its document does.
            temperature: Divides the logits. 0 always takes the likeliest token.
            top_k: Draw only among this many of the likeliest tokens.
            top_p: Draw only among the likeliest tokens that together have this probability.
            seed: The seed of the draws.
            **settings: The system's own: `backend` for ARB, and `max_segments` for Nova.

        Returns:
            Lists of `num` strings: first the prompt, and then each sample's next piece of text.
            For a chat, the first strings are empty.
        """
        if system is not None and not self.answers_chats:
            raise ValueError("this model was not tuned on chats, so it takes no system message")
        if not isinstance(prompt, str | list if self.answers_chats else str):
            raise ValueError(f"the prompt must be one string, got a {type(prompt).__name__}")
        self._require_settings(settings)
        require_at_least(1, num=num, max_tokens=max_tokens)
        require_at_least(0, seed=seed)
        ids = self._encode(as_chat(prompt, system) if self.answers_chats else prompt)
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
        pieces = self._generate([ids] * num, max_tokens, settings, sampling=sampling, seed=seed)
        return itertools.chain([["" if self.answers_chats else str(prompt)] * num], pieces)

    def evaluate(
        self, data: Any = None, *, text_field: str | None = None, **settings: Any
    ) -> dict[str, Any]:
        """Score text over windows that do not overlap, or the answers in chats.

        Args:
            data: A path, or text in memory as for `train_model`. By default, the whole of the
                run's validation split.
            text_field: The key of the text in JSON Lines. By default, the same as in training.
            **settings: The system's own: `backend` for ARB, and `max_segments` for Nova.

        Returns:
            `val_loss` in nats per byte, and the number of `tokens` that were scored.
        """
        self._require_settings(settings)
        trained = stored_options(TextOptions, self.config)
        if data is None and "chats" in self.config:
            split = ChatSplit(trained)
            require_same_data(self.config, split.described)
            return self._score_chats(split.val, settings)
        if data is None:
            return self._score_text_split(trained, settings)
        reading = trained.given("text_field", "token_dtype")
        reading |= {"text_field": text_field} if text_field else {}
        with as_path(data, write_text) as path:
            assert path
            reading = {} if is_in_memory(data) else reading
            if are_chats(path, reading.get("text_field")):
                return self._score_chats(ChatSet.read(path, held_out=True), settings)
            corpus = load_text(path, tokenizer=self.tokenizer, **reading)
            tokens = (corpus.held_out or corpus).tokens
            if len(tokens) < 2:
                raise ValueError(f"{path} is too short: scoring needs at least 2 tokens")
        return self._score_tokens(tokens, settings)

    def _encode(self, prompt: str | Chat) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt) or self.tokenizer.opening()
        return prompt_ids(prompt, self.tokenizer)

    def _generate(
        self, prompts: list[list[int]], max_tokens: int, settings: dict[str, Any], **options: Any
    ) -> Iterator[list[str]]:
        generator, weights = self._generator(max_tokens, settings)
        stops = {self.tokenizer.separator}
        return generator.stream_from_ids(weights, prompts, max_tokens, stops, **options)

    def _generator(self, max_tokens: int, settings: dict[str, Any]) -> tuple[Generator, Tree]:
        """The generator for a sample of this length, and the weights that it takes."""
        model = self.functions(**settings)
        compiles = is_decoding_worth_compiling(model.weights, max_tokens)
        return Generator(model.decode, self.tokenizer, compile=compiles), model.weights

    def _score_text_split(self, trained: TextOptions, settings: dict[str, Any]) -> dict[str, Any]:
        task = TextTask(trained, self.config["model"]["context"], self.tokenizer, self.config)
        require_same_data(self.config, task.described)
        return self._score_tokens(task.val, settings)

    def _score_tokens(self, tokens: np.ndarray, settings: dict[str, Any]) -> dict[str, Any]:
        model, context = self.functions(**settings), self.config["model"]["context"]
        scores = score_tokens(model.losses, model.weights, tokens, self.tokenizer, context)
        return scores | {"tokens": len(tokens) - 1}

    def _score_chats(self, chats: ChatSet, settings: dict[str, Any]) -> dict[str, Any]:
        if "chats" not in self.config:
            raise ValueError(f"the data holds chats, and {self.path} was not tuned on chats")
        model = self.functions(**settings)
        rows = chat_rows(chats, self.tokenizer, self.config["model"]["context"])
        scores = score_rows(model.losses, model.weights, rows, self.tokenizer)
        return scores | {"tokens": int((rows[:, 1:] >= 0).sum())}

    def _require_settings(self, settings: dict[str, Any]) -> None:
        """Refuse a mistyped keyword by its name, since `functions` is not what the user called."""
        if unknown := settings.keys() - inspect.signature(self.functions).parameters.keys():
            raise ValueError(f"a model of {self.config['system']} has no option {min(unknown)}")
