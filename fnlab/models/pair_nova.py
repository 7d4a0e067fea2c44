"""Nova for pairs of a question and an answer, each a grid or a sequence of symbols."""

import torch
from torch import Tensor, nn

from fnlab.methods.deep_supervision import Segment
from fnlab.models.nova import Nova, NovaConfig
from fnlab.nn.grid_mixers import AxialMixer, GridAttention, LocalMixer
from fnlab.nn.layers import embedding, one_hot, rms_norm
from fnlab.nn.spreading import Spreading, has_settled

HEAD_SIZE = 16
MAX_ATTENTION_CELLS = 1024
UNSETTLED_HALT = 2.0  # The logit of 88%, which is below the confidence that pairs halt at.
EXCLUDED = -1e4  # The logit of a symbol that a cell cannot hold.


class PairNova(Nova):
    """Nova for any pairs, to train with `fnlab.methods.deep_supervision`.

    It reads `batch["inputs"]`, which is ids `[batch, height, width]` with 0 for padding, and
    `batch["tasks"]` if there are several. A segment's output is the logits of each cell's id,
    `[batch, height, width, symbols + 1]`. Its halt logit comes from those logits, with no head.

    Args:
        config: The model's size and recurrence. Its mixer is `"local"`, `"axial"` or `"attention"`.
        symbols: The number of symbols, whose ids start at 1.
        shape: The height and the width of the inputs.
        same_shape: Whether an answer has the shape of its question. If so, the local mixer takes
            inputs of any shape, and padding has no effect on it.
        question_symbols: Questions use only the first so many symbols. By default they use all.
        tasks: The number of tasks, each of which gets a learned embedding.

    Example:
        >>> model = PairNova(NovaConfig(width=16, layers=1, mixer="local"), 3, (5, 5))
        >>> batch = {"inputs": torch.ones(2, 7, 9, dtype=torch.int64)}
        >>> model(model.start(batch), batch).output.shape
        torch.Size([2, 7, 9, 4])
    """

    def __init__(
        self,
        config: NovaConfig,
        symbols: int,
        shape: tuple[int, int],
        same_shape: bool = True,
        question_symbols: int | None = None,
        tasks: int = 1,
    ) -> None:
        self.by_symbol, self.ids, width = config.mixer == "axial", symbols + 1, config.width
        if config.halting == "q":
            raise ValueError("pairs halt by the model's own confidence: use logit or none, not q")
        super().__init__(config, 1 if self.by_symbol else self.ids)
        self.halt = None
        self.same_shape, self.any_size = same_shape, same_shape and config.mixer == "local"
        self.embed = embedding(self.ids, width, std=0 if self.by_symbol else 1)
        self.tasks = embedding(tasks, width) if tasks > 1 else None
        scale = float(config.mixer == "attention")
        self.places = None if self.any_size else nn.Parameter(scale * torch.randn(*shape, width))
        if self.by_symbol:
            # All symbols start alike, so that what is learned about one holds for the others.
            self.candidates = nn.Parameter(torch.zeros(self.ids, width))
            self.given = nn.Parameter(torch.randn(2, width))
        is_local, sources = config.mixer == "local", question_symbols or symbols
        self.spreading = Spreading(sources, width, max(shape)) if is_local else None
        # A direct path from a cell's symbol to its logits holds on grids of any size.
        self.direct = embedding(self.ids, self.ids, std=0) if self.any_size else None
        self.levels.extend(
            nn.ModuleList(_block(config, shape) for _ in range(config.layers))
            for _ in range(config.num_networks)
        )

    def start(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The carry before the first segment."""
        ids = batch["inputs"]
        shape = (*ids.shape, self.ids) if self.by_symbol else ids.shape
        carry = self.zeros(*shape, device=ids.device)
        return carry | {"signals": self.spreading.start(ids)} if self.spreading else carry

    def forward(self, carry: dict[str, Tensor], batch: dict[str, Tensor]) -> Segment:
        """Run one segment."""
        ids = batch["inputs"].long()
        inside = (ids > 0)[..., None]
        x = self.embed(ids) if self.places is None else self.embed(ids) + self.places
        if self.tasks:
            x = x + self.tasks(batch["tasks"])[:, None, None]
        if self.by_symbol:
            given = torch.where(one_hot(ids, self.ids)[..., None], self.given[1], self.given[0])
            x = x[..., None, :] + self.candidates + given
        spread = {}
        if self.spreading:
            features, spread["signals"] = self.spreading(carry["signals"], ids)
            x = x + features

        def run(level: nn.ModuleList, h: Tensor) -> Tensor:
            for block in level:
                h = block(h * inside if self.any_size else h)
            return rms_norm(h)

        new = self.cycles(carry, x, run) | spread
        logits = 4 * self.head(new["z_H"]).reshape(*ids.shape, self.ids)
        if self.direct:
            logits = logits + 4 * self.direct(ids)
        if self.same_shape:
            is_symbol = torch.arange(self.ids, device=ids.device) > 0
            logits = logits.where(is_symbol == inside, EXCLUDED)
        if self.config.halting == "none":
            return Segment(logits, new)
        # The expected number of wrong cells is about the odds that the answer is wrong.
        errors = 1 - logits.detach().float().softmax(-1).amax(-1)
        halt = -(errors.sum((1, 2)) + 1e-6).log()[:, None]
        if spread:  # An example does not halt while a signal is still reaching new cells.
            is_settled = has_settled(carry["signals"], new["signals"])[:, None]
            halt = halt.where(is_settled, halt.clamp_max(UNSETTLED_HALT))
        return Segment(logits, new, halt)


def _block(config: NovaConfig, shape: tuple[int, int]) -> nn.Module:
    if config.mixer == "local":
        return LocalMixer(config.width)
    if config.mixer == "axial":
        return AxialMixer(config.width, shape)
    if config.mixer != "attention":
        raise ValueError(f"the mixer {config.mixer} is for Sudoku: use local, axial or attention")
    if shape[0] * shape[1] > MAX_ATTENTION_CELLS:
        raise ValueError(f"attention takes at most {MAX_ATTENTION_CELLS:,} cells: use local")
    if config.width % HEAD_SIZE:
        raise ValueError(f"attention needs a width that is a multiple of {HEAD_SIZE}")
    return GridAttention(config.width, config.width // HEAD_SIZE, shape)
