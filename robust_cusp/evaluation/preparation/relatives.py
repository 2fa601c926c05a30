"""Differentiable networks that stand beside a model: its own copy in torch, and the user's surrogates."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_cusp.data.split import Split
from robust_cusp.errors import InputError, first_line
from robust_cusp.evaluation.preparation.preflight import first_images, well_above
from robust_cusp.models.borrowing import borrowed
from robust_cusp.models.inspection import reading_logits
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.model import Model, layers_of
from robust_cusp.runtime.devices import is_device_fault

_TRIED_IMAGES = 32


def relatives_of(
    loaded: LoadedModel, surrogates: Sequence[LoadedModel], model: Model, split: Split, loans: ExitStack
) -> Iterator[tuple[str, Model]]:
    if not (loaded.twin or surrogates):
        return
    some = split.stratified(_TRIED_IMAGES, 0)
    images = first_images(some, model.device, _TRIED_IMAGES)
    labels = torch.from_numpy(some.labels[: len(images)]).to(model.device)
    if loaded.twin and model.access == "weights":
        try:
            yield loaded.twin[0], _ready(replace(loaded, forward=loaded.twin[1]), model, images, loans)
        except Exception as error:
            if is_device_fault(error):
                raise
            raise InputError(
                f"The copy of {loaded.name!r} in torch fails ({first_line(error)}), so it gives no gradients. "
                "Attack it with --access scores, and its original as --surrogate if you have that."
            ) from error
    for surrogate in surrogates:
        yield "surrogate", _best_form(surrogate, loaded, model, images, labels, len(split.class_names), loans)


def _ready(
    loaded: LoadedModel, beside: Model, images: Tensor, loans: ExitStack, size: tuple[int, int] | None = None
) -> Model:
    forward = loaded.on_pixels(beside.device)
    if size and size != images.shape[2:]:
        forward = nn.Sequential(nn.Upsample(size, mode="bilinear"), layers_of(forward))
    loans.enter_context(borrowed(loaded.module))
    model = replace(Model.of(forward, beside.device), labels=beside.labels).with_output(loaded.output, images[:2])
    return reading_logits(model, images[:8], loaded.name)[0]


class _NoGradients(InputError):
    pass


def _in_torch(surrogate: LoadedModel, images: Tensor, labels: Tensor) -> LoadedModel:
    if surrogate.settle:
        surrogate = surrogate.settle(surrogate, images.cpu(), labels.cpu())
    if surrogate.access != "weights":
        raise _NoGradients(f"The surrogate {surrogate.name!r} has no gradients. {' '.join(surrogate.notes)}")
    return replace(surrogate, forward=surrogate.twin[1]) if surrogate.twin else surrogate


def _best_form(
    surrogate: LoadedModel,
    loaded: LoadedModel,
    model: Model,
    images: Tensor,
    labels: Tensor,
    classes: int,
    loans: ExitStack,
) -> Model:
    """One that brings no normalisation may want the model's."""
    forms = [surrogate] + [replace(surrogate, mean=loaded.mean, std=loaded.std)] * bool(
        loaded.mean and not surrogate.mean
    )
    size = surrogate.preprocessing.crop
    try:
        ready = [_ready(_in_torch(form, images, labels), model, images, loans, size) for form in forms]
        logits = [torch.cat(one.judged(images, lambda output: output.logits)) for one in ready]
    except Exception as error:
        if is_device_fault(error) or isinstance(error, _NoGradients):
            raise
        raise InputError(
            f"The surrogate {surrogate.name!r} cannot take images of shape {tuple(images.shape[1:])} "
            f"({first_line(error)})."
        ) from error
    accuracies = [float((one.argmax(dim=1) == labels).float().mean()) for one in logits]
    outputs = logits[0].shape[1]
    if (
        max(accuracies) < well_above(1 / outputs)
        or outputs < classes
        or (outputs > classes and model.access == "weights")
    ):
        raise InputError(
            f"The surrogate {surrogate.name!r} has {outputs} outputs for {classes} classes, and gets "
            f"{max(accuracies):.0%} of the images right. It must be trained on the same classes in the same order: "
            "check --surrogate-weights, and put any normalisation inside it."
        )
    return ready[accuracies.index(max(accuracies))]
