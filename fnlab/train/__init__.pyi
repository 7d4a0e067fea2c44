from .experiment import (
    optimizer as optimizer,
    report as report,
    run_experiment as run_experiment,
    schedule as schedule,
    start as start,
    stored_config as stored_config,
)
from .loop import DivergedError as DivergedError
from .metrics import average as average
from .plots import plot_samples as plot_samples
from .record import Result as Result
