"""The mean of statsforecast's AutoETS and AutoTheta: `python FILE DATA OUT SEASON HORIZON`."""

import sys

import numpy as np
import pandas as pd


def forecast(data, out, season, horizon):
    from statsforecast.models import AutoETS, AutoTheta  # It runs in an environment of its own.

    tables = []
    for name, rows in pd.read_csv(data).groupby("unique_id", sort=False):
        models = (kind(season_length=int(season)) for kind in (AutoETS, AutoTheta))
        means = [m.forecast(rows["y"].to_numpy(float), int(horizon))["mean"] for m in models]
        tables.append(pd.DataFrame({"unique_id": name, "mean": np.mean(means, 0)}))
    pd.concat(tables).to_csv(out, index=False)


if __name__ == "__main__":
    forecast(*sys.argv[1:])
