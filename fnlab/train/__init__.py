"""Systems: what turns a set of options into a training job, and a finished run into a model."""

lazy from fnlab.loop.console import say as say
lazy from fnlab.loop.fitting import Interrupted as Interrupted
lazy from fnlab.loop.jobs import DivergedError as DivergedError, Result as Result
lazy from fnlab.loop.metrics import average as average
lazy from fnlab.train import forecasting as forecasting
lazy from fnlab.train.jobs import job as job
lazy from fnlab.train.optimizers import optimizer as optimizer, schedule as schedule
lazy from fnlab.train.options import TrainOptions as TrainOptions
lazy from fnlab.train.system import Command as Command, Evaluate as Evaluate
lazy from fnlab.train.text.task import saved_tokenizer as saved_tokenizer
lazy from fnlab.train.trained import TrainedModel as TrainedModel
