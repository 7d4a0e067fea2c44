"""The usual optimizers, as chains of transformations."""

from fnlab.optim.base import Transform, chain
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
