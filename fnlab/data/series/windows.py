"""Scaling a panel, listing its forecast origins, and gathering batches of windows."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from fnlab.data.cache import digest
from fnlab.data.series.clock import DAY
from fnlab.data.series.framing import CYCLES, Cuts, Framing, moments, rows_until
from fnlab.data.series.order import spread_out
from fnlab.data.series.panel import Panel
from fnlab.data.series.profile import day_bins
from fnlab.data.series.stored import stored

# Where each part's origins begin and its targets end: 0 is the start, 1 to 3 the cuts, 4 the end.
PARTS = {"train": (0, 1), "validation": (1, 2), "test": (2, 3), "held_out": (1, 4), "all": (0, 4)}
END = np.iinfo(np.int64).max
Batch = dict[str, Tensor]
"""A batch of windows: the tensors `past`, `future` and `target`, from `Windows.batch`."""


class Windows:
    """Cuts a panel into windows, in z-scores of each series' training rows.

    A window is identified by its *origin*, which is a pair of integers. The first is the position
    of its first target. The second is its number of targets, which is below the horizon if its
    session, split or series ends sooner.

    Args:
        panel: The series.
        framing: The result of `fit_framing`.
        cuts: The result of `split_times`, or a row of such times for each series. Without it, every
            row counts for the scaling, and nothing is cached.
        spreads: Standard deviations by the series' name, to use in place of the measured ones.

    Attributes:
        scalers: `[series, 3]`: the mean, the standard deviation, and the seasonal naive error that
            MASE divides by. The last is NaN for a series with no training rows.

    Example:
        >>> from fnlab.data.series import Layout, load_framed
        >>> windows = Windows(*load_framed(None, Layout(), context=48, horizon=6))
        >>> batch = windows.batches(windows.origins("train"), size=4)(0)
        >>> batch["past"].shape, batch["target"].shape
        (torch.Size([4, 48, 1]), torch.Size([4, 6]))
    """

    def __init__(
        self,
        panel: Panel,
        framing: Framing,
        cuts: Cuts | np.ndarray | None = None,
        spreads: Mapping[str, float] | None = None,
    ) -> None:
        self.panel, self.framing, self.spreads = panel, framing, spreads or {}
        self.cuts = np.broadcast_to(END if cuts is None else cuts, (len(panel.names), 3))
        self.pad = max(framing.context, framing.horizon)  # Missing rows around each series.
        self.starts = panel.starts[:-1] + self.pad * np.arange(1, len(panel.starts))
        self.key = repr((panel.digest, vars(framing), digest(self.cuts), self.spreads))
        arrays = self._scale() if cuts is None else stored(self.key, self._scale)
        self.values, self.known, self.scalers = (arrays[n] for n in ("values", "known", "scalers"))
        self._past = _windows(self.values, framing.context)
        self._future = _windows(self.known, framing.horizon)
        self._target = sliding_window_view(self.values[:, 0], framing.horizon)

    def batch(self, origins: np.ndarray) -> Batch:
        """Gather the windows of some origins.

        Args:
            origins: `[n, 2]`.

        Returns:
            `past` is `[n, context, 1 + covariates]`, and `target` is `[n, horizon]`. `future` is
            `[n, horizon, 3 + future covariates]`, and begins with the phases of the day, the
            week and the year. A value is NaN if it is missing, or beyond the origin's number of
            targets.
        """
        places, length = origins[:, 0], origins[:, 1]
        context, horizon = self.framing.context, self.framing.horizon
        past, future, target = (
            self._past[places - context],
            self._future[places],
            self._target[places],
        )
        for i in np.flatnonzero(length < horizon).tolist():
            future[i, length[i] :] = target[i, length[i] :] = np.nan
        as_tensor = torch.from_numpy
        return {"past": as_tensor(past), "future": as_tensor(future), "target": as_tensor(target)}

    def batches(self, origins: np.ndarray, size: int, seed: int = 0) -> Callable[[int], Batch]:
        """Make a function from the step to a batch. Each epoch visits each origin once."""
        draw = spread_out(len(origins), size, seed)
        return lambda step: self.batch(origins.take(draw(step), 0))

    def series(self, origins: np.ndarray) -> np.ndarray:
        """The index of each origin's series."""
        return np.searchsorted(self.starts, origins[:, 0], "right") - 1

    def rows(self, origins: np.ndarray) -> np.ndarray:
        """The panel's row of each origin's first target."""
        return origins[:, 0] - self.pad * (self.series(origins) + 1)

    def unscaled(self, series: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Convert z-scores `[len(series), ...]` to the data's units."""
        mean, spread, _ = self.scalers[series].T
        values = (scores.T * spread + mean).T
        return np.exp(values) if self.framing.returns else values

    def origins(
        self,
        part: str,
        *,
        stride: int = 1,
        max_per_session: int | None = None,
        seed: int = 0,
        start: int | None = None,
        end: int | None = None,
    ) -> np.ndarray:
        """List the origins of one part of the split.

        Validation and the test leave out the windows that have fewer targets than the horizon,
        unless a series has no others.

        Args:
            part: `"train"`, `"validation"`, `"test"`, `"held_out"` for all rows after the training
                rows, or `"all"`.
            stride: Keep one origin in this many.
            max_per_session: Keep at most this many random origins in each session, or in each day
                if the data has no sessions.
            seed: Chooses those origins.
            start: The earliest time of a first target, as in `panel.utc`.
            end: The latest time of a first target.

        Returns:
            int64 `[n, 2]`, ordered by series and then by time.
        """

        def build() -> dict[str, np.ndarray]:
            found = np.concatenate(list(self._candidates(part)))
            times = self.panel.utc[self.rows(found)]
            low, high = -np.inf if start is None else start, np.inf if end is None else end
            found = found[(times >= low) & (times <= high)][::stride]
            return {"origins": self._limit_per_session(found, max_per_session, seed)}

        key = repr((self.key, part, stride, max_per_session, max_per_session and seed, start, end))
        return stored(key, build)["origins"]

    def _candidates(self, part: str) -> Iterator[np.ndarray]:
        panel, context, horizon = self.panel, self.framing.context, self.framing.horizon
        cuts = (rows_until(panel, cut) for cut in (*self.cuts.T, END))
        for i, spans in enumerate(zip(*cuts, strict=True)):
            rows = spans[PARTS[part][1] - 1]
            lengths, end = [span.stop - span.start for span in spans], rows.stop - rows.start
            seen = np.append(0, np.isfinite(panel.values[rows, 0]).cumsum())
            begin = np.searchsorted(seen, 1) - 1
            first = begin + min(context, max(2, (lengths[0] - begin) // 3))
            at = np.arange([first, *lengths][PARTS[part][0]], end if lengths[0] > 1 else 0)
            ends = np.append(np.flatnonzero(panel.opens[rows]), end)
            length = np.minimum(ends[np.searchsorted(ends, at, "right")] - at, horizon)
            usable = (seen[at + length] > seen[at]) & (seen[at] > seen[(at - context).clip(0)] + 1)
            if part in ("validation", "test") and (length[usable] == horizon).any():
                usable &= length == horizon
            yield np.stack([at + self.starts[i], length], 1)[usable]

    def _limit_per_session(self, origins: np.ndarray, most: int | None, seed: int) -> np.ndarray:
        if most is None:
            return origins
        panel, rows = self.panel, self.rows(origins)
        days = panel.opens.cumsum()[rows] if self.framing.sessions else panel.wall[rows] // DAY
        session = np.cumsum(
            (np.diff(days, prepend=0) != 0) | (np.diff(self.series(origins), prepend=0) != 0)
        )
        order = np.lexsort((np.random.default_rng(seed).random(len(rows)), session))
        rank = np.arange(len(rows)) - np.searchsorted(session, session)
        return origins[np.sort(order[rank < most])]

    def _scale(self) -> dict[str, np.ndarray]:
        panel, framing = self.panel, self.framing
        size = len(panel.utc) + self.pad * len(panel.starts)
        columns = panel.values.shape[1]
        values = np.full((size, columns + framing.marked), np.nan, np.float32)
        phases, scalers = np.full((size, len(CYCLES)), np.nan, np.float32), []
        for i, training in enumerate(rows_until(panel, self.cuts[:, 0])):
            rows = panel.rows(i)
            places = slice(self.starts[i], self.starts[i] + rows.stop - rows.start)
            values[places, 0], scaler = self._z_scores(i, training.stop - training.start)
            scalers.append(scaler)
            values[places, 1:columns] = (panel.values[rows, 1:] - framing.means) / framing.spreads
            extra_covariate = (
                np.take(framing.profile, day_bins(panel, rows))
                if framing.returns
                else panel.opens[rows]
            )
            values[places, columns:] = extra_covariate[:, None]
            phases[places] = panel.wall[rows, None] % CYCLES / CYCLES * framing.cycles
        known = np.hstack([phases, values[:, 1 + len(panel.layout.past_covariates) :]])
        return {"values": values, "known": known, "scalers": np.array(scalers)}

    def _z_scores(self, series: int, trained: int) -> tuple[np.ndarray, tuple[float, float, float]]:
        name, rows = self.panel.names[series], self.panel.rows(series)
        values, season = self.panel.values[rows, 0], self.framing.season
        if self.framing.returns:
            if (values <= 0).any():
                time = self.panel.times(rows)[values <= 0][0]
                raise ValueError(f"{name} is not positive at {time}: train with --returns off")
            values = np.log(values)
        mean, spread = moments(values[:trained])
        if self.framing.returns:
            spread = moments(np.diff(values[:trained][np.isfinite(values[:trained])]))[1]
        spread = self.spreads.get(name, spread)
        scores = (values - mean) / spread
        lag = 1 if self.framing.returns else season
        errors = abs(scores[:trained][lag:] - scores[:trained][:-lag])
        errors = errors[np.isfinite(errors)]
        return scores, (mean, spread, errors.mean() if errors.any() else np.nan)


def _windows(array: np.ndarray, length: int) -> np.ndarray:
    return sliding_window_view(array, length, 0).transpose(0, 2, 1)
