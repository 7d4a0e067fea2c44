import pytest
import torch
from torch.testing import assert_close

from fnlab import make_step, optim, random, tree
from fnlab.methods import ternary

PARAMS = {"w": torch.arange(6.0).reshape(2, 3).cos(), "b": torch.ones(3)}


def updates_of(rule, state):
    for _ in range(4):
        updates, state = rule.update(tree.map(torch.sin, PARAMS), state, PARAMS)
    return updates


def two_groups(lr=0.1, weight_decay=0.1, b1=0.9, momentum=0.9, max_norm=9.0, gain=10):
    def rate(peak):
        return optim.warmup_constant_decay(peak, 1, 4, 3, floor=peak / 5)

    rules = {
        "base": optim.adamw(rate(lr), b1, weight_decay=weight_decay),
        "hidden": optim.muon(rate(gain * lr), momentum, weight_decay),
    }
    groups = optim.partition(rules, lambda name, p: "hidden" if p.ndim == 2 else "base")
    return optim.chain(optim.clip_by_global_norm(max_norm), groups)


@pytest.mark.parametrize("name", ["lr", "weight_decay", "b1", "momentum", "max_norm"])
def test_setting_a_value_equals_building_the_optimizer_with_it(name):
    old, expected = two_groups().init(PARAMS), two_groups(**{name: 0.3})
    new = optim.set_hyper(old, **{name: 0.3})
    tree.check_like(new, old, "the state")
    assert_close(old, two_groups().init(PARAMS), atol=0, rtol=0)
    assert_close(optim.get_hyper(new, name), torch.tensor(0.3))
    assert_close(updates_of(two_groups(), new), updates_of(expected, expected.init(PARAMS)))


def test_one_group_is_read_and_changed_alone():
    state = optim.set_hyper(two_groups().init(PARAMS), group="hidden", lr=0.2)
    assert_close(optim.get_hyper(state, "lr", group="hidden"), torch.tensor(0.2))
    assert_close(
        updates_of(two_groups(), state), updates_of(two_groups(), two_groups(gain=2).init(PARAMS))
    )


def test_a_function_of_the_rate_scales_every_group_and_the_whole_schedule():
    rule = two_groups()
    fresh = rule.init(PARAMS)
    state = optim.set_hyper(fresh, lr=lambda lr: lr / 4)
    assert_close(updates_of(rule, state), tree.map(lambda u: u / 4, updates_of(rule, fresh)))


def test_a_schedule_with_no_peak_is_refused_with_advice_that_works():
    with pytest.raises(ValueError, match=r"optim\.Schedule"):
        optim.set_hyper(optim.sgd(lambda t: 1 / (1 + t)).init(PARAMS), lr=0.5)
    rule = optim.sgd(optim.Schedule(lambda count, peak: peak / (1 + count), {"peak": 1}))
    state = optim.set_hyper(rule.init(PARAMS), lr=0.5)
    assert_close(updates_of(rule, state)["b"], PARAMS["b"].sin() * -0.5 / 4)


def test_a_rate_can_be_raised_from_zero():
    for state in (optim.sgd(0.0).init(PARAMS), optim.set_hyper(two_groups().init(PARAMS), lr=0)):
        assert_close(optim.get_hyper(optim.set_hyper(state, lr=0.5), "lr"), torch.tensor(0.5))


def test_members_of_a_stack_take_one_value_or_one_each():
    params = tree.map(torch.Tensor.double, PARAMS)
    stack = tree.stack([two_groups(lr).init(params) for lr in (0.1, 0.2)])
    rates = torch.tensor([0.5, 0.25], dtype=torch.float64)
    new = optim.set_hyper(stack, lr=rates, b1=0.5)
    tree.check_like(new, stack, "the state")
    assert_close(optim.get_hyper(new, "lr"), rates)
    mapped = torch.func.vmap(lambda state, lr: optim.set_hyper(state, lr=lr, b1=0.5))
    assert_close(mapped(stack, rates), new)


def test_the_ternary_updater_has_a_rate_too():
    state = ternary.updater(0.2).init(ternary.pack({"w": PARAMS["w"]}))
    assert_close(
        optim.get_hyper(optim.set_hyper(state, lr=lambda lr: lr / 2), "lr"), torch.tensor(0.1)
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"weight_decy": 0.1}, "Did you mean weight_decay"),
        ({"lr": -1.0}, "at least 0"),
        ({"b1": 1.0}, "below 1"),
        ({"lr": torch.ones(3)}, "shape"),
        ({"group": "hiden", "lr": 0.1}, "no group"),
    ],
)
def test_a_bad_name_or_value_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        optim.set_hyper(two_groups().init(PARAMS), **values)


def by_ndim(**rules):
    return optim.partition(rules, lambda name, p: list(rules)[p.ndim - 1])


def test_a_first_group_at_rate_zero_stays_there_and_does_not_stop_the_others():
    state = by_ndim(body=optim.sgd(0.0), head=optim.sgd(0.5)).init(PARAMS)
    for value in (0.25, lambda lr: lr / 2):
        changed = optim.set_hyper(state, lr=value)
        assert [optim.get_hyper(changed, "lr", group=x) for x in ("body", "head")] == [0, 0.25]


@pytest.mark.parametrize("name", ["model", "step", "decay"])
def test_a_group_may_share_its_name_with_another_key_of_the_state(name):
    rule = by_ndim(other=optim.adafactor(0.5), **{name: optim.adafactor(0.25)})
    state = make_step(None, rule)[0](PARAMS, random.key(0))
    state = optim.set_hyper(state, group=name, weight_decay=0.5)
    assert optim.get_hyper(state, "lr", group=name) == 0.25
    assert [optim.get_hyper(state, "weight_decay", group=x) for x in ("other", name)] == [0, 0.5]
