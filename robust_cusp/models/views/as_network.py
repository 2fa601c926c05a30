"""A user's model in the form of our networks, for the scores that read features."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_cusp.models.features import inputs_of
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output


class AsNetwork(nn.Module):
    def __init__(self, model: Model, classifier: str) -> None:
        """The features are what the layer `classifier` reads."""
        super().__init__()
        self.model, self.inner, self.classifier = model, model.module, classifier
        self.training = False

    def forward(self, images: Tensor) -> Output:
        with inputs_of(self.inner.get_submodule(self.classifier)) as seen:
            output = self.model(images)
        return replace(output, features=torch.cat(seen).float().to(images.device))
