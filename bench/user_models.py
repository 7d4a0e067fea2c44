"""Four models that a user might bring, each trained by a plain loop or by `fnlab.fit`.

Their sizes were fixed before any tuning. Both ways clip the gradient and use AdamW, in float32. A
process that takes the plain way never imports fnlab.
"""

import time

import torch
import torch.nn.functional as F
from torch import nn

from bench import small


def mlp():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers), torch.randn(4096, 784), torch.randint(10, (4096,)), 128


def cnn():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    layers = *block(3, 32), *block(32, 64), *block(64, 64), nn.Flatten(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,)), 32


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 64), nn.Linear(128, 256)
        self.lstm = nn.LSTM(64, 128, num_layers=2, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def lstm():
    return Recurrent(), *torch.randint(256, (2, 1024, 64)), 32


def transformer(layers=4):
    return small.Transformer(128, layers, 4, 128), *torch.randint(256, (2, 1200, 128)), 12


MODELS = {model.__name__: model for model in (mlp, cnn, lstm, transformer)}


def problem(name, **options):
    """A model, and a function from the step number to a batch."""
    torch.manual_seed(0)
    model, inputs, targets, size = MODELS[name](**options)

    def batch(step):
        start = step * size % len(inputs)
        return inputs[start : start + size], targets[start : start + size]

    return model, batch


def plain(name, seconds):
    """Train for about this long. Gives the number of steps that were taken."""
    deadline = time.perf_counter() + seconds
    model, batch = problem(name)
    optimizer, step = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), 0
    while time.perf_counter() < deadline:
        inputs, targets = batch(step)
        optimizer.zero_grad()
        small.loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        step += 1
    return step


def with_fit(name, num_steps, compile=None, layers=None, smoothing=0.0, momentum=None):
    """Gives the run's summary. `smoothing` and `momentum` stand for a user's edits."""
    import fnlab
    from fnlab import optim

    model, batch = problem(name, **{"layers": layers} if layers else {})
    params, apply = fnlab.functional(model)

    def loss_fn(params, batch, key, state):
        logits, state = apply(params, batch[0], key=key, state=state)
        loss = F.cross_entropy(logits.flatten(0, -2), batch[1].flatten(), label_smoothing=smoothing)
        return loss, {}, state

    rule = optim.sgd(0.1, momentum) if momentum else optim.adamw(1e-3)
    rule = optim.chain(optim.clip_by_global_norm(1.0), rule)
    init, step = fnlab.make_step(loss_fn, rule, model_state=apply.state)
    return fnlab.fit(init, step, params, batch, num_steps=num_steps, compile=compile).summary


def with_torch_compile(layers):
    """Take one step of the transformer, with its forward and backward passes compiled."""
    model, batch = problem("transformer", layers=layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    torch.compile(lambda x, y: small.loss(model(x), y))(*batch(0)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
