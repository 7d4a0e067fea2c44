"""The training loop, checkpoints and reports."""

lazy from fnlab.loop import outputs as outputs
lazy from fnlab.loop.console import say as say, table as table
lazy from fnlab.loop.fitting import Interrupted as Interrupted
lazy from fnlab.loop.jobs import DivergedError as DivergedError, Result as Result
lazy from fnlab.loop.metrics import average as average
lazy from fnlab.train import (
    forecasting as forecasting,
    precisions as precisions,
    reasoning as reasoning,
)
lazy from fnlab.train.experiment import (
    best_params as best_params,
    job as job,
    optimizer as optimizer,
    report as report,
    require_same_data as require_same_data,
    run_experiment as run_experiment,
    schedule as schedule,
    start as start,
    stored_config as stored_config,
)
lazy from fnlab.train.exports import export_weights as export_weights, open_trained as open_trained
lazy from fnlab.train.iris.pictures import plot_samples as plot_samples
lazy from fnlab.train.text_task import (
    TextTask as TextTask,
    evaluate_text as evaluate_text,
    sample_text as sample_text,
    saved_tokenizer as saved_tokenizer,
    show_sample as show_sample,
)
lazy from fnlab.train.trace_keys import trace_key as trace_key
