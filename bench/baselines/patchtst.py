"""neuralforecast's PatchTST on ETTh1, at the size that its paper uses there.

neuralforecast needs Ray, which has no build for Python 3.15. So this runs in an environment of its
own, and imports nothing from fnlab.
"""

import time

import numpy as np
import pandas as pd
import torch

TRAIN, VALIDATION, TEST, HORIZON, CONTEXT = 8640, 2880, 2880, 96, 336
STEPS, WINDOWS = 1000, 256
LIGHTNING_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def train(path, precision):
    """Read the file, train without validating, and forecast every test window."""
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
        optimizer=torch.optim.Adam,  # Its default, but fused.
        optimizer_kwargs={"fused": True},
        precision=LIGHTNING_PRECISIONS[precision],
        limit_val_batches=0,
        callbacks=[Stopwatch()],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
    )
    peer = NeuralForecast([model], freq="h")
    found = peer.cross_validation(long, val_size=VALIDATION, test_size=TEST, n_windows=None)
    errors = (found["PatchTST"] - found["y"]).to_numpy()
    assert len(errors) == wide.shape[1] * (TEST - HORIZON + 1) * HORIZON
    return {
        "test_mse": float(np.mean(errors**2)),
        "test_mae": float(np.mean(abs(errors))),
        "train_seconds": marks[1] - marks[0],
        "torch": torch.__version__,
    }
