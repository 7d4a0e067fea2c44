"""Telling whether `--init_from` names a transformers model or an earlier run."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fnlab.loop.run import Run
from fnlab.train.options import resumed_folder

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def with_pretrained(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options, with an `init_from` that names a transformers model moved to `pretrained`."""
    name = given.get("init_from")
    if not name or not _is_pretrained(name) or _resumes_from_a_run(given):
        return given
    if given.get("pretrained"):
        raise ValueError("--init_from names a transformers model already: leave out --pretrained")
    others = {option: value for option, value in given.items() if option != "init_from"}
    return others | {"pretrained": str(Path(name).resolve()) if Path(name).exists() else name}


def _is_pretrained(name: str) -> bool:
    path = Path(name)
    if path.exists():
        with suppress(OSError, ValueError, TypeError):
            return "model_type" in json.loads((path / "config.json").read_bytes())
        return False
    # A name such as runs/plyas is a mistyped path, and is not looked up on the hub.
    is_in_local_folder = len(path.parts) > 1 and path.parent.exists()
    return bool(HUB_NAME.fullmatch(name)) and not is_in_local_folder and path.suffix != ".msgpack"


def _resumes_from_a_run(given: Mapping[str, Any]) -> bool:
    """A resumed command may repeat the name of an earlier run that has since been deleted."""
    origin = resumed_folder(given.get("resume"), given.get("output_dir"))
    if origin is None or not Run(origin).exists():
        return False
    config = Run(origin).config()
    options = config.get("options", config)  # A sweep keeps its options apart.
    return bool(options.get("init_from")) or not options.get("pretrained")
