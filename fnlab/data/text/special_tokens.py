"""Loading a tokenizer so that the spelling of a special token, such as `</s>`, is ordinary text."""

import json
from typing import Any

from fnlab.core.extras import require


def plain_text_backend(spec: str) -> Any:
    """The `tokenizers.Tokenizer` of a `tokenizer.json`, for which no text spells a special token.

    The package's own `encode_special_tokens` is not enough: T5's and XLM-R's models also have
    `</s>` among their pieces, and find it there. So each special token is renamed, and keeps its
    id. One that is a single character, as CLIP's padding `!` may be, is also a letter and stays.
    """
    fields = json.loads(spec)
    model, renamed = fields["model"], dict[str, str]()
    for token in fields.get("added_tokens", []):
        if token["special"] and len(token["content"]) > 1:
            renamed[token["content"]] = token["content"] = f"\0special {token['id']}\0"
    if isinstance(model["vocab"], list):  # Unigram's pieces, with their scores.
        model["vocab"] = [(renamed.get(piece, piece), score) for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): i for piece, i in model["vocab"].items()}
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            (left, right)
            for left, right in pairs
            if renamed.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
    backend = require("tokenizers").Tokenizer.from_str(json.dumps(fields))
    backend.encode_special_tokens = True
    return backend
