"""The ordinary PyTorch training step that every baseline takes."""

import torch

from fnlab.core.precision import DTYPES


def training_step(model, loss, precision="fp32", *, compile=False, rates=None, **adamw):
    """A function that takes one step on the batch it is given: autocast, clipping, fused AdamW.

    Args:
        loss: `loss(model, *batch)`.
        compile: Put the forward and backward passes through `torch.compile`.
        rates: A function from the step number to the learning rate, which is otherwise 1e-3.
        adamw: Options for `torch.optim.AdamW`, such as `betas`, or groups as `params`.
    """
    parameters = list(model.parameters())
    defaults = {"params": parameters, "lr": 1.0 if rates else 1e-3, "fused": True}
    optimizer = torch.optim.AdamW(**defaults | adamw)
    schedule = rates and torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: float(rates(i)))
    loss = torch.compile(loss, dynamic=False) if compile else loss
    device = parameters[0].device.type

    def step(*batch):
        optimizer.zero_grad()
        with torch.autocast(device, DTYPES[precision], enabled=precision != "fp32"):
            value = loss(model, *batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if schedule:
            schedule.step()

    return step
