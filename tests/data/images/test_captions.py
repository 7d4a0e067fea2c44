import json

import pytest

from fnlab.data import find_splits
from fnlab.data.images.captions import find_images


def write(folder, *files):
    """Each file is "name" or "name=text"."""
    for file in files:
        name, _, text = file.partition("=")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def found(folder, **options):
    images = find_images(folder, **options)
    return [(path.name, text) for path, texts in images.items() for text in texts]


COCO = {
    "images": [{"id": 7, "file_name": "b.JPG"}, {"id": 3, "file_name": "a.png"}, {"id": 4}],
    "annotations": [{"image_id": 3, "caption": "red cat"}, {"image_id": 7, "caption": "small dog"}],
}
KARPATHY = {
    "images": [
        {"filename": "a.png", "split": "train", "sentences": [{"raw": "red cat", "tokens": []}]},
        {"filename": "b.JPG", "split": "val", "sentences": [{"raw": "small dog", "tokens": []}]},
    ]
}
PAIR = ["Images/a.png", "Images/b.JPG"]


@pytest.mark.parametrize(
    "files",
    [
        ["red_cat/a.png", "small dog/b.JPG", "red_cat/._a.png", "__MACOSX/c.png", "README.txt"],
        ["unzipped/red/cat/a.png", "unzipped/small/dog/b.JPG"],
        ["test/red_cat/a.png", "train/small_dog/b.JPG"],
        ["a.png", "a.txt=\ufeff red\r\ncat\x00\n", "b.JPG", "b.JPG.caption=small dog"],
        ["x/a.png", "x/A.TXT=red cat", "x/b.JPG", "x/b.caption=small dog", "x/b.txt=tags"],
        ["a.png", "b.JPG", "metadata.csv=file,text\nb.jpg,small dog\n./a.png,red cat"],
        [*PAIR, "captions.txt=image,caption\na.png,red cat\nb.JPG,small dog\nabsent.png,hen"],
        [
            *PAIR,
            "results.csv=image_name| comment_number| comment\na.png| 0| red cat\n"
            "b.JPG| 0| small dog\nb.JPG| 1 broken",
        ],
        [
            *PAIR,
            "text/F.token.txt=a.png#0\tred cat\nb.JPG#0\tsmall dog",
            "text/F.lemma.token.txt=a.png#0\tcat",
            "text/trainImages.txt=a.png",
        ],
        [*PAIR, "descriptions.txt=a red cat\nb small dog"],
        [*PAIR, "labels.csv=id,breed,width\na,red cat,3\nb,small dog,4", "notes.txt=\0"],
        [*PAIR, "x.tsv=path\ttitle\n/mnt/Images/a.png\tred cat\n/mnt/Images/b.JPG\tsmall dog"],
        [*PAIR, f"annotations/captions.json={json.dumps(COCO)}", "annotations/instances.json={"],
        [*PAIR, f"dataset.json={json.dumps(KARPATHY)}"],
        [*PAIR, 'meta.json={"a.png": ["red cat"], "b": {"caption": "small dog"}}'],
        [*PAIR, 'Images/a.json={"caption": "red cat"}', 'Images/b.json={"prompt": "small dog"}'],
        ["1_red cat/a.png", "1_small dog/b.JPG"],
        [
            "red_cat/a.png",
            "small_dog/b.JPG",
            'red_cat/a.json={"shapes": []}',
            "sizes.json={",
            "credits.csv=file,author\na.png,Ann\nb.JPG,Bo",
            "ids.csv=file,label\na.png,0\nb.JPG,1",
        ],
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


def test_coco_splits_find_their_own_annotations(tmp_path):
    other = COCO | {"annotations": [{"image_id": 3, "caption": "hen"}]}
    write(tmp_path, "train2017/a.png", "val2017/a.png")
    write(tmp_path / "annotations", f"captions_train2017.json={json.dumps(COCO)}")
    write(tmp_path / "annotations", f"captions_val2017.json={json.dumps(other)}")
    assert list(map(found, find_splits(tmp_path))) == [[("a.png", "red cat")], [("a.png", "hen")]]


@pytest.mark.parametrize(
    ("files", "captions"),
    [
        (["img/3_red cat/a.png", "img/2_dog/b.png"], ["dog"] * 2 + ["red cat"] * 3),
        (["2_cat/a.png", "2_cat/a.txt=kitten"], ["kitten"] * 2),
        (["1_cat/a.png", "2_dog/b.png"], ["1 cat", "2 dog"]),
        (["003_cat/a.png", "010_dog/b.png"], ["003 cat", "010 dog"]),
        (["cat_photos/a.png", "dog_photos/b.png"], ["cat photos", "dog photos"]),
        (["a.png", "b.png"], ["", ""]),
        (["Images/a.png", "sizes.csv=file,width,height\na.png,3,4"], [""]),
    ],
)
def test_what_the_names_of_folders_mean(tmp_path, files, captions):
    write(tmp_path, *files)
    assert [caption for _, caption in found(tmp_path)] == captions


def test_earlier_runs_keep_their_captions(tmp_path):
    write(tmp_path, "3_cat/a.png", "captions.txt=image,caption\na.png,kitten")
    assert found(tmp_path, legacy=True) == [("a.png", "3 cat")]


def test_advice_on_ambiguous_tables_works(tmp_path):
    write(tmp_path, "a.png", "x.csv=file,short,long\na.png,cat,red cat", "y.csv=file,z\na.png,hen")
    with pytest.raises(ValueError, match="any of short, long; name that column 'text'"):
        found(tmp_path)
    write(tmp_path, "x.csv=file,short,text\na.png,cat,red cat")
    with pytest.raises(ValueError, match="put 'captions' in the name"):
        found(tmp_path)
    assert found(tmp_path / "y.csv") == [("a.png", "hen")]
    (tmp_path / "x.csv").rename(tmp_path / "x_captions.csv")
    assert found(tmp_path) == [("a.png", "red cat")]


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
        ([], "does not exist"),
        (["notes.txt"], "holds no images"),
        (["a.png", "cat/b.png"], "a.png has no caption"),
        (["a.png", "a.txt=cat", "b.png", "c.png"], r"b.png has no caption \(nor have 1 more"),
        ([*PAIR, "captions.txt=image,caption\na.png,cat"], "b.JPG has no caption"),
        ([*PAIR, "captions.txt=image,caption\nc.png,cat"], "gives no caption for any image"),
        (["a.png", "a.txt= \n"], "a.txt is empty"),
        (["a.png", "metadata.csv=file,text\nb.png,cat"], "line 2: there is no image 'b.png'"),
        (["cat/a.png", "metadata.csv=file,text"], "lists no images"),
    ],
)
def test_faults_are_named(tmp_path, files, message):
    write(tmp_path / "data", *files)
    with pytest.raises(ValueError, match=message):
        find_images(tmp_path / "data")


@pytest.mark.parametrize(
    ("train", "held_out"),
    [("Training", "Test"), ("seg_train", "seg_test"), ("pets/data/train", "pets/data/valid")],
)
def test_splits_of_other_names_and_depths(tmp_path, train, held_out):
    write(tmp_path, "README.md", f"{train}/a.png", f"{held_out}/b.png")
    write((tmp_path / train).parent, "labels.csv=id,breed\na,pug\nb,collie")
    parts = find_splits(tmp_path)
    assert list(map(found, parts)) == [[("a.png", "pug")], [("b.png", "collie")]]
    assert find_splits(tmp_path, legacy=True) == (tmp_path, None)


@pytest.mark.parametrize(
    ("files", "captions"),
    [
        (["img_align/1.jpg", "list_eval_partition.txt=1.jpg 0", "identity.txt=1.jpg 7"], [""]),
        (["a.png", "labels.txt=a.png 3"], ["3"]),
        (["a.png", "a.txt=0 0.5 0.5 0.2 0.3\n1 0.1 0.1 0.1 0.1"], [""]),
        (["images/3.png", "captions/3.txt=a cat of 3\na pet"], ["a cat of 3", "a pet"]),
        (["cat/a.png", "dog/b.png", "labels/a.txt=Car 0 1", "labels/b.txt=Van 0"], ["cat", "dog"]),
        (["a.png", "sample_submission.csv=id,label\na,0"], [""]),
        (["img/3_x/a.png", "img/3_x/a.txt=my cat", "reg/1_cat/b.png"], ["my cat"] * 3 + ["cat"]),
    ],
)
def test_which_annotations_are_captions(tmp_path, files, captions):
    write(tmp_path, *files)
    assert [caption for _, caption in found(tmp_path)] == captions
