"""Fine-tuning SmolLM2-135M-Instruct to rewrite an order as JSON, against `Trainer` with peft.

fnlab runs with its defaults and `--lora_rank 8`, and `Trainer` is given that run's settings. Both
validate on the same 32 chats. The defaults were chosen on another task. Exact answers are counted
by transformers, from the export, on prompts that neither training nor validation has.
"""

import json
import random

import pytest
import torch
import transformers

import fnlab
from bench import commands
from bench.memory import with_process_peak

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"train": 1000, "val": 32, "test": 50}
INSTRUCTION = (
    "Rewrite this order as JSON with the keys name, item, count and day. Reply with the JSON alone."
)
NAMES = "Alice Bruno Chen Dora Emil Fatima George Hana Ivan Julia Karim Laura Mateo Nora Oscar"
ITEMS = "apples candles chairs forks hats lamps mugs pencils plates ropes towels tulips"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
SENTENCES = (
    "{name} wants {count} {item} by {day}.",
    "On {day}, send {count} {item} to {name}.",
    "{count} {item} are due on {day} for {name}.",
    "Please note that {name} will collect {count} {item} next {day}.",
)


def make_chats(count):
    """Chats about orders, no two of which have the same answer."""
    rng, chats = random.Random(0), {}
    while len(chats) < count:
        name, item, day = (rng.choice(words.split()) for words in (NAMES, ITEMS, DAYS))
        order = {"name": name, "item": item, "count": rng.randint(2, 99), "day": day}
        chats[json.dumps(order)] = [
            {"role": "user", "content": f"{INSTRUCTION}\n{rng.choice(SENTENCES).format(**order)}"},
            {"role": "assistant", "content": json.dumps(order)},
        ]
    return list(chats.values())


def exact_share(name, chats):
    """The share of greedy answers that equal the wanted one, and end there."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        [chat[:1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**prompts, max_new_tokens=40, do_sample=False)
    answers = tokenizer.batch_decode(
        ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True
    )
    return sum(x == chat[1]["content"] for x, chat in zip(answers, chats, strict=True)) / len(chats)


@pytest.mark.long
def test_fine_tuning(once, report, tmp_path):
    chats, parts = make_chats(sum(SIZES.values())), {}
    for name, size in SIZES.items():
        parts[name], chats = chats[:size], chats[size:]
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(json.dumps({"messages": chat}) + "\n" for chat in parts[name])
        )
    # This also downloads the model, which neither side's time should include.
    report("exact answers of the base model", exact_share(MODEL, parts["test"]), "< 0.1")

    args = ["agent", "--init_from", MODEL, "--lora_rank", "8", "--output_dir", tmp_path / "run"]
    args += ["--data", tmp_path / "train.jsonl", "--val_data", tmp_path / "val.jsonl"]
    args += ["--device", "cpu"]
    (_, peak), seconds = once(commands.baseline, with_process_peak, "fnlab.cli:main", args)
    model = fnlab.load_model(tmp_path / "run", "cpu")
    loss = model.summary["val_token_loss"]
    report("steps", model.config["num_steps"])
    report("fnlab, whole process, s", seconds, "< 300")
    report("exact answers", exact_share(model.export(), parts["test"]), ">= 0.9")

    (their_loss, their_peak), their_seconds = commands.baseline(
        with_process_peak, "bench.baselines.trainer:train", model.config
    )
    report("Trainer, whole process, s", their_seconds)
    report("fnlab's time over Trainer's", seconds / their_seconds, "<= 0.5")
    report("fnlab, validation loss per token", loss)
    report("Trainer, validation loss per token", their_loss)
    # The two draw other batches and adapters, so their losses cannot be equal.
    report("fnlab's loss minus Trainer's", loss - their_loss, "<= 0.005")
    report("fnlab, peak MiB", peak)
    report("Trainer, peak MiB", their_peak)
    report("fnlab's memory over Trainer's", peak / their_peak, "<= 1")
