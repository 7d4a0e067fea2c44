"""`fnlab agent --init_from` a transformers model, from training to an export."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fnlab
from tests.train.pretrained_models import chat, save_model, write_chats

pytestmark = pytest.mark.usefixtures("command")


def tune(folder="run", **options):
    defaults = {"data": write_chats(), "init_from": "base", "num_steps": 2, "batch_size": 4}
    return fnlab.train_model("agent", output_dir=folder, precision="fp32", **defaults | options)


def token_loss(model, tokenizer, messages):
    """The loss that transformers gives the last message, which is followed by one newline."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"][:-1]])
    labels = ids.where(torch.arange(ids.shape[1]) >= len(prompt), -100)
    return model(ids, labels=labels).loss.item()


def test_it_learns_to_answer_and_to_stop(command):
    save_model("base", template=None)
    options = ("--init_from", "base", "--data", write_chats(), "--output_dir", "run", "--lr", 0.03)
    command("agent", *options, "--batch_size", 2)
    assert command("agent", "sample", "run", "--prompt", "say 99", "--temperature", 0) == "ok\n"
    summary = fnlab.Run("run").summary()
    assert command("agent", "evaluate", "run")["val_loss"] == pytest.approx(summary["val_loss"])
    command("agent", "export", "run", "--out", "tuned")
    tokenizer = AutoTokenizer.from_pretrained("tuned")
    ask = {"add_generation_prompt": True, "return_tensors": "pt"}
    prompt = tokenizer.apply_chat_template(chat("say 99"), **ask)
    ids = AutoModelForCausalLM.from_pretrained("tuned").generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(ids[0]).endswith("Assistant:\nok</s>")


@pytest.mark.parametrize(
    ("family", "rank"), [("llama", None), ("llama", 2), ("gpt2", 2), ("mamba", 2)]
)
def test_exports_are_the_same_model_in_transformers_and_peft(family, rank):
    save_model("base", family)
    model, messages = tune(lora_rank=rank, lr=0.03, warmup_steps=0), chat("why", "because")
    loss = model.evaluate([messages])["val_token_loss"]
    merged = AutoModelForCausalLM.from_pretrained(model.export("merged"))
    original, tokenizer = (x.from_pretrained("base") for x in (AutoModelForCausalLM, AutoTokenizer))
    assert token_loss(merged, tokenizer, messages) == pytest.approx(loss, rel=1e-5)
    assert token_loss(original, tokenizer, messages) != pytest.approx(loss, rel=1e-3)
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    spare = list(range(len(tokenizer), merged.config.vocab_size))
    ids = merged.generate(torch.tensor([prompt]), max_new_tokens=4, suppress_tokens=spare)
    (answer,) = model.sample("why", max_tokens=4, temperature=0)
    assert tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True).startswith(answer)
    if rank:
        adapted = peft.PeftModel.from_pretrained(original, model.export("lora", adapters=True))
        torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=1e-4, atol=1e-4)
    for export in ("merged", "lora") if rank else ("merged",):
        reopened = fnlab.load_model(export).evaluate([messages])
        assert reopened["val_token_loss"] == pytest.approx(loss, rel=1e-5)


def test_an_export_replaces_nothing():
    save_model("base")
    model = tune()
    for taken in ("base", "run", "chats.jsonl", "."):
        with pytest.raises(ValueError, match="exists"):
            model.export(taken)
    with pytest.raises(ValueError, match="has no adapters"):
        model.export("new", adapters=True)


@pytest.mark.parametrize("rank", [None, 2])
def test_a_resumed_run_equals_an_uninterrupted_one(rank):
    save_model("base", "gpt2")  # It has dropout.
    tune(lora_rank=rank, num_steps=4, save_every=2, accum=2, remat=True)
    run = fnlab.Run("run")
    tune("again", lora_rank=rank, num_steps=4, resume=run.path(2))
    assert fnlab.Run("again").path(4).read_bytes() == run.path(4).read_bytes()


def test_adapters_are_stored_alone_and_refuse_another_base(command):
    save_model("base")
    first = tune(lora_rank=1)
    assert fnlab.tree.size(fnlab.Run("run").load()["params"]) == first.summary["num_params"] < 500
    further = tune("further", init_from="run")
    assert further.summary["initial_val_loss"] == pytest.approx(first.summary["val_loss"])
    shutil.move("base", "moved")
    command("agent", "--output_dir", "run", "--resume", "--init_from", "moved", "--num_steps", 3)
    save_model("moved", seed=1)
    for args in (
        ("sample", "run"),
        ("--output_dir", "run", "--resume", "--num_steps", 4),
        ("--init_from", "run", "--data", "chats.jsonl"),
    ):
        with pytest.raises(SystemExit, match="has changed since the run started"):
            command("agent", *args)


def test_a_sweep_trains_each_member_as_it_would_alone():
    save_model("base")
    tune("sweep", lora_rank=2, sweep={"lr": [0.01, 0.02]}, chunk=2)
    alone, member = tune(lora_rank=2, lr=0.02), fnlab.load_model("sweep/lr=0.02")
    torch.testing.assert_close(member.params, alone.params, rtol=1e-3, atol=1e-4)


def test_plain_text_is_continued():
    save_model("base", "qwen3")
    model = tune(data=[f"Document {i} says {i**3}." for i in range(40)], context=16)
    assert model.sample("Docu", max_tokens=2)[0].startswith("Docu")
    assert model.evaluate()["val_loss"] == pytest.approx(model.summary["val_loss"])


def test_code_that_comes_with_a_model_is_not_run():
    Path("base").mkdir()
    Path("base/own.py").write_text("open('ran', 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    Path("base/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(ValueError, match="cannot load the model"):
        tune()
    assert not Path("ran").exists()


def test_options_that_cannot_apply_are_refused():
    save_model("base")
    with pytest.raises(ValueError, match="leave out --width"):
        tune(width=32)
    with pytest.raises(ValueError, match="name one with --init_from"):
        tune(init_from=None, lora_rank=2)
    with pytest.raises(ValueError, match="leave out --optimizer"):
        tune(lora_rank=2, optimizer="muon")
    with pytest.raises(ValueError, match="a transformers model and not a run"):
        fnlab.load_model("base")


@pytest.mark.compiled
def test_the_compiled_step_equals_the_eager_one(monkeypatch):
    save_model("base")
    eager = tune(lora_rank=2)
    monkeypatch.setenv("FNLAB_JIT", "on")
    compiled = tune("compiled", lora_rank=2)
    assert compiled.summary["compiled"] == "everything"
    torch.testing.assert_close(compiled.params, eager.params, rtol=1e-3, atol=1e-4)
