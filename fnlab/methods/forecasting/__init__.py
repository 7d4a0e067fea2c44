"""Student-t forecasting: the distribution, its losses, and a linear forecaster."""

from fnlab.methods.forecasting.linear import Linear, WindowShape
from fnlab.methods.forecasting.losses import forecast_loss
from fnlab.methods.forecasting.ridge import fit_linear
from fnlab.methods.forecasting.student_t import StudentT

__all__ = ["Linear", "StudentT", "WindowShape", "fit_linear", "forecast_loss"]
