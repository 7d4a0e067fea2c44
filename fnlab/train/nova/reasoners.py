"""Building Nova for a run's task, and choosing the weights that answer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab import optim
from fnlab.core.tree import Tree
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.loop.run import Run
from fnlab.models.nova import NovaConfig, SudokuNova, TextNova
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.sudoku import SudokuReasoner
from fnlab.train.nova.text import TextReasoner
from fnlab.train.trace_keys import trace_key

NETWORK_OPTIONS = ("width", "layers", "mixer", "rule", "h_cycles", "l_cycles", "halting")


def text_reasoner(options: NovaOptions, tokenizer: Tokenizer) -> TextReasoner:
    """A new Nova for text."""
    config = NovaConfig(**options.given(*NETWORK_OPTIONS))
    model = TextNova(config, tokenizer.vocab_size, options.context, tokenizer.separator).eval()
    segments = options.eval_segments or options.max_segments
    return TextReasoner(model, segments, options.confidence, options.stablemax)


def sudoku_reasoner(options: NovaOptions) -> SudokuReasoner:
    """A new Nova for Sudoku."""
    model = SudokuNova(NovaConfig(**options.given(*NETWORK_OPTIONS))).eval()
    segments = options.eval_segments or options.max_segments
    cache_key = trace_key("nova", options.given(*NETWORK_OPTIONS, "confidence"))
    return SudokuReasoner(model, segments, options.confidence, options.stablemax, cache_key)


def answering_weights(options: NovaOptions, state: Mapping[str, Any]) -> Tree:
    """The moving average in a training state if the run keeps one, and else its parameters."""
    return state["params"] if options.ema_decay is None else optim.ema_params(state["opt_state"])


def load_weights(options: NovaOptions, folder: Path) -> Tree:
    """A run's best weights for text. For Sudoku its last, as a lower loss need not solve more."""
    return answering_weights(options, Run(folder).load_healthy(best=options.task == "text"))
