"""Chats as tokens, through a transformers tokenizer and its chat template."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np

from fnlab.data.text.chats import TOOL_KEYS, Chat, written_out
from fnlab.data.text.windows import unscored

# For a model that has no template of its own. An export carries it.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# Some templates print today's date, which would make a run depend on the clock.
FIXED_DATE = {"strftime_now": lambda spelling: date(2025, 1, 1).strftime(spelling)}


class Template:
    """Turns chats into the tokens that a model is given when it is asked, and that it should write.

    Attributes:
        tokenizer: The transformers tokenizer.
        is_own: Whether the model came with a chat template.
        end_of_turn: The token that closes an answer.
        opening: The token that plain text starts with.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.is_own = tokenizer, bool(tokenizer.chat_template)
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        example = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi!"}]
        ending = self.encode(self._render(example).rpartition("Hi!")[2])
        added = tokenizer.added_tokens_decoder
        closing = (token for token in ending if token in added and added[token].content.strip())
        self.end_of_turn: int = next(closing, tokenizer.eos_token_id)
        has_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self.opening: int = tokenizer.bos_token_id if has_bos else tokenizer.eos_token_id

    def encode(self, text: str) -> list[int]:
        """The ids of a text that the template wrote, with no further special token."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def prompt(self, messages: Chat) -> list[int]:
        """The tokens after which the model answers these messages."""
        return self.encode(self._render(messages, asks=True))

    def whole(self, chat: Chat) -> np.ndarray:
        """The tokens of a chat in which every message is learned."""
        return np.array(self.encode(self._render(chat)))

    def examples(self, chat: Chat, answers: list[int], limit: int) -> Iterator[np.ndarray]:
        """Token sequences in which only the messages at the places `answers` are scored.

        Each answer follows exactly the prompt that the model would be given for it. Usually that
        makes one sequence. A template that rewrites earlier turns, for example to drop their
        reasoning, makes several. No answer is added once a prompt has `limit` tokens.
        """
        ids: list[int] = []
        marked: list[int] = []
        for place in answers:
            prompt, answer = self._turn(chat[: place + 1])
            if prompt[: len(ids)] != ids:
                yield np.array(marked)
                ids, marked = [], []
            marked += [*unscored(np.array(prompt[len(ids) :], int)).tolist(), *answer]
            ids = prompt + answer
            if len(prompt) >= limit:
                break
        yield np.array(marked)

    def _turn(self, messages: Chat) -> tuple[list[int], list[int]]:
        """The prompt for the last message, and that message up to the end of its turn."""
        asked, whole = self._render(messages[:-1], asks=True), self._render(messages)
        if whole.startswith(asked):
            text = whole.removeprefix(asked)
        else:
            text = self._unaligned_answer(messages[-1], self.encode(asked), self.encode(whole))
        prompt, joined = self.encode(asked), self.encode(asked + text)
        # Alone, a text may get a leading space. Joined, it may merge with the prompt's last token.
        answer = joined[len(prompt) :] if joined[: len(prompt)] == prompt else self.encode(text)
        if self.end_of_turn in answer:
            answer = answer[: len(answer) - answer[::-1].index(self.end_of_turn) - 1]
        return prompt, [*answer, self.end_of_turn]

    def _unaligned_answer(
        self, message: dict[str, Any], prompt: list[int], whole: list[int]
    ) -> str:
        """An answer's text, for a template that opens it differently when it asks for one."""
        pairs = enumerate(zip(prompt, whole, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(prompt), len(whole)))
        if message.get("tool_calls"):  # Only the template knows how to write them.
            return self.tokenizer.decode(whole[shared:])
        # The prompt may end with the answer's own start, such as <think>.
        content = message["content"].removeprefix(self.tokenizer.decode(prompt[shared:]))
        return content + self.tokenizer.convert_ids_to_tokens(self.end_of_turn)

    def _render(self, messages: Chat, asks: bool = False) -> str:
        """The template's text. Tools and calls that it would drop go into the messages as JSON."""
        for key in TOOL_KEYS:
            if any(message.get(key) for message in messages) and self._drops(key, messages):
                messages = [written_out(message, (key,)) for message in messages]
        return self._apply(messages, asks)

    def _drops(self, key: str, messages: Chat) -> bool:
        without = [{name: x for name, x in message.items() if name != key} for message in messages]
        with suppress(ValueError):  # A template that refuses the chat without the key reads it.
            return self._apply(without, False) == self._apply(messages, False)
        return False

    def _apply(self, messages: Chat, asks: bool) -> str:
        first = dict(messages[0])
        tools = first.pop("tools") if isinstance(first.get("tools"), list) else None
        try:
            return self.tokenizer.apply_chat_template(
                [first, *messages[1:]],
                tools=tools,
                tokenize=False,
                add_generation_prompt=asks,
                **FIXED_DATE,
            )
        except Exception as error:  # A template can raise anything.
            start = messages[0]["content"][:40]
            raise ValueError(
                f"the model's chat template refuses the chat that starts with {start!r}: {error}"
            ) from error
