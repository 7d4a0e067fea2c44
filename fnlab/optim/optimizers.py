"""The usual optimizers, as chains of transformations."""

import inspect
from collections.abc import Callable

from fnlab.optim.averaging import schedule_free_step
from fnlab.optim.base import Transform, chain
from fnlab.optim.eigenbasis import MAX_DIM, scale_by_soap
from fnlab.optim.moments import relative_step, scale_by_factored_rms, scale_by_lion, scale_by_rms
from fnlab.optim.orthogonal import scale_by_muon
from fnlab.optim.schedules import Rate
from fnlab.optim.tables import scale_by_sinkhorn
from fnlab.optim.transforms import (
    Mask,
    add_decayed_weights,
    add_momentum,
    scale_by_adam,
    scale_by_learning_rate,
)


def sgd(lr: Rate, momentum: float | None = None, nesterov: bool = False) -> Transform:
    """Stochastic gradient descent, with optional momentum.

    ```text
    m = momentum * m + g
    p = p - lr * m                       # or, with nesterov, p - lr * (g + momentum * m)
    ```

    This is `torch.optim.SGD` with no dampening and no weight decay.

    Args:
        lr: The learning rate: a number, a schedule, or any function of the update count.
        momentum: The decay rate of the momentum. With `None`, no momentum is kept.
        nesterov: Whether to use Nesterov's momentum.

    Returns:
        The optimizer, as an `(init, update)` pair.

    Example:
        >>> import torch
        >>> optimizer, params = sgd(0.1), torch.ones(2)
        >>> optimizer.update(torch.tensor([1.0, -2.0]), optimizer.init(params), params)[0]
        tensor([-0.1000,  0.2000])

    References:
        Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """
    if momentum is None:
        return scale_by_learning_rate(lr)
    return chain(add_momentum(momentum, nesterov), scale_by_learning_rate(lr))


def adamw(
    lr: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    mask: Mask | None = None,
) -> Transform:
    """Adam with decoupled weight decay.

    ```text
    m = b1 * m + (1 - b1) * g            m_hat = m / (1 - b1 ** t)
    v = b2 * v + (1 - b2) * g ** 2       v_hat = v / (1 - b2 ** t)
    p = p - lr * (m_hat / (sqrt(v_hat) + eps) + weight_decay * p)
    ```

    The defaults are those of `torch.optim.AdamW`. optax's default weight decay is 1e-4. The
    moments are kept in float32 even for 16-bit parameters.

    Args:
        lr: The learning rate: a number, a schedule, or any function of the update count.
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment.
        eps: Added to the denominator.
        weight_decay: The strength of the decay, which is multiplied by the learning rate.
        mask: `mask(name, p)` says whether a parameter decays. By default, all do.

    Returns:
        The optimizer, as an `(init, update)` pair.

    Example:
        >>> import torch
        >>> optimizer, params = adamw(0.1, mask=lambda name, p: p.ndim >= 2), torch.ones(2)
        >>> optimizer.update(torch.tensor([5.0, -0.2]), optimizer.init(params), params)[0]
        tensor([-0.1000,  0.1000])

    References:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
    """
    decay = add_decayed_weights(weight_decay, mask)
    return chain(scale_by_adam(b1, b2, eps), decay, scale_by_learning_rate(lr))


def sinkhorn(
    lr: Rate, momentum: float = 0.9, weight_decay: float = 0.0, iterations: int = 3
) -> Transform:
    """Momentum with normalized rows and columns, for embedding tables and output heads.

    ```text
    m = momentum * m + g
    p = p - lr * (normalize(g + momentum * m) + weight_decay * p)
    ```

    `normalize` is `scale_by_sinkhorn`. The state is half the size of AdamW's. The paper's SinkGD
    keeps no momentum, and neither torch nor optax has this optimizer.

    Args:
        lr: The learning rate: a number, a schedule, or any function of the update count.
        momentum: The decay rate of the Nesterov momentum.
        weight_decay: The strength of the decoupled decay.
        iterations: How many times the columns and then the rows are normalized.

    Returns:
        The optimizer, for parameters of the shape `[rows, columns]`.

    Example:
        >>> import torch
        >>> optimizer, params = sinkhorn(0.1), torch.zeros(2, 2)
        >>> grads = torch.tensor([[1.0, 10.0], [-3.0, 30.0]])
        >>> optimizer.update(grads, optimizer.init(params), params)[0]
        tensor([[-0.1000, -0.1000],
                [ 0.1000, -0.1000]])

    References:
        Scetbon et al., "Gradient Multi-Normalization for Stateless and Scalable LLM Training",
        2025.
    """
    return chain(
        add_momentum(momentum, nesterov=True),
        scale_by_sinkhorn(iterations),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(lr),
    )


def muon(
    lr: Rate,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    nesterov: bool = True,
    quick: bool = False,
) -> Transform:
    """Muon: orthogonalized momentum, for the matrices of hidden layers.

    ```text
    m = momentum * m + g
    u = orthogonalize(g + momentum * m)          # or orthogonalize(m), without nesterov
    p = p - lr * (sqrt(max(1, rows / columns)) * u + weight_decay * p)
    ```

    Give biases, embeddings and the output head another rule with `partition`. `torch.optim.Muon`
    has a default weight decay of 0.1, and iterates in bf16 on every device. This one iterates in
    bf16 only where that is the device's default precision.

    Args:
        lr: The learning rate: a number, a schedule, or any function of the update count.
        momentum: The decay rate of the momentum.
        weight_decay: The strength of the decoupled decay.
        nesterov: Whether to use Nesterov's momentum.
        quick: Orthogonalize less exactly, in about a third of the time. That pays on a CPU, where
            batches are small and the optimizer is a large part of a step.

    Returns:
        The optimizer, for parameters with at least two axes.

    Example:
        >>> import torch
        >>> optimizer, params = muon(0.02), {"weight": torch.zeros(4, 8)}
        >>> grads = {"weight": torch.eye(4, 8)}
        >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
        >>> updates["weight"].shape
        torch.Size([4, 8])

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """
    return chain(
        add_momentum(momentum, nesterov),
        scale_by_muon(quick),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(lr),
    )


def lion(
    lr: Rate,
    b1: float = 0.9,
    b2: float = 0.99,
    weight_decay: float = 0.0,
    mask: Mask | None = None,
) -> Transform:
    """Lion: steps by the sign of the momentum, with half of AdamW's state.

    ```text
    p = p - lr * (sign(b1 * m + (1 - b1) * g) + weight_decay * p)
    m = b2 * m + (1 - b2) * g
    ```

    It needs a rate 3 to 10 times lower than AdamW's. optax's default weight decay is 1e-3.

    Args:
        lr: The learning rate: a number, a schedule, or any function of the update count.
        b1: The weight of the momentum in the step.
        b2: The decay rate of the momentum.
        weight_decay: The strength of the decoupled decay.
        mask: `mask(name, p)` says whether a parameter decays. By default, all do.

    Returns:
        The optimizer, as an `(init, update)` pair.

    Example:
        >>> import torch
        >>> optimizer, params = lion(0.1), torch.ones(2)
        >>> optimizer.update(torch.tensor([5.0, -0.2]), optimizer.init(params), params)[0]
        tensor([-0.1000,  0.1000])

    References:
        Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
    """
    decay = add_decayed_weights(weight_decay, mask)
    return chain(scale_by_lion(b1, b2), decay, scale_by_learning_rate(lr))


def adafactor(
    lr: Rate,
    decay_power: float = 0.8,
    min_scale: float = 1e-3,
    max_rms: float = 1.0,
    weight_decay: float = 0.0,
    mask: Mask | None = None,
) -> Transform:
    """Adafactor: steps relative to each parameter's size, with one number a row and a column.

    ```text
    u = scale_by_factored_rms(g)
    p = p - min(lr, 1 / sqrt(t)) * max(min_scale, rms(p)) * u - lr * weight_decay * p
    ```

    This is `torch.optim.Adafactor`, whose `beta2_decay`, `eps[1]` and `d` are `-decay_power`,
    `min_scale` and `max_rms`. optax does not cap the rate, and factors only large matrices.

    Args:
        lr: The step as a share of a parameter's size, often 0.01: a number or a schedule.
        decay_power: At update `t`, the second moment decays by `1 - t ** -decay_power`.
        min_scale: The least size that a parameter counts as, so that zeros can move.
        max_rms: The largest root mean square of `u`.
        weight_decay: The strength of the decoupled decay.
        mask: `mask(name, p)` says whether a parameter decays. By default, all do.

    Returns:
        The optimizer, as an `(init, update)` pair.

    Example:
        >>> import torch
        >>> optimizer, params = adafactor(0.1), torch.full((2,), 3.0)
        >>> optimizer.update(torch.tensor([5.0, -0.2]), optimizer.init(params), params)[0]
        tensor([-0.3000,  0.3000])

    References:
        Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.
    """
    step = relative_step(lr, min_scale, weight_decay, mask)
    return chain(scale_by_factored_rms(decay_power, max_rms), step)


def schedule_free_adamw(
    lr: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    mask: Mask | None = None,
) -> Transform:
    """AdamW that averages its iterates, so that the learning rate need not decay.

    ```text
    z = z - lr * (g / (sqrt(v_hat) + eps) + weight_decay * p)
    x = the mean of all z so far, weighted by max(lr so far) ** 2
    p = b1 * x + (1 - b1) * z
    ```

    The weights to evaluate are `x`. `fit` uses them, and in your own loop `eval_params` returns
    them. The authors' `AdamWScheduleFree` saves the memory of `x` by switching between `train()`
    and `eval()`. For its `warmup_steps`, pass `warmup_cosine(lr, warmup_steps, 1, floor=lr)`.

    Args:
        lr: The learning rate: a number, a schedule, or any function of the update count.
        b1: The weight of `x` in `p`, which takes the place of momentum.
        b2: The decay rate of the second moment.
        eps: Added to the denominator.
        weight_decay: The strength of the decoupled decay.
        mask: `mask(name, p)` says whether a parameter decays. By default, all do.

    Returns:
        The optimizer, as an `(init, update)` pair.

    Example:
        >>> import torch
        >>> optimizer, params = schedule_free_adamw(0.1), torch.ones(2)
        >>> optimizer.update(torch.tensor([5.0, -0.2]), optimizer.init(params), params)[0]
        tensor([-0.1000,  0.1000])

    References:
        Defazio et al., "The Road Less Scheduled", 2024.
    """
    decay = add_decayed_weights(weight_decay, mask)
    return chain(scale_by_rms(b2, eps), decay, schedule_free_step(lr, b1))


def soap(
    lr: Rate,
    b1: float = 0.95,
    b2: float = 0.95,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    mask: Mask | None = None,
    refresh_every: int = 10,
    max_dim: int = MAX_DIM,
) -> Transform:
    """SOAP: AdamW in the eigenbases of Shampoo's preconditioner, for leaves of any shape.

    ```text
    L, R = the eigenvectors of running means of g g^T and of g^T g
    m = b1 * m + (1 - b1) * g            v = b2 * v + (1 - b2) * (L^T g R) ** 2
    p = p - lr * (L (L^T m_hat R / (sqrt(v_hat) + eps)) R^T + weight_decay * p)
    ```

    `pytorch_optimizer.SOAP` rotates axes of up to 10,000 by default. It decays the weights after
    the step, and not at all in the first update, whereas this one decays them as AdamW does.

    Args:
        lr: The learning rate: a number, a schedule, or any function of the update count.
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment and of the products.
        eps: Added to the denominator.
        weight_decay: The strength of the decoupled decay.
        mask: `mask(name, p)` says whether a parameter decays. By default, all do.
        refresh_every: The number of updates between two refreshes of `L` and `R`.
        max_dim: A longer axis, such as a vocabulary, is not rotated.

    Returns:
        The optimizer. Its first update only gathers statistics.

    Example:
        >>> import torch
        >>> state = soap(3e-3).init(torch.zeros(50_000, 8))
        >>> [basis.shape for basis in state[0]["bases"]]
        [torch.Size([8, 8])]

    References:
        Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.
    """
    direction = scale_by_soap(b1, b2, eps, refresh_every, max_dim)
    return chain(direction, add_decayed_weights(weight_decay, mask), scale_by_learning_rate(lr))


def by_name(name: str) -> Callable[..., Transform]:
    """Find an optimizer of this module, that is, a function whose first argument is `lr`."""
    known = {
        key: function
        for key, function in globals().items()
        if inspect.isfunction(function)
        and function.__module__ == __name__
        and next(iter(inspect.signature(function).parameters)) == "lr"
    }
    if name not in known:
        raise ValueError(f"--optimizer takes one of {', '.join(sorted(known))}, got {name!r}")
    return known[name]
