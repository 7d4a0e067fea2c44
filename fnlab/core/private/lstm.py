"""oneDNN's kernels for a whole LSTM layer, in a form that can be traced and compiled.

They are twice as fast as the unrolled time steps, and the trace does not grow with the sequence.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fnlab.core import private
from fnlab.core.private import aten, compat

_LSTM_MODE = 2  # oneDNN's number for this kind of cell.


def is_traceable(x: Tensor, weight: Tensor) -> bool:
    """Whether `layer` may be used. Its kernels have no rule for `vmap`."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_jit = private.tracing_for_jit.get() and compat.is_tested() and not private.transforms()
    return bool(has_onednn and is_float32 and is_jit and x.is_cpu and x.numel())


def layer(
    x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Map `[time, batch, features]` and the first `(h, c)` to the outputs and the last `(h, c)`."""
    h, c = (part.contiguous() for part in state)
    # No packed sizes, one layer with biases, one direction, time first, and training.
    options: Any = [], _LSTM_MODE, h.shape[-1], 1, True, False, False, True
    y, h, c, _ = aten.mkldnn_rnn_layer.default(x.contiguous(), *weights, h, c, reverse, *options)
    return y, h, c


def wrap_kernels(graph: fx.Graph) -> None:
    """Replace the kernels that `layer` and its backward pass have traced by ones that stand alone.

    torch's forward kernel returns its workspace only while autograd is on, and declares it empty.
    Its backward kernel returns one tensor twice.
    """
    for node in graph.nodes:
        if str(node.target) == "aten.mkldnn_rnn_layer.default":
            node.target = _FORWARD
            for workspace in (x for x in node.users if x.args[1] == 3):
                workspace.meta["val"] = workspace.meta["val"].new_empty(1)
        elif str(node.target) == "aten.mkldnn_rnn_layer_backward.default":
            node.target = _BACKWARD


def _forward(*args: Any) -> Any:
    with torch.enable_grad():
        return aten.mkldnn_rnn_layer.default(*_dense(args))


def _forward_shapes(*args: Any) -> Any:
    *results, workspace = aten.mkldnn_rnn_layer.default(*args)
    return *results, workspace.new_empty(1)  # Only the backward kernel knows the true length.


def _backward(*args: Any) -> Any:
    grads = aten.mkldnn_rnn_layer_backward.default(*_dense(args))
    return *grads[:4], grads[4].clone(), *grads[5:]


def _dense(args: Sequence[Any]) -> list[Any]:
    """The compiler may have chosen other strides, which the kernels would ignore."""
    return [x.detach().contiguous() if isinstance(x, Tensor) else x for x in args]


@compat.or_else(lambda *_: None)
def _wrap(name: str, run: Any, shapes: Any) -> Any:
    signature = str(private.schema(getattr(aten, name).default)).partition("(")[2]
    return private.define(f"{name.replace('mkldnn_rnn', 'lstm')}({signature}", run, shapes)


_FORWARD = _wrap("mkldnn_rnn_layer", _forward, _forward_shapes)
_BACKWARD = _wrap("mkldnn_rnn_layer_backward", _backward, _backward)
