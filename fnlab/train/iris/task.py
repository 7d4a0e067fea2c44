"""Captioned images or latents, made ready for IRIS to train on."""

from dataclasses import asdict, replace

import numpy as np
import torch

from fnlab.data.images.buckets import Buckets
from fnlab.data.images.captioned import load_captioned
from fnlab.data.images.encoders import Encoders
from fnlab.data.images.examples import Examples
from fnlab.data.images.splits import SPLIT_VERSION
from fnlab.data.images.vocabulary import Vocabulary
from fnlab.train.configs import (
    Config,
    base_config,
    describe_readers,
    describe_split,
    resumed_config,
    splits_by_content,
    uses_legacy_readers,
)
from fnlab.train.iris.options import IrisOptions

SHOWN_CAPTIONS = 3
DEFAULT_MAX_ASPECT = 3.0


class ImageTask:
    """Training and validation examples, with the encoders that made them.

    Args:
        options: They name the data and the encoders.
        device: Where pretrained encoders run.
        stored: The config of a finished run, whose split is wanted for scoring.
    """

    def __init__(
        self, options: IrisOptions, device: torch.device | str, stored: Config | None = None
    ) -> None:
        resumed, base = resumed_config(options), None if stored else base_config(options)
        own = stored or resumed
        by_content, legacy = splits_by_content(own), uses_legacy_readers(own)
        # A newer split than the base run's would validate on images that its weights trained on.
        split_of = own or (base if splits_by_content(base) else None)
        split_version = split_of.get("split_version", 1) if split_of else SPLIT_VERSION
        # A run that has no buckets goes on with squares, even if it cropped its images to them.
        is_square = own and not own["encoders"].get("buckets")
        max_aspect = options.max_aspect or (1.0 if is_square else DEFAULT_MAX_ASPECT)
        if earlier := stored or base or (resumed if options.init_from else None):
            encoders = Encoders.from_config(earlier, buckets=None)  # Those follow from the data.
        else:
            encoders = Encoders(**options.given("vae", "text_encoder", "image_size"))
            if resumed:
                encoders = replace(encoders, version=Encoders.from_config(resumed).version)
        self.train, self.val, self.encoders = load_captioned(
            options.data,
            options.val_data,
            encoders,
            device=device,
            max_aspect=max_aspect,
            by_content=by_content,
            split_version=split_version,
            legacy=legacy,
            **options.given("num_samples", "num_workers"),
        )
        if base and self.encoders.words and self.train.captions:
            self._add_new_words()
        self.described = {
            "encoders": asdict(self.encoders),
            **describe_split(by_content),
            **({"split_version": split_version} if split_version > 1 else {}),
            **describe_readers(legacy),
            "data_digest": self.train.digest,
            "val_digest": self.val.digest,
        }

    def __str__(self) -> str:
        """What was read, for the start of a run."""
        channels, height, width = self.train.x.shape[1:]
        sizes = f"{height} by {width}"
        if isinstance(self.train.x, Buckets):
            sizes = ", ".join(f"{x.shape[3]} by {x.shape[2]}" for x in self.train.x.arrays)
        if self.train.x.dtype == np.uint8:
            kind = f"{'Grey' if channels == 1 else 'Colour'} images of {sizes} pixels"
        else:
            kind = f"Latents of {sizes} with {channels} channels"
        counts = f"{kind}: {len(self.train):,} to train on, and {len(self.val):,} to validate on."
        if not self.train.captions:
            return f"{counts}\nTheir text is given as embeddings."
        if not any(self.train.captions):
            return f"{counts}\nThey have no captions, so the model is trained unconditionally."
        shown = ", ".join(repr(x[:80]) for x in self.train.some_captions(SHOWN_CAPTIONS))
        return f"{counts}\nDifferent captions: {len(self.train.captions):,}, such as {shown}."

    def _add_new_words(self) -> None:
        """Append the new captions' words to the earlier run's, whose ids stay as they were."""
        ids = np.unique(self.train.caption_ids[self.train.rows])
        seen = Vocabulary.build(self.train.captions[i] for i in ids)
        self.encoders = replace(
            self.encoders,
            words=tuple(dict.fromkeys([*self.encoders.words, *seen.words])),
            text_length=max(self.encoders.text_length or 0, seen.length),
        )
        self.train, self.val = self._encoded_again(self.train), self._encoded_again(self.val)

    def _encoded_again(self, examples: Examples) -> Examples:
        text, mask = self.encoders.text(examples.captions)
        return replace(examples, text=text, mask=mask)
