"""The network before training. It depends on the seed and the data, and not on the method."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_cusp.data.split import Split
from robust_cusp.errors import InputError
from robust_cusp.models.networks.backbones import PreActResNet18
from robust_cusp.models.networks.network import Architecture, Network
from robust_cusp.models.networks.patterns import make_patterns
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.networks.saving import weights_hash
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.runtime.storage import digest_of

_WHITENED_VALUES = 500_000
_SMALLEST_SIDE = 5
_NOISE_FLOOR = 5e-3


def initial_network(recipe: Recipe, train: Split) -> Network:
    # With fewer pixels a strided convolution meets a map of one, and training on a CPU diverges at random.
    if recipe.backbone == Recipe.backbone and min(train.shape[1:]) < _SMALLEST_SIDE:
        raise InputError(f"{recipe.backbone} needs images of {_SMALLEST_SIDE} pixels a side or more. Use --resize.")
    patterns = make_patterns(recipe.patterns, train.class_names, recipe.pattern_size) if recipe.surrogate else None
    pattern_shape = None if patterns is None else (patterns.shape[1], patterns.shape[2], patterns.shape[3])
    architecture = Architecture(
        recipe.method, recipe.backbone, recipe.width, train.shape, train.class_names, pattern_shape
    )
    with private_randomness(recipe.seed, torch.device("cpu")):
        network = Network(architecture, recipe.pretrained)
    if patterns is not None:
        network.head.get_buffer("patterns").copy_(patterns)
    pixels = torch.from_numpy(next(train.stratified(1000, seed=0).chunks()).images())
    network.normalise.mean.copy_(pixels.mean(dim=(0, 2, 3))[:, None, None])
    network.normalise.std.copy_(pixels.std(dim=(0, 2, 3)).clamp_min(0.01)[:, None, None])
    if isinstance(network.backbone, PreActResNet18):
        _whiten(network.backbone.stem, network.normalise(pixels[:: 1 + pixels.numel() // _WHITENED_VALUES]))
    return network


def backbone_fingerprint(network: Network, train: Split) -> str:
    """Of an untrained network on the user's backbone: its weights, and what its code makes of an image."""
    with torch.no_grad():
        features = network(torch.from_numpy(train[:1].images())).features
    return digest_of([weights_hash(network.backbone), features.bfloat16().tolist()])


def _whiten(stem: nn.Conv2d, images: Tensor) -> None:
    """Fixed filters that make the patches' values uncorrelated, with both signs while there is room, which later
    layers learn from sooner (Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU")."""
    patches = functional.unfold(images, stem.kernel_size, padding=1).mT.flatten(0, 1).double()
    variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (axes / (variances + _NOISE_FLOOR).sqrt()).T.flip(0)
    filters = torch.cat([filters, -filters])[: stem.out_channels]
    stem.weight.requires_grad_(False)[: len(filters)] = filters.view(-1, *stem.weight.shape[1:])
