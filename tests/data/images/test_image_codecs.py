from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fnlab.data import Encoders
from fnlab.data.images import codecs as image_codecs
from fnlab.data.images.buckets import Buckets
from fnlab.data.images.codecs import encode_images, load_codec
from fnlab.data.shapes import draw_shapes


def save_vae(folder, **config):
    vae = pytest.importorskip("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        norm_num_groups=2,
        scaling_factor=0.5,
        shift_factor=0.25,
        **config,
    )
    vae.save_pretrained(folder)
    return vae.eval().requires_grad_(False)


def test_pixel_codec_is_lossless():
    codec, pixels = load_codec("pixels"), torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    assert codec.encode(pixels).aminmax() == (-1, 1)
    assert torch.equal(codec.decode(codec.encode(pixels)), pixels)
    images = draw_shapes(2, 0)
    assert encode_images(images, codec) is images.pixels


@pytest.mark.parametrize("subfolder", ["", "vae"])
def test_autoencoder_matches_diffusers(tmp_path, monkeypatch, subfolder):
    monkeypatch.setattr(image_codecs, "PIXELS_PER_BATCH", 2 * 16**2)
    monkeypatch.setattr(image_codecs, "PIXELS_PER_CPU_BATCH", 16**2)
    vae, images = save_vae(tmp_path / subfolder), draw_shapes(3, 0, 16)
    codec = load_codec(tmp_path)
    latents = torch.tensor(encode_images(images, codec))
    mean = vae.encode(torch.tensor(images.pixels) / 127.5 - 1).latent_dist.mean
    assert codec.factor == 2
    torch.testing.assert_close(latents, (mean - 0.25) * 0.5, atol=1e-4, rtol=0)
    expected = ((vae.decode(mean).sample + 1) * 127.5).clamp(0, 255)
    assert (codec.decode(latents) - expected).abs().max() < 0.6
    assert codec.encode(torch.zeros(1, 1, 8, 8, dtype=torch.uint8)).shape == (1, 4, 4, 4)
    with pytest.raises(ValueError, match="divisible by 2"):
        codec.encode(torch.zeros(1, 3, 7, 7, dtype=torch.uint8))


def test_latents_are_normalised_as_in_the_sdxl_pipeline_except_in_old_runs(tmp_path):
    mean, std = torch.tensor([1.0, -2, 0, 3]), torch.tensor([2.0, 0.5, 1, 4])
    vae = save_vae(tmp_path, latents_mean=mean.tolist(), latents_std=std.tolist())
    images = draw_shapes(2, 0, 16)
    raw = vae.encode(torch.tensor(images.pixels) / 127.5 - 1).latent_dist.mean
    pixels = ((vae.decode(raw).sample + 1) * 127.5).clamp(0, 255)
    for encoders, expected in [
        (Encoders.from_config({"encoders": {"vae": str(tmp_path)}}), (raw - 0.25) * 0.5),
        (Encoders(vae=str(tmp_path)), (raw - mean.view(4, 1, 1)) * 0.5 / std.view(4, 1, 1)),
    ]:
        latents = torch.tensor(encode_images(images, encoders.codec))
        torch.testing.assert_close(latents, expected, atol=1e-4, rtol=0)
        assert (encoders.codec.decode(latents) - pixels).abs().max() < 0.6


def test_a_long_wait_is_announced_for_all_buckets_unless_cached(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(image_codecs, "PIXELS_PER_BATCH", 16**2)
    save_vae(tmp_path)
    codec = load_codec(tmp_path)
    encode_images(draw_shapes(3, 0, 16), codec)
    monkeypatch.setattr(image_codecs, "LONG_WAIT_SECONDS", 0)
    images = draw_shapes(5, 0, 16)
    squares, wide = images.pixels[:3], images.pixels[3:].repeat(2, -1)
    images = replace(images, buckets=Buckets([squares, wide], np.array([0, 0, 0, 1, 1])))
    for _ in range(2):
        encode_images(images, codec)
    assert [text.partition(" are left")[0] for text in caplog.messages] == ["5 images", "2 images"]


def test_new_weights_give_new_latents(tmp_path):
    images = draw_shapes(1, 0, 16)
    save_vae(tmp_path)
    before = encode_images(images, load_codec(tmp_path))
    save_vae(tmp_path)
    assert not np.array_equal(encode_images(images, load_codec(tmp_path)), before)


def test_faults_are_named(tmp_path):
    save_vae(tmp_path)
    with pytest.raises(ValueError, match="no such folder"):
        load_codec(tmp_path / "absent")
    file = next(tmp_path.glob("*.safetensors"))
    save_file({k: x.clone() for k, x in load_file(file).items() if k != "quant_conv.bias"}, file)
    with pytest.raises(ValueError, match=r"cannot load the autoencoder .*quant_conv\.bias"):
        load_codec(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ValueError, match="not a diffusers AutoencoderKL"):
        load_codec(tmp_path)
