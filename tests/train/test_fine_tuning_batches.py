"""What a pretrained model is given and scored on, against transformers on each example alone."""

import json

import numpy as np
import pytest
import torch
import transformers

from fnlab import tree, value_and_grad
from fnlab.data.text.windows import token_ids, unscored
from fnlab.train.agent.pretrained.base import Base
from fnlab.train.agent.pretrained.examples import Examples, chat_examples, text_examples
from fnlab.train.agent.pretrained.network import Network
from fnlab.train.agent.pretrained.packing import pack, training_batches
from fnlab.train.agent.pretrained.template import Template
from fnlab.train.text.chats import ChatSet
from tests.train.pretrained_models import CHATML, chat, make_tokenizer, save_model

CPU = torch.device("cpu")
THINKING = "{{ '<think>' if add_generation_prompt }}"
SHORT = [chat("a b", "c"), chat("a b", "de"), chat("a", "f")]
LONG = [chat("a b", "c", "and then?", "nothing more"), chat("x" * 40, "y", system="Be brief.")]


def examples_of(chats, template, context=200):
    examples = chat_examples(ChatSet(chats, "answers"), template, context)
    return [examples[i] for i in range(len(examples))]


def shown(example, template):
    """The text that is read, and the text that is scored."""
    decode = template.tokenizer.decode
    return decode(token_ids(torch.tensor(example))), decode(example[example >= 0].tolist())


@pytest.mark.parametrize(
    ("family", "packs"),
    [
        ("llama", [True, True]),
        ("qwen3", [True, True]),
        ("gpt2", [True, True]),
        ("gemma2", [False, False]),  # It caps its attention scores, which sdpa cannot.
        ("gemma3_text", [True, False]),  # The long chats exceed its sliding window.
        ("bloom", [False, False]),
        ("mamba", [False, False]),
        ("lfm2", [False, False]),  # It has attention, but also convolutions.
    ],
)
def test_a_batch_has_the_loss_and_gradient_of_each_example_alone(tmp_path, family, packs):
    network = Network(Base(save_model(tmp_path, family)), None, CPU)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for chats, is_packed in zip((SHORT, SHORT + LONG), packs, strict=True):
        examples = examples_of(chats, network.base.template)
        batch = pack([examples], network.max_packed)
        assert ("paths" in batch) == is_packed
        total = value_and_grad(lambda params, batch: network.losses(params, batch).sum())
        loss, grads = total(network.initial_params(0), batch)
        reference.zero_grad()
        expected = 0
        for x in (torch.tensor(example)[None] for example in examples):
            labels = x.where(x >= 0, -100)
            expected += reference(token_ids(x), labels=labels).loss * (x >= 0).sum()
        expected.backward()
        torch.testing.assert_close(loss, expected.detach())
        wanted = {name: x.grad for name, x in reference.named_parameters()}
        torch.testing.assert_close(grads, wanted, rtol=1e-3, atol=1e-3)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a causal"):
        Network(Base(save_model(tmp_path, "bert")), None, CPU)


def test_only_answers_and_their_end_are_scored():
    template, messages = Template(make_tokenizer()), chat("a", "b", "c", "d", "e", system="s")
    (example,) = examples_of([messages], template)
    whole = template.tokenizer.apply_chat_template(messages[:-1], tokenize=False)
    assert shown(example, template) == (whole.rstrip(), "b<end>d<end>")
    plain = Template(make_tokenizer(None))
    (example,) = examples_of([chat("a", "b")], plain)
    assert shown(example, plain) == ("<s>User:\na\nAssistant:\nb</s>", "b</s>")


def test_each_answer_follows_its_own_prompt_if_the_template_rewrites_earlier_turns():
    forgetful = "{{ m.content if loop.last else m.content.split('|')[-1] }}"
    template = Template(make_tokenizer(CHATML.replace("{{ m.content }}", forgetful)))
    examples = examples_of([chat("a", "hmm|b", "c", "so|d")], template)
    (_, first), (read, second) = (shown(x, template) for x in examples)
    assert (first, second) == ("hmm|b<end>", "so|d<end>") and "hmm" not in read


def test_tools_and_their_calls_are_never_dropped(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    row = {"messages": [*chat("a"), call], "tools": '[{"name": "g"}]'}
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(row))
    calls = "{{ m.content }}{% for call in m.tool_calls or [] %}run {{ call.name }}{% endfor %}"
    knowing = "{{ 'has ' + tools[0].name if tools }}" + CHATML.replace("{{ m.content }}", calls)
    strict = "{{ raise_exception('no') if not (messages[-1].content or messages[-1].tool_calls) }}"
    for source, offer, answer in (
        (knowing, "has g", "run f<end>"),
        (knowing + THINKING, "has g", "run f<end>"),
        (knowing + strict, "has g", "run f<end>"),
        (CHATML, '[{"name": "g"}]', '[{"name": "f"}]<end>'),
    ):
        template = Template(make_tokenizer(source))
        read, scored = shown(examples_of(ChatSet.read(path).chats, template)[0], template)
        assert read.count(offer) == 1 and scored == answer


def test_an_opening_that_the_prompt_has_is_not_learned_again():
    forgetful = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    template = Template(make_tokenizer(forgetful + THINKING))
    (example,) = examples_of([chat("a", "<think>hmm</think>b")], template)
    read, scored = shown(example, template)
    assert read.endswith("assistant\n<think>hmm</think>b<end>") and scored == "hmm</think>b<end>"


def test_muon_gets_neither_embeddings_nor_the_head(tmp_path):
    network = Network(Base(save_model(tmp_path, "gpt2")), None, CPU)
    params = network.initial_params(0)
    hidden = [name for name, x in params.items() if network.is_hidden(name, x)]
    assert hidden == [name for name, x in params.items() if x.ndim == 2 and ".h." in name]


def test_a_chat_that_is_cut_does_not_learn_to_end_there(capsys):
    template = Template(make_tokenizer())
    (example,) = examples_of([chat("a", "b" * 99), chat("a" * 99, "b")], template, context=50)
    assert len(example) == 51 and set(shown(example, template)[1]) == {"b"}
    assert "2 of 2 chats are cut" in " ".join(capsys.readouterr())
    with pytest.raises(ValueError, match="larger --context"):
        examples_of([chat("a" * 99, "b")], template, context=50)


def test_plain_text_is_scored_once_and_no_example_spans_two_documents():
    tokens = np.array([5, 6, 7, 8, 9, 1, 4, 1, 3, 3], np.uint16)
    examples = text_examples(tokens, Template(make_tokenizer()), 4)
    assert [examples[i][1:].tolist() for i in range(4)] == [[5, 6, 7, 8], [9, 1], [4, 1], [3, 3]]


@pytest.mark.parametrize(("max_packed", "parts"), [(10**6, 1), (10**6, 4), (57, 2), (0, 2)])
def test_an_epoch_scores_each_example_once_with_little_padding(max_packed, parts):
    lengths = np.random.default_rng(0).integers(10, 40, 128)
    rows = [np.r_[unscored(np.full(20, 3)), np.full(n, 10 + i)] for i, n in enumerate(lengths)]
    edges = np.r_[0, np.cumsum(lengths + 20)]
    examples = Examples(np.concatenate(rows), np.stack([edges[:-1], edges[1:]], 1))
    batches = list(map(training_batches(examples, 8, 0, max_packed, parts), range(16)))
    targets = torch.cat([batch["targets"].flatten() for batch in batches])
    assert targets[targets >= 0].bincount()[10:].tolist() == lengths.tolist()
    assert all(len(x) % parts == 0 for x in tree.leaves(batches))
    assert len({batch["tokens"].shape for batch in batches}) <= 4
    computed = sum(batch["tokens"].numel() for batch in batches)
    assert computed < (0.7 if parts == 1 else 1.3) * examples.lengths.sum()
