"""A user's model in training mode, where its head may return something else than in eval mode."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_cusp.errors import InputError
from robust_cusp.models.borrowing import borrowed
from robust_cusp.models.inspection import reading_logits
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.reading import heads_in, tensors_in
from robust_cusp.runtime.devices import private_randomness

_NOISY_IN_TRAINING = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class InEitherMode(nn.Module):
    """From pixels to an `Output`, read as suits the mode. Ultralytics' heads, for one, give logits in training, and
    otherwise probabilities or a tuple."""

    def __init__(self, model: Model, images: Tensor) -> None:
        super().__init__()
        self.inner, self.in_eval, self.in_training = model.module, model, _read_in_training(model, images)
        self.training = False

    def forward(self, images: Tensor) -> Output:
        return (self.in_training if self.training else self.in_eval)(images)


@torch.no_grad()
def _read_in_training(model: Model, images: Tensor) -> Model:
    """Of the tensors that it then returns, the one most like the logits in eval mode. Places and names can change."""
    wanted = _directions(model(images).ranking)
    unread = replace(model, gives_probabilities=False, hides_logits=False)
    readings = []
    with borrowed(model.module), private_randomness(0, model.device):
        model.module.train()
        for layer in model.module.modules():
            if isinstance(layer, _NOISY_IN_TRAINING):
                layer.eval()
        batch = images[:1] if model.one_at_a_time else images
        raw = model.forward(batch.clone())
        for name in heads_in(raw, len(batch)) or tensors_in(raw):  # squeeze() takes a lone image's row away
            if (head := replace(unread, output=name))(images).logits.shape == wanted.shape:
                head, output = reading_logits(head, images, "in training mode")
                readings.append((float((_directions(output.ranking) * wanted).sum()), head))
    if not readings:
        raise InputError(
            f"In training mode the model returns no scores for its {wanted.shape[1]} classes, so it cannot be trained. "
            "Let forward() return its logits in both modes."
        )
    return max(readings, key=lambda reading: reading[0])[1]


def _directions(logits: Tensor) -> Tensor:
    """Without the shift and the scale of each row, which a head may choose by mode, and without masked classes."""
    logits = logits.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    return functional.normalize(logits - logits.mean(dim=1, keepdim=True))
