"""A transformer on batches that are padded to their longest row, of which there are 21 shapes."""

from unittest import mock

import torch
from torch import nn

from bench import small

LENGTHS = [24 + 5 * (i * 8 % 21) for i in range(31)]  # The 31 batches of an epoch.


class AnyLength(small.Transformer):
    def forward(self, tokens):
        x = self.embed(tokens) + self.places.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def problem():
    torch.manual_seed(0)
    batches = [
        {"tokens": torch.randint(256, (12, length)), "files": [f"{i}-{j}.txt" for j in range(12)]}
        for i, length in enumerate(LENGTHS)
    ]
    return AnyLength(128, 4, 4, max(LENGTHS)), batches


def plain(steps):
    model, batches = problem()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for step in range(steps):
        tokens = batches[step % len(batches)]["tokens"]
        optimizer.zero_grad()
        small.loss(model(tokens), tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def with_fit(steps):
    """Gives how much was compiled for each shape that was traced."""
    import fnlab
    from fnlab import optim
    from fnlab.loop.compile_plan import CompilePlan

    model, batches = problem()
    params, apply = fnlab.functional(model)
    init, step = fnlab.make_step(
        lambda params, x, key: (small.loss(apply(params, x["tokens"], key=key), x["tokens"]), {}),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3)),
    )
    original = CompilePlan.record
    with mock.patch.object(CompilePlan, "record", autospec=True, side_effect=original) as record:
        fnlab.fit(init, step, params, batches, num_steps=steps)
    return [call.args[2] for call in record.call_args_list]
