import numpy as np
import torch

from robust_cusp.models.loading.loaded import LoadedModel


def load(source):
    """A linear model in NumPy, which is no torch module."""
    with np.load(source.path) as stored:
        weight, bias = stored["weight"], stored["bias"]
    return LoadedModel(
        source.path.stem, source.spec, lambda images: torch.from_numpy(images.flatten(1).numpy() @ weight.T + bias)
    )
