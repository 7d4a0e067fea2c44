"""The task of learning pairs of a question and an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.data.pairs import (
    Example,
    Layout,
    Symmetries,
    pair_batches,
    pair_files,
    read_examples,
    split,
)
from fnlab.data.shards import split_shards
from fnlab.loop.console import say
from fnlab.train.configs import Config, base_config, resumed_config
from fnlab.train.nova.mixer_choice import choose_mixer, recipe_for
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.pair_reasoner import PairReasoner, sample_of
from fnlab.train.nova.task import Task, with_epochs
from fnlab.train.options import listed

TRAINING_SAMPLE = 16


def scored_examples(path: Path | str, layout: Layout | None = None) -> list[Example]:
    """The pairs that a data set holds out, or else all of its pairs."""
    files, held_out = split_shards(Path(path), pair_files(path))
    examples = read_examples(held_out or files, layout.characters if layout else None)
    return _answered([x for x in examples if x.is_test] or examples)


class PairData:
    """Pairs, split for training and validation. `stored` is the config of a run to score."""

    def __init__(self, options: NovaOptions, stored: Config | None = None) -> None:
        if not options.data:
            raise ValueError("--task pairs has no built-in data: give --data")
        earlier = stored or resumed_config(options) or base_config(options)
        known = Layout.from_config(earlier["layout"]) if earlier else None
        files, held_out = split_shards(Path(options.data), pair_files(options.data))
        own = read_examples(files)
        held = read_examples(held_out) if held_out else []
        given = read_examples(options.val_data) if options.val_data else []
        # ARC's demonstrations are for training, wherever they are. Its test pairs never are.
        train = [x for x in own + [x for x in held + given if x.task] if not x.is_test]
        val = [x for x in own + held if x.is_test] + [x for x in held if not x.task]
        val = scored_examples(options.val_data) if options.val_data else val
        val = [x for x in val if x.answer is not None]
        names = listed(options.symmetries)
        self.layout = known or Layout.of(own + held + given, options.grid_width, "turns" in names)
        any_size = self.layout.same_shape and options.mixer == "local"
        pairs = self.layout.encode(_answered(train) + val, any_size)
        if "turns" in names and not 1 < pairs.inputs.shape[1] == pairs.inputs.shape[2]:
            raise ValueError("--symmetries turns needs a model of square grids")
        self.symmetries = Symmetries.of(names, pairs, _fixed_ids(options, self.layout))
        given_val = pairs[len(train) :] if val else None
        self.train, self.val = split(pairs[: len(train)], given_val, self.symmetries)
        self.described = {
            "data_digest": self.train.digest,
            "val_digest": self.val.digest,
            "layout": self.layout.to_config(),
        }


class PairTask(Task):
    """Pairs from the user's files, with a mixer and a recipe that suit them."""

    reasoner: PairReasoner
    accuracy_score = "train_cell_accuracy"

    def __init__(self, options: NovaOptions) -> None:
        self.data = data = PairData(options)
        mixer = options.mixer or choose_mixer(data.layout, data.train)
        recipe = recipe_for(mixer, data.layout)
        chosen: dict[str, Any] = recipe | options.given(*recipe)
        chosen["batch_size"] = options.batch_for(recipe["batch_size"], len(data.train))
        # A run that is given its depth, such as 1 for no recursion, also answers within it.
        depth = options.max_segments or recipe["eval_segments"]
        chosen["eval_segments"] = options.eval_segments or depth
        if (options.restart_every or 0) >= chosen["eval_segments"]:
            raise ValueError(
                f"an answer takes at most {chosen['eval_segments']} segments, so none would "
                "restart: give an --eval_segments above --restart_every"
            )
        self.options = options = with_epochs(
            replace(options, mixer=mixer, **chosen), len(data.train)
        )
        self.reasoner, self.described = PairReasoner(options, data.layout), data.described
        validations = (options.num_steps or 0) // options.eval_every
        self.reasoner.planned_examples = validations * len(sample_of(data.val)) + len(data.val)
        self._batch = pair_batches(data.train, chosen["batch_size"], options.seed, data.symmetries)
        tasks = f" from {len(data.layout.tasks):,} ARC tasks" if any(data.layout.tasks) else ""
        say(
            f"Pairs of {data.layout}\n{len(data.train):,} to train on and {len(data.val):,} to "
            f"validate on{tasks}. The mixer is {mixer}."
        )

    def batch(self, step: int) -> dict[str, Tensor]:
        return self._batch(step)

    def validate(self, params: Tree) -> Mapping[str, Any]:
        val, train = (
            self.reasoner.scores(params, sample, self.options.max_segments)
            for sample in (sample_of(self.data.val), sample_of(self.data.train, TRAINING_SAMPLE))
        )
        return val | {"train_cell_accuracy": train["cell_accuracy"]}

    def finish(self, params: Tree) -> Mapping[str, Any]:
        return self.reasoner.final_scores(params, self.data.val, self.options.output_dir)


def _answered(examples: list[Example]) -> list[Example]:
    for example in examples:
        if example.answer is None:
            raise ValueError(f"{example.where}: there is a question, but no answer")
    return examples


def _fixed_ids(options: NovaOptions, layout: Layout) -> Sequence[int]:
    """The ids of `--fixed_symbols`, after checking that the symmetries suit the layout."""
    is_aligned = layout.question.digits or layout.answer.digits
    if is_aligned and {"flips", "turns"} & {*listed(options.symmetries)}:
        raise ValueError("these pairs hold numbers that are lined up, so they cannot be turned")
    fixed = options.fixed_symbols or ()
    for symbol in set(fixed) - layout.ids.keys():
        raise ValueError(f"--fixed_symbols has {symbol!r}, which is not a symbol of these pairs")
    return [layout.ids[symbol] for symbol in fixed]
