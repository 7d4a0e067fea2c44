"""MRPT, a probabilistic forecaster, as a system."""

from pathlib import Path
from typing import Any

from fnlab.train.forecasting.options import Backtest, ForecastOptions, Predict, RollingBacktest
from fnlab.train.system import System
lazy from fnlab.loop.jobs import Job
lazy from fnlab.train.forecasting.forecaster import Forecaster as Forecaster
lazy from fnlab.train.forecasting.in_memory import write_table
lazy from fnlab.train.forecasting.task import Task as Task
lazy from fnlab.train.forecasting.training import forecast_job


class ForecastSystem(System[ForecastOptions]):
    """Train a forecaster on time series, backtest it, and predict with intervals."""

    name = "forecast"
    options = ForecastOptions
    commands = frozendict(evaluate=Backtest, predict=Predict, backtest=RollingBacktest)

    def job(self, options: ForecastOptions) -> Job:
        return forecast_job(options)

    def load(self, path: Path, device: str) -> Forecaster:
        return Forecaster(path, device)

    def write_data(self, data: Any, folder: Path) -> Path:
        return write_table(data, folder)


SYSTEM = ForecastSystem()
