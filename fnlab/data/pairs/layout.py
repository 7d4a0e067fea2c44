"""Finding the symbols and the shape of pairs, and turning pairs into ids and back."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from fnlab.data.pairs.examples import PAD, Example, Pairs, padded, trimmed
from fnlab.data.pairs.spelling import Rows, Spelling, folded

MAX_SYMBOLS, MAX_CELLS = 1024, 128 * 128
SAMPLED = 1000
SURELY_SQUARE = 100  # So many cells seldom make a square by chance.
SHOWN_SYMBOLS = 24


@dataclass(frozen=True)
class Layout:
    """All that is needed to read more questions, and to spell their answers as a file's were.

    Attributes:
        symbols: The symbols. The first has the id 1, since 0 is padding.
        question_symbols: Questions use only the first so many symbols.
        question: How questions are written.
        answer: How answers are written.
        fold: The width of the rows that a sequence is cut into, `"square"`, or 0 to leave it.
        shape: The height and the width that every question and answer fits into.
        same_shape: Whether each answer has the shape of its question.
        tasks: The names of ARC tasks, by their number.

    Example:
        >>> examples = [Example("312", "123"), Example("21", "12")]
        >>> layout = Layout.of(examples)
        >>> layout.encode(examples).inputs.tolist()
        [[[3, 1, 2]], [[2, 1, 0]]]
        >>> layout.decode(layout.encode(examples).targets[1])
        '12'
    """

    symbols: tuple[Any, ...]
    question_symbols: int
    question: Spelling
    answer: Spelling
    fold: int | Literal["square"]
    shape: tuple[int, int]
    same_shape: bool
    tasks: tuple[str, ...] = ("",)

    @classmethod
    def of(
        cls, examples: Sequence[Example], grid_width: int | None = None, square: bool = False
    ) -> Layout:
        """Find the layout of examples.

        Args:
            examples: Pairs. Those without an answer add only their question's symbols and shape.
            grid_width: Cut sequences into rows of this width, or with 0 leave them. By default,
                they become squares if their lengths allow it and their cells show rows.
            square: Pad to a square, so that grids can be turned.

        Returns:
            The layout.

        Raises:
            ValueError: If a value is not written like the others, or a limit is exceeded.
        """
        answered = [x for x in examples if x.answer is not None]
        if not answered:
            raise ValueError(f"{examples[0].where}: there is a question, but no answer to learn")
        questions, answers = [x.question for x in examples], [x.answer for x in answered]
        spellings = Spelling.of(questions), Spelling.of(answers)
        sample = [_sides(x, *spellings, 0) for x in answered[:: len(answered) // SAMPLED + 1]]
        fold = _find_fold(sample) if grid_width is None else grid_width
        if not fold and any(len(q[0]) != len(a[0]) for q, a in sample):
            spellings = (
                spellings[0].with_aligned_numbers(questions),
                spellings[1].with_aligned_numbers(answers),
            )
        height, width, same_shape = 0, 0, True
        found: tuple[dict[Any, None], dict[Any, None]] = {}, {}
        for example in examples:
            sides = _sides(example, *spellings, fold)
            for rows, seen in zip(sides, found, strict=False):
                height, width = max(height, len(rows)), max(width, len(rows[0]))
                try:
                    seen.update({x: None for row in rows for x in row})
                except TypeError:
                    raise ValueError(f"{example.where}: a grid has at most two axes") from None
            same_shape &= len({(len(rows), len(rows[0])) for rows in sides}) == 1
            _require_within_limits(example, height * width, max(map(len, found)))
        # If a symbol is a digit on one side and a number on the other, the answers' kind is kept.
        symbols = {str(x): x for seen in found for x in seen if x is not None}
        asked = {str(x) for x in found[0] if x is not None}
        return cls(
            tuple(symbols[x] for x in sorted(symbols, key=lambda x: (x not in asked, len(x), x))),
            len(asked),
            *spellings,
            fold,
            (max(height, width),) * 2 if square else (height, width),
            same_shape and not any(x.digits for x in spellings),
            tuple(sorted({x.task for x in examples})),
        )

    def to_config(self) -> dict[str, Any]:
        """The layout as JSON values."""
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_config(cls, stored: Mapping[str, Any]) -> Layout:
        """The layout that `to_config` gave these values for."""
        values: dict[str, Any] = {
            name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()
        }
        for side in ("question", "answer"):
            values[side] = Spelling(**stored[side] | {"digits": tuple(stored[side]["digits"])})
        return cls(**values)

    def __str__(self) -> str:
        """What was found, in words."""
        height, width = self.shape
        kind = f"grids of up to {height}x{width}" if height > 1 else f"sequences of up to {width}"
        shown = " ".join(map(repr, self.symbols[:SHOWN_SYMBOLS]))
        more = " and more" if len(self.symbols) > SHOWN_SYMBOLS else ""
        aligned = ", with numbers lined up" if self.question.digits or self.answer.digits else ""
        return f"{kind}{aligned}, in {len(self.symbols):,} symbols: {shown}{more}"

    @property
    def characters(self) -> str:
        """The characters that a question may hold, for `read_examples`."""
        is_string = self.question.form in ("text", "lines")
        return "".join(map(str, self.symbols)) + (self.question.separator if is_string else ", ")

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each symbol, by its text."""
        return {str(x): i for i, x in enumerate(self.symbols, 1)}

    def encode(self, examples: Sequence[Example], any_size: bool = False) -> Pairs:
        """Turn examples into ids.

        Args:
            examples: Pairs, or questions alone.
            any_size: Pad to the largest of the examples, if that is larger than `shape`.

        Returns:
            The pairs, in their order.

        Raises:
            ValueError: If an example has an unknown symbol or task, or does not fit.
        """
        numbers = {name: i for i, name in enumerate(self.tasks)}
        if len(numbers) == 1:  # A question need not say which task it is from.
            numbers[""] = 0
        grids: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        shape = self.shape
        for example in examples:
            if example.task not in numbers:
                raise ValueError(
                    f"{example.where}: a model answers only the ARC tasks whose demonstrations it "
                    "was trained on, so train on a folder that has this task too"
                )
            sides = [*_sides(example, self.question, self.answer, self.fold), [[None]]]
            for rows, side in zip(sides, grids, strict=False):
                side.append(self._ids(rows, example.where))
                needed = max(shape[0], len(rows)), max(shape[1], len(rows[0]))
                if needed != shape and not any_size:
                    raise ValueError(
                        f"{example.where}: it is {len(rows)}x{len(rows[0])}, and this model takes "
                        f"at most {shape[0]}x{shape[1]}"
                    )
                shape = needed
            _require_within_limits(example, math.prod(shape), 0)
        tasks = np.array([numbers[x.task] for x in examples], np.int64)
        return Pairs(padded(grids[0], shape), padded(grids[1], shape), tasks)

    def decode(self, ids: np.ndarray) -> Any:
        """An answer's ids, `[height, width]`, as a string or a list like the training answers."""
        return self.answer.write([[self.symbols[i - 1] for i in row if i] for row in trimmed(ids)])

    def _ids(self, rows: Rows, where: str) -> np.ndarray:
        try:
            ids = [[PAD if x is None else self.ids[str(x)] for x in row] for row in rows]
            return np.array(ids, np.int16)
        except KeyError as error:
            raise ValueError(f"{where}: the model was not trained on the symbol {error}") from None


def _sides(example: Example, question: Spelling, answer: Spelling, fold: Any) -> list[Rows]:
    """The rows of an example's question, and of its answer if it has one."""
    sides = []
    for name, spelling in {"question": question, "answer": answer}.items():
        if (value := getattr(example, name)) is not None or name == "question":
            try:
                sides.append(folded(spelling.read(value), fold))
            except ValueError as error:
                raise ValueError(f"{example.where}: the {name} {error}") from None
    return sides


def _find_fold(sample: Sequence[list[Rows]]) -> Literal["square", 0]:
    """Sequences are square grids if a cell goes with the one below it more than with others.

    A few sequences that are not square do not count against that, and are refused later.
    """
    flat = [rows[0] for sides in sample for rows in sides if len(rows) == 1]
    squares = [cells for cells in flat if len(cells) >= 9 and math.sqrt(len(cells)).is_integer()]
    if len(squares) < 0.9 * 2 * len(sample):
        return 0
    if min(map(len, squares)) >= SURELY_SQUARE:
        return "square"
    equal, counts = np.zeros(3), np.zeros(3)
    for cells in (np.array(list(map(str, x))) for x in squares):
        for i, lag in enumerate(math.isqrt(len(cells)) + np.arange(-1, 2)):
            equal[i] += (cells[lag:] == cells[:-lag]).sum()
            counts[i] += len(cells) - lag
    before, below, after = equal / counts
    margin = 0.005 + 2 / math.sqrt(counts[1])
    return 0 if min(before, after) - margin < below < max(before, after) + margin else "square"


def _require_within_limits(example: Example, cells: int, symbols: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(f"{example.where}: pairs may be padded to at most {MAX_CELLS:,} cells")
    if symbols > MAX_SYMBOLS:
        raise ValueError(
            f"{example.where}: pairs may use at most {MAX_SYMBOLS:,} distinct symbols, and these "
            "use more; round or bin any measurements first"
        )
