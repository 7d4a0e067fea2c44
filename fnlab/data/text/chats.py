"""Table rows that hold chats: lists of messages, or an instruction with its answer."""

import ast
import json
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fnlab.data.shards import data_files, split_shards
from fnlab.data.tables import is_table, read_rows

type Chat = list[dict[str, Any]]  # Messages, each with a `role` and a `content`.

# The first message holds the tools that a chat offers. An answer holds its calls of them.
TOOL_KEYS = ("tools", "tool_calls")
MESSAGE_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "prompt", "question", "input", "context")
ANSWER_FIELDS = ("output", "completion", "response", "answer")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
ROLES |= {"function_call": "assistant", "observation": "tool"}


def holds_chats(path: Path) -> bool:
    """Whether a table's first row is a chat. A folder goes by its largest file but a README."""
    try:
        files = data_files(path)
        largest = max(files, key=lambda file: file.stat().st_size)
        first = next(read_rows(largest))[1] if is_table(largest) else {}
    except ValueError, OSError, StopIteration:
        return False  # The reader of plain text says what is wrong with it.
    row = {_name(name): value for name, value in first.items()}
    has_pair = row.keys() & PROMPT_FIELDS and row.keys() & ANSWER_FIELDS
    return bool(has_pair) or any(_lists_objects(row.get(x)) for x in MESSAGE_FIELDS)


def has_held_out_chats(path: Path) -> bool:
    """Whether a folder has shards that are named for training, and others for validation."""
    return bool(split_shards(path, list(filter(holds_chats, data_files(path))))[1])


def read_chats(path: Path, held_out: bool = False) -> list[Chat]:
    """Read each row of a table, or of a folder of shards, as a chat.

    Of a folder of splits, the training shards are read, or with `held_out` those to validate on.
    """
    chats, files = [], {file: holds_chats(file) for file in data_files(path)}
    if others := [file.name for file, has_chats in files.items() if not has_chats]:
        message = "%s: skipped %d files that hold no chats, such as %s"
        logging.getLogger(__name__).warning(message, path, len(others), others[0])
    train, val = split_shards(path, list(filter(files.get, files)))
    for file in val if held_out and val else train:
        for line, row in read_rows(file):
            try:
                chats.append(_chat(_fields(row)))
            except ValueError as error:
                raise ValueError(f"{file}, row {line}: {error}") from None
    return chats


def as_messages(messages: Any) -> Chat:
    """Messages in any of the known layouts, each with a standard role and a string as content."""
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        raise ValueError("the messages must be a list of objects with a role and a content")
    return [_message(message) for message in messages]


def written_out(message: dict[str, Any], keys: tuple[str, ...] = TOOL_KEYS) -> dict[str, Any]:
    """The message with these keys moved into its content as JSON, for a model that lacks them."""
    lines = [message["content"], *(_json(message[key]) for key in keys if message.get(key))]
    kept = {name: value for name, value in message.items() if name not in keys}
    return kept | {"content": "\n".join(filter(None, lines))}


def _name(field: Any) -> str:
    return str(field).strip().lower()


def _fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """The cells that are filled, by their names in lower case. pandas leaves NaN in the others."""
    return {
        _name(name): value
        for name, value in row.items()
        if value not in (None, "") and not (isinstance(value, float) and math.isnan(value))
    }


def _lists_objects(cell: Any) -> bool:
    """Whether a cell is a list of objects or an empty list, itself or as text."""
    return bool(re.match(r"\s*\[\s*[{\]]", str(cell)))


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as JSON, or as Python prints it."""
    if not isinstance(cell, str):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(cell)
    raise ValueError(f"expected a list in JSON, got {cell[:40]!r}")


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(x, dict) and "role" in x for x in value)


def _chat(row: dict[str, Any]) -> Chat:
    def filled(names: tuple[str, ...]) -> list[Any]:
        return [row[name] for name in names if name in row]

    prompts, answers = filled(PROMPT_FIELDS), filled(ANSWER_FIELDS)
    if listed := filled(MESSAGE_FIELDS):
        messages = _parsed(listed[0])
    elif prompts and answers and _are_messages(prompts[0]) and _are_messages(answers[0]):
        messages = prompts[0] + answers[0]
    elif prompts:
        messages = [{"role": "user", "content": "\n\n".join(map(_text, prompts))}]
        messages += [{"role": "assistant", "content": answer} for answer in answers[:1]]
    else:
        raise ValueError("expected messages, or an instruction and its output")
    chat = as_messages(messages)
    if row.get("system") and all(message["role"] != "system" for message in chat):
        chat.insert(0, {"role": "system", "content": _text(row["system"])})
    if chat and _lists_objects(row.get("tools")) and (tools := _parsed(row["tools"])):
        chat[0]["tools"] = tools
    return chat


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """Other keys, such as `tool_calls`, are kept for the chat template."""
    fields = {name: value for name, value in message.items() if value is not None}
    role, content = fields.pop("from", None), fields.pop("value", "")
    if not isinstance(role := fields.get("role", role), str):
        raise ValueError("a message has no role")
    if "content" not in message and "value" not in message and "tool_calls" not in message:
        raise ValueError("a message has no content")
    role = ROLES.get(role.lower(), role.lower())
    return fields | {"role": role, "content": _text(fields.get("content", content))}


def _text(value: Any) -> str:
    """A content's parts are joined. Any other value that is no string is written as JSON."""
    is_parts = isinstance(value, list) and all(isinstance(x, dict) and "type" in x for x in value)
    if is_parts and any(part["type"] in ("text", "image", "image_url", "audio") for part in value):
        if any(part["type"] != "text" for part in value):
            raise ValueError("a message has a part that is not text")
        value = "".join(_text(part.get("text") or "") for part in value)
    text = value if isinstance(value, str) else _json(value)
    text.encode()  # Refuses half of a surrogate pair.
    return text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
