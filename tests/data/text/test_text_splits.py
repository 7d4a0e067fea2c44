import json

import numpy as np
import pytest

from fnlab.data import load_text
from fnlab.data.text import splits as text_splits


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(text_splits, "CHUNK", 257)


def prose(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("abcdefgh "), length - 1)) + "."


def corpus(path, documents, **options):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return load_text(path, text_field="text", **options)


def texts(tokens):
    return [part.decode() for part in bytes(tokens).split(b"\xff") if part]


@pytest.mark.parametrize("documents", [[prose(0, 2000)], [prose(i, 300) for i in range(9)]])
def test_one_document_or_distinct_ones_are_cut_at_the_last_tenth(tmp_path, documents):
    whole = corpus(tmp_path / "a", documents)
    train, val = whole.split(8)
    assert len(train) == int(0.9 * len(whole.tokens))
    assert np.array_equal(np.concatenate([train, val]), whole.tokens)


@pytest.mark.parametrize("copies", [2, 3, 10, 40])
@pytest.mark.parametrize("before", [[], ["another document"]])
def test_a_text_that_was_pasted_several_times_does_not_leak(tmp_path, copies, before):
    text = prose(0, 6000)
    whole = corpus(tmp_path / "a", [*before, text * copies])
    train, val = map(bytes, whole.split(8))
    assert 1000 <= len(val) <= 1300 and text.encode().endswith(val)
    assert not any(val[start : start + 200] in train for start in range(0, len(val) - 200, 50))
    assert text[:4500].encode() in train
    assert len(whole.split(8, by_content=False)[0]) == whole.val_start


def test_a_text_of_one_repeated_line_is_cut_in_two_with_a_warning(tmp_path, caplog):
    train, val = corpus(tmp_path / "a", ["the same line\n" * 1000]).split(8)
    assert (len(train), len(val)) == (12_600, 1400)
    assert "repeats itself throughout" in caplog.text


@pytest.mark.parametrize("seed", range(8))
def test_repeated_documents_stay_on_one_side(tmp_path, seed):
    rng = np.random.default_rng(seed)
    distinct = [prose([seed, i], rng.integers(20, 400)) for i in range(30)]
    documents = [distinct[i] for i in rng.permutation(120) % 30]
    whole = corpus(tmp_path / "a", documents)
    train, val = whole.split(8)
    once = "\0".join(dict.fromkeys(documents))
    assert bytes(val).replace(b"\xff", b"\0").decode() == once[int(0.9 * len(once)) :]
    assert not set(texts(train)[:-1]) & set(texts(val)[1:])
    assert np.array_equal(train, whole.tokens[: len(train)])
    assert len(whole.split(8, by_content=False)[0]) == whole.val_start


def test_a_held_out_passage_inside_another_document_is_not_trained_on(tmp_path):
    last, other = prose(0, 300), prose(1, 4000)
    train, val = corpus(tmp_path / "a", [f"<{last}>", other, last]).split(8)
    assert texts(val)[-1] == last
    assert texts(train)[0] == "<>" and other.startswith(texts(train)[1])


def test_the_validation_data_is_taken_out_of_training(tmp_path):
    long, short = prose(0, 3000), "short"
    whole = corpus(tmp_path / "a", ["kept", short, long])
    given = corpus(tmp_path / "b", [long[1000:1700], short])
    train, val = whole.split(8, given)
    assert texts(train) == ["kept", long[:1000] + long[1700:]]
    assert np.array_equal(val, given.tokens)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
@pytest.mark.parametrize("length", [40, 900])
def test_validating_on_the_training_text_is_refused(tmp_path, tokenizer, length):
    documents = [prose(i, length) for i in range(3)]
    whole = corpus(tmp_path / "a", documents, tokenizer=tokenizer)
    with pytest.raises(ValueError, match="has the same text as"):
        whole.split(8, corpus(tmp_path / "b", documents[::-1], tokenizer=whole.tokenizer))


def test_token_arrays_are_compared_too(tmp_path):
    ids = np.random.default_rng(0).integers(1000, size=2000)
    np.save(tmp_path / "all.npy", ids)
    ids[1500:].astype("<u2").tofile(tmp_path / "tail.bin")
    whole = load_text(tmp_path / "all.npy")
    train, _ = whole.split(8, load_text(tmp_path / "tail.bin", tokenizer=whole.tokenizer))
    assert np.array_equal(train, ids[:1500])


def test_boilerplate_is_dropped_and_does_not_shorten_the_validation_part(tmp_path, caplog):
    licence = prose(99, 900)
    whole = corpus(tmp_path / "a", [licence + prose(i, 400) for i in range(40)])
    train, val = whole.split(8)
    assert np.array_equal(val, whole.tokens[whole.val_start :])
    assert licence[:200].encode() not in bytes(train) and prose(0, 400)[9:].encode() in bytes(train)
    assert not caplog.text
