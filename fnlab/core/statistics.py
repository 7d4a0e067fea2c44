"""Keeps a model with BatchNorm from running on statistics that belong to other parameters."""

from collections.abc import Mapping
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fnlab.core import private

MISMATCH = (
    "this model's running statistics belong to other parameters than these: give make_step "
    'model_state=apply.state, and pass state=opt_state["model"] here. If they are meant to stay '
    "as they are, pass state=apply.state"
)

_by_id = WeakValueDictionary[int, "RunningStatistics"]()


class RunningStatistics:
    """Checks whether the running statistics that `apply` holds belong to given parameters.

    They belong to the module's own parameters, and after training with frozen statistics, to any.
    The parameters may have been trained in another process, so their values are compared.

    Attributes:
        layers: By name, the layers whose statistics are updated in training.
        updated_in_training: Whether the statistics were updated (True) or frozen (False) when
            gradients were taken. It is `None` before the first gradient.
    """

    def __init__(self, layers: Mapping[str, nn.Module], trainable: Mapping[str, Tensor]) -> None:
        self.layers, names = layers, list(trainable) if layers else []
        self.updated_in_training: bool | None = None
        # Compare only a few parameters, since all of them would cost as much as a forward pass.
        affine = [name for name in names if name.rpartition(".")[0] in layers]
        self.own = {
            name: trainable[name].detach() for name in (*names[:1], *names[-1:], *affine[:1])
        }

    def require_match(self, params: Mapping[str, Tensor]) -> Tensor | None:
        """Raise a `ValueError` unless the statistics belong to `params`.

        Returns:
            A zero, or `None` if there are no statistics. Under `jit`, the check is repeated on
            every call if the computation uses that zero.
        """
        if not self.own:
            return None
        if self.updated_in_training:
            raise ValueError(MISMATCH)
        pairs = [(params[name].detach(), own) for name, own in self.own.items()]
        differs = torch.stack([(x != own.to(x.device, x.dtype)).any() for x, own in pairs]).any()
        _by_id[id(self)] = self
        return _REQUIRE(differs, id(self))


def _require(differs: Tensor, statistics: int) -> Tensor:
    if _by_id[statistics].updated_in_training is not False and differs.any():
        raise ValueError(MISMATCH)
    return differs.new_zeros((), dtype=torch.float32)


_REQUIRE = private.define(
    "require_statistics(Tensor differs, int statistics) -> Tensor",
    _require,
    lambda differs, _: differs.new_empty((), dtype=torch.float32),
)
torch.library.register_vmap(_REQUIRE, lambda info, axes, *args: (_REQUIRE(*args), None))
