"""A `scan` inside a loss equals the eager loop, and stays a loop wherever that can be exact."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fnlab
from fnlab import Sum, optim, random, scan
from fnlab.compile import variant
from fnlab.core import keyed, markers

LENGTH = 4
OUTSIDE = torch.linspace(-1, 1, 3)


@pytest.fixture(autouse=True)
def short_loops_stay_loops(monkeypatch):
    monkeypatch.setattr("fnlab.core.scan.MIN_LENGTH_IN_LOSS", LENGTH)


@pytest.fixture
def graphs(monkeypatch):
    """For each function that `jit` compiles, the operators of its final trace."""
    found, build = [], variant.build_program

    def record(traced, *args, **kwargs):
        found.append([node.target for node in traced.graph.nodes])
        return build(traced, *args, **kwargs)

    monkeypatch.setattr(variant, "build_program", record)
    return found


def inputs():
    return {"w": torch.randn(3, 3) / 2, "h": torch.randn(2, 3), "xs": torch.randn(LENGTH, 2, 3)}


def cell(p, h, x):
    return (h @ p["w"] + x).tanh()


def total(p, step):
    """A loss on all the states of `h = step(h, x)`."""
    return scan(lambda h, x: (step(h, x),) * 2, p["h"], p["xs"])[1].square().mean()


def every_kind_of_input_and_output(p):
    scaled = p["w"] * 0.5

    def body(carry, x):
        h = (cell(p, carry["h"], x) @ scaled + OUTSIDE * torch.tensor(0.5)).relu_()
        return {"h": h, "n": carry["n"] + 1}, (h.T, h.argmax(), Sum({"h": h * x, "w": p["w"]}))

    last, (hs, _, sums) = scan(body, {"h": p["h"], "n": torch.tensor(0)}, p["xs"])
    return last["h"].sum() / last["n"] + hs.mul_(2).cos().mean() + sums["h"].sum() + sums["w"][0, 1]


def closure_changes_later(p):
    xs = p["xs"]
    for w in (p["w"], p["w"].T):
        xs = scan(lambda h, x: ((h @ w + x).tanh(),) * 2, p["h"], xs)[1]  # noqa: B023
    return xs.sum()


def unused_results_have_infinite_slopes(p):
    def body(carry, x):
        h, norm = carry
        return (cell(p, h, x), norm + (h * 0).sqrt()), (h, (h * 0).sqrt())

    xs = torch.cat([p["xs"], torch.full((1, 2, 3), torch.nan)])  # Only the last carry reads it.
    return scan(body, (p["h"], torch.zeros(2, 3)), xs)[1][0].sum()


def nested(p):
    def step(h, x):
        h = scan(lambda h, _: (F.dropout(cell(p, h, x), 0.1), ()), h, length=LENGTH)[0]
        return cell(p, h, torch.randn_like(x))

    return total(p, step)


def noisy(p):
    before = torch.rand(())
    loss = total(p, lambda h, x: F.dropout(cell(p, h, x), 0.3) + torch.randn(3))
    return before * loss * torch.rand(())


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / 2


def custom_gradients(p):
    def step(h, x):
        h = Halve.apply(cell(p, h, x)) + h.detach() @ p["w"].detach() / 4
        h.register_hook(lambda g: g.clamp(-0.01, 0.01))
        return h

    return total(p, step)


def recomputed_body(p):
    def step(h, x):
        h = fnlab.remat(lambda h: F.dropout(cell(p, h, x)))(h)
        return checkpoint(lambda h: F.dropout(cell(p, h, x)), h, use_reentrant=False)

    return total(p, step)


def recomputed_loop(p):
    return fnlab.remat(noisy)(p)


def attention(p):
    return total(
        p, lambda h, x: F.scaled_dot_product_attention(*[cell(p, h, x)[None, None]] * 3)[0, 0]
    )


def no_carry(p):
    return scan(lambda _, x: ((), Sum((x @ p["w"]).sin())), (), p["xs"])[1].sum()


def without_gradient(p):
    with torch.no_grad():
        scale = noisy(p)
    return scale * p["w"].sum()


def passes_through_no_grad(p):
    with torch.no_grad():
        h = scan(lambda h, x: (h, ()), p["h"], p["xs"])[0]
    return h.square().sum()


def only_the_last_slice_counts(p):
    return scan(lambda _, x: (x @ p["w"], ()), p["h"], p["xs"])[0].square().sum()


def in_a_branch_that_is_not_taken(p):
    def branch(h):
        return scan(lambda h, x: ((-h.abs()).sqrt() @ p["w"], ()), h, p["xs"])[0].sum()

    return torch.cond(p["h"].sum() > 100, branch, torch.sum, (p["h"],))


def second_order(p):
    return fnlab.grad(lambda p: total(p, lambda h, x: cell(p, h, x)))(p)["w"].square().sum()


def gradient_penalty(p):
    loss = total(p, lambda h, x: cell(p, h, x))
    return torch.autograd.grad(loss, p["xs"], create_graph=True)[0].square().sum()


def gradient_in_body(p):
    def step(h, x):
        h = cell(p, h, x)
        (g,) = torch.autograd.grad(h.mean(), p["w"], retain_graph=True, materialize_grads=True)
        return h + g[0] / 8

    return total(p, step)


def state_outside_the_carry(p):
    previous = p["h"]

    def step(h, x):
        nonlocal previous
        new, previous = cell(p, h, x + previous), h
        return new

    return total(p, step)


def python_counter(p):
    counter = itertools.count(1)
    return total(p, lambda h, x: cell(p, h, x / torch.tensor(next(counter))))


def appends_to_a_list(p):
    kept = []
    return total(p, lambda h, x: kept.append(h * 2) or cell(p, h, x)) + kept[-1].sum()


def writes_to_the_carry(p):
    return scan(lambda h, x: (h.add_(x @ p["w"]), ()), p["h"] * 1, p["xs"])[0].square().mean()


def updates_statistics(p):
    mean, var = torch.zeros(3), torch.ones(3)

    def step(h, x):
        return F.batch_norm(cell(p, h, x), mean, var, training=True, eps=1.0)

    return total(p, step) * mean.sum()


def overwrites_what_the_body_read(p):
    bias = torch.ones(3)
    loss = total(p, lambda h, x: cell(p, h, x + bias))
    bias.zero_()
    return loss


def function_of_a_closed_over_tensor(p):
    return total(p, lambda h, x: (h @ Halve.apply(p["w"]) + x).tanh())


def seeds_in_body(p):
    return total(p, lambda h, x: torch.manual_seed(1) and cell(p, h, x + torch.rand(3)))


def draws_in_backward(p):
    def step(h, x):
        h = cell(p, h, x)
        h.register_hook(lambda g: g * torch.rand(3))
        return h

    return total(p, step)


def checkpointed_loop(p):
    return checkpoint(noisy, p, use_reentrant=False)


def keyed_gradient(loss):
    def gradient(p, key):
        with keyed.keyed(key):
            return fnlab.value_and_grad(loss)(p), torch.rand(2)

    return gradient


@pytest.mark.parametrize(
    ("loss", "loops"),
    [
        (every_kind_of_input_and_output, 2),
        (closure_changes_later, 4),
        (unused_results_have_infinite_slopes, 2),
        (nested, 5),
        (noisy, 2),
        (custom_gradients, 2),
        (recomputed_body, 2),
        (recomputed_loop, 3),
        (attention, 2),
        (no_carry, 2),
        (without_gradient, 1),
        (only_the_last_slice_counts, 1),
        (passes_through_no_grad, 0),
        (in_a_branch_that_is_not_taken, 0),
        (second_order, 0),
        (gradient_penalty, 0),
        (gradient_in_body, 0),
        (state_outside_the_carry, 0),
        (python_counter, 0),
        (appends_to_a_list, 0),
        (writes_to_the_carry, 0),
        (updates_statistics, 0),
        (overwrites_what_the_body_read, 0),
        (function_of_a_closed_over_tensor, 0),
        (seeds_in_body, 0),
        (draws_in_backward, 0),
        (checkpointed_loop, 0),
    ],
)
def test_the_gradient_equals_that_of_the_eager_loop(loss, loops, graphs):
    gradient, args = keyed_gradient(loss), (inputs(), random.key(0))
    assert_close(fnlab.jit(gradient)(*args), gradient(*args))
    assert graphs[0].count(markers.BEGIN) == loops


def test_draws_from_the_global_generator_are_not_repeated():
    def loss(w):
        return scan(lambda h, _: (h + w * torch.rand(()), ()), torch.zeros(()), length=LENGTH)[0]

    value, slope = fnlab.jit(fnlab.value_and_grad(loss))(torch.tensor(1.0))
    assert_close(value, slope)


def test_an_error_in_the_body_is_raised_as_it_is():
    def loss(p):
        return scan(lambda h, x: (h[0], ()), p["h"], p["xs"])[0].sum()

    with pytest.raises(ValueError, match="the carry that scan's body returns"):
        fnlab.jit(fnlab.grad(loss))(inputs())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.dropout, self.head = nn.GRUCell(3, 4), nn.Dropout(0.2), nn.Linear(4, 1)

    def forward(self, xs):
        def body(h, x):
            h = self.cell(self.dropout(x), h)
            return h, Sum(self.head(h))

        return self.dropout(scan(body, xs.new_zeros(len(xs), 4), xs.transpose(0, 1))[1])


def training(**options):
    params, apply = fnlab.functional(Recurrent())

    def loss_fn(params, batch, key):
        return (apply(params, batch, key=key).square().mean(), {})

    init, step = fnlab.make_step(loss_fn, optim.sgd(0.01), **options)
    return step, params, init(params, random.key(0))


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"gradient": fnlab.accumulate(2)}])
def test_the_trace_of_a_step_does_not_grow_with_the_length(options, graphs):
    step, *state = training(**options)
    for length in (LENGTH, 3 * LENGTH):
        batch = torch.randn(4, length, 3)
        assert_close(fnlab.jit(step)(*state, batch), step(*state, batch))
    assert len(graphs[0]) == len(graphs[1])


def test_the_gradient_under_vmap_equals_the_eager_one():
    many = torch.func.vmap(fnlab.grad(every_kind_of_input_and_output))
    members = fnlab.tree.stack([inputs(), inputs()])
    assert_close(fnlab.jit(many)(members), many(members))


@pytest.mark.compiled
def test_the_compiled_loops_equal_the_eager_one(graphs):
    gradient, args = keyed_gradient(noisy), (inputs(), random.key(0))
    assert_close(fnlab.jit(gradient)(*args), gradient(*args))
    assert graphs[0].count(markers.BEGIN) == 2
