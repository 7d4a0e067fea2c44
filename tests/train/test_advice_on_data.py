"""Data that is refused trains once the refusal's advice is followed."""

import numpy as np
import pytest
from PIL import Image

import fnlab

QUICK = {"num_steps": 1, "width": 48}


def test_other_puzzles_train_as_text_only_when_asked(tmp_path):
    rows = np.random.default_rng(0).integers(10**15, 10**16, (60, 2))
    (path := tmp_path / "pairs.csv").write_text("".join(f"{a}{b}\n" for a, b in rows))
    with pytest.raises(ValueError, match=r"put it in a \.txt file and give --task text"):
        fnlab.train_model("nova", data=path, output_dir=tmp_path / "a")
    path = path.rename(path.with_suffix(".txt"))
    fnlab.train_model("nova", data=path, task="text", output_dir=tmp_path / "b", **QUICK)


def test_images_without_captions_train_unconditionally(tmp_path, caplog):
    (data := tmp_path / "data").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 4, 4), dtype="u1")):
        Image.fromarray(pixels).save(data / f"{i}.png")
    with pytest.raises(ValueError, match="leave out --text_encoder"):
        fnlab.train_model("iris", data=data, output_dir=tmp_path / "a", text_encoder="any")
    model = fnlab.train_model("iris", data=data, output_dir=tmp_path / "b", **QUICK)
    assert "has no captions, so it is unconditional" in caplog.text
    with pytest.raises(ValueError, match="leave out the prompt"):
        model.sample("a cat")
    assert len(model.sample(num=1, steps=1)) == 1
