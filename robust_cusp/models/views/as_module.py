"""A view as the torch module that other people's attacks expect."""

import torch
from torch import Tensor, nn

from robust_cusp.models.views.view import View


class Logits(nn.Module):
    """All that they see of the model, so they cannot change its mode, device or gradients."""

    def __init__(self, view: View, classes: Tensor | slice = slice(None)) -> None:
        super().__init__()
        self.view, self.classes = view, classes
        # torchattacks finds the device from a parameter.
        self.anchor = nn.Parameter(torch.zeros((), device=view.model.device), requires_grad=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        logits = self.view(images.float().to(self.view.model.device)).ranking[:, self.classes] / self.view.temperature
        # Adding nothing ties the result to the images even if the model detaches them; libraries fail otherwise.
        logits = logits.to(images.device) + 0 * images.flatten(1)[:, :1]
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.view.model.tally.backward += len(gradient) * self.view.draws
