import pytest
import torch
import transformers
from torch.testing import assert_close

from fnlab.data.text.tokenizer import ByteTokenizer
from fnlab.methods import Generator, Sampling


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 5, 1.0), (1.0, 50, 0.8), (2.0, 9, 0.3)]
)
def test_filters_match_transformers(temperature, top_k, top_p):
    logits = expected = 2 * torch.randn(20, 30)
    for warp in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ):
        expected = warp(None, expected)
    ours = Sampling(temperature=temperature, top_k=top_k, top_p=top_p).filtered(logits)
    assert_close(ours.softmax(-1), expected.softmax(-1))


def bigram(params, tokens, cache):
    return params[tokens[:, -1]], ()


@pytest.mark.parametrize("compile", [False, True])
def test_seeds_batches_and_valid_text(compile):
    params, generator = torch.randn(256, 256), Generator(bigram, ByteTokenizer(), compile=compile)
    params[:, 255] = -99
    texts = generator.texts(params, ["é", "longer", "é"], 60, seed=1)
    assert texts[0] == generator.texts(params, ["é"], 60, seed=1)[0] != texts[2]
    assert texts != generator.texts(params, ["é", "longer", "é"], 60, seed=2)
    assert all(text.encode().decode() == text for text in texts)


def test_greedy_follows_the_chain_and_stops_at_a_separator():
    params = torch.zeros(256, 256)
    chain = [*"\nañ".encode(), 255, 98]
    params[chain[:-1], chain[1:]] = 0.1
    generator = Generator(bigram, ByteTokenizer(), compile=False)
    assert generator.texts(params, ["", "a"], 9, sampling=Sampling(temperature=0)) == ["añ", "ñ"]
