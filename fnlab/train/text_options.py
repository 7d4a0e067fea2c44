"""The options that every command on text takes. Like the others, they load without torch."""

from dataclasses import dataclass
from pathlib import Path

from fnlab.train.options import RunOptions, TrainOptions


@dataclass(frozen=True, kw_only=True)
class TextOptions(TrainOptions):
    data: str | None = None
    """A text file, a folder, JSON Lines or a token array. Without it, Python's own manual."""
    tokenizer: str = "bytes"
    """bytes, bpe to train one, or a Hugging Face name or path."""
    vocab_size: int | None = None
    """Of a BPE to train, or of a token array that has no tokenizer."""
    text_field: str | None = None
    """The key of the text in JSON Lines."""
    token_dtype: str | None = None
    """The integers in a .bin file. Without it, uint16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        names = (name.lower() for name in self.given("data", "val_data").values())
        if self.token_dtype and not any(name.endswith(".bin") for name in names):
            raise ValueError("--token_dtype is for a .bin file of token ids")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(RunOptions):
    """Score a run's best weights, in nats a byte."""

    data: Path | None = None
    """Text, all of which is scored. Without it, the run's whole validation split."""
    text_field: str | None = None
    """The key of the text in JSON Lines. Without it, as in training."""


@dataclass(frozen=True, kw_only=True)
class SampleOptions(RunOptions):
    """Continue a prompt with a run's best weights."""

    prompt: str = ""
    """The text to go on from."""
    num: int = 1
    """How many samples. One is shown as it is written."""
    max_tokens: int = 400
    """New tokens in each, unless its document ends first."""
    temperature: float = 0.8
    """0 takes the likeliest token."""
    top_k: int | None = None
    """Draw among this many of the likeliest tokens."""
    top_p: float = 1.0
    """Draw among the likeliest tokens that make up this probability."""
    seed: int = 0
    """For the draws."""
    out: Path | None = None
    """A new file for the text, in place of standard output."""

    def __post_init__(self) -> None:
        self.at_least(1, "num", "max_tokens")
        self.at_least(0, "seed")
