"""Writing a fine-tuned model as a folder for transformers, or its adapters as one for peft."""

import copy
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

from fnlab.checkpoint.exports import IN_FOLDER, save_export
from fnlab.core.files import to_json, write_text
from fnlab.core.tree import Tree
from fnlab.train.agent.pretrained.network import Network
from fnlab.train.configs import Config

PEFT_NAMES = {"lora_down": "lora_A.weight", "lora_up": "lora_B.weight"}


def export_model(folder: Path, network: Network, params: Tree, config: Config) -> None:
    """Write the whole model in float32, with any adapters merged into its weights."""
    model, lora = network.base.model, network.lora
    changed = {} if lora else params
    if lora:
        adapters = lora.unstacked(params)
        for name, layer in lora.layers.items():
            change = adapters[f"{name}.lora_up"] @ adapters[f"{name}.lora_down"]
            change = change if isinstance(layer, nn.Linear) else change.T
            changed[f"{name}.weight"] = layer.weight.cpu() + change
    # A tied weight has several names, and `named_parameters` gives only the first.
    new = {id(x): changed[name] for name, x in model.named_parameters() if name in changed}
    weights = {
        name: new.get(id(x), x).detach()
        for name, x in model.state_dict(keep_vars=True).items()
        if name.rpartition(".")[2] not in PEFT_NAMES
    }
    generation = copy.deepcopy(model.generation_config)
    generation.eos_token_id = sorted(network.base.stops)
    model.save_pretrained(folder, state_dict=weights)
    generation.save_pretrained(folder)
    network.base.template.tokenizer.save_pretrained(folder)
    own = {name: value for name, value in config.items() if name != "base"}
    save_export(folder / IN_FOLDER, own | {"lora_rank": None}, {})


def export_adapters(folder: Path, network: Network, params: Tree, config: Config) -> None:
    """Write the adapters in peft's format. Its `lora_alpha` equals the rank, for a scale of 1."""
    assert network.lora
    weights, layers = {}, network.lora.layers
    for name, x in network.lora.unstacked(params).items():
        layer, _, side = name.rpartition(".")
        weights[f"base_model.model.{layer}.{PEFT_NAMES[side]}"] = x.clone()
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    described = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config["pretrained"],
        "revision": config["base"]["revision"],
        "r": config["lora_rank"],
        "lora_alpha": config["lora_rank"],
        "target_modules": list(layers),
        "fan_in_fan_out": not any(isinstance(layer, nn.Linear) for layer in layers.values()),
    }
    write_text(folder / "adapter_config.json", to_json(described, indent=2))
    network.base.template.tokenizer.save_pretrained(folder)
    save_export(folder / IN_FOLDER, config, {"params": params})
