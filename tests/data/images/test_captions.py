import json

import pytest

from fnlab.data.images.captions import find_images, find_splits


def write(folder, *files):
    """Each file is "name" or "name=text"."""
    for file in files:
        name, _, text = file.partition("=")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def found(folder):
    return [(path.name, caption) for path, caption in find_images(folder)]


@pytest.mark.parametrize(
    "files",
    [
        ["red_cat/a.png", "small dog/b.JPG", "red_cat/._a.png", "__MACOSX/c.png", "README.txt"],
        ["unzipped/red/cat/a.png", "unzipped/small/dog/b.JPG"],
        ["test/red_cat/a.png", "train/small_dog/b.JPG"],
        ["a.png", "a.txt=\ufeff red\r\ncat\x00\n", "b.JPG", "b.JPG.caption=small dog"],
        ["x/a.png", "x/A.TXT=red cat", "x/b.JPG", "x/b.caption=small dog", "x/b.txt=tags"],
        ["a.png", "b.JPG", "metadata.csv=file,text\nb.jpg,small dog\n./a.png,red cat"],
        ["a.png", "a.txt=old", "b.JPG", "b.txt=small dog", "metadata.csv=file,text\na.png,red cat"],
    ],
)
def test_layouts(tmp_path, files):
    write(tmp_path, *files)
    assert found(tmp_path) == [("a.png", "red cat"), ("b.JPG", "small dog")]


def test_an_image_appears_once_for_each_distinct_caption(tmp_path):
    row = {"file_name": "a.png", "text": ["café", "cafe\u0301 ", "cut \ud83d"]}
    write(tmp_path, "a.png", f"metadata.jsonl={json.dumps(row)}")
    assert found(tmp_path) == [("a.png", "café"), ("a.png", "cut")]


def test_one_table_above_the_splits(tmp_path):
    table = "metadata.csv=file,text\ntrain/a.png,cat\nval/b.png,dog"
    write(tmp_path, "train/a.png", "val/b.png", table)
    train, held_out = find_splits(tmp_path)
    assert (found(train), found(held_out)) == ([("a.png", "cat")], [("b.png", "dog")])


@pytest.mark.parametrize(
    ("files", "train", "held_out"),
    [
        (["cat/a.png"], "", None),
        (["Train/cat/a.png"], "Train", None),
        (["train/cat/a.png", "test/cat/a.png", "val/cat/a.png"], "train", "val"),
        (["train/a.png", "plane/a.png"], "", None),
    ],
)
def test_splits(tmp_path, files, train, held_out):
    write(tmp_path, *files)
    assert find_splits(tmp_path) == (tmp_path / train, held_out and tmp_path / held_out)


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, "elsewhere/a.png", "data/dog/b.png")
    (tmp_path / "data/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/dog/up").symlink_to(tmp_path / "data")
    assert found(tmp_path / "data") == [("a.png", "cat"), ("b.png", "dog")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "is not a folder"),
        (["notes.txt"], "holds no images"),
        (["a.png", "cat/b.png"], "a.png has no caption"),
        (["a.png", "a.txt=cat", "b.png", "c.png"], r"b.png has no caption \(nor have 1 more"),
        (["a.png", "a.txt= \n"], "a.txt is empty"),
        (["a.png", "metadata.csv=file,text\nb.png,cat"], "line 2: there is no image 'b.png'"),
        (["cat/a.png", "metadata.csv=file,text"], "lists no images"),
    ],
)
def test_faults_are_named(tmp_path, files, message):
    write(tmp_path / "data", *files)
    with pytest.raises(ValueError, match=message):
        find_images(tmp_path / "data")
