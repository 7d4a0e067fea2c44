import dataclasses
import json

import pytest

from fnlab.data.images.vocabulary import Vocabulary, split_words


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
