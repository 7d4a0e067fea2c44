"""The learning-rate schedule and the optimizer that a system's options ask for."""

import inspect
from collections.abc import Callable

from torch import Tensor

from fnlab import optim
from fnlab.core.devices import find_device
from fnlab.optim.optimizers import by_name
from fnlab.train.options import TrainOptions

MATRICES_ONLY = ("muon", "sinkhorn")  # These leave the other parameters to AdamW.
# --lr is on AdamW's scale. An optimizer that needs another scale runs at this multiple of it.
RATE_GAINS = {"lion": 0.3, "adafactor": 10.0, "sgd": 30.0, "soap": 0.5}
ADAFACTOR_MIN_SCALE = 0.02  # Some layers start at zero, and would barely move in a short run.


def schedule(options: TrainOptions, gain: float = 1.0) -> optim.Schedule:
    """The schedule that `--lr`, `--schedule`, `--warmup_steps` and `--min_lr` describe.

    Args:
        options: Training options whose `num_steps` is set.
        gain: A factor on the whole schedule.

    Returns:
        A function from the step to the learning rate.

    Example:
        >>> import torch
        >>> rates = schedule(TrainOptions(lr=0.5, warmup_steps=10, num_steps=100))
        >>> float(rates(torch.tensor(20)))
        0.5
    """
    if not options.num_steps:
        raise ValueError("a schedule needs --num_steps: give the option a default in your system")
    peak, end = gain * options.lr, gain * options.min_lr
    if options.schedule == "cosine":
        return optim.warmup_cosine(peak, options.warmup_steps, options.num_steps, end)
    decay_steps = round(options.decay_share * options.num_steps)
    return optim.warmup_constant_decay(
        peak, options.warmup_steps, options.num_steps, decay_steps, end
    )


def optimizer(
    options: TrainOptions,
    is_hidden: Callable[[str, Tensor], bool] = lambda name, param: False,
    rest: optim.Transform | None = None,
) -> optim.Transform:
    """Gradient clipping, then `--optimizer`. Muon and Sinkhorn leave all but matrices to AdamW.

    Args:
        options: Training options whose `num_steps` is set.
        is_hidden: Says from a parameter's name and value whether it is a hidden matrix, which
            suits Muon. By default none is, so with Muon, AdamW updates everything.
        rest: The rule for the parameters that are not hidden matrices, whatever `--optimizer` is.

    Returns:
        The optimizer, for `fnlab.make_step`.

    Example:
        >>> rule = optimizer(TrainOptions(num_steps=100), lambda name, p: "blocks." in name)
    """
    for_all = "adamw" if options.optimizer in MATRICES_ONLY else options.optimizer
    # A step logs the learning rate of the first rule, so the rule at --lr itself comes first.
    rules = {"base": rest or _rule(for_all, options), "hidden": _rule(options.optimizer, options)}
    groups = optim.partition(rules, lambda name, p: "hidden" if is_hidden(name, p) else "base")
    return optim.chain(optim.clip_by_global_norm(options.grad_clip or float("inf")), groups)


def _rule(name: str, options: TrainOptions) -> optim.Transform:
    """Build an optimizer with those of the options that it has arguments for."""
    build = by_name(name)
    rate = schedule(options, options.muon_gain if name == "muon" else RATE_GAINS.get(name, 1.0))
    if build is optim.schedule_free_adamw:  # It warms up, and then never decays.
        rate = optim.Schedule(rate.formula, rate.values | {"floor": rate.values["peak"]})
    offered = {
        "b1": options.betas[0],
        "b2": options.betas[1],
        "momentum": options.muon_momentum if name == "muon" else options.betas[0],
        "weight_decay": options.weight_decay,
        "mask": _decays,
        "quick": find_device(options.device).type == "cpu",
        "min_scale": ADAFACTOR_MIN_SCALE,
    }
    taken = inspect.signature(build).parameters
    rule = build(rate, **{key: value for key, value in offered.items() if key in taken})
    if "weight_decay" in taken:
        return rule
    return optim.chain(optim.add_decayed_weights(options.weight_decay, _decays), rule)


def _decays(name: str, param: Tensor) -> bool:
    return param.ndim > 1
