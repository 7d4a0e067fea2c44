"""One split of a set of captioned images or latents, as flow-matching batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fnlab.data.images.buckets import Buckets, group_by_bucket
from fnlab.data.images.codecs import Codec

EMBEDDING_SAMPLE = 1024


@dataclass(frozen=True, eq=False)
class Examples:
    """One split of a set of captioned images or latents, encoded for training.

    The arrays cover the whole set, and `rows` lists the part that belongs to this split.

    Attributes:
        x: uint8 pixels or float latents, `[N, C, H, W]`, or buckets of them.
        text: Each distinct caption as word ids, `[captions, L]`, or embeddings, `[captions, L, D]`.
        mask: bool `[captions, L]`, which is true at real tokens.
        caption_ids: For each row of `x`, its row in `text`.
        rows: The rows of `x` that are in this split.
        captions: The distinct captions as text. It is empty for precomputed embeddings.
        digest: A hash of the whole set's content.
        scale: Latents are divided by this.
        squares: The centre squares of the images, as uint8. Precomputed latents have none.
    """

    x: np.ndarray | Buckets
    text: np.ndarray
    mask: np.ndarray
    caption_ids: np.ndarray
    rows: np.ndarray
    captions: Sequence[str]
    digest: str
    scale: float
    squares: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def groups(self, limit: int | None = None) -> list[np.ndarray]:
        """The indices of the first `limit` examples, grouped by the shape of their pictures."""
        rows = self.rows[:limit]
        if isinstance(self.x, Buckets):
            return group_by_bucket(self.x.ids[rows])
        return [np.arange(len(rows))]

    def batch(self, indices: np.ndarray) -> dict[str, Any]:
        """The flow-matching batch of the examples at `indices`, which are below `len(self)`."""
        rows = self.rows[indices]
        x, ids = torch.from_numpy(self.x[rows]), self.caption_ids[rows]
        condition = {"text": torch.tensor(self.text[ids]), "mask": torch.tensor(self.mask[ids])}
        x = Codec().encode(x) if x.dtype == torch.uint8 else x / self.scale
        return {"x": x, "condition": condition}

    def mean_embeddings(self) -> np.ndarray:
        """Each caption's mean token embedding, `[n, D]`, for an even sample of the captions."""
        ids = np.unique(self.caption_ids[self.rows])
        ids = ids[self.mask[ids].any(1)]
        sample = ids[:: max(1, len(ids) // EMBEDDING_SAMPLE)]
        means = [self.text[i][self.mask[i]].mean(0) for i in sample]
        return np.stack(means or [np.zeros(self.text.shape[2], np.float32)])

    def some_captions(self, count: int) -> list[str]:
        """Up to `count` distinct captions, spaced evenly in alphabetical order."""
        ids = np.unique(self.caption_ids[self.rows]).tolist() if self.captions else []
        count = min(count, len(ids))
        return [self.captions[ids[(2 * i + 1) * len(ids) // (2 * count)]] for i in range(count)]
