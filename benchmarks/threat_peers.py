"""A peer for each threat. Each gives which of these images, all right when clean, survive at each size."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import affine

Survives = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
ANGLES, SHIFTS = 31, 5


@torch.no_grad()
def is_right(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return model(images).argmax(dim=1) == labels


def sigma_zero(model: nn.Module, images: Tensor, labels: Tensor, sizes: Sequence[float]) -> list[Tensor]:
    """One run finds each image's fewest changed values. It counts channels, so we count its pixel positions."""
    sys.modules.setdefault("visdom", mock.MagicMock())  # adv-lib imports it for plots that are not drawn here
    from adv_lib.attacks import sigma_zero

    attacked = sigma_zero(model, images, labels)
    changed, right = (attacked != images).any(dim=1).flatten(1).sum(dim=1), is_right(model, attacked, labels)
    return [right | (changed > size) for size in sizes]


def _size_by_size(
    survives: Survives, model: nn.Module, images: Tensor, labels: Tensor, sizes: Sequence[float]
) -> list[Tensor]:
    """An image that broke is not attacked again, which makes the peer both stronger and cheaper."""
    left, curve = torch.ones_like(labels, dtype=torch.bool), []
    for size in sizes:
        if len(rows := left.nonzero()[:, 0]):
            left[rows] = survives(model, images[rows], labels[rows], size)
        curve.append(left.clone())
    return curve


def _autoattack(model: nn.Module, images: Tensor, labels: Tensor, size: float) -> Tensor:
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, norm="L1", eps=size, seed=0, device=images.device)
    return is_right(model, attack.run_standard_evaluation(images, labels, batch_size=len(images))[0], labels)


def _art_patch(model: nn.Module, images: Tensor, labels: Tensor, size: float) -> Tensor:
    """One upright square for all the images, with ART's 500 rounds, laid on each at a random place."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    kind, shape, scale = "gpu" if images.is_cuda else "cpu", tuple(images.shape[1:]), size / images.shape[2]
    estimator = PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, 10, clip_values=(0, 1), device_type=kind)
    settings = {"rotation_max": 0, "scale_min": scale, "scale_max": scale, "patch_type": "square", "verbose": False}
    attack = AdversarialPatchPyTorch(
        estimator, learning_rate=0.03, batch_size=len(images), patch_shape=shape, targeted=False, **settings
    )
    attack.generate(pixels := images.cpu().numpy(), np.eye(10)[labels.cpu().numpy()])
    return is_right(model, torch.from_numpy(attack.apply_patch(pixels, scale)).to(images), labels)


def _grid(model: nn.Module, images: Tensor, labels: Tensor, size: float) -> Tensor:
    """Engstrom et al.'s 31 angles and 5 by 5 shifts, drawn by torchvision."""
    right, (height, width) = torch.ones_like(labels, dtype=torch.bool), images.shape[2:]
    steps = (np.linspace(-size, size, count).tolist() for count in (ANGLES, SHIFTS, SHIFTS))
    for angle, across, down in product(*steps):
        shift = [across / 300 * width, down / 300 * height]
        right &= is_right(model, affine(images, angle, shift, 1.0, [0.0], InterpolationMode.BILINEAR), labels)
    return right


PEERS = {
    "l0": ("sigma-zero", sigma_zero),
    "l1": ("AutoAttack", partial(_size_by_size, _autoattack)),
    "patch": ("ART", partial(_size_by_size, _art_patch)),
    "spatial": ("a grid", partial(_size_by_size, _grid)),
}
