"""Training, backtesting and predicting with the forecaster."""

from fnlab.train.forecasting.forecaster import Forecaster
from fnlab.train.forecasting.output import require_apart, to_csv, write_csv
from fnlab.train.forecasting.task import Task, moment

__all__ = ["Forecaster", "Task", "moment", "require_apart", "to_csv", "write_csv"]
