from . import (
    data as data,
    methods as methods,
    models as models,
    nn as nn,
    optim as optim,
    perf as perf,
    train as train,
)
from .core import random as random, tree as tree
from .core.devices import find_device as find_device
from .core.functional import functional as functional
from .core.grad import grad as grad, value_and_grad as value_and_grad
from .core.jit import jit as jit
from .core.knobs import knob as knob
from .core.precision import compute_dtype as compute_dtype, with_precision as with_precision
from .core.ranks import spread as spread
from .core.remat import remat as remat
from .core.scan import Sum as Sum, scan as scan
from .step.gradients import accumulate as accumulate, backprop as backprop
from .step.make_step import make_step as make_step
from .step.sparse import touched_rows as touched_rows
from .train.checkpoint import CheckpointError as CheckpointError, load as load, save as save
from .train.jobs import Job as Job
from .train.loop import fit as fit
from .train.run import Run as Run
from .train.sweeps import sweep as sweep
