import json
import pickle

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from fnlab.data.text import subwords
from fnlab.data.text.subwords import load_tokenizer, train_bpe
from fnlab.data.text.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer

TEXT = " the café in 東京 serves  tea 🍵\n\tand <|endoftext|> the rest\xad\x7f\n"


def bpe():
    return train_bpe(lambda: [TEXT * 5], 300, 0.9)


@pytest.fixture(params=[ByteTokenizer, bpe])
def lossless(request):
    return request.param()


def test_round_trip_and_byte_counts(lossless):
    ids = lossless.encode(TEXT)
    assert lossless.decode(ids) == TEXT
    assert lossless.separator not in ids
    assert lossless.token_bytes.shape == (lossless.vocab_size,)
    assert lossless.token_bytes[ids].sum() == len(TEXT.encode())
    assert lossless.token_bytes[lossless.separator] == 0
    assert lossless.decode([lossless.separator]) == "\n\n"


def test_any_ids_stream_as_valid_text(lossless):
    ids = np.random.default_rng(0).integers(lossless.vocab_size, size=500)
    stream = lossless.stream()
    text = "".join(stream(token) for token in ids) + stream.flush()
    assert text.encode().decode() == lossless.decode(ids)


def test_a_stream_waits_for_a_whole_character():
    stream = ByteTokenizer().stream()
    assert [stream(byte) for byte in "a東".encode() + b"\xe6"] == ["a", "", "", "東", ""]
    assert stream.flush() == "\ufffd"


def test_bad_ids_and_text_are_refused(lossless):
    with pytest.raises(ValueError, match="id -1 is outside"):
        lossless.decode([-1])
    with pytest.raises(ValueError, match="surrogates"):
        lossless.encode("\udce9")


@pytest.mark.parametrize("make", [ByteTokenizer, bpe, lambda: IdTokenizer(500)])
def test_json_is_self_contained(make, tmp_path):
    tokenizer = make()
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_json())
    for copy in (
        Tokenizer.from_json(tokenizer.to_json()),
        load_tokenizer(str(tmp_path)),
        pickle.loads(pickle.dumps(tokenizer)),
    ):
        assert copy == tokenizer != IdTokenizer(7)
        assert copy.encode("12 345") == tokenizer.encode("12 345")
        assert copy.separator == tokenizer.separator


def test_bare_ids():
    tokenizer = IdTokenizer(500)
    assert tokenizer.encode(" 7 499\n") == tokenizer.encode("[7, 499]") == [7, 499]
    assert tokenizer.decode([7, 499]) == "7 499"
    assert tokenizer.token_bytes.tolist() == [1] * 500
    for prompt in ("hello", "500", "-1"):
        with pytest.raises(ValueError, match="ids from 0 to 499"):
            tokenizer.encode(prompt)


def test_bpe_is_deterministic():
    assert bpe().to_json() == bpe().to_json()
    assert bpe().vocab_size == 300


def test_bpe_learns_from_a_bounded_even_sample(monkeypatch):
    monkeypatch.setattr(subwords, "BPE_SAMPLE_BYTES", 30)
    pieces = [f"{index:03}" for index in range(2000)]
    assert list(subwords._sample(pieces, 3000)) == pieces[:1000:100]


def test_a_sentencepiece_style_file(tmp_path):
    names = ["<unk>", "</s>", "▁", "a", "b", "▁a", "<0xC3>", "<0xA9>"]
    vocab = {name: token for token, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    backend.add_special_tokens(names[:2])
    backend.enable_truncation(2)
    backend.enable_padding(length=20)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path / "tokenizer.json"))
    assert tokenizer.separator == 1
    assert tokenizer.token_bytes.tolist() == [0, 0, 1, 1, 1, 2, 1, 1]
    assert tokenizer.encode("ab aé") == [5, 4, 5, 6, 7]
    assert tokenizer.decode([5, 4, 5, 6, 7]) == "ab aé"
    assert tokenizer.stream()(5) == " a"


NAMES = ["<unk>", "</s>", "<pad>", *"</s>pad", "</", "s>"]
VOCAB = {name: token for token, name in enumerate(NAMES)}
MODELS = {
    "unigram": lambda: models.Unigram([(name, -1.0) for name in NAMES], 0),
    "merges": lambda: models.BPE(VOCAB, [("<", "/"), ("s", ">"), ("</", "s>")], unk_token="<unk>"),
    "whole words": lambda: models.BPE(VOCAB, [], unk_token="<unk>", ignore_merges=True),
    "word pieces": lambda: models.WordPiece(VOCAB, unk_token="<unk>", continuing_subword_prefix=""),
    "words": lambda: models.WordLevel(VOCAB, unk_token="<unk>"),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_spelling_of_a_special_token_stays_text(tmp_path, model):
    backend = tokenizers.Tokenizer(MODELS[model]())
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([*NAMES[:3], "<mask>"])
    backend.add_tokens(["extra"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    ids = tokenizer.encode("</s> <pad>")
    assert "".join(NAMES[i] for i in ids) == ("<unk>" * 2 if model == "words" else "</s><pad>")
    assert not {1, 2} & set(ids)
    assert tokenizer.encode("a d ? extra") == backend.encode("a d ? extra").ids
    assert tokenizer.encode_pieces(["a", None, "d"]).tolist() == [VOCAB["a"], 1, VOCAB["d"]]
    assert Tokenizer.from_json(tokenizer.to_json()).encode("</s> <pad>") == ids

    # A run of release 0.1.0 must go on reading its text as it did.
    saved = json.dumps({"kind": "subwords", "separator": 1, "spec": json.loads(backend.to_str())})
    assert Tokenizer.from_json(saved).encode("</s>") == [1]
    assert Tokenizer.from_json(saved).to_json() == saved


def test_tokenizers_that_cannot_load(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"there is no file .*tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=r"not a tokenizer\.json"):
        load_tokenizer(str(tmp_path))

    class Offline:
        @staticmethod
        def from_pretrained(name):
            raise OSError(name)

    monkeypatch.setattr(tokenizers, "Tokenizer", Offline)
    with pytest.raises(ValueError, match="byte: expected bytes, bpe"):
        load_tokenizer("byte")
