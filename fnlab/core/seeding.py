"""`torch.manual_seed` and torch's saved generator states inside a module or a loss.

Code uses them to repeat a draw, for example to give two views the same dropout. Where draws follow
a key, they must act on the key's stream instead of on the global generator.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from fnlab.core import keyed, private, random
from fnlab.core.private import modules
from fnlab.core.private.compat import CompileError

_SAVED_STREAM = "_fnlab_stream"  # The attribute in which a generator state carries the stream's.


def _manual_seed(original: Callable[[int], torch.Generator], seed: int) -> torch.Generator:
    if (stream := keyed.current_stream()) is None:
        if private.tracing_for_jit.get():  # Compiled calls would not seed the generator.
            raise CompileError("the function calls torch.manual_seed. Use a key and fnlab.random")
        return original(seed)
    key = random.key(int(seed), stream.key().device)
    stream.key, stream.position, stream.offset = lambda: key, 0, 0
    return torch.default_generator


def _get_rng_state(original: Callable[[], Tensor]) -> Tensor:
    state = original()
    if stream := keyed.current_stream():
        setattr(state, _SAVED_STREAM, dataclasses.replace(stream))
    return state


def _set_rng_state(original: Callable[[Tensor], None], new_state: Tensor) -> None:
    stream, saved = keyed.current_stream(), getattr(new_state, _SAVED_STREAM, None)
    if stream and saved:
        vars(stream).update(vars(saved))
    else:
        original(new_state)


modules.redirect_seeding(_manual_seed, _get_rng_state, _set_rng_state)
