"""JAX's way of training, in PyTorch. Names load on first use, so `--help` needs no torch."""

lazy from fnlab import (
    cli as cli,
    data as data,
    methods as methods,
    models as models,
    nn as nn,
    optim as optim,
    perf as perf,
    train as train,
)
lazy from fnlab.checkpoint.files import (
    CheckpointError as CheckpointError,
    load as load,
    save as save,
)
lazy from fnlab.compile.jit import jit as jit
lazy from fnlab.core import debug as debug, random as random, tree as tree
lazy from fnlab.core.devices import find_device as find_device
lazy from fnlab.core.functional import functional as functional
lazy from fnlab.core.grad import grad as grad, value_and_grad as value_and_grad
lazy from fnlab.core.knobs import knob as knob
lazy from fnlab.core.precision import (
    compute_dtype as compute_dtype,
    with_precision as with_precision,
)
lazy from fnlab.core.remat import remat as remat
lazy from fnlab.core.scan import Sum as Sum, scan as scan
lazy from fnlab.distributed.ranks import spread as spread
lazy from fnlab.loop.callbacks import Callback as Callback, Event as Event
lazy from fnlab.loop.fitting import fit as fit
lazy from fnlab.loop.jobs import Job as Job
lazy from fnlab.loop.plateaus import (
    EarlyStopping as EarlyStopping,
    ReduceLROnPlateau as ReduceLROnPlateau,
)
lazy from fnlab.loop.run import Run as Run
lazy from fnlab.loop.sweeps import sweep as sweep
lazy from fnlab.step.checking import MismatchError as MismatchError, check as check
lazy from fnlab.step.gradients import accumulate as accumulate, backprop as backprop
lazy from fnlab.step.make_step import make_step as make_step
lazy from fnlab.step.sparse import touched_rows as touched_rows
lazy from fnlab.train.calls import load_model as load_model, train_model as train_model
lazy from fnlab.train.system import System as System
