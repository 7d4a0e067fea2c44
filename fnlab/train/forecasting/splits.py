"""Where each series' training, validation and test periods end."""

import numpy as np

from fnlab.data.series import Panel
from fnlab.data.series.framing import Cuts
from fnlab.methods.forecasting.outliers import measured_span

MIN_TRAINING_SHARE = 0.5


def own_cuts(panel: Panel, cuts: Cuts) -> np.ndarray:
    """The last time of each period for each series, `[series, 3]`.

    Series that span the data are all cut at `cuts`. One that ends early holds out as many steps
    before its own end. One that is short keeps at least half of its steps for training.
    """
    moments = panel.moments
    shared = np.searchsorted(moments, cuts, "right")
    share = min(MIN_TRAINING_SHARE, shared[0] / shared[2])
    found = []
    for rows in map(panel.rows, range(len(panel.names))):
        first, last = np.searchsorted(
            moments, panel.utc[rows][[*measured_span(panel.values[rows, 0])]]
        )
        ends = shared - max(0, shared[2] - last - 1)
        if (span := ends[2] - first) > 0 and ends[0] - first < int(share * span):
            held_out = (shared[2] - shared) / (shared[2] - shared[0]) * (1 - share) * span
            ends = ends[2] - held_out.astype(int)
        found.append(moments[(ends - 1).clip(0)])
    return np.array(found)
