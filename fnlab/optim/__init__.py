"""Gradient transformations, optimizers and schedules."""

lazy from fnlab.optim.averaging import schedule_free_step as schedule_free_step
lazy from fnlab.optim.base import (
    Transform as Transform,
    apply_updates as apply_updates,
    chain as chain,
    partition as partition,
)
lazy from fnlab.optim.eigenbasis import scale_by_soap as scale_by_soap
lazy from fnlab.optim.evaluation import eval_params as eval_params
lazy from fnlab.optim.hyperparameters import get_hyper as get_hyper, set_hyper as set_hyper
lazy from fnlab.optim.moments import (
    scale_by_factored_rms as scale_by_factored_rms,
    scale_by_lion as scale_by_lion,
    scale_by_rms as scale_by_rms,
)
lazy from fnlab.optim.optimizers import (
    adafactor as adafactor,
    adamw as adamw,
    lion as lion,
    muon as muon,
    schedule_free_adamw as schedule_free_adamw,
    sgd as sgd,
    sinkhorn as sinkhorn,
    soap as soap,
)
lazy from fnlab.optim.orthogonal import (
    orthogonalize as orthogonalize,
    scale_by_muon as scale_by_muon,
)
lazy from fnlab.optim.rows import Rows as Rows
lazy from fnlab.optim.schedules import (
    Schedule as Schedule,
    warmup_constant_decay as warmup_constant_decay,
    warmup_cosine as warmup_cosine,
)
lazy from fnlab.optim.state import find as find, hyper as hyper
lazy from fnlab.optim.tables import on_rows as on_rows, scale_by_sinkhorn as scale_by_sinkhorn
lazy from fnlab.optim.transforms import (
    add_decayed_weights as add_decayed_weights,
    add_momentum as add_momentum,
    clip as clip,
    clip_by_global_norm as clip_by_global_norm,
    ema_params as ema_params,
    freeze as freeze,
    global_norm as global_norm,
    scale_by_adam as scale_by_adam,
    scale_by_learning_rate as scale_by_learning_rate,
    track_ema as track_ema,
)
