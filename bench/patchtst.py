"""neuralforecast's PatchTST on ETTh1, at the size that its paper uses there."""

import time

import numpy as np
import pandas as pd

TRAIN, VALIDATION, TEST, HORIZON, CONTEXT = 8640, 2880, 2880, 96, 336
STEPS, WINDOWS = 1000, 256


def train_peer(path):
    """The test MSE and MAE over every window, and the seconds of training."""
    from neuralforecast import NeuralForecast
    from neuralforecast.models import PatchTST
    from pytorch_lightning import Callback

    class Stopwatch(Callback):
        def on_fit_start(self, *_):
            marks.append(time.perf_counter())

        on_fit_end = on_fit_start

    marks = []
    wide = pd.read_csv(path, index_col=0, parse_dates=True)[: TRAIN + VALIDATION + TEST]
    wide = (wide - wide[:TRAIN].mean()) / wide[:TRAIN].std(ddof=0)
    long = wide.rename_axis("ds").reset_index().melt("ds", var_name="unique_id", value_name="y")
    model = PatchTST(
        h=HORIZON,
        input_size=CONTEXT,
        hidden_size=16,
        n_heads=4,
        linear_hidden_size=128,
        dropout=0.3,
        learning_rate=1e-3,
        max_steps=STEPS,
        val_check_steps=STEPS,
        windows_batch_size=WINDOWS,
        callbacks=[Stopwatch()],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
    )
    peer = NeuralForecast([model], freq="h")
    # Without validation, the peer spends no time on it. So those rows are counted as test rows
    # here, and their forecasts left out below.
    found = peer.cross_validation(long, test_size=VALIDATION + TEST, n_windows=None)
    found = found[found["cutoff"] >= wide.index[TRAIN + VALIDATION - 1]]
    errors = (found["PatchTST"] - found["y"]).to_numpy()
    assert len(errors) == wide.shape[1] * (TEST - HORIZON + 1) * HORIZON
    return float(np.mean(errors**2)), float(np.mean(abs(errors))), marks[1] - marks[0]
