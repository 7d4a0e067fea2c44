import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fnlab.data import Encoders, load_captioned, load_examples, load_images

NAMES = ["cat", "dog"]


def png(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_parquet(path, seeds):
    table = pa.table(
        {"img": [{"bytes": png(i), "path": None} for i in seeds], "label": [i % 2 for i in seeds]}
    )
    info = {"info": {"features": {"img": {"_type": "Image"}, "label": {"names": NAMES}}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(info)}), path)


def write_folder(folder, seeds):
    folder.mkdir(parents=True)
    for i in seeds:
        (folder / f"{i:03}.png").write_bytes(png(i))
        (folder / f"{i:03}.txt").write_text(NAMES[i % 2])
    return folder


def write_tar(path, seeds):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        archive.add(write_folder(path.parent / f".{path.name}", seeds), ".")


FORMATS = [("parquet", write_parquet), ("tar", write_tar), ("tar.gz", write_tar)]


@pytest.mark.parametrize(("suffix", "write"), FORMATS)
def test_shards_equal_a_folder_and_keep_their_splits(tmp_path, suffix, write):
    (data := tmp_path / "data").mkdir()
    (data / "banner.png").write_bytes(png(99))
    for name, seeds in {"train-2": [0, 1], "train-10": [2, 3], "test-0": [3, 4]}.items():
        write(data / f"{name}.{suffix}", seeds)
    train, val, _ = load_captioned(str(data), None, Encoders())
    assert train.digest == load_images(write_folder(tmp_path / "a", range(4))).digest
    assert val.digest == load_images(data / f"test-0.{suffix}").digest
    assert train.rows.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("suffix", "write"), FORMATS)
def test_a_shard_that_was_cut_short_is_named(tmp_path, suffix, write):
    write(path := tmp_path / f"a.{suffix}", range(4))
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(ValueError, match=f"a.{suffix}"):
        load_images(tmp_path)


def test_repeats_and_captions_of_an_image_stay_on_one_side(tmp_path):
    write_folder(tmp_path / "3_a", range(40))
    write_folder(tmp_path / "5_b", range(40, 60))
    train, val, _ = load_captioned(str(tmp_path), None, Encoders())
    assert len(train) + len(val) == 220
    assert not {x.tobytes() for x in train.x[train.rows]} & {x.tobytes() for x in val.x[val.rows]}


def test_splits_within_a_tar_are_kept_apart_and_scored_alone(tmp_path):
    train = load_images(write_folder(tmp_path / "pets/train", range(4)))
    test = load_images(write_folder(tmp_path / "pets/test", range(4, 7)))
    with tarfile.open(tmp_path / "pets.tar", "w") as archive:
        archive.add(tmp_path / "pets", "pets")
    for data in (tmp_path / "pets", tmp_path / "pets.tar"):
        examples, val, encoders = load_captioned(str(data), None, Encoders())
        assert (examples.digest, val.digest) == (train.digest, test.digest)
        assert load_examples(data, encoders).digest == test.digest


def test_a_test_part_without_labels_does_not_validate(tmp_path):
    write_folder(tmp_path / "train", range(20))
    for file in write_folder(tmp_path / "test", range(20, 23)).glob("*.txt"):
        file.unlink()
    train, val, _ = load_captioned(str(tmp_path), None, Encoders())
    assert (len(train), len(val)) == (19, 1)


def test_failed_downloads_are_passed_over(tmp_path):
    rows = {"jpg": [None, png(0)], "status": ["failed_to_download", "success"]}
    pq.write_table(pa.table(rows), tmp_path / "00000.parquet")
    images = load_images(tmp_path)
    assert (len(images), images.captions) == (1, [""])
