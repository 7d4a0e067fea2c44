import dataclasses
import json

import numpy as np
import pytest
import torch

from fnlab.data import text_encoders
from fnlab.data.text_encoders import Vocabulary, embed_captions, split_words

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "cat", "dog"]
SIZES = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("A red T-shirt, Cafe\u0301!", ["a", "red", "t", "shirt", "café"]),
        ("keycap: # ❤\ufe0f", ["keycap", "#", "❤"]),
        ("红猫 लाल बिल्ली", ["红", "猫", "लाल", "बिल्ली"]),
    ],
)
def test_split_words(caption, words):
    assert split_words(caption) == words


def test_vocabulary():
    vocabulary = Vocabulary.build(["red cat", "red dog", "a red cat"], max_words=3, max_length=2)
    assert vocabulary.words == ("red", "cat", "a") and len(vocabulary) == 4
    assert vocabulary.encode(["Cat red a", "dog cat", ""]).tolist() == [[2, 1], [2, 0], [0, 0]]
    assert vocabulary.unknown("red dog dog") == ["dog"]
    assert Vocabulary(**json.loads(json.dumps(dataclasses.asdict(vocabulary)))) == vocabulary
    with pytest.raises(ValueError, match="no words"):
        Vocabulary.build(["..."])


def save_encoder(kind, weights, words=None):
    hf = pytest.importorskip("transformers")
    sizes = SIZES | {"intermediate_size": 8, "max_position_embeddings": 6}
    if kind == "bert":
        model = encoder = hf.BertModel(hf.BertConfig(**sizes), add_pooling_layer=False)
    elif kind == "clip":
        model = encoder = hf.CLIPTextModel(
            hf.CLIPTextConfig(**sizes, bos_token_id=2, eos_token_id=3)
        )
    else:
        model = hf.T5Model(hf.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1))
        encoder = model.encoder
    model.eval().save_pretrained(weights)
    if words:
        hf.BertTokenizer(vocab={token: i for i, token in enumerate(TOKENS)}).save_pretrained(words)
    return encoder


@pytest.mark.parametrize(
    ("kind", "weights", "words"),
    [("bert", "", ""), ("t5", "", ""), ("clip", "text_encoder", "tokenizer")],
)
def test_embeddings_match_each_caption_alone(tmp_path, monkeypatch, kind, weights, words):
    monkeypatch.setattr(text_encoders, "CAPTIONS_A_BATCH", 2)
    encoder = save_encoder(kind, tmp_path / weights, tmp_path / words)
    embeddings, mask = embed_captions(tmp_path, ["red cat", "", "dog"])
    assert embeddings.shape == (3, 4, 8) and not embeddings[~mask].any()
    for row, real, ids in zip(embeddings, mask, [[2, 5, 6, 3], [2, 3], [2, 7, 3]], strict=True):
        expected = encoder(input_ids=torch.tensor([ids])).last_hidden_state[0].detach()
        np.testing.assert_allclose(row[real], expected, atol=1e-5)


def test_lengths(tmp_path):
    save_encoder("bert", tmp_path, tmp_path)
    assert embed_captions(tmp_path, ["cat " * 20])[1].shape == (1, 6)
    assert embed_captions(tmp_path, ["cat"], length=5)[1].tolist() == [[1, 1, 1, 0, 0]]
    with pytest.raises(ValueError, match="takes 3 to 6 tokens"):
        embed_captions(tmp_path, ["cat"], length=7)


def test_faults_are_named(tmp_path):
    save_encoder("bert", tmp_path)
    with pytest.raises(ValueError, match="no tokenizer files"):
        embed_captions(tmp_path, ["cat"])
    with pytest.raises(ValueError, match="no such folder"):
        embed_captions(tmp_path / "absent", ["cat"])
