"""Table rows that hold chats: lists of messages, or an instruction with its answer."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab.data.folders import list_files
from fnlab.data.tables import is_table, read_rows

type Chat = list[dict[str, Any]]  # Messages, each with a `role` and a `content`.

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "prompt", "question", "input", "context")
ANSWER_FIELDS = ("output", "completion", "response", "answer")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


def holds_chats(path: Path) -> bool:
    """Whether a table's first row is a chat. A folder goes by its largest file but a README."""
    try:
        files = _data_files(path)
        largest = max(files, key=lambda file: file.stat().st_size)
        row = _fields(next(read_rows(largest))[1]) if is_table(largest) else {}
    except ValueError, OSError, StopIteration:
        return False  # The reader of plain text says what is wrong with it.
    has_pair = row.keys() & PROMPT_FIELDS and row.keys() & ANSWER_FIELDS
    return bool(has_pair) or any(str(row.get(name)).startswith("[{") for name in MESSAGE_FIELDS)


def read_chats(path: Path) -> list[Chat]:
    """Read each row of a table, or of a folder of shards, as a chat."""
    chats, files = [], {file: holds_chats(file) for file in _data_files(path)}
    if others := [file.name for file, has_chats in files.items() if not has_chats]:
        message = "%s: skipped %d files that hold no chats, such as %s"
        logging.getLogger(__name__).warning(message, path, len(others), others[0])
    for file in filter(files.get, files):
        for line, row in read_rows(file):
            try:
                chats.append(_chat(_fields(row)))
            except ValueError as error:
                raise ValueError(f"{file}, row {line}: {error}") from None
    return chats


def _data_files(path: Path) -> list[Path]:
    return [x for x in list_files(path) if x.stem.lower() != "readme"] if path.is_dir() else [path]


def _fields(row: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in row.items()}


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(x, dict) and "role" in x for x in value)


def _chat(row: dict[str, Any]) -> Chat:
    def filled(names: tuple[str, ...]) -> list[Any]:
        return [row[name] for name in names if row.get(name) not in (None, "")]

    prompts, answers = filled(PROMPT_FIELDS), filled(ANSWER_FIELDS)
    if listed := filled(MESSAGE_FIELDS):
        messages = json.loads(listed[0]) if isinstance(listed[0], str) else listed[0]
    elif prompts and answers and _are_messages(prompts[0]) and _are_messages(answers[0]):
        messages = prompts[0] + answers[0]
    elif prompts:
        messages = [{"role": "user", "content": "\n\n".join(map(_text, prompts))}]
        messages += [{"role": "assistant", "content": answer} for answer in answers[:1]]
    else:
        raise ValueError("expected messages, or an instruction and its output")
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        raise ValueError("the messages must be a list of objects with a role and a content")
    chat = [_message(message) for message in messages]
    if row.get("system") and all(message["role"] != "system" for message in chat):
        chat.insert(0, {"role": "system", "content": _text(row["system"])})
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
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text.encode()  # Refuses half of a surrogate pair.
    return text
