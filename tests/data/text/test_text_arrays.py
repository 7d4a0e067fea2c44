from pathlib import Path

import numpy as np
import pytest
import torch

from fnlab.data.text import token_arrays
from fnlab.data.text.corpus import load_text
from fnlab.data.text.tokenizer import ByteTokenizer, IdTokenizer

IDS = np.random.default_rng(0).integers(50_257, size=1000)
LLM_C_HEADER = np.array([20240520, 1, len(IDS), *[0] * 253], "<i4").tobytes()
SAVERS = {
    "plain.npy": lambda path: np.save(path, IDS),
    "big-endian.npy": lambda path: np.save(path, IDS.astype(">i4")),
    "columns.npy": lambda path: np.save(path, np.asfortranarray(IDS.reshape(20, 50))),
    "plain.bin": lambda path: IDS.astype("<u2").tofile(path),
    "header.bin": lambda path: path.write_bytes(LLM_C_HEADER + IDS.astype("<u2").tobytes()),
    "plain.pt": lambda path: torch.save(torch.tensor(IDS), path),
    "list.pt": lambda path: torch.save(IDS.tolist(), path),
    "dict.pt": lambda path: torch.save({"ids": torch.tensor(IDS)[None], "note": "x"}, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_formats(tmp_path, monkeypatch, name):
    monkeypatch.setattr(token_arrays, "CHUNK", 300)
    SAVERS[name](tmp_path / name)
    corpus = load_text(tmp_path / name)
    assert corpus.tokens.dtype == np.uint16
    assert corpus.tokens.tolist() == IDS.tolist()
    assert corpus.tokenizer == IdTokenizer(IDS.max() + 1)
    assert (corpus.documents, corpus.val_start) == (1, 900)


def test_shards_are_joined_in_order_and_validation_stays_apart(tmp_path):
    parts = {"train_2": IDS[:400], "train_10": IDS[400:900], "val_0": IDS[900:]}
    for name, ids in parts.items():
        ids.astype("<u2").tofile(tmp_path / f"web_{name}.bin")
    (tmp_path / "README.md").write_text("About")
    train, val = load_text(tmp_path).split(8)
    assert (train.tolist(), val.tolist()) == (IDS[:900].tolist(), IDS[900:].tolist())


def test_small_ids_are_bytes(tmp_path):
    np.array(list(b"one two three"), "<u2").tofile(path := tmp_path / "a.bin")
    corpus = load_text(path)
    assert (corpus.tokenizer, corpus.tokens.dtype) == (ByteTokenizer(), np.uint8)
    assert load_text(path, vocab_size=256).tokenizer.separator is None
    assert load_text(path, vocab_size=70_000).tokens.dtype == np.uint32


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [
        (IDS, "uint32"),
        (IDS * 3, "uint32"),
        (IDS % 65, "uint32"),
        (IDS, "int64"),
        (np.resize(IDS[:999] % 65, 4000), "uint8"),
        (np.array(list(b"Friends, Romans, countrymen, lend me your ears")), "uint8"),
    ],
)
def test_a_bin_of_another_dtype_is_not_misread(tmp_path, ids, dtype):
    ids.astype(dtype).tofile(path := tmp_path / "a.bin")
    with pytest.raises(ValueError, match=f"looks like {dtype} .*token_dtype"):
        load_text(path)
    assert load_text(path, token_dtype=dtype).tokens.tolist() == ids.tolist()


@pytest.mark.parametrize(
    ("name", "save", "options", "message"),
    [
        ("a.npy", lambda path: np.save(path, [0.5]), {}, "float64 values"),
        ("a.npy", lambda path: np.save(path, [3, -100]), {}, "holds -100"),
        ("a.npy", lambda path: np.save(path, [{}]), {}, "cannot read .*a.npy"),
        ("a.npy", Path.touch, {}, "cannot read .*a.npy"),
        ("a.npy", SAVERS["plain.npy"], {"vocab_size": 500}, "outside a vocabulary of 500"),
        ("a.npy", SAVERS["plain.npy"], {"tokenizer": ByteTokenizer()}, "vocabulary of 256"),
        ("a.npy", SAVERS["plain.npy"], {"tokenizer": "bpe"}, "trained on text"),
        ("a.bin", lambda path: path.write_bytes(b"abc"), {}, "not whole uint16"),
        ("a.bin", SAVERS["plain.bin"], {"token_dtype": "uint32"}, "check token_dtype"),
        ("a.bin", SAVERS["plain.bin"], {"token_dtype": "float"}, "is one of uint8"),
        ("a.bin", SAVERS["plain.pt"], {}, "not raw ids"),
        ("a.bin", Path.touch, {}, "is empty"),
        ("a.pt", Path.touch, {}, "is damaged"),
        ("a.pt", lambda path: torch.save(Path(), path), {}, "objects other than tensors"),
        ("a.pt", lambda path: torch.save("text", path), {}, "one tensor"),
        ("a.pt", lambda path: torch.save(dict.fromkeys("xy", torch.ones(1)), path), {}, "x, y"),
    ],
)
def test_bad_arrays(tmp_path, name, save, options, message):
    save(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path / name, **options).split(8)


def test_a_pt_file_from_before_the_zip_format_says_how_to_convert_it(tmp_path):
    torch.save(torch.tensor(IDS), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"not in the zip format.*save it again"):
        load_text(tmp_path / "old.pt")
