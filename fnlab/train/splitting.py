"""How a run's config records the way that its data was split. This module loads without torch.

New runs split by content. Those of release 0.1.0 record nothing, and keep the split that they had.
"""

from collections.abc import Mapping
from typing import Any

from fnlab.train.options import TrainOptions
lazy from fnlab.loop.run import Run


def resumed_config(options: TrainOptions) -> dict[str, Any] | None:
    """The config of the run that the options resume, or None for a new run."""
    return Run(options.origin).config() if options.origin and Run(options.origin).exists() else None


def splits_by_content(config: Mapping[str, Any] | None) -> bool:
    """Whether the run with this stored config, or with None a new run, splits by content."""
    return config is None or config.get("split_by") == "content"


def describe_split(by_content: bool) -> dict[str, str]:
    """The entry for a run's config."""
    return {"split_by": "content"} if by_content else {}
