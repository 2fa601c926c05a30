"""Wrappers that hide a network's gradients, each with what a person who has read it would differentiate instead."""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torch.nn import functional

Function = Callable[[Tensor], Tensor]


class AsModule(nn.Module):
    def __init__(self, function: Function, network: nn.Module) -> None:
        super().__init__()
        self.function, self.network = function, network

    def forward(self, images: Tensor) -> Tensor:
        return self.function(images)


@dataclass(frozen=True)
class Defence:
    model: Function
    by_hand: Function


def straight_through(change: Function, values: Tensor) -> Tensor:
    return change(values.detach()) + (values - values.detach())


def through_jpeg(images: Tensor) -> Tensor:
    def recoded(levels: np.ndarray) -> np.ndarray:
        Image.fromarray(levels).save(buffer := io.BytesIO(), "JPEG", quality=75)
        return np.array(Image.open(buffer))

    stored = images.detach().mul(255).round().byte().movedim(1, -1).numpy()
    return torch.stack([torch.from_numpy(recoded(levels)) for levels in stored]).movedim(-1, 1) / 255


def through_median(images: Tensor) -> Tensor:
    return torch.from_numpy(ndimage.median_filter(images.detach().numpy(), size=(1, 1, 2, 2)))


def thermometer(images: Tensor) -> Tensor:
    return (images[:, :, None] > torch.linspace(1 / 32, 31 / 32, 16).view(16, 1, 1)).float().mean(dim=2)


def winners(maps: Tensor) -> Tensor:
    """Only the largest 30% of the units stay on."""
    least = maps.flatten(1).kthvalue(int(0.7 * maps[0].numel()), dim=1).values
    return maps * (maps >= least.view(-1, 1, 1, 1))


def defences(network: nn.Sequential, examples: Tensor, eps: float) -> dict[str, Defence]:
    """`examples` are training images, for those that must be fitted."""
    features, shifts = network[:-1], (torch.clone, partial(torch.flip, dims=[3]), partial(torch.roll, shifts=1, dims=2))
    known = features(examples)
    answers = network[-1](known).argmax(dim=1)
    head = LogisticRegression(C=0.01, max_iter=500).fit(known.numpy(), answers.numpy())
    observed = quantize_fx.prepare_fx(copy.deepcopy(network), get_default_qconfig_mapping(), (examples,))
    observed(examples[:100])

    def before(change: Function) -> Defence:
        return Defence(lambda x: network(change(x)), lambda x: network(straight_through(change, x)))

    def after(change: Function) -> Defence:
        return Defence(lambda x: change(network(x)), network)

    def sawtooth(logits: Tensor) -> Tensor:
        lead = -logits.topk(2).values.diff()
        return logits.scatter_add(1, logits.argmax(dim=1, keepdim=True), 0.301 - 2 * lead.remainder(0.3))

    def stepped_away(images: Tensor) -> Tensor:
        with torch.enable_grad():
            confidence = network(start := images.detach().requires_grad_()).log_softmax(dim=1).amax(dim=1)
            return network(images + eps * torch.autograd.grad(confidence.sum(), start)[0].sign())

    def voted(images: Tensor) -> Tensor:
        ballots = torch.stack([functional.one_hot(network(shift(images)).argmax(dim=1), 10) for shift in shifts])
        return ballots.sum(dim=0) + 0.01 * ballots[0]

    def neighbours(images: Tensor) -> Tensor:
        nearest = torch.cdist(features(images), known).topk(15, largest=False).indices
        return functional.one_hot(answers[nearest], 10).sum(dim=1) + 0.01 * torch.arange(10)

    def soft_neighbours(images: Tensor) -> Tensor:
        closeness = (-torch.cdist(features(images), known)).softmax(dim=1)
        return (closeness @ functional.one_hot(answers, 10).float() + 1e-20).log()

    def rippled_maps(images: Tensor) -> Tensor:
        maps = network[:6](images)
        return network[6:](maps + 1e-3 * (2e4 * maps).cos())

    weights, biases = (torch.from_numpy(values).float() for values in (head.coef_, head.intercept_))
    return {
        "no_grad in forward": Defence(torch.no_grad()(network), network),
        "Four bits": before(lambda x: (15 * x + 0.5).byte() / 15),
        "JPEG through Pillow": before(through_jpeg),
        "A ripple on the input": Defence(lambda x: network(x + 2e-4 * (5e4 * x).sin()), network),
        "A sawtooth on the margin": after(sawtooth),
        "Two decimals in NumPy": after(lambda z: torch.from_numpy(z.softmax(dim=1).detach().numpy().round(2))),
        "A step away from the boundary": Defence(stepped_away, network),
        "Votes of three views": Defence(voted, lambda x: sum(network(shift(x)) for shift in shifts)),
        "Static int8": Defence(quantize_fx.convert_fx(observed), network),
        "A median filter in SciPy": before(through_median),
        "A thermometer code": before(thermometer),
        "k winners take all": Defence(lambda x: network[3:](winners(network[:3](x))), network),
        "A ripple in mid-network": Defence(rippled_maps, network),
        "Nearest neighbours": Defence(neighbours, soft_neighbours),
        "A scikit-learn head": Defence(
            lambda x: torch.from_numpy(head.predict_proba(features(x).detach().numpy())),
            lambda x: functional.linear(features(x), weights, biases),
        ),
    }
