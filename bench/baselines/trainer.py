"""LoRA fine-tuning with transformers' `Trainer` and peft, at the settings of a run of fnlab."""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers


def read(path, tokenizer):
    """Each chat as ids, with labels on its answer and on the token that ends the turn."""
    examples = []
    for line in Path(path).read_text().splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        ids, start = tokenizer.apply_chat_template(messages)["input_ids"], len(prompt["input_ids"])
        ids = ids[: ids.index(tokenizer.eos_token_id, start) + 1]
        examples.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    return examples


def train(config):
    """Train, save the adapters, and return the validation loss in nats per token.

    Batches are padded only to their longest example, and AdamW is fused.
    """
    transformers.set_seed(config["seed"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["pretrained"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config["pretrained"], dtype=torch.float32
    )
    model.config.use_cache = False
    rank, steps = config["lora_rank"], config["num_steps"]
    lora = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(model, lora)
    for name, weight in model.named_parameters():
        if "lora_A" in name:  # As large as fnlab's, so that equal rates mean equal steps.
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    decay = {"num_decay_steps": round(config["decay_share"] * steps), "decay_type": "linear"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=config["batch_size"],
            per_device_eval_batch_size=config["batch_size"],
            optim="adamw_torch_fused",
            learning_rate=config["lr"],
            adam_beta1=config["betas"][0],
            adam_beta2=config["betas"][1],
            weight_decay=config["weight_decay"],
            max_grad_norm=config["grad_clip"],
            warmup_steps=config["warmup_steps"],
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs=decay,
            bf16=config["precision"] == "bf16",
            use_cpu=True,
            prediction_loss_only=True,
            disable_tqdm=True,
            report_to="none",
            seed=config["seed"],
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            transformers.DataCollatorForSeq2Seq(tokenizer),
            train_dataset=read(config["data"], tokenizer),
            eval_dataset=read(config["val_data"], tokenizer),
        )
        trainer.train()
        return trainer.evaluate()["eval_loss"]
