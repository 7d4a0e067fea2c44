"""Draw a module's dropout and noise from a key, instead of torch's global generator."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import private, random
from fnlab.core.knobs import knob
from fnlab.core.scope import Scope

_SELU_FLOOR = -1.7580993408473766
# For each dropout, how many trailing axes share one draw, or None for all after the channels.
_DROPOUTS = {F.dropout: 0, F.dropout1d: 1, F.dropout2d: None, F.dropout3d: 3}
_ALPHA_DROPOUTS = {F.alpha_dropout: 0, F.feature_alpha_dropout: None}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_NOISE = {torch.rand: random.uniform, torch.randn: random.normal}
_NOISE_LIKE = {torch.rand_like: random.uniform, torch.randn_like: random.normal}
_multi_head_attention = private.without_dispatch(F.multi_head_attention_forward)


MAX_PLAIN_SCORES = 2**17


def fused_attention_suits(scores: int) -> bool:
    """The fused kernel has no rule for vmap. At short lengths compiled matmuls beat it on a CPU,
    and on a GPU they repeat to the bit, which its backward pass does not.

    `scores` counts those of one head.
    """
    short = private.is_tracing() and scores <= MAX_PLAIN_SCORES
    return not (short or private.transforms())


class Keyed(Scope):
    """The n-th draw uses `fold_in(key, n)`. With no key, dropout is off."""

    def __init__(self, key: Tensor | None) -> None:
        super().__init__()
        self.key, self.draws = key, 0

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        if fn in _DROPOUTS:
            return self._dropout(_DROPOUTS[fn], *args, **kwargs)
        if fn is torch.dropout:
            return self._dropout(0, *args, *kwargs.values())
        if fn in _ALPHA_DROPOUTS:
            return self._alpha_dropout(_ALPHA_DROPOUTS[fn], *args, **kwargs)
        if fn is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if fn is F.multi_head_attention_forward:
            with self:
                return _multi_head_attention(*args, **kwargs)
        if fn in _RECURRENT:
            return self._recurrent(fn, *args)
        if self.key is not None and kwargs.get("generator") is None:
            if fn in _NOISE or fn in _NOISE_LIKE:
                like = (torch.empty if fn in _NOISE else torch.empty_like)(*args, **kwargs)
                draw = (_NOISE | _NOISE_LIKE)[fn]
                return draw(self._next(), like.shape).to(like.device, like.dtype)
            if fn in (torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_):
                x, p = args[0], (*args, *kwargs.values())[-1]
                in_place = fn is Tensor.bernoulli_
                p = 0.5 if in_place and p is x else p
                drawn = random.bernoulli(self._next(), p, x.shape).to(x.dtype)
                return x.copy_(drawn) if in_place else drawn
        return fn(*args, **kwargs)

    def _next(self) -> Tensor:
        assert self.key is not None
        self.draws += 1
        return random.fold_in(self.key, self.draws)

    def _kept(self, x: Tensor, p: float, shared: int | None) -> Tensor:
        own = 2 if shared is None else x.ndim - shared
        return random.bernoulli(self._next(), 1 - p, (*x.shape[:own], *[1] * (x.ndim - own)))

    def _dropout(
        self, shared: int | None, input: Tensor, p: float, training: bool = True, **_: Any
    ) -> Tensor:
        if self.key is None or not training or p == 0:
            return input
        if p == 1:
            return input * 0
        p = knob("dropout", p)
        return input * self._kept(input, p, shared) * (1 / (1 - p))

    def _alpha_dropout(
        self, shared: int | None, input: Tensor, p: float, training: bool, **_: Any
    ) -> Tensor:
        if self.key is None or not training or p == 0:
            return input
        scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5 if p < 1 else 0
        return (input.where(self._kept(input, p, shared), _SELU_FLOOR) - p * _SELU_FLOOR) * scale

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        scores = query.shape[-2] * key.shape[-2]
        if (self.key is None or dropout_p == 0) and fused_attention_suits(scores):
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, is_causal=is_causal, **options
            )
        if options.get("enable_gqa"):
            groups = query.shape[-3] // key.shape[-3]
            key, value = (x.repeat_interleave(groups, -3) for x in (key, value))
        logits = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
        if is_causal:
            rows, columns = (torch.arange(n, device=key.device) for n in logits.shape[-2:])
            logits = logits.where(rows[:, None] >= columns, -math.inf)
        if attn_mask is None:
            return self._dropout(0, logits.softmax(-1), dropout_p) @ value
        boolean = attn_mask.dtype == torch.bool
        logits = logits.where(attn_mask, -math.inf) if boolean else logits + attn_mask
        sees_any = logits.amax(-1, keepdim=True) != -math.inf
        weights = logits.where(sees_any, 0).softmax(-1) * sees_any
        return self._dropout(0, weights, dropout_p) @ value

    def _recurrent(self, fn: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """Run a stacked RNN a layer at a time, since its dropout lies inside one operator."""
        packed = not isinstance(rest[2], bool)
        sizes, rest = rest[:packed], rest[packed:]
        hidden, weights, biases, layers, p, train, bidirectional, *batch_first = rest
        if not (train and p):
            return fn(x, *sizes, *rest)
        count, finals = len(weights) // layers, []
        for i in range(layers):
            start = [h.chunk(layers)[i] for h in (hidden if fn is torch.lstm else [hidden])]
            x, *final = fn(
                self._dropout(0, x, p) if i else x,
                *sizes,
                start if fn is torch.lstm else start[0],
                weights[i * count : (i + 1) * count],
                *(biases, 1, 0.0, train, bidirectional, *batch_first),
            )
            finals.append(final)
        return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))
