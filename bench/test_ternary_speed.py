"""What the trits save: the time of a step, and the time and memory of sampling and training."""

import json
import shutil
import subprocess
from dataclasses import asdict
from functools import partial

import pytest
import torch

import fnlab
from bench.baselines import arb
from bench.baselines.arb_peers import training
from bench.memory import peak_mib
from fnlab import cli, random, tree
from fnlab.checkpoint.exports import save_export
from fnlab.core.cpu import cpu_has_bf16, cpu_has_int8
from fnlab.data.text.tokenizer import ByteTokenizer
from fnlab.methods import Generator, ternary
from fnlab.models import Arb, ArbConfig
from fnlab.train.ternary.weights import network

pytestmark = pytest.mark.long

LARGE = {"width": 1024, "layers": 8}  # arb-100m
BATCH, CONTEXT, TOKENS = 12, 128, 100  # The command's own batch.


def stepper(*args, **options):
    init, step, params, *_ = training(*args, **options)
    state, fast = [params, init(params, random.key(0))], fnlab.jit(step, donate=(0, 1))
    rows = torch.randint(255, (2 * BATCH, arb.CONTEXT + 1))

    def take_step():
        state[:] = fast(*state, rows)[:2]

    return take_step


@pytest.mark.parametrize("width", [512, 1024])
def test_int8_step(race, report, width):
    """A processor without bf16 would emulate it slowly, so there all sides compute in fp32."""
    shared = {"precision": "bf16" if cpu_has_bf16() else "fp32", "width": width, "layers": 2}
    report("precision, and whether int8 is native", f"{shared['precision']}, {cpu_has_int8()}")
    steps = {name: stepper("ternary", 0.22, 0, backend=name, **shared) for name in ("auto", "int8")}
    seconds = race(steps | {"muon": stepper("muon", 0.01, 0, **shared)})
    report("default speed over Muon's", seconds["muon"] / seconds["auto"])
    report("int8 speed over Muon's", seconds["muon"] / seconds["int8"], ">= 1.3")


def random_export(path, **shape):
    """An export in which no matrix is zero. Its head is, so that a greedy sample never ends."""
    model = Arb.without_weights(ArbConfig(**LARGE, **shape))
    params = {
        name: ternary.pack(torch.randn(x.shape) * (0 if name == "head.weight" else 0.02))
        for name, x in model.named_parameters()
    }
    described = {"model": asdict(model.config), "saved_tokenizer": ByteTokenizer().to_json()}
    save_export(path, {"system": "ternary"} | described, {"params": params})
    return path


def ternary_sampler(path):
    model = fnlab.load_model(path, device="cpu")
    return partial(model.sample, "a", max_tokens=TOKENS, temperature=0)


def bf16_sampler():
    """The same network and generator, with every matrix stored and multiplied in bfloat16."""
    apply = network(LARGE)
    shapes = dict(apply.module.named_parameters())
    params = tree.map(lambda x: torch.empty(x.shape, dtype=torch.bfloat16).normal_(0, 0.02), shapes)
    params["head.weight"].zero_()

    def decode(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return apply(*args, method="decode")

    generator = Generator(decode, ByteTokenizer(), compile=False)
    greedy = fnlab.methods.Sampling(temperature=0)
    return partial(generator.texts, params, ["a"], TOKENS, sampling=greedy)


def sample_once(sampler, *args):
    sampler(*args)()


def test_sampling(race, report, tmp_path):
    path = random_export(tmp_path / "arb.msgpack")
    seconds = race({"ternary": ternary_sampler(path), "bf16": bf16_sampler()}, 1)
    report("tokens a second", TOKENS / seconds["ternary"])
    report("speed over bf16's", seconds["bf16"] / seconds["ternary"], ">= 2")
    ours, theirs = peak_mib(sample_once, ternary_sampler, path), peak_mib(sample_once, bf16_sampler)
    report("peak MiB, and that of bf16", f"{ours:.0f}, {theirs:.0f}")
    report("memory over bf16's", ours / theirs, "<= 0.333")


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="llama.cpp is not installed")
def test_sampling_in_llama_cpp(once, report, tmp_path):
    """A Llama of the same width and depth has 8% more weights."""
    model = fnlab.load_model(random_export(tmp_path / "llama.msgpack", arch="llama"))
    options = f"-p 0 -n {TOKENS} -t {torch.get_num_threads()} -o json".split()
    command = ["llama-bench", "-m", model.export(tmp_path / "llama.gguf"), *options]
    report("tokens a second", json.loads(once(subprocess.check_output, command))[0]["avg_ts"])


def adamw_steps():
    step = arb.step_of(Arb(ArbConfig(context=CONTEXT, **LARGE)), "fp32", 1e-3)
    for _ in range(2):
        step(torch.randint(255, (BATCH, CONTEXT + 1)))


def command_steps(folder):
    shutil.rmtree(folder / "run", ignore_errors=True)
    (folder / "text.txt").write_text("".join(f"{i} squared is {i * i}.\n" for i in range(1000)))
    paths = f"--data={folder / 'text.txt'}", f"--output_dir={folder / 'run'}"
    fixed = "--compile=on", "--precision=fp32", "--device=cpu"
    cli.run("ternary", ["--config=arb-100m", "--num_steps=2", *fixed, *paths])


def test_the_memory_of_the_command(once, report, tmp_path):
    """The whole command, with validation and checkpoints. Both sides compute in float32."""
    theirs = peak_mib(adamw_steps)
    report("eager AdamW, MiB", theirs)
    report("with the compiler, over AdamW", once(peak_mib, command_steps, tmp_path) / theirs)
    report("with warm caches, over AdamW", peak_mib(command_steps, tmp_path) / theirs, "<= 0.333")
