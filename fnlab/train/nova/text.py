"""Nova on text: each token is predicted at the segment where it halts."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of, find_device
from fnlab.core.tree import Tree
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.loop.console import say
from fnlab.loop.run import Run
from fnlab.methods.deep_supervision.scores import stablemax_logits
from fnlab.models.nova import TextNova
from fnlab.nn.windowed import document_starts, next_start
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.reasoner import Reasoner, network_config
from fnlab.train.nova.task import Task, load_weights, with_epochs
from fnlab.train.text.task import TextTask


class NextTokenTask(Task):
    """Predicting the next token of a text."""

    reasoner: TextReasoner

    def __init__(self, options: NovaOptions) -> None:
        self.text = text = TextTask(options, options.context)
        say(text)
        options = text.with_length(options, batch_size=12, num_steps=1200, max_epochs=4)
        self.options = options = with_epochs(options, len(text.train) // options.context)
        self.reasoner, self.windows = text_reasoner(options, text.tokenizer), text.batches(options)
        self.described = text.described | {"model": options.given("context")}

    def batch(self, step: int) -> dict[str, Tensor]:
        return self.reasoner.batch(self.windows(step))

    def validate(self, params: Tree) -> Mapping[str, Any]:
        return self.text.quick_scores(self.reasoner.losses, params)

    def finish(self, params: Tree) -> Mapping[str, Any]:
        options, reasoner = self.options, self.reasoner
        assert options.output_dir
        best = tree.to(load_weights(options, Run(options.output_dir)), find_device(options.device))
        self.text.show_sample(reasoner.decode, best)
        scores = self.text.final_scores(reasoner.losses, best)
        return scores | reasoner.depth_scores(best, self.text.validation_sample())


def text_reasoner(options: NovaOptions, tokenizer: Tokenizer) -> TextReasoner:
    """A new Nova for text."""
    config = network_config(options)
    model = TextNova(config, tokenizer.vocab_size, options.context, tokenizer.separator)
    return TextReasoner(model.eval(), options)


class TextReasoner(Reasoner):
    """A `TextNova` with its loss and halting rule, as the functions that score and sample text."""

    per_token = True

    @staticmethod
    def batch(rows: Tensor) -> dict[str, Tensor]:
        return {"inputs": rows[:, :-1], "targets": rows[:, 1:]}

    def by_segment(self, params: Tree, rows: Tensor, halting: bool = True) -> tuple[Tensor, Tensor]:
        """Each target's loss after each segment, `[segments, batch, length]`, and its depth."""
        slots, losses = self.recurrence.slots(self.batch(rows)), list[Tensor]()
        for _ in range(self.max_segments):
            going = slots["going"]
            result, slots = self.recurrence.advance(params, slots, self.max_segments, halting)
            new = self.score(result.output, slots["batch"]).losses
            losses.append(new.where(going, losses[-1]) if losses else new)
        return torch.stack(losses), slots["depth"]

    def losses(self, params: Tree, rows: Tensor) -> Tensor:
        return self.by_segment(params, rows)[0][-1]

    def depth_scores(self, params: Tree, windows: Iterable[Tensor]) -> dict[str, Any]:
        """The mean depth with halting, and the loss per token at each fixed depth."""
        parts = []
        for rows in tree.to(list(windows), device_of(params)):
            real = rows[:, 1:] >= 0
            fixed, depth = self.by_segment(params, rows, False)[0], self.by_segment(params, rows)[1]
            parts.append(torch.cat([fixed[:, real], depth[None, real]]))
        *losses, depth = torch.cat(parts, 1).mean(1).tolist()
        return {"mean_segments": depth, "loss_by_segment": [round(x, 4) for x in losses]}

    def predict(self, params: Tree, batch: dict[str, Tensor]) -> Tensor:
        return self.decode(params, batch["inputs"], None)[0]

    def decode(self, params: Tree, tokens: Tensor, cache: Tree) -> tuple[Tensor, Tree]:
        """Read a prompt, or one more token, as `fnlab.methods.Generator` asks.

        The cache holds the keys and values of every segment. A token that has halted still runs
        the later segments, because later tokens read what it computes there.
        """
        separator, slots = self.model.separator, self.recurrence.slots({"inputs": tokens})
        if cache is None:
            position, starts = None, document_starts(tokens, separator)
            rings, end = [()] * self.max_segments, torch.tensor(tokens.shape[1]).to(tokens.device)
        else:
            position, rings, end = cache["position"], [*cache["rings"]], cache["position"] + 1
            starts = next_start(cache["starts"], tokens, position, separator)
        logits = torch.zeros((), device=tokens.device)
        for i in range(self.max_segments):
            result, rings[i] = self.apply(
                params, slots["carry"], tokens, starts, position, rings[i], method="decode"
            )
            logits = torch.where(slots["going"][:, -1:], result.output[:, -1], logits)
            slots = self.recurrence.after(result, slots, self.max_segments)
        cache = {"starts": starts[:, -1:], "position": end, "rings": rings}
        return stablemax_logits(logits) if self.stablemax else logits, cache
