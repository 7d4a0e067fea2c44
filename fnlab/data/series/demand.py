"""Built-in data: hourly demand at a few sites, with daily and weekly cycles and changing noise."""

import numpy as np
import pandas as pd

SITES = ("airport", "bakery", "campus", "depot", "harbour", "market")


def demand(hours: int = 24 * 7 * 30, seed: int = 0) -> pd.DataFrame:
    """Generate the built-in data: hourly demand at six sites, with about 1% of the values missing.

    Args:
        hours: The number of rows.
        seed: Chooses each site's cycles and noise.

    Returns:
        A table with a column for each site, indexed by time.

    Example:
        >>> demand(hours=48).shape
        (48, 6)
    """
    rng, times = np.random.default_rng(seed), pd.date_range("2024-01-01", periods=hours, freq="h")
    hour, weekend = times.hour.to_numpy(), times.day_of_week.to_numpy() >= 5

    def drift(halflife: float) -> np.ndarray:
        smooth = pd.Series(rng.normal(size=hours)).ewm(halflife=halflife).mean().to_numpy()
        return np.tanh(smooth / smooth.std() / 2) * 2

    columns = {}
    for site in SITES:
        morning, evening = (np.exp(-(((hour - at) / 2.5) ** 2)) for at in rng.normal((8, 18)))
        shape = 0.4 + np.where(weekend, 0.1, 1) * morning + rng.uniform(0.5, 1.5) * evening
        noise = 0.05 * np.exp(0.5 * drift(48)) * rng.standard_t(6, hours)
        level = 10 ** rng.uniform(1, 3) * np.exp(0.15 * drift(100) + 0.05 * drift(4))
        columns[site] = np.where(rng.random(hours) < 0.01, np.nan, level * shape * np.exp(noise))
    return pd.DataFrame(columns, times.rename("time")).round(3)
