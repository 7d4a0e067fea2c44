"""Exports for other programs: transformers folders, GGUF files and safetensors."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch.testing import assert_close
lazy import gguf

import fnlab
from fnlab import tree
from fnlab.data.text.tokenizer import ByteTokenizer, IdTokenizer, SubwordTokenizer
from fnlab.methods import ternary
from fnlab.models import Agent, AgentConfig
from fnlab.train.text.chat_task import prompt_ids
from fnlab.train.text.exporting import export_language_model
from fnlab.train.text.exporting.gguf_tokenizer import PRE_TOKENIZERS

TEXT = "".join(f"{a} plus {b} is {a + b}.\n" for a in range(40) for b in range(40))
ODD_TEXT = "It's 12345  naïve\tcafés ▁ 日本語 🙂\r\n\n  <b>ÿ</b> 33 plus 12 ."
STORED = Path(__file__).with_name("release_0_1_0")
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is not installed"
)


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    def train(system, **options):
        options |= {"arch": "llama", "context": 64, "batch_size": 2, "compile": "off"}
        folder = tmp_path_factory.mktemp(system)
        return fnlab.train_model(system, data=TEXT[-4000:], output_dir=folder, **options)

    shape = {"config": "nano", "width": 32, "layers": 2, "heads": 4, "kv_heads": 2}
    return {
        "ternary": train("ternary", num_steps=12, layers=1),
        "agent": train("agent", num_steps=40, tokenizer="bpe", vocab_size=280, **shape),
    }


def export_untrained(path, tokenizer, **config):
    shape = AgentConfig.preset("nano", arch="llama", vocab_size=tokenizer.vocab_size)
    config["saved_tokenizer"] = tokenizer.to_json()
    export_language_model(path, config, {}, Agent(shape).state_dict(), shape)
    return path


def logits_of(model, ids):
    functions = model.functions()
    return functions.decode(functions.weights, torch.tensor([ids]), None)[0]


def llama_cpp(program, path, *args):
    command = [f"llama-{program}", "--model", path, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("system", ["ternary", "agent"])
def test_a_folder_is_the_same_model_in_transformers(llamas, system, tmp_path):
    model = llamas[system]
    folder = model.export(tmp_path / "llama-0.1b")
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer(ODD_TEXT)["input_ids"] == model.tokenizer.encode(ODD_TEXT)
    assert tokenizer.decode(model.tokenizer.encode(ODD_TEXT)) == ODD_TEXT
    ids = model.tokenizer.encode(TEXT[:60])
    expected = theirs(torch.tensor([ids])).logits[:, -1]
    assert_close(logits_of(model, ids), expected, atol=1e-4, rtol=1e-4)
    prompt = tokenizer("31 plus", return_tensors="pt")
    text = tokenizer.decode(theirs.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    for ours in (model, fnlab.load_model(folder)):
        assert ours.sample("31 plus", max_tokens=12, temperature=0) == [text]


def test_a_folder_has_the_prompt_of_a_model_that_learned_chats(tmp_path):
    folder = export_untrained(tmp_path / "chat", ByteTokenizer(), chats="answers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = [{"role": x, "content": f"I am {x}."} for x in ("system", "user", "assistant", "user")]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert ids == prompt_ids(asked, ByteTokenizer())


@pytest.mark.parametrize("kind", ["TQ2_0", "TQ1_0"])
def test_a_gguf_file_holds_the_packed_weights_without_loss(llamas, kind, tmp_path):
    model = llamas["ternary"]
    tensors = gguf.GGUFReader(model.export(tmp_path / "a.gguf", gguf_type=kind)).tensors
    assert {x.tensor_type.name for x in tensors if len(x.shape) == 2} == {kind}
    stored = {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in tensors}
    for ours, theirs in [("mlp.down", "ffn_down"), ("mlp.gate", "ffn_gate")]:
        packed = model.params["params"][f"body.blocks.0.{ours}.weight"]
        assert_close(ternary.pack(stored[f"blk.0.{theirs}.weight"]), packed, atol=0, rtol=0)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("system", "options"), [("ternary", {}), ("ternary", {"gguf_type": "TQ1_0"}), ("agent", {})]
)
def test_llama_cpp_gives_our_perplexity_and_greedy_text(llamas, system, options, tmp_path):
    model = llamas[system]
    path = model.export(tmp_path / "a.gguf", **options)
    # llama.cpp prints from a thread, and on a busy machine it may exit before the last lines are
    # out. So both programs run well past the part that is compared.
    (tmp_path / "text").write_text(text := 5 * TEXT[-3000:])
    scoring = "--file", tmp_path / "text", "--ctx-size", 64, "--batch-size", 64
    done = llama_cpp("perplexity", path, *scoring, "--threads", 1)
    theirs = float(re.search(r"\[6\]([\d.]+),", done.stdout + done.stderr)[1])
    rows = torch.tensor(model.tokenizer.encode(text)[: 6 * 64]).view(6, 64)
    functions = model.functions()
    losses = functions.losses(functions.weights, rows)[:, 32:]  # It scores the second halves.
    assert theirs == pytest.approx(math.exp(losses.mean()), rel=0.01)
    assert theirs < 10

    greedy = "--prompt", "31 plus", "--predict", 500, "--ctx-size", 512, "--temp", 0
    (ours,) = model.sample("31 plus", max_tokens=12, temperature=0)
    done = llama_cpp("completion", path, *greedy, "--no-conversation", "--threads", 1)
    assert done.stdout.lstrip()[: len(ours)] == ours


def bpe(steps, ignore_merges):
    """A BPE that has learned merges across words, which only the right splitting avoids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=byte_level.alphabet(), special_tokens=["<|endoftext|>"]
    )
    backend.train_from_iterator([ODD_TEXT, *TEXT.splitlines()], trainer)
    steps = [{"type": "Split", "trim_offsets": True} | step for step in steps]
    splitter = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    return SubwordTokenizer(json.dumps(json.loads(backend.to_str()) | splitter), separator=0)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["bytes", *PRE_TOKENIZERS])
def test_llama_cpp_gives_our_tokens(name, tmp_path):
    tokenizer = ByteTokenizer() if name == "bytes" else bpe(*PRE_TOKENIZERS[name])
    (tmp_path / "text").write_bytes(ODD_TEXT.encode())
    path = export_untrained(tmp_path / "a.gguf", tokenizer)
    done = llama_cpp("tokenize", path, "--file", tmp_path / "text", "--ids")
    assert json.loads(done.stdout) == tokenizer.encode(ODD_TEXT)


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path):
    for tokenizer in IdTokenizer(9), bpe([{"type": "ByteLevel", "add_prefix_space": True}], False):
        with pytest.raises(ValueError, match="export this model as a folder"):
            export_untrained(tmp_path / "a.gguf", tokenizer)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("run", ["agent", "forecast", "iris", "nova-text", "ternary"])
def test_any_model_exports_as_safetensors_and_refuses_other_formats(command, run):
    system, model = run.removesuffix("-text"), fnlab.load_model(STORED / run)
    command(system, "export", STORED / run, "--out", "a.safetensors")
    params = ternary.unpack(model.params["params"]) if run == "ternary" else model.params
    assert_close(safetensors.torch.load_file("a.safetensors"), tree.named_leaves(params))
    for name in ("a.gguf", "a.onnx", "a.PT", "folder"):
        with pytest.raises(ValueError, match=f"cannot write {name}"):
            model.export(name)
    with pytest.raises(ValueError, match="exists"):
        model.export("a.safetensors")
    with pytest.raises(ValueError, match="is for other programs"):
        fnlab.load_model("a.safetensors")
    assert [path.name for path in Path().iterdir()] == ["a.safetensors"]


def test_an_export_of_iris_has_its_vocabulary(tmp_path):
    model = fnlab.load_model(STORED / "iris")
    with safetensors.safe_open(model.export(tmp_path / "a.safetensors"), "pt") as file:
        assert json.loads(file.metadata()["fnlab"])["encoders"] == model.config["encoders"]


def test_exported_files_are_as_readable_as_any_other(llamas, tmp_path):
    (tmp_path / "other").touch()
    for name in ("a.safetensors", "folder"):
        llamas["agent"].export(tmp_path / name)
    assert len({path.stat().st_mode for path in tmp_path.rglob("*") if path.is_file()}) == 1


def test_a_llama_keeps_its_shape_when_it_is_trained_further(llamas, command):
    Path("a.txt").write_text(TEXT[:2000])
    export = llamas["ternary"].export("base.msgpack")
    for name, start in {"more": ["--init_from"], "tuned": ["finetune"]}.items():
        short = "--num_steps", 1, "--batch_size", 1
        command("ternary", *start, export, "--data", "a.txt", "--output_dir", name, *short)
        model = fnlab.load_model(name)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(model.export(f"{name}-llama"))
        expected = theirs(torch.tensor([[49, 32]])).logits[:, -1]
        assert_close(logits_of(model, [49, 32]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "args", [("agent", "--engram"), ("agent", "--swa_window", 8), ("ternary", "--parts", "all")]
)
def test_what_a_llama_lacks_is_refused(command, args):
    with pytest.raises(SystemExit, match="Llama"):
        command(*args, "--arch", "llama")


def test_a_llama_has_no_far_keys():
    with pytest.raises(ValueError, match="no sliding window"):
        Agent(AgentConfig.preset("mini", arch="llama"))
