"""Finishing the loading of a model that must first be tried on the user's images, as an ONNX file must."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from robust_cusp.evaluation.preparation.input_form import fitted_to
from robust_cusp.evaluation.preparation.preflight import first_images, logits_of, with_model_classes
from robust_cusp.evaluation.preparation.subjects import Candidate

_TRIED_IMAGES = 64


def fully_loaded(candidate: Candidate) -> Candidate:
    """This may change what access the model allows, so it comes before a run is planned."""
    loaded, dataset, cpu = candidate.loaded, candidate.dataset, torch.device("cpu")
    if loaded.settle is None:
        return candidate
    with ExitStack() as loans:
        model, split, _ = fitted_to(loaded, dataset.test, cpu, None, loans, "scores")
        classes = logits_of(model, first_images(split, cpu, 2)).shape[1]
    split = with_model_classes(split, dataset, loaded, classes, candidate.classes_named).stratified(_TRIED_IMAGES, 0)
    images = first_images(split, cpu, _TRIED_IMAGES)
    return replace(candidate, loaded=loaded.settle(loaded, images, torch.from_numpy(split.labels[: len(images)])))
