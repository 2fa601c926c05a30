"""A model of the user's, made ready for the experiments that need no training."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.preflight import first_images
from robust_cusp.evaluation.preparation.settling import fully_loaded
from robust_cusp.evaluation.preparation.subjects import Candidate, as_model_sees, prepare
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.features import classifier_layer
from robust_cusp.models.inspection import gives_labels
from robust_cusp.models.model import Model
from robust_cusp.models.views.as_network import AsNetwork
from robust_cusp.runtime.context import Runtime
from robust_cusp.scores.catalogue import FITTED_ON, Catalogue
from robust_cusp.scores.names import OWN_SCORES
from robust_cusp.studies.setup import Scorer


def given_scorer(
    candidate: Candidate, other: Dataset | None, settings: SweepSettings, runtime: Runtime, loans: ExitStack
) -> Scorer:
    """After the checks of a review. With a training part in the data, it also gets the scores fitted on features."""
    candidate = fully_loaded(candidate)
    subject = prepare(candidate, settings, runtime, None, loans)
    model, images, seen = subject.model, first_images(subject.split, runtime.device), candidate.seen
    with torch.no_grad():
        if gives_labels(model, sample := model(images)):
            raise InputError(f"{subject.name} gives only labels, so it has no uncertainty. Let it return its scores.")
        if sample.features is None and not (model.is_random or model.one_at_a_time):
            layer = classifier_layer(model.module, lambda: model(images), [sample.logits.shape[1]])
            if layer is not None:
                model = Model(AsNetwork(model, layer), model.device, model.batch)
                sample = model(images)
    train = seen.train if seen else None
    if not seen and (pool := candidate.dataset.train):
        train = as_model_sees(pool.stratified(FITTED_ON, settings.seed), candidate, subject)
    method = next(method for method, score in OWN_SCORES.items() if score == subject.record.method_score)
    catalogue = Catalogue(model, sample, train, seen.validation if seen else None, settings.seed)
    unfamiliar = in_shape(other.test, subject.split.shape, candidate.loaded.preprocessing) if other else None
    return Scorer(subject.name, method, catalogue, subject.split, candidate.loaded.training, unfamiliar)


def in_shape(split: Split, shape: tuple[int, int, int], own: Preprocessing | None = None) -> Split:
    """By a model's own steps, if they resize."""
    return preprocessed(split, replace(own if own and own.resize else Preprocessing(shape[1:]), channels=shape[0]))[0]
