"""The agent against nanoGPT's recipe, a dense mask and transformers' `generate`."""

import json
from functools import cache, partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F

import fnlab
from bench import commands
from bench.baselines import gpt2
from fnlab import random
from fnlab.methods import Generator, mean_loss
from fnlab.models import Agent, AgentConfig
from fnlab.nn.windowed import document_starts, spans, visible, windowed_attention
from fnlab.train.agent.options import AgentOptions
from fnlab.train.agent.training import agent_optimizer

LENGTH, WINDOW = 2048, 128


@pytest.mark.parametrize(
    ("reach", "target"), [(WINDOW, ">= 5"), (LENGTH, ">= 2.5")], ids=["window", "both"]
)
def test_attention(race, report, reach, target):
    torch.manual_seed(0)
    starts, index = (
        document_starts((torch.rand(4, LENGTH) < 1 / 600).long(), 1),
        torch.arange(LENGTH),
    )
    starts = starts * (reach > WINDOW)  # The window alone gets no help from documents.
    sources = [tuple(torch.randn(2, 4, 2, LENGTH, 64)) for _ in spans(WINDOW, reach)]
    mask = torch.cat([visible(index, index, starts, span) for span in spans(WINDOW, reach)], -1)
    inputs, bias = (torch.randn(4, 8, LENGTH, 64), sources), torch.where(mask, 0, -torch.inf)

    def dense(inputs):
        k, v = (torch.cat(parts, 2) for parts in zip(*inputs[1], strict=True))
        return F.scaled_dot_product_attention(inputs[0], k, v, bias, enable_gqa=True).square().sum()

    def ours(inputs):
        return windowed_attention(*inputs, starts, WINDOW, reach).square().sum()

    seconds = race({fn.__name__: partial(fnlab.grad(fn), inputs) for fn in (ours, dense)})
    report("speed over a dense mask", seconds["dense"] / seconds["ours"], target)


@pytest.mark.parametrize(
    ("preset", "count"), [("micro", 200), pytest.param("S", 40, marks=pytest.mark.long)]
)
def test_generation(race, report, preset, count):
    transformers = pytest.importorskip("transformers")
    config = AgentConfig.preset(preset)
    params, apply = fnlab.functional(Agent(config).eval())
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.width,
            intermediate_size=8 * config.width // 3,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            num_key_value_heads=config.kv_heads,
            eos_token_id=None,
            pad_token_id=0,
        )
    ).eval()
    prompt = list(range(1, 17))

    def ours(generator):
        return list(islice(generator.tokens(params, [prompt]), count))

    decode = partial(apply, method="decode")
    theirs = partial(
        llama.generate, torch.tensor([prompt]), do_sample=True, top_k=None, max_new_tokens=count
    )
    ways = {
        name: partial(ours, Generator(decode, None, compile=name == "compiled"))
        for name in ("compiled", "eager")
    }
    seconds = race(ways | {"transformers": theirs})
    report("parameters over transformers'", fnlab.tree.size(params) / llama.num_parameters())
    report("speed over transformers", seconds["transformers"] / seconds["compiled"], ">= 2")
    report("the same, uncompiled", seconds["transformers"] / seconds["eager"], ">= 1")


@pytest.mark.long
def test_engram_table_size(race, report):
    def stepper(rows):
        model = Agent(AgentConfig.preset("nano", engram_layers=(1,), engram_rows=rows)).eval()
        params, apply = fnlab.functional(model)
        init, step = fnlab.make_step(
            lambda p, rows, key: mean_loss(apply(p, rows, method="losses"), rows[:, 1:]),
            agent_optimizer(AgentOptions(num_steps=1000), model.group),
            gradient=fnlab.touched_rows(model.engram_rows),
        )
        state, fast = (params, init(params, random.key(0))), fnlab.jit(step, donate=(0, 1))
        return lambda: fast(*state, torch.randint(256, (12, 65)))

    seconds = race({"4 thousand rows": stepper(4000), "4 million rows": stepper(4_000_000)})
    report("time for 1,000 times the rows", seconds["4 million rows"] / seconds["4 thousand rows"])


@cache
def nanogpt_recipe(data, precision):
    return commands.baseline(gpt2.train, data, precision)


@pytest.mark.long
@pytest.mark.parametrize(
    ("preset", "loss_target", "time_target"),
    [("nano", "<= 1.88", "<= 0.1"), ("micro", "<= 1.58", "<= 1")],
    ids=["nano", "default"],
)
def test_agent_on_shakespeare(
    first_run, report, real_data, tmp_path, preset, loss_target, time_target
):
    data = real_data("tinyshakespeare.txt")
    args = ("--data", data, "--config", preset)
    run, seconds = first_run("agent", *args)
    report("val_loss", run.summary()["val_loss"], loss_target)
    theirs, their_seconds = nanogpt_recipe(data, commands.precision_of(run.config()))
    report("baseline's val_loss", theirs["val_loss"])
    report("baseline's training, s", theirs["train_seconds"])
    report("baseline's whole process, s", their_seconds)
    report("whole process over the baseline's", seconds / their_seconds, time_target)
    if preset == "nano":
        warm = commands.train("agent", tmp_path / "again", *args)[1]
        report("whole process with warm caches, s", warm)
        report("that over the baseline's", warm / their_seconds)


@pytest.mark.long
@pytest.mark.parametrize("preset", ["nano", "micro"])
def test_engram_at_equal_time(once, report, real_data, tmp_path, preset):
    def train(name, *more):
        data = ("--data", real_data("tinyshakespeare.txt"), "--config", preset)
        return commands.train("agent", tmp_path / name, *data, *more)[0].summary()

    plain, timed = once(train, "plain", "--no-engram"), train("timed", "--engram")
    steps = round(timed["step"] * plain["train_seconds"] / timed["train_seconds"])
    runs = {"without": plain, "with": train("with", "--engram", "--num_steps", steps)}
    for name, summary in runs.items():
        report(
            f"{name}: {summary['step']} steps, {summary['train_seconds']:.1f} s",
            summary["val_loss"],
        )


@pytest.mark.long
@pytest.mark.parametrize("rule", ["adamw", "sinkhorn"])
def test_table_optimizer(once, report, real_data, tmp_path, rule):
    def train(lr):
        nano = ("--config", "nano", "--no_engram", "--num_steps", 500)
        rates = ("--table_optimizer", rule, "--lr", lr, "--muon_gain", 0.03 / lr)
        args = ("--data", real_data("tinyshakespeare.txt"), *nano, *rates)
        return commands.train("agent", tmp_path / str(lr), *args)[0].summary()["val_loss"]

    report("best val_loss of three rates", once(lambda: min(map(train, (0.002, 0.005, 0.015)))))


@pytest.mark.long
def test_size_s(once, report, tmp_path):
    options = "--configs=S", "--engram=0", "--micro_B=4", "--accum=1", "--T=512", "--seconds=10"
    once(fnlab.cli.run, "size", [*options, f"--out={tmp_path}/S.jsonl"])
    row = json.loads((tmp_path / "S.jsonl").read_text())
    report("warm-up, s", row["warmup_seconds"])
    report("share of the matmul rate", row["mfu"], ">= 0.45")


@pytest.mark.long
def test_agent_in_ten_minutes(first_run, report, real_data):
    data = real_data("tinyshakespeare.txt")
    run, _ = first_run("agent", "--data", data, "--config", "mini", target="<= 600")
    report("val_loss", run.summary()["val_loss"], "<= 1.4697")  # nanoGPT's, on an A100.
