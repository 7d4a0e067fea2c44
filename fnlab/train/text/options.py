"""The options and commands that every system on text has. This module loads without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fnlab.train.options import TrainOptions
from fnlab.train.system import Command, Evaluate
lazy from fnlab.train.text.trained import TextModel


@dataclass(frozen=True, kw_only=True)
class TextOptions(TrainOptions):
    """The options of training on text."""

    SHAPE_OPTIONS: ClassVar[tuple[str, ...]] = ("tokenizer", "vocab_size")
    VAL_LOSS_OPTIONS: ClassVar[tuple[str, ...]] = ("text_field", "token_dtype")

    data: str | None = None
    """A text file, a folder, a table of texts or chats, or token ids. By default, built-in text."""
    tokenizer: str = "bytes"
    """bytes, bpe to train a tokenizer, or a Hugging Face name or path."""
    vocab_size: int | None = None
    """The vocabulary size of a BPE to train, or of a token array that has no tokenizer."""
    text_field: str | None = None
    """The key that holds the text in JSON Lines."""
    token_dtype: str | None = None
    """The integer type of the ids in a .bin file. By default, uint16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        paths = map(Path, self.given("data", "val_data").values())
        if self.token_dtype and not any(x.is_dir() or x.suffix.lower() == ".bin" for x in paths):
            raise ValueError("--token_dtype is for a .bin file of token ids, or a folder of them")


@dataclass(frozen=True, kw_only=True)
class EvaluateText(Evaluate):
    """Score a run's best weights, in nats per byte."""

    data: Path | None = None
    """Text to score, all of it. By default, the run's whole validation split."""
    text_field: str | None = None
    """The key that holds the text in JSON Lines. By default, the same as in training."""


@dataclass(frozen=True, kw_only=True)
class SampleText(Command):
    """Continue or answer a prompt with a run's best weights."""

    prompt: str = ""
    """The text to continue, or the message to answer if the model was tuned on chats."""
    system: str | None = None
    """The system message of a chat."""
    num: int = 1
    """The number of samples. A single one is shown as it is written."""
    max_tokens: int = 400
    """The most new tokens in a sample. It ends sooner if the model ends its document."""
    temperature: float = 0.8
    """Divides the logits. 0 always takes the likeliest token."""
    top_k: int | None = None
    """Draw only among this many of the likeliest tokens."""
    top_p: float = 1.0
    """Draw only among the likeliest tokens that together have this probability."""
    seed: int = 0
    """The seed of the draws."""
    out: Path | None = None
    """A new file for the text. By default it goes to standard output."""

    def execute(self, model: TextModel) -> None:
        pieces = model.stream(**self.arguments("out"))  # Bad options fail here, and leave no file.
        with self.output(self.out) as out:
            if self.num == 1:
                for (piece,) in pieces:
                    print(piece, end="", file=out, flush=True)
                print(file=out)
            else:
                print(*map("".join, zip(*pieces, strict=True)), sep="\n---\n", file=out)
