"""torch's operators that have randomness inside them: dropout, attention and recurrent layers.

Here they are made of plain operators, which `vmap` and `jit` can follow. Each function takes
`noise`, and then the arguments of torch's operator.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import private, random
from fnlab.core.attention import concatenate, prefers_fused_kernel, unfused_attention
from fnlab.core.knobs import knob
from fnlab.core.private import lstm

SELU_FLOOR = -1.7580993408473766  # SELU's lowest value, which alpha dropout gives dropped units.


class Noise(Protocol):
    """The source of randomness for these layers."""

    def drops(self) -> bool:
        """Whether dropout is on."""

    def next_key(self) -> Tensor:
        """A key that has not been used."""


def _keep_mask(noise: Noise, x: Tensor, p: float | Tensor, by_channel: bool) -> Tensor:
    shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else x.shape
    return random.bernoulli(noise.next_key(), 1 - p, shape).to(x.device)


def dropout(
    noise: Noise, input: Tensor, p: float, train: bool = True, by_channel: bool = False
) -> Tensor:
    """`torch.dropout`, or with `by_channel`, `torch.feature_dropout`."""
    if not (train and p and noise.drops()):
        return input
    if p == 1:
        return input * 0
    p = knob("dropout", p)
    return input * _keep_mask(noise, input, p, by_channel) * (1 / (1 - p))


def native_dropout(noise: Noise, input: Tensor, p: float, train: bool | None) -> Any:
    """`torch.native_dropout`, which also returns the mask."""
    factors = dropout(noise, torch.ones_like(input), p, train is not False)
    return input * factors, factors != 0


def alpha_dropout(
    noise: Noise, input: Tensor, p: float, train: bool, by_channel: bool = False
) -> Tensor:
    """`torch.alpha_dropout`, which keeps the mean and variance of SELU's outputs."""
    if not (train and p and noise.drops()):
        return input
    scale = ((1 - p) * (1 + p * SELU_FLOOR**2)) ** -0.5 if p < 1 else 0
    return (
        input.where(_keep_mask(noise, input, p, by_channel), SELU_FLOOR) - p * SELU_FLOOR
    ) * scale


def rrelu(
    noise: Noise, input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    """`torch.rrelu`, a leaky ReLU with random slopes."""
    if not (training and noise.drops()):
        return F.leaky_relu(input, (lower + upper) / 2)
    slopes = lower + (upper - lower) * random.uniform(noise.next_key(), input.shape)
    return input.where(input > 0, input * slopes.to(input.device, input.dtype))


def attention(
    noise: Noise,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """`F.scaled_dot_product_attention`, with dropout that follows the key."""
    num_queries, num_keys = query.shape[-2], key.shape[-2]
    if not (dropout_p and noise.drops()) and prefers_fused_kernel(num_queries * num_keys):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, is_causal=is_causal, **options
        )
    mask, has_keys = attn_mask, None
    if is_causal:
        rows, columns = (torch.arange(n, device=key.device) for n in (num_queries, num_keys))
        causal = rows[:, None] >= columns
        mask = causal if mask is None else mask.where(causal, _masked_value(mask))
    if attn_mask is not None and mask is not None:
        # As in torch, a query whose keys are all masked gets zeros.
        has_keys = (mask != _masked_value(mask)).any(-1, keepdim=True)
        mask = mask if mask.dtype == torch.bool else mask.where(has_keys, 0)
    q, k, v = (_with_head_axis(x) for x in (query, key, value))
    if q.shape[-3] == 1:  # The queries are shared by all heads.
        q = q.expand(*q.shape[:-3], k.shape[-3], -1, -1)
    output = unfused_attention(
        q,
        [k],
        [v],
        None if mask is None else _with_head_axis(mask),
        options.get("scale"),
        partial(dropout, noise, p=dropout_p),
    )
    if query.ndim == key.ndim == 2:
        output = output[0]
    return output if has_keys is None else output * has_keys


def _masked_value(mask: Tensor) -> float:
    return False if mask.dtype == torch.bool else -math.inf


def _with_head_axis(x: Tensor) -> Tensor:
    return x if x.ndim >= 3 else torch.atleast_2d(x)[None]


def recurrent(kind: str, noise: Noise, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """A stacked LSTM, GRU or RNN. It runs a layer at a time, with dropout between the layers."""
    packed = not isinstance(rest[2], bool)
    sizes, rest = (rest[:1], rest[1:]) if packed else ((), rest)  # A packed batch has its sizes.
    hidden, weights, has_biases, layers, p, train, bidirectional, *batch_first = rest
    fused = packed or not (private.is_tracing() or private.transforms())
    if fused and not (train and p):
        return getattr(torch, kind)(x, *sizes, *rest)
    count, finals = len(weights) // layers, []
    for i in range(layers):
        x = dropout(noise, x, p, train) if i else x
        start = [h.chunk(layers)[i] for h in (hidden if kind == "lstm" else [hidden])]
        own = weights[i * count : (i + 1) * count]
        if fused:
            settings = (has_biases, 1, 0.0, train, bidirectional, *batch_first)
            first = start if kind == "lstm" else start[0]
            x, *final = getattr(torch, kind)(x, *sizes, first, own, *settings)
        else:
            x, final = _recurrent_layer(kind, x, start, own, has_biases, int(batch_first[0]))
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _recurrent_layer(
    kind: str,
    x: Tensor,
    start: list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    time_axis: int,
) -> tuple[Tensor, list[Tensor]]:
    """One layer in each of its directions. Without a fused kernel, the time steps are unrolled."""
    directions, outputs, finals = len(start[0]), [], []
    count = len(weights) // directions
    for direction in range(directions):
        from_input, from_hidden, *rest = weights[direction * count : (direction + 1) * count]
        if kind == "lstm" and has_biases and len(rest) == 2 and lstm.is_traceable(x, from_input):
            first = [h[direction] for h in start]
            own = [from_input, from_hidden, *rest]
            y, *final = lstm.layer(x.transpose(0, time_axis), first, own, bool(direction))
            outputs.append(y.transpose(0, time_axis))
            finals.append(final)
            continue
        input_bias, hidden_bias, *projection = rest if has_biases else (None, None, *rest)
        order = -1 if direction else 1
        state, steps = [h[direction] for h in start], []
        for gates in F.linear(x, from_input, input_bias).unbind(time_axis)[::order]:
            state = _cell(kind, gates, F.linear(state[0], from_hidden, hidden_bias), state)
            for matrix in projection:
                state[0] = F.linear(state[0], matrix)  # type: ignore[arg-type]
            steps.append(state[0])
        outputs.append(torch.stack(steps[::order], time_axis))
        finals.append(state)
    return concatenate(outputs, -1), [torch.stack(parts) for parts in zip(*finals, strict=True)]


def _cell(kind: str, from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    if kind == "lstm":
        input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
        cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return [output_gate.sigmoid() * cell.tanh(), cell]
    if kind == "gru":
        inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
        candidate = (inputs[2] + reset * hiddens[2]).tanh()
        return [candidate + update * (state[0] - candidate)]
    total = from_input + from_hidden
    return [total.tanh() if kind == "rnn_tanh" else total.relu()]


_WITH_IN_PLACE_FORMS: dict[str, Callable[..., Any]] = {
    "dropout": dropout,
    "feature_dropout": partial(dropout, by_channel=True),
    "alpha_dropout": alpha_dropout,
    "feature_alpha_dropout": partial(alpha_dropout, by_channel=True),
    "rrelu": rrelu,
}
LAYERS: dict[str, Callable[..., Any]] = {
    **_WITH_IN_PLACE_FORMS,
    **{f"{name}_": layer for name, layer in _WITH_IN_PLACE_FORMS.items()},
    **{kind: partial(recurrent, kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    "native_dropout": native_dropout,
    "scaled_dot_product_attention": attention,
}
