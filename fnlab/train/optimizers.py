"""The learning-rate schedule and the optimizer that a system's options ask for."""

from collections.abc import Callable

from torch import Tensor

from fnlab import optim
from fnlab.core.devices import find_device
from fnlab.train.options import TrainOptions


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
    """Gradient clipping, then `--optimizer` for the hidden matrices and AdamW for the rest.

    Args:
        options: Training options whose `num_steps` is set.
        is_hidden: Says from a parameter's name and value whether it is a hidden matrix, which
            suits Muon. By default none is, so AdamW updates everything.
        rest: Takes the place of AdamW for the parameters that are not hidden matrices.

    Returns:
        The optimizer, for `fnlab.make_step`.

    Example:
        >>> rule = optimizer(TrainOptions(num_steps=100), lambda name, p: "blocks." in name)
    """
    adamw = optim.adamw(
        schedule(options),
        *options.betas,
        weight_decay=options.weight_decay,
        mask=lambda name, param: param.ndim > 1,
    )
    muon = optim.muon(
        schedule(options, options.muon_gain),
        weight_decay=options.weight_decay,
        momentum=options.muon_momentum,
        quick=find_device(options.device).type == "cpu",
    )
    # A step logs the learning rate of the first rule, so the rule at --lr itself comes first.
    rules = {"base": rest or adamw, "hidden": muon if options.optimizer == "muon" else adamw}
    groups = optim.partition(rules, lambda name, p: "hidden" if is_hidden(name, p) else "base")
    return optim.chain(optim.clip_by_global_norm(options.grad_clip or float("inf")), groups)
