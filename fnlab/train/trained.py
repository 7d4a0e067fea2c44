"""The base class of trained models."""

import os
from pathlib import Path
from typing import Any

from fnlab.checkpoint.exports import export_path, save_safetensors, suffix_of
from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.tree import Tree
from fnlab.loop.run import SUMMARY, Run
from fnlab.train.configs import read_config


class TrainedModel:
    """The weights of a run or an export, ready to use. `fnlab.load_model` returns one.

    Each system has a subclass, which adds `evaluate` and its way to use the model.

    Args:
        path: A run's folder, or an exported file.
        device: A device's name. `"auto"` is the accelerator if there is one.

    Attributes:
        path: The run's folder or the export. The model itself may be given in its place, as in
            `init_from=model`.
        device: The `torch.device` that `params` are on.
        config: The run's `config.json`, with every option that it was trained with.
        summary: The run's `summary.json`. It is empty for an export or an unfinished run.
        params: The parameters that the model uses, as a dict of tensors.
    """

    def __init__(self, path: str | os.PathLike[str], device: str = "auto") -> None:
        self.path, self.device = Path(path).expanduser(), find_device(device)
        self.config = read_config(self.path)
        self.summary = Run(self.path).summary() if (self.path / SUMMARY).exists() else {}
        self.params = tree.to(self.load_params(), self.device)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from {self.path}, on {self.device}>"

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def load_params(self) -> Tree:
        """Read the parameters to use: by default, those of the best healthy checkpoint."""
        return Run(self.path).load_healthy(best=True)["params"]

    def initial_params(self, fresh: Tree) -> Tree:
        """The parameters that a new run starts from when `--init_from` names this one.

        Args:
            fresh: The new run's own initial parameters.

        Returns:
            By default `params`, which must have the names and shapes of `fresh`.
        """
        tree.check_like(self.params, fresh, f"the model of {self.path}")
        return tree.map(lambda new, old: old, fresh, self.params)

    def export(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Write `params` as safetensors, for other programs to read.

        Args:
            out: A new `.safetensors` file. By default, `export.safetensors` in the run's folder.

        Returns:
            The file's path.
        """
        path = export_path(self.path, out, "export.safetensors")
        if suffix_of(path) != ".safetensors":
            raise ValueError(f"cannot write {path}: give --out a name that ends in .safetensors")
        save_safetensors(path, self.config, self.params)
        return path

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        """Score the model.

        Args:
            data: What to score. By default, the run's own validation split.

        Returns:
            The scores by name.
        """
        raise ValueError(f"the system {self.config['system']} defines no evaluate")
