"""Loading a pretrained autoencoder or text encoder, which is given by hub name or by folder."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from fnlab.data.folders import list_files


def full_name(name: Path | str) -> str:
    """A hub name as it is, and a folder's absolute path, so that a run finds it from anywhere."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)


def model_files(name: str) -> list[Path]:
    """The files of a model in a folder. A model on the hub has none, and counts by its name."""
    return list_files(Path(name)) if Path(name).is_dir() else []


@contextmanager
def loading(library: ModuleType, what: str, name: str) -> Iterator[None]:
    """Keep a Hugging Face library quiet, and turn its failures into one short `ValueError`."""
    logging = library.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # The hub, the configs and the weight formats raise many kinds.
        cause = str(error).strip().partition("\n")[0][:200]
        if isinstance(error, OSError) and not Path(name).is_dir():
            cause = "no such folder, and no such model that can be fetched from Hugging Face"
        raise ValueError(f"cannot load the {what} {name}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def require_weights(missing: Iterable[str]) -> None:
    """Refuse a model that the library would silently complete with random weights."""
    if names := sorted(missing):
        raise ValueError(f"its weights lack {names[0]}")
