"""A run's best weights as one small file, which commands read as they read the run's folder."""

from pathlib import Path

from fnlab import checkpoint
from fnlab.core.tree import Tree
from fnlab.loop.run import Row, Run
from fnlab.train.experiment import stored_config

VERSION = 1
# What scoring needs, besides the model: the tokenizer, and the way to the validation split.
KEPT = (
    *("system", "config", "model", "saved_tokenizer"),
    *("data", "val_data", "data_digest", "val_digest", "text_field", "token_dtype", "split_by"),
)


def open_trained(path: Path, system: str) -> tuple[Row, Tree]:
    """The config and the best checkpoint of a run's folder, or what an export holds of them."""
    if not path.is_file():
        return stored_config(path, system), Run(path).load_healthy(best=True)
    saved = checkpoint.load(path)
    if not (isinstance(saved, dict) and "export" in saved and saved["config"]["system"] == system):
        raise ValueError(f"{path} is not an export of {system}: give one, or a run's folder")
    if saved["export"] > VERSION:
        raise ValueError(f"{path} is an export of version {saved['export']}: upgrade fnlab")
    return saved["config"], saved


def export_weights(path: Path, config: Row, weights: dict[str, Tree]) -> None:
    """Write a new file that holds `weights` and the part of the config that goes with them."""
    if path.exists(follow_symlinks=False):
        raise ValueError(f"{path} exists: choose another name")
    kept = {name: config[name] for name in KEPT if name in config}
    checkpoint.save(path, {"export": VERSION, "config": kept, **weights})
