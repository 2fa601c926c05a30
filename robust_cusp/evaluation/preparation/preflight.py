"""Checks on a model and its data, made before any attack: a wrong set-up would give figures that mean nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_cusp.data.classes import imagenet_labels, places
from robust_cusp.data.split import Dataset, Split, padded_names
from robust_cusp.errors import InputError
from robust_cusp.models.loading.formats import LoadedModel
from robust_cusp.models.logits import absent_classes, constant_classes, rounding_scale, typical_spread
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.squashing import SquashRecorder

_PROBED = 8
ABOVE_CHANCE = 0.25
"""By default a model must get this share of the way from chance to 100%."""
# As a share of the logits' spread: more than rounding to int8 explains.
_BATCH_ROUNDING = 0.25


def first_images(split: Split, device: torch.device, count: int = _PROBED) -> Tensor:
    return torch.from_numpy(next(split[:count].chunks()).images()).to(device)


def inspect_output(model: Model, images: Tensor, name: str) -> Output:
    """Find out what the model returns, and tell the classifier how to read it."""
    with torch.no_grad():
        with SquashRecorder() as recorder:
            output = model(images)
        logits = output.logits
        if not output.has_answer.all():
            raise InputError(f"The model {name!r} returns NaN on clean images. Check its weights and --std.")
        single = logits.shape[1] == 2 and bool((logits[:, 0] == 0).all())
        in_range = bool(((logits >= 0) & (logits <= 1)).all())
        sums_to_one = bool((logits.sum(dim=1) - 1).abs().max() < 1e-3)
        if in_range and output.raw is not None and (sums_to_one or (single and _stays_in_unit_range(model, images))):
            if recorder.after is None and _only_zeros_and_ones(model, images):
                raise InputError(
                    f"The model {name!r} returns only 0 and 1, which hides how close each decision is and would "
                    "make it "
                    "look more robust than it is. Return its logits or probabilities instead."
                )
            model.gives_probabilities = True
            output = model(images)
        elif output.raw is not None and recorder.before is not None:
            model.hides_logits = not recorder.repeated and _ranks_as(recorder.before, logits)

        def differs(first: Tensor, second: Tensor, tolerance: float) -> bool:
            return bool(((first - second).abs() > tolerance * rounding_scale(output.logits)[: len(first)]).any())

        model.is_random = any(differs(model(images).logits, output.logits, 1e-5) for _ in range(2))
        beside_others = model(torch.cat([images[:1], 1 - images])).logits[:1]
        if not model.is_random and differs(beside_others, output.logits[:1], 5e-3):
            moved = (beside_others - output.logits[:1]).nan_to_num(0, 0, 0).abs().max()
            if moved > _BATCH_ROUNDING * typical_spread(output.logits) or _uses_batch_statistics(model.module):
                raise InputError(
                    f"What the model {name!r} says about an image depends on the others in its batch, as with batch "
                    "norm fixed in training mode. Call model.eval() before exporting it, and keep running statistics."
                )
            model.one_at_a_time = True
        noise = torch.rand_like(images)
        varied = torch.cat([model(batch).ranking for batch in (images, 1 - images, noise, noise.round())])
        absent = absent_classes(varied)
        model.constant, model.absent = constant_classes(varied) | absent, absent if absent.any() else None
    return output


def _uses_batch_statistics(module: nn.Module) -> bool:
    norms = (layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def _ranks_as(squashed: Tensor, logits: Tensor) -> bool:
    """Whether the output puts all classes in the order of what went into the last softmax or sigmoid, ties aside."""
    if squashed.shape != logits.shape:
        return False
    ordered = logits.gather(1, squashed.argsort(dim=1))
    return bool((ordered[:, 1:] >= ordered[:, :-1]).all()) and torch.equal(squashed.argmax(dim=1), logits.argmax(dim=1))


def _only_zeros_and_ones(model: Model, images: Tensor) -> bool:
    """Also on blends of the images, where even a very confident model would hesitate somewhere."""
    blends = (torch.lerp(images, images.roll(1, dims=0).flip(2), share / 8) for share in range(9))
    return all(bool(((logits == 0) | (logits == 1)).all()) for logits in (model(blend).logits for blend in blends))


def _stays_in_unit_range(model: Model, images: Tensor) -> bool:
    """One logit can lie in [0, 1] on a few images by chance; a probability does so on any input."""
    wild = model(torch.cat([images * 50, images * -50, (images - 0.5) * 50, (0.5 - images) * 50])).logits
    return not bool(((wild < 0) | (wild > 1)).any())


def with_model_classes(split: Split, dataset: Dataset, loaded: LoadedModel, classes: int, named_by_user: bool) -> Split:
    names = split.class_names
    if dataset.labels_from_names and len(found := places(names, loaded.class_names)) == len(names):
        labels = np.array([found[name] for name in names])[split.labels]
        return replace(split, labels=labels, class_names=loaded.class_names)
    if dataset.labels_from_names and classes == 1000 and (numbers := imagenet_labels(names)):
        known = dict(zip(numbers, names, strict=True))
        names = loaded.class_names or tuple(known.get(label, str(label)) for label in range(classes))
        return replace(split, labels=np.array(numbers)[split.labels], class_names=names)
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
    if len(loaded.class_names) == classes and not named_by_user:
        names = tuple(
            own if given == str(label) else given
            for label, (given, own) in enumerate(zip(names, loaded.class_names, strict=True))
        )
    return replace(split, class_names=names)


def well_above(chance: float) -> float:
    return chance + ABOVE_CHANCE * (1 - chance)


def near_chance(training: Mapping[str, Any]) -> str | None:
    """What shows that one of our trainings failed, if it did. Classes count equally, or always naming the largest
    would look like learning."""
    recalls = list(training["validation_recall"].values())
    accuracy, chance = float(np.mean(recalls)), 1 / len(recalls)
    seen = f"Its mean recall on validation images is {accuracy:.1%}, where chance is {chance:.1%}."
    return seen if accuracy < well_above(chance) else None
