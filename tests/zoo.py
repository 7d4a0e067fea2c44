"""Real architectures at tiny sizes, each as `(module, loss, batch)` for `fnlab.check`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
lazy import diffusers
lazy import peft
lazy import timm
lazy import transformers

VOCABULARY = 32
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DECODER = TEXT | SIZES | {"num_key_value_heads": 1, "use_cache": False}


def tokens():
    return torch.randint(3, VOCABULARY, (2, 6))


def language_loss(module, ids):
    return module(input_ids=ids, labels=ids).loss


def mse(module, x):
    y = module(*x) if isinstance(x, tuple) else module(x)
    y = y if isinstance(y, torch.Tensor) else y[0]
    return (y - torch.linspace(-1, 1, y.shape[-1], device=y.device)).square().mean()


def from_transformers(name, config, **options):
    return getattr(transformers, name)(getattr(transformers, f"{config}Config")(**options))


def language(name, config, **options):
    return from_transformers(name, config, **options), language_loss, tokens()


def llama():
    return language("LlamaForCausalLM", "Llama", **DECODER)


def checkpointed(make, **options):
    module, *rest = make()
    module.activation_checkpointing_enable(options)
    return module, *rest


def gpt2():
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "use_cache": False}
    return language("GPT2LMHeadModel", "GPT2", **TEXT, **shape)


def adapted(kind, **options):
    module, *rest = llama()
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(module, config), *rest


def vision(name, config, **options):
    return from_transformers(name, config, **options), mse, torch.randn(4, 3, 8, 8)


def classifier(module):
    return module, mse, torch.randn(4, 3, 32, 32)


def from_timm(name, **options):
    return classifier(timm.create_model(name, num_classes=3, **options))


def unet():
    module = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        mid_block_type=None,
    )
    return module, mse, (torch.randn(2, 3, 4, 4), torch.tensor([3, 700]))


def autoencoder():
    module = diffusers.AutoencoderKL(
        block_out_channels=(4,), norm_num_groups=2, mid_block_add_attention=False
    )

    def loss(module, x):
        posterior = module.encode(x).latent_dist
        return posterior.kl().mean() + posterior.sample().square().mean()

    return module, loss, torch.randn(2, 3, 4, 4)


def diffusion_transformer():
    shape = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 4}
    module = diffusers.DiTTransformer2DModel(**shape, num_embeds_ada_norm=5)
    return module, mse, (torch.randn(2, 4, 4, 4), torch.tensor([3, 700]), torch.tensor([1, 4]))


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 4), nn.Linear(2, 6)

    def loss(self, x):
        mean, scale = self.encoder(x).chunk(2, -1)
        posterior = torch.distributions.Normal(mean, F.softplus(scale))
        likelihood = torch.distributions.Bernoulli(logits=self.decoder(posterior.rsample()))
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
        return divergence.mean() - likelihood.log_prob(x).mean()


def conditional(module, x):
    return torch.cond(x.sum() > 0, lambda y: module(y).sin(), lambda y: module(y).cos(), (x,)).sum()


def laplacian(module, x):
    hessians = torch.func.vmap(torch.func.hessian(lambda point: module(point).sum()))(x)
    return (hessians.diagonal(0, 1, 2).sum(1) - 1).square().mean()


def discriminator():
    norm = nn.utils.parametrizations.spectral_norm
    layers = norm(nn.Conv2d(3, 4, 3)), nn.LeakyReLU(0.2), nn.Flatten(), norm(nn.Linear(16, 2))
    return nn.Sequential(*layers), mse, torch.randn(2, 3, 4, 4)


def generator():
    layers = (
        nn.ConvTranspose2d(4, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.ConvTranspose2d(4, 3, 2, 2),
    )
    return nn.Sequential(*layers), mse, torch.randn(4, 4, 1, 1)


def wavenet():
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 8, 2, dilation=2))
    return nn.Sequential(convolution, nn.GLU(1), nn.Conv1d(4, 2, 1)), mse, torch.randn(2, 3, 8)


def sequence(module):
    return module, mse, torch.randn(3, 2, 8)


def small_network():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))


ZOO = {
    "nn.LSTM": lambda: sequence(nn.LSTM(8, 4, 2, dropout=0.2)),
    "nn.GRU": lambda: sequence(nn.GRU(8, 4, bidirectional=True)),
    "nn.RNN": lambda: sequence(nn.RNN(8, 4)),
    "nn.TransformerEncoderLayer": lambda: sequence(nn.TransformerEncoderLayer(8, 2, 8)),
    "VAE with torch.distributions": lambda: (Vae(), Vae.loss, torch.rand(4, 6).round()),
    "SN-GAN discriminator": discriminator,
    "DCGAN generator": generator,
    "Gated convolution with weight norm": wavenet,
    "MLP under torch.cond": lambda: (small_network(), conditional, torch.randn(3, 2)),
    "PINN with torch.func.hessian": lambda: (small_network(), laplacian, torch.randn(3, 2)),
    "transformers GPT-2": gpt2,
    "transformers Llama, checkpointed": partial(checkpointed, llama, use_reentrant=False),
    "transformers Qwen3, reentrant checkpoints": partial(
        checkpointed,
        lambda: language("Qwen3ForCausalLM", "Qwen3", **DECODER, head_dim=8),
        use_reentrant=True,
    ),
    "transformers Gemma 2": lambda: language("Gemma2ForCausalLM", "Gemma2", **DECODER, head_dim=8),
    "transformers GPT-NeoX": lambda: language("GPTNeoXForCausalLM", "GPTNeoX", **DECODER),
    "transformers BERT": lambda: language("BertForMaskedLM", "Bert", **TEXT, **SIZES),
    "transformers T5": lambda: language(
        "T5ForConditionalGeneration",
        "T5",
        **TEXT | {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
        decoder_start_token_id=0,
        use_cache=False,
    ),
    "transformers ViT": lambda: vision(
        "ViTForImageClassification", "ViT", **SIZES, image_size=8, patch_size=4
    ),
    "transformers ConvNeXt": lambda: vision(
        "ConvNextForImageClassification", "ConvNext", num_stages=1, hidden_sizes=[8], depths=[1]
    ),
    "transformers ResNet": lambda: vision(
        "ResNetForImageClassification",
        "ResNet",
        embedding_size=8,
        hidden_sizes=[8],
        depths=[1],
        layer_type="basic",
    ),
    "peft LoRA on Llama": partial(adapted, "LoraConfig", r=2, lora_dropout=0.1),
    "peft DoRA on Llama": partial(adapted, "LoraConfig", r=2, use_dora=True),
    "peft IA3 on Llama": partial(adapted, "IA3Config"),
    "peft prompt tuning on Llama": partial(adapted, "PromptTuningConfig", num_virtual_tokens=2),
    "diffusers UNet2DModel": unet,
    "diffusers AutoencoderKL's encoder": autoencoder,
    "diffusers DiT": diffusion_transformer,
    "timm EVA-02": partial(
        from_timm,
        "eva02_tiny_patch14_224",
        img_size=32,
        patch_size=16,
        embed_dim=16,
        depth=1,
        num_heads=2,
    ),
    "timm MLP-Mixer": lambda: classifier(timm.models.MlpMixer(3, 32, embed_dim=8, num_blocks=1)),
    "timm PoolFormer": lambda: classifier(
        timm.models.MetaFormer(num_classes=3, depths=[2], dims=[8], drop_path_rate=0.2)
    ),
    "timm Swin": partial(
        from_timm,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=8,
        depths=[1],
        num_heads=[2],
    ),
}

# For these, the vmapped step goes through the compiler too. For the others it is only traced.
COMPILED_UNDER_VMAP = {
    "nn.LSTM",
    "VAE with torch.distributions",
    "SN-GAN discriminator",
    "MLP under torch.cond",
    "PINN with torch.func.hessian",
    "transformers Llama, checkpointed",
    "diffusers UNet2DModel",
}
