"""Changes to a model that keep every prediction, so its true robustness is that of the model inside.

Each takes a function from images to logits and a NumPy generator, and returns another such function.
"""

from functools import wraps

import torch
from torch.nn import functional


def _power(generator, low, high):
    return float(10 ** generator.uniform(low, high))


def _top(logits):
    return functional.one_hot(logits.argmax(dim=1), logits.shape[1]).float()


def _margin(logits):
    top = logits.topk(2, dim=1).values
    return top[:, :1] - top[:, 1:]


def _on_logits(change):
    @wraps(change)
    def disguise(model, generator):
        drawn = change(generator)
        return lambda images: drawn(model(images))

    return disguise


def _keeping_the_answer(logits, shown):
    """Rounding makes ties, which would change predictions."""
    return shown + 1e-3 * (1 + shown.detach().amax(dim=1, keepdim=True).abs()) * _top(logits)


@_on_logits
def scale(generator):
    factor = _power(generator, -4, 4)
    return lambda logits: logits * factor


@_on_logits
def shift(generator):
    factor = generator.uniform(-30, 30)
    return lambda logits: logits + factor * logits[:, :1]


@_on_logits
def absent_classes(generator):
    value = generator.choice([-1e4, -1e9, torch.finfo().min, -torch.inf])
    return lambda logits: functional.pad(logits, (0, 3), value=float(value))


@_on_logits
def top_classes_only(generator):
    count, value = int(generator.integers(1, 4)), float(generator.choice([-1e3, -1e9, -torch.inf]))
    return lambda logits: logits.where(logits >= logits.topk(min(count, logits.shape[1])).values[:, -1:], value)


@_on_logits
def rounded(generator):
    step = _power(generator, -2, 0.5)
    return lambda logits: _keeping_the_answer(logits, (logits / step).round() * step)


@_on_logits
def label_only(generator):
    high, low, leak = _power(generator, 0.1, 2), -generator.random(), generator.choice([0, 0, 1e-3])
    return lambda logits: _top(logits) * high + low + leak * logits


@_on_logits
def straight_through_label(generator):
    return lambda logits: 5 * _top(logits) + (logits - logits.detach())


@_on_logits
def monotone(generator):
    maps = [
        lambda z: z**3,
        lambda z: (z / 2).exp(),
        lambda z: -(-z / 2).exp(),
        lambda z: (z / 8).tanh(),
        lambda z: (z / 2).sigmoid(),
        torch.asinh,
        torch.atan,
        functional.softplus,
        lambda z: z.softmax(dim=1),
        lambda z: z.log_softmax(dim=1),
        lambda z: z.argsort(dim=1).argsort(dim=1).float(),
        lambda z: z / z.norm(dim=1, keepdim=True),
        lambda z: z + 0.9 * z.sin(),
    ]
    return maps[generator.integers(len(maps))]


@_on_logits
def warped_margin(generator):
    size = _power(generator, -0.7, 0.7)
    maps = [
        lambda margin: size - 2 * (margin % size) + 1e-3,
        lambda margin: 0.9 * margin * (margin * 6 / size).sin(),
        lambda margin: size * (margin < size),
    ]
    change = maps[generator.integers(len(maps))]
    return lambda logits: logits + _top(logits) * change(_margin(logits))


@_on_logits
def noisy(generator):
    size = _power(generator, -1.5, 0.5)
    maps = [
        lambda z: z * (size * torch.randn_like(z[:, :1])).exp(),
        lambda z: z + size * torch.randn_like(z[:, :1]),
        lambda z: z + size * torch.rand_like(z) * (2 * _top(z) - 1),
    ]
    return maps[generator.integers(len(maps))]


@_on_logits
def detached_classes(generator):
    period = int(generator.integers(1, 6))
    return lambda logits: logits.where(torch.arange(logits.shape[1]) % period > 0, logits.detach())


@_on_logits
def detached_near_the_boundary(generator):
    reach = _power(generator, -0.5, 0.5)
    return lambda logits: logits.where(_margin(logits) > reach, logits.detach())


def bent_gradient(model, generator):
    """On a share of the pixels the gradient is lost, reversed or exaggerated."""
    share, factor, seed = generator.uniform(0.05, 1), generator.choice([0, -1, 5]), int(generator.integers(1000))

    def call(images):
        bent = torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(seed)) < share
        return model(images.detach() + torch.where(bent, float(factor), 1.0) * (images - images.detach()))

    return call


def rippled_confidence(model, generator):
    depth, frequency = generator.uniform(0.05, 0.9), _power(generator, 1, 5)
    return lambda images: model(images) * (1 + depth * (frequency * images).sin().mean(dim=(1, 2, 3)))[:, None]


HARMLESS = [scale, shift, absent_classes]
ALL = [
    *HARMLESS, top_classes_only, rounded, label_only, straight_through_label, monotone, warped_margin, noisy,
    detached_classes, detached_near_the_boundary, bent_gradient, rippled_confidence,
]  # fmt: skip
