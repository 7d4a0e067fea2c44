"""`torch.utils.checkpoint` inside a module or a loss.

torch runs the checkpointed function again in the backward pass. By then the module has its own
weights back and the random key has advanced, so the recomputation is given the weights, buffers and
random state of the first run.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from fnlab.core import keyed, private
from fnlab.core.binding import in_user_code, replayer
from fnlab.core.private import modules

# The `torch.func` transforms that the coming backward pass will run under.
backward_transforms = ContextVar[Sequence[str]]("backward_transforms", default=())


def _checkpoint(checkpoint: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
    transforms = private.transforms()
    # Under another transform, the second run could not see the tensors of the first.
    recomputes = torch.is_grad_enabled() and transforms == list(backward_transforms.get())
    if not recomputes or (transforms and not modules.allow_saved_tensor_hooks()):
        return fn(*args, **kwargs)
    with keyed.replayable() as mode:
        replay, first = replayer(mode), True

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal first
            if not first:
                return replay(partial(fn, *args, **kwargs), {})
            first = False
            return fn(*args, **kwargs)

        return checkpoint(run, args, kwargs)


modules.redirect_checkpoint(in_user_code, _checkpoint)
