import numpy as np
import pytest
import torch

from fnlab.data import Encoders, embed_captions
from fnlab.data.images import caption_embeddings

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "cat", "dog"]
SIZES = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}


def save_encoder(kind, weights, words=None):
    hf = pytest.importorskip("transformers")
    sizes = SIZES | {"intermediate_size": 8, "max_position_embeddings": 6}
    if kind == "bert":
        model = encoder = hf.BertModel(hf.BertConfig(**sizes), add_pooling_layer=False)
    elif kind == "clip":
        model = encoder = hf.CLIPTextModel(
            hf.CLIPTextConfig(**sizes, bos_token_id=2, eos_token_id=3)
        )
    elif kind == "bart":
        halves = {
            f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in BART.items()
        }
        model = hf.BartModel(hf.BartConfig(vocab_size=8, d_model=8, **halves))
        encoder = model.encoder
    elif kind == "xlnet":
        config = hf.XLNetConfig(vocab_size=8, d_model=8, n_layer=1, n_head=2, d_inner=8)
        model = encoder = hf.XLNetModel(config)
    elif kind == "gpt2":
        model = encoder = hf.GPT2Model(hf.GPT2Config(**SIZES))
    elif kind in ("Siglip", "Siglip2", "CLIP", "ChineseCLIP"):
        vision = {"image_size": 4, "patch_size": 2, **sizes}
        config = getattr(hf, f"{kind}Config")(text_config=sizes, vision_config=vision)
        model = getattr(hf, f"{kind}Model")(config)
        encoder = model.text_model
    else:
        model = hf.T5Model(hf.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1))
        encoder = model.encoder
    model.eval().save_pretrained(weights)
    if words:
        hf.BertTokenizer(vocab={token: i for i, token in enumerate(TOKENS)}).save_pretrained(words)
    return encoder


@pytest.mark.parametrize(
    ("kind", "weights", "words"),
    [
        *(
            (kind, "", "")
            for kind in ("bert", "t5", "bart", "gpt2", "xlnet", "CLIP", "ChineseCLIP")
        ),
        ("clip", "text_encoder", "tokenizer"),
    ],
)
def test_embeddings_match_each_caption_alone(tmp_path, monkeypatch, kind, weights, words):
    monkeypatch.setattr(caption_embeddings, "CAPTIONS_PER_BATCH", 2)
    encoder = save_encoder(kind, tmp_path / weights, tmp_path / words)
    embeddings, mask = embed_captions(tmp_path, ["red cat", "", "dog"])
    assert embeddings.shape == (3, 4, 8) and not embeddings[~mask].any()
    for row, real, ids in zip(embeddings, mask, [[2, 5, 6, 3], [2, 3], [2, 7, 3]], strict=True):
        expected = encoder(input_ids=torch.tensor([ids])).last_hidden_state[0].detach()
        np.testing.assert_allclose(row[real], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["Siglip", "Siglip2"])
def test_siglip_reads_rows_padded_to_its_full_length(tmp_path, kind):
    encoder = save_encoder(kind, tmp_path, tmp_path)
    embeddings, mask = embed_captions(tmp_path, ["red cat", "dog"])
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    rows = tokenizer(["red cat", "dog"], padding="max_length", max_length=6, padding_side="right")
    states = encoder(input_ids=torch.tensor(rows["input_ids"])).last_hidden_state.detach()
    expected = states[:, : mask.shape[1]]
    assert mask.sum(1).tolist() == np.sum(rows["attention_mask"], 1).tolist()
    np.testing.assert_allclose(embeddings, expected.numpy() * mask[..., None], atol=1e-5)


def test_a_run_of_the_first_release_keeps_its_decoder_states(tmp_path):
    save_encoder("bart", tmp_path, tmp_path)
    whole = pytest.importorskip("transformers").BartModel.from_pretrained(tmp_path)
    expected = whole(input_ids=torch.tensor([[2, 6, 3]]))
    stored = {"encoders": {"text_encoder": str(tmp_path)}}
    for encoders, states in [
        (Encoders.from_config(stored), expected.last_hidden_state),
        (Encoders(**stored["encoders"]), expected.encoder_last_hidden_state),
    ]:
        np.testing.assert_allclose(encoders.text(["cat"])[0], states.detach(), atol=1e-5)


def test_a_caption_that_spells_a_special_token_stays_text(tmp_path):
    save_encoder("bert", tmp_path, tmp_path)
    quoted, unknown = embed_captions(tmp_path, ["[SEP]", "x y z"])[0]  # "[", "sep" and "]".
    np.testing.assert_allclose(quoted, unknown, atol=1e-6)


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
