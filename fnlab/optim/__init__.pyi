from .base import (
    Transform as Transform,
    apply_updates as apply_updates,
    chain as chain,
    find as find,
    hyper as hyper,
    partition as partition,
)
from .optimizers import adamw as adamw, muon as muon, sgd as sgd, sinkhorn as sinkhorn
from .orthogonal import orthogonalize as orthogonalize, scale_by_muon as scale_by_muon
from .rows import Rows as Rows
from .schedules import (
    Schedule as Schedule,
    warmup_constant_decay as warmup_constant_decay,
    warmup_cosine as warmup_cosine,
)
from .tables import on_rows as on_rows, scale_by_sinkhorn as scale_by_sinkhorn
from .transforms import (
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
