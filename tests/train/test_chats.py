"""Reading and splitting chats, and tuning fnlab's own models on them."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import fnlab
from fnlab.data.text.chats import holds_chats, read_chats
from fnlab.data.text.tokenizer import ByteTokenizer
from fnlab.models import Agent, AgentConfig
from fnlab.train.text.chat_task import chat_rows
from fnlab.train.text.chats import ChatSet, ChatSplit
from fnlab.train.text.in_memory import write_text
from fnlab.train.text.options import TextOptions
from tests.train.pretrained_models import chat, write_chats

pytestmark = pytest.mark.usefixtures("command")
TINY = ("--width", 16, "--layers", 1, "--context", 32, "--batch_size", 4)


def write(chats, name="chats.jsonl"):
    Path(name).write_text("\n".join(json.dumps({"messages": x}) for x in chats))
    return name


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Add\n\n1 1", "2")},
        {
            "conversations": [
                {"from": "human", "value": "Add\n\n1 1"},
                {"from": "gpt", "value": "2"},
            ]
        },
        {
            "messages": chat(
                [{"type": "text", "text": "Add\n\n1 1"}], [{"type": "text", "text": "2"}]
            )
        },
        {"instruction": "Add", "input": "1 1", "output": 2, "text": "ignored"},
        {"Prompt": "Add\n\n1 1", "Completion": "2", "system": ""},
        {"prompt": chat("Add\n\n1 1"), "completion": chat("", "2")[1:]},
    ],
)
def test_each_layout_gives_the_same_chat(row):
    Path("rows.jsonl").write_text(json.dumps(row))
    Path("shards").mkdir()
    Path("shards/README.md").write_text("About these chats. " * 999)
    Path("shards/about.json").write_text('{"rows": 1}')
    pd.DataFrame([row]).to_parquet("shards/0.parquet")
    for path in (Path("rows.jsonl"), Path("shards")):
        assert holds_chats(path) and read_chats(path) == [chat("Add\n\n1 1", "2")]


def test_what_pandas_leaves_in_a_table_is_read():
    chats = [[], chat("it's", 'a "b"')]
    pd.DataFrame({"messages": chats}).to_csv("rows.csv")
    assert read_chats(Path("rows.csv")) == chats
    rows = [{"instruction": "a", "output": "b"}, {"instruction": "c", "input": "d", "output": "e"}]
    frame = pd.DataFrame(rows).assign(system=float("nan"))
    for data in (frame, frame.to_dict("records")):
        assert read_chats(write_text(data, Path())) == [chat("a", "b"), chat("c\n\nd", "e")]


def test_tool_calls_are_learned_as_json():
    messages = [*chat("a"), {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]
    targets = chat_rows(ChatSet.read(write([messages])), ByteTokenizer(), 64)
    assert bytes(targets[targets >= 0].tolist()) == b'[{"name": "f"}]\xff'


def test_a_bad_row_is_named():
    with pytest.raises(ValueError, match="row 2: a message has no role"):
        read_chats(Path(write([chat("a", "b"), [{"content": "a"}]])))


def test_no_prompt_is_on_both_sides_of_the_split():
    chats = [chat(ask.format(i), ask) for i in range(30) for ask in ("Say {}", "say  {} ")]
    held = write(chats[:10:2], "held.jsonl")
    for val_data, count in ((None, 6), (held, 5)):
        split = ChatSplit(TextOptions(data=write(chats), val_data=val_data))
        train, val = (
            {x[0]["content"].split()[1] for x in s.chats} for s in (split.train, split.val)
        )
        assert len(split.val.chats) == count and not train & val and len(train | val) == 30
    with pytest.raises(ValueError, match="nothing is left"):
        ChatSplit(TextOptions(data=held, val_data=held))


def test_the_held_out_shards_of_a_folder_are_not_trained_on(tmp_path):
    for name in ("train-0", "train-1", "validation-0", "test-0"):
        rows = [{"prompt": f"{name} {i}", "response": name} for i in range(3)]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    split = ChatSplit(TextOptions(data=str(tmp_path)))
    assert {messages[1]["content"] for messages in split.train.chats} == {"train-0", "train-1"}
    assert [messages[1]["content"] for messages in split.val.chats] == ["validation-0"] * 3


def test_packed_answers_are_scored_once_and_do_not_see_each_other():
    chats = [chat("a", "bc"), chat("d", "e", "f", "g"), chat("h" * 99, "i" * 99)]
    model = Agent(AgentConfig.preset("nano", separator=255, engram_layers=(1,))).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)

    def rows(chats):
        return torch.tensor(chat_rows(ChatSet(chats, "answers"), ByteTokenizer(), 64)).long()

    targets = rows(chats)[:, 1:]
    assert bytes(targets[targets >= 0].tolist()) == b"bc\xffe\xffg\xff" + b"i" * 99 + b"\xff"
    alone = sum(model.losses(rows([x])).sum() for x in chats)
    torch.testing.assert_close(model.losses(rows(chats)).sum(), alone)


def test_an_agent_that_read_text_learns_to_answer(command):
    Path("text.txt").write_text(" ".join(map(str, range(300))))
    command("agent", "--data", "text.txt", *TINY, "--num_steps", 1, "--output_dir", "base")
    tuning = ("--init_from", "base", "--data", write_chats(), "--output_dir", "run", "--lr", 0.03)
    command("agent", *tuning, "--batch_size", 4, "--num_steps", 29)
    command("agent", "--output_dir", "run", "--resume", "--num_steps", 30)
    command("agent", "export", "run", "--out", "a.msgpack")
    assert fnlab.load_model("a.msgpack").sample("say 77", temperature=0) == ["ok"]
    assert command("agent", "evaluate", "run")["val_loss"] == fnlab.Run("run").summary()["val_loss"]


def test_chats_with_no_answer_are_learned_as_text(command):
    data = write([chat(f"a remark of number {i}") for i in range(20)])
    command("ternary", "--data", data, *TINY, "--num_steps", 1, "--output_dir", "run")
    assert fnlab.load_model("run").sample("a rem", max_tokens=1)[0].startswith("a rem")
    with pytest.raises(SystemExit, match="fnlab agent or fnlab ternary"):
        command("nova", "--data", data)
