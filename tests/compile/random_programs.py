"""Small random programs of views, in-place writes, casts and scans, on 4 x 4 tensors.

A program is Python source, so that a failure prints something to paste into a test.
"""

import random

import torch
from torch.testing import assert_close

import fnlab

VIEWS = ["{a}.T", "{a}[:]", "{a}.unsqueeze(0)[0]", "{a}.detach()", "{a}[None].unbind()[0].T"]
NEW_TENSORS = [
    "{a} + {b}",
    "{a} * 0.5 - {b}",
    "{a} * 1",
    "{a}.clone()",
    "{a}.flip(0)",
    "{a} + {b}[1]",
    "({a} / 4).clamp(-1, 1) @ {b}.sign()",
    "{a}.T.reshape(16).flip(0).view(4, 4)",
    "torch.cat([{a}[2:], {b}[:2]])",
    "{a}.index_put((torch.tensor([2, 0]),), {b}[1:3])",
    "torch.where({a}.sum() > 0, {a}.index_put((torch.tensor([1]),), {b}[:1]), {a})",
    "({a} + 0).unsqueeze_(0).squeeze_(0).t_()",
    "{a}.bfloat16().float()",
    "64 * ({a} - {a}.half().float())",
    "({a}.bfloat16() + {b}.bfloat16() + 0.5).float()",
    "{a}.double().float()",
    "{a}.clamp(-99, 99).int().float()",
]
# Each reads its operand first, since eager torch refuses a write that overlaps what it reads.
WRITES = [
    "{a}.mul_(0.5)",
    "{a}.add_({b} * 0.25)",
    "{a}.copy_({b} * 1)",
    "{a}[1] = {b}[2] + 1",
    "{a}[:, 1:3] -= {b}[:, :2] * 0.5",
    "{a}.diagonal().zero_()",
    "{a}.masked_fill_({b} > 0, 0.5)",
    "{a}.split(2)[1].neg_()",
    "{a}[torch.tensor([3, 1])] = {b}[:2] * 2",
    "torch._foreach_add_([{a}], 1.0)",
]
NUM_INPUTS = 3


def source(seed, length=7):
    """Generate a function of three tensors that also closes over a fourth, `outer`."""
    rng, lines = random.Random(seed), ["def program(x0, x1, x2):"]

    def statements(names, writable, count, depth):
        indent = "    " * depth

        def add(template, targets=None):
            return template.format(a=rng.choice(targets or names), b=rng.choice(names[-4:]))

        for _ in range(count):
            name, kind = f"v{len(lines)}", rng.random()
            if kind < 0.3 and writable:
                lines.append(indent + add(rng.choice(WRITES), writable))
                continue
            if kind < 0.5 and depth < 3:
                lines.append(f"{indent}def body_{name}(carry_{name}, row_{name}):")
                inner = [*names, f"carry_{name}"]
                # Most bodies write only to what they made, as those are traced once.
                statements(inner, inner[:] if rng.random() < 0.15 else [], 2, depth + 1)
                carry = rng.choice([f"{inner[-1]} * 0.5 + row_{name}", rng.choice(inner)])
                lines.append(f"{indent}    return {carry}, {rng.choice(inner)}[0]")
                call = add(f"fnlab.scan(body_{name}, {{a}}, {{b}})")
                lines.append(f"{indent}{name}, {name}_rows = {call}")
                names.append(f"{name}_rows")
            elif kind < 0.7:
                viewed = rng.choice(names)
                lines.append(f"{indent}{name} = {add(rng.choice(VIEWS), [viewed])}")
                if viewed not in writable:
                    names.append(name)
                    continue
            else:
                lines.append(f"{indent}{name} = {add(rng.choice(NEW_TENSORS))}")
            names.append(name)
            writable.append(name)

    names = ["x0", "x1", "x2", "outer"]
    statements(names, names[:] if rng.random() < 0.5 else [], length, 1)
    lines.append(f"    return {names[-1]}, {rng.choice(names[-3:])}, {rng.choice(names)}")
    return "\n".join(lines)


def tensors(seed):
    """Make the three inputs and `outer`. Some are transposed, or parts of a larger tensor."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    layouts = (
        3 * [lambda x: x[:4, :4].clone()]
        + [  # Most are contiguous.
            lambda x: x[:4, :4].clone().T,
            lambda x: x[1:, 2:],
        ]
    )
    # Multiples of 1 / 4096 have more digits than 16 bits hold, and add up exactly in float32.
    values = torch.randint(-8192, 8192, (NUM_INPUTS + 1, 5, 6), generator=generator) / 4096
    return [rng.choice(layouts)(x.clone()) for x in values]


def sharing(values):
    """For each tensor, the position of the first that has the same memory."""
    addresses = [x.untyped_storage().data_ptr() for x in values]
    return [addresses.index(address) for address in addresses]


def check(seeds, donate, length=7):
    """Run these programs in one function, twice, with and without `jit`."""
    texts = [source(seed, length) for seed in seeds]

    def run(wrap):
        values, programs = [tensors(seed) for seed in seeds], []
        for text, (*_, outer) in zip(texts, values, strict=True):
            exec(text, scope := {"torch": torch, "fnlab": fnlab, "outer": outer})
            programs.append(scope["program"])

        @wrap
        def together(donated, not_donated):
            return [fn(*a, b) for fn, a, b in zip(programs, donated, not_donated, strict=True)]

        not_donated = [x[2] for x in values]
        together([tensors(seed)[:2] for seed in seeds], not_donated)
        results = together([x[:2] for x in values], not_donated)
        readable = [x[2:] if donate else x for x in values]  # Donated inputs may not be read.
        return [[*new, *old] for new, old in zip(results, readable, strict=True)]

    compiled = run(lambda fn: fnlab.jit(fn, donate=[0] if donate else []))
    for text, got, expected in zip(texts, compiled, run(lambda fn: fn), strict=True):
        note = f"donate={donate}\n{text}"
        assert_close(got, expected, msg=lambda message, note=note: f"{message}\n{note}")
        if donate:
            assert sharing(got) == list(range(len(got))), note
        elif "scan" not in text:  # A scan's results are contiguous and have their own memory.
            assert sharing(got) == sharing(expected), note
            assert [x.stride() for x in got] == [x.stride() for x in expected], note
