"""Other ways to take a step with clipping and AdamW. Each gives a function that takes one."""

import itertools
from functools import partial

import pytest
import torch

from bench import small
from bench.plain import training_step


def torch_loop(model, batch, compile=False):
    step = training_step(model, lambda model, x, y: small.loss(model(x), y), compile=compile)
    return partial(step, *batch)


def looped(steps):
    return lambda: [step() for step in steps]


def torchopt_vmapped(models, batch):
    torchopt = pytest.importorskip("torchopt")
    params = torch.func.stack_module_state(models)[0]
    params = {name: p.detach() for name, p in params.items()}
    optimizer = torchopt.adamw(1e-3)  # Elementwise, so it takes the stacked parameters as they are.
    state = [optimizer.init(params)]

    def clipped(params):
        grads = torch.func.grad(
            lambda p: small.loss(torch.func.functional_call(models[0], p, batch[0]), batch[1])
        )(params)
        norm = sum(g.square().sum() for g in grads.values()).sqrt()
        return {name: g / norm.clamp_min(1) for name, g in grads.items()}

    def step():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            grads = torch.func.vmap(clipped)(params)
        updates, state[0] = optimizer.update(grads, state[0], params=params)
        torchopt.apply_updates(params, updates)

    return step


def jax_steps(name, models, batch, vmapped=False, repeats=1, heads=small.HEADS):
    """Each call takes `repeats` steps of every model, and waits only at their end."""
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    forward, (x, y) = small.in_jax(name, heads), (jax.numpy.asarray(t.numpy()) for t in batch)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def first(model):
        tables = ("embed.weight", "places.weight")
        params = {n: p if n in tables else p.t() for n, p in model.state_dict().items()}
        params = {n: jax.numpy.array(p.numpy()) for n, p in params.items()}
        theirs = torch.tensor(jax.device_get(forward(params, x)))
        torch.testing.assert_close(theirs, model(batch[0]), atol=1e-3, rtol=1e-3)
        return params, optimizer.init(params)

    def one(state, x, y):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(forward(params, x), y).mean()

        updates, opt_state = optimizer.update(jax.grad(loss)(state[0]), *state[::-1])
        return optax.apply_updates(state[0], updates), opt_state

    states = [first(model) for model in models]
    if vmapped:
        states = [jax.tree.map(lambda *xs: jax.numpy.stack(xs), *states)]
    fast = jax.jit(jax.vmap(one, (0, None, None)) if vmapped else one, donate_argnums=0)

    def step():
        for _, i in itertools.product(range(repeats), range(len(states))):
            states[i] = fast(states[i], x, y)
        jax.block_until_ready(states)

    return step
