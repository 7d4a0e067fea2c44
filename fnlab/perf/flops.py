"""The useful arithmetic of a language model's step: no remat, optimizer or masked work."""

import torch
from torch import Tensor, nn

from fnlab.models.agent import Agent
from fnlab.nn.windowed import document_starts


def language_flops(model: Agent, rows: Tensor) -> int:
    """Matmul FLOPs, forward and backward, for a batch of windows.

    A weight takes 6 a token. A query takes 12 a feature for each key that its mask shows it.
    """
    config, tokens = model.config, rows[:, :-1]
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, nn.Linear))
    places = torch.arange(tokens.shape[1], device=tokens.device)
    keys = (places - document_starts(tokens, config.separator) + 1).clamp_max(config.context)
    return 6 * weights * tokens.numel() + 12 * config.width * config.layers * int(keys.sum())
