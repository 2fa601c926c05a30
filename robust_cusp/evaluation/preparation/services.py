"""Before a service is attacked: its class names are matched, its answers watched, and a memory looked for."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.memory import MOST_QUERIES, Crossings, find_crossings
from robust_cusp.evaluation.preparation.preflight import first_images, logits_of
from robust_cusp.models.loading.callables import Service
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.model import Model
from robust_cusp.models.queries.canaries import ROUTINE, Canaries, answers_in
from robust_cusp.models.queries.meter import AnswersChanged, QueryMeter

_MOST_CANARIES = 8
_SHARE_FOR_CANARIES = 1 / 20
"""The most that choosing them may take of the limit."""
_LEAST_LIMIT_FOR_MEMORY = 4 * MOST_QUERIES
_RANDOMNESS = {True: "random", False: "repeatable"}
_MANY_WITNESSES = 1 / 4
"""Another model changes about half of their answers."""


def with_class_names(loaded: LoadedModel, split: Split) -> LoadedModel:
    if not isinstance(loaded.forward, Service):
        return loaded
    return replace(loaded, forward=Service(loaded.forward.function, split.class_names))


def watched(model: Model, meter: QueryMeter, whole: Split) -> Crossings | None:
    """Set the watch on its answers, and test it for a memory if the limit allows."""
    count = max(ROUTINE, min(_MOST_CANARIES, int(_SHARE_FOR_CANARIES * meter.limit)))
    meter.watch(canaries := _canaries(model, whole, count))
    if model.is_random or meter.limit < _LEAST_LIMIT_FOR_MEMORY:
        return None
    if crossings := find_crossings(model, canaries.images[:2]):
        _require_same_boundary(model, meter, crossings)
    return crossings


def memory_checks(crossings: Crossings | None, model: Model, limit: int | None) -> list[Check]:
    if crossings:
        return [crossings.check(trusts_scores=model.access == "scores")]
    if limit is not None and limit < _LEAST_LIMIT_FOR_MEMORY:
        seen = f"A test for a memory of earlier images needs a limit of {_LEAST_LIMIT_FOR_MEMORY} queries in all."
        return [Check("queries-ran-out", seen)]
    return []


def as_first_inspected(model: Model, meter: QueryMeter) -> Model:
    """Slight noise may pass for rounding in one attempt at a run, and not in the next. The stored answers would then
    be to other questions."""
    for is_random, fact in _RANDOMNESS.items():
        if meter.has_noted(fact):
            return replace(model, is_random=is_random)
    return model


def note_inspection(model: Model, meter: QueryMeter) -> None:
    meter.note(_RANDOMNESS[model.is_random])


def module_crossings(model: Model, whole: Split) -> Crossings | None:
    """A module can have a memory too. Then it gives near copies the very same output."""
    if not model.ignores_small_changes:
        return None
    return find_crossings(model, _canaries(model, whole, _MOST_CANARIES).images[:2])


def _canaries(model: Model, whole: Split, count: int) -> Canaries:
    """Of as many classes as can be."""
    turns = pd.Series(whole.labels).groupby(whole.labels).cumcount().to_numpy()
    images = first_images(whole[np.sort(np.argsort(turns, kind="stable")[:count])], model.device, count)
    logits = logits_of(model, images)
    if len(answers_in(logits).unique()) == 1 and count == _MOST_CANARIES:  # as where the data has one class
        others = torch.cat([1 - images[:2], images[:1] * 0, images[:1] * 0 + 1])
        images, logits = torch.cat([images, others]), torch.cat([logits, logits_of(model, others)])
    return Canaries.of(images, logits, model.fresh_logits, model.is_random)


def _require_same_boundary(model: Model, meter: QueryMeter, crossings: Crossings) -> None:
    """Two versions of a model can agree on every clean image, but not on the images next to the boundary."""
    before = answers_in(crossings.witness_logits)
    are_steady = torch.equal(answers_in(logits_of(model, crossings.witnesses)), before)
    if are_steady and meter.is_resumed:
        changed = answers_in(model.fresh_logits(crossings.witnesses)) != before
        if changed.float().mean() > _MANY_WITNESSES:
            raise AnswersChanged


def unknown_name_notes(loaded: LoadedModel, split: Split, predictions: np.ndarray) -> list[str]:
    """A name that is none of the data's counts as wrong. But it may be another word for a class, which could then
    never be reached."""
    if not isinstance(loaded.forward, Service) or not loaded.forward.unknown_names:
        return []
    names = ", ".join(map(repr, loaded.forward.unknown_names))
    if missing := [split.class_names[label] for label in np.setdiff1d(split.labels, predictions)]:
        raise InputError(
            f"The model {loaded.name!r} answers with {names}, which the data's classes lack, and never with "
            f"{', '.join(map(repr, missing[:8]))}. Name the classes as the model does, with --classes."
        )
    return [f"It also answers with names that are no class of the data, such as {names}. Those count as wrong."]
