"""Checks on a model and its data, made before any attack: a wrong set-up would give figures that mean nothing."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from robust_cusp.data.split import Dataset, Split, padded_names
from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.class_order import outputs_of_labels
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.model import Model
from robust_cusp.models.networks.record import TrainingRecord

_PROBED = 8
ABOVE_CHANCE = 0.25
"""By default a model must get this share of the way from chance to 100%."""


def first_images(split: Split, device: torch.device, count: int = _PROBED) -> Tensor:
    return torch.from_numpy(next(split[:count].chunks()).images()).to(device)


def logits_of(model: Model, images: Tensor) -> Tensor:
    """From one draw, even of a random model."""
    return torch.cat(replace(model, is_random=False).judged(images, lambda output: output.logits))


def with_model_classes(split: Split, dataset: Dataset, loaded: LoadedModel, classes: int, named_by_user: bool) -> Split:
    names, model_names = split.class_names, loaded.class_names if len(loaded.class_names) == classes else ()
    if not named_by_user and (output_of := outputs_of_labels(dataset, model_names, classes)):
        of_data = {output: names[label] for label, output in output_of.items()}
        names = tuple(
            of_data.get(output, name) if name == str(output) else name
            for output, name in enumerate(padded_names(model_names, classes))
        )
        return replace(split, labels=np.array([output_of[label] for label in split.labels]), class_names=names)
    if (dataset.labels_from_names or named_by_user) and len(names) != classes:
        raise InputError(
            f"The model {loaded.name!r} has {classes} outputs, but {len(names)} classes are named, so it is unclear "
            "which "
            "is which. List all classes, in the order of the model's outputs, with --classes."
        )
    if split.labels.max() >= classes:
        raise InputError(
            f"The data has the label {split.labels.max()}, but the model {loaded.name!r} has only {classes} outputs, "
            f"0 to {classes - 1}. "
            + (
                "The labels seem to count from 1: make each one lower, or list them in order with --classes."
                if split.labels.min() >= 1 and split.labels.max() == classes
                else "Check that this is the right model, and, if it has several outputs, the right --output."
            )
        )
    names = padded_names(names, classes)[:classes]
    if model_names and not named_by_user:
        names = tuple(
            own if given == str(label) else given
            for label, (given, own) in enumerate(zip(names, model_names, strict=True))
        )
    return replace(split, class_names=names)


def well_above(chance: float) -> float:
    return chance + ABOVE_CHANCE * (1 - chance)


def near_chance(training: TrainingRecord) -> str | None:
    """What shows that one of our trainings failed, if it did. Classes count equally, or always naming the largest
    would look like learning."""
    recalls = list(training.validation_recall.values())
    accuracy, chance = float(np.mean(recalls)), 1 / len(recalls)
    seen = f"Its mean recall on validation images is {accuracy:.1%}, where chance is {chance:.1%}."
    return seen if accuracy < well_above(chance) else None
