"""A run's chats: which of their messages are learned, and which chats are held out."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from fnlab.data.cache import digest
from fnlab.data.text.chats import (
    Chat,
    as_messages,
    has_held_out_chats,
    holds_chats,
    read_chats,
    written_out,
)
from fnlab.loop.console import warn
from fnlab.train.configs import Config
from fnlab.train.text.options import TextOptions

VAL_SHARE, MAX_VAL_CHATS = 0.1, 1000


def are_chats(path: str | Path | None, text_field: str | None) -> bool:
    """Whether data is read as chats. Naming a field of text says that it is not."""
    return path is not None and not text_field and holds_chats(Path(path))


def trains_on_chats(options: TextOptions, stored: Config | None) -> bool:
    """Whether a run trains on chats. One that has a `stored` config goes on as it began."""
    return "chats" in stored if stored else are_chats(options.data, options.text_field)


def as_chat(prompt: str | Chat, system: str | None) -> Chat:
    """The messages that a sample answers."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (messages := as_messages(messages)):
        raise ValueError("the prompt has no message")
    if not system:
        return messages
    tools = {"tools": messages[0].pop("tools")} if "tools" in messages[0] else {}
    return [{"role": "system", "content": system, **tools}, *messages]


@dataclass(frozen=True)
class ChatSet:
    """Some chats, and what is learned of them: the answers, or if there is none every message."""

    chats: list[Chat]
    learns: Literal["answers", "messages"]

    @classmethod
    def read(cls, path: str | Path, held_out: bool = False) -> Self:
        """Read as `read_chats` does, and leave out the chats that have nothing to learn."""
        if not holds_chats(Path(path)):
            raise ValueError(f"{path} {'holds no chats' if Path(path).exists() else 'is missing'}")
        read = cls(read_chats(Path(path), held_out), "answers")
        if not any(map(read.learned, read.chats)):
            warn(f"{path} has no answer by an assistant, so all of its messages are used as text.")
            read = replace(read, learns="messages")
        kept = [chat for chat in read.chats if read.learned(chat)]
        if not kept:
            raise ValueError(f"{path} has no message with any text")
        if missing := len(read.chats) - len(kept):
            warn(
                f"{path}: left out {missing:,} of {len(read.chats):,} chats, which have no answer."
            )
        return replace(read, chats=kept)

    def learned(self, chat: Chat) -> list[int]:
        """The places of the messages that have a loss. One with a `weight` of 0 has none."""
        return [
            i
            for i, message in enumerate(chat)
            if self.learns == "messages" or (i and message["role"] == "assistant")
            if (message["content"].strip() or message.get("tool_calls"))
            and message.get("weight") != 0
        ]

    def texts(self) -> Iterator[str]:
        """The content of every message."""
        return (written_out(message)["content"] for chat in self.chats for message in chat)

    def digest(self) -> str:
        """A hash of the chats."""
        return digest(*(json.dumps(chat, sort_keys=True, default=str) for chat in self.chats))


class ChatSplit:
    """The chats of `--data`, split so that no prompt is both trained on and validated on.

    Attributes:
        train: The chats to train on.
        val: Those of `--val_data`, or else the held-out shards or a tenth of `--data`. Their order
            is random but fixed.
        described: The entries for the run's config.
    """

    def __init__(self, options: TextOptions) -> None:
        assert options.data
        data = ChatSet.read(options.data)
        has_splits = has_held_out_chats(Path(options.data))
        val_path = options.val_data or (options.data if has_splits else None)
        val = ChatSet.read(val_path, held_out=True) if val_path else None
        # If most chats open alike, as with a greeting, only all of their questions tell them apart.
        openings = {_prompt_key(chat, 1) for chat in data.chats}
        turns = 1 if len(openings) >= VAL_SHARE * len(data.chats) and len(openings) > 1 else None
        groups, held = _grouped(data.chats, turns), _grouped(val.chats if val else [], turns)
        if val is None:
            wanted = min(MAX_VAL_CHATS, VAL_SHARE * len(data.chats))
            for key, group in list(groups.items())[:-1]:
                # A prompt that is repeated very often would take most of the data with it.
                if wanted > 0 and len(group) <= len(data.chats) / 2:
                    held[key], wanted = group, wanted - len(group)
            if not held and len(groups) > 1:
                held = dict([min(groups.items(), key=lambda item: len(item[1]))])
        train = [chat for key, group in groups.items() if key not in held for chat in group]
        if not held:
            raise ValueError(f"{options.data} needs at least 2 different prompts: 1 is held out")
        if not train:
            raise ValueError(
                f"{val_path} has every prompt of {options.data}, so nothing is left to train on: "
                "give one table and no --val_data, and a tenth of the chats is held out"
            )
        if val and (copies := len(data.chats) - len(train)):
            warn(f"Left {copies:,} chats out of training, as their prompts are validated on.")
        self.train = replace(data, chats=train)
        self.val = replace(val or data, chats=[chat for group in held.values() for chat in group])
        self.described = {
            "chats": data.learns,
            "data_digest": data.digest(),
            "val_digest": val.digest() if val else None,
        }

    def __str__(self) -> str:
        train, val = len(self.train.chats), len(self.val.chats)
        return f"Chats: {train:,} to train on, and {val:,} to validate on."


def _grouped(chats: list[Chat], turns: int | None) -> dict[str, list[Chat]]:
    """The chats by the hash of their prompt, in the order of the hashes."""
    groups = defaultdict(list)
    for chat in chats:
        groups[_prompt_key(chat, turns)].append(chat)
    return dict(sorted(groups.items()))


def _prompt_key(chat: Chat, turns: int | None) -> str:
    """A hash of the user's first `turns` messages, whatever their case and spacing."""
    asked = [message for message in chat if message["role"] == "user"] or chat
    return digest(*(" ".join(message["content"].casefold().split()) for message in asked[:turns]))
