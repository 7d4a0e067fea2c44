"""A pretrained image model, whose features say how alike two sets of pictures are."""

import numpy as np
import torch
from torch import Tensor

from fnlab.core.extras import require
from fnlab.data.batching import in_order
from fnlab.data.images.files import to_image
from fnlab.data.images.pretrained import full_name, loading, require_weights

PICTURES_PER_BATCH = 16


class Judge:
    """A transformers image model with its own preprocessing, given by hub name or by folder."""

    def __init__(self, name: str, device: torch.device | str = "cpu") -> None:
        name, transformers = full_name(name), require("transformers")
        with loading(transformers, "judge", name):
            model, info = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
            # A classifier's checkpoint has no pooler, and the features do not use it.
            require_weights(key for key in info["missing_keys"] if "pooler" not in key)
            self.model = getattr(model, "vision_model", model).to(device).eval()
            if self.model.main_input_name != "pixel_values":
                raise ValueError("it is not an image model")
            self.processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.device = device

    @torch.no_grad()
    def features(self, pixels: np.ndarray) -> Tensor:
        """The last hidden state of uint8 pictures `[n, 1 or 3, H, W]`, averaged over positions."""
        features = []
        for rows in in_order(len(pixels), PICTURES_PER_BATCH):
            images = [to_image(x).convert("RGB") for x in pixels[rows]]
            inputs = self.processor(images=images, return_tensors="pt").to(self.device)
            hidden = self.model(**inputs).last_hidden_state
            # A convolutional network gives [n, size, H, W], and a transformer [n, tokens, size].
            features.append(hidden.mean((2, 3) if hidden.ndim == 4 else 1).cpu())
        return torch.cat(features)
