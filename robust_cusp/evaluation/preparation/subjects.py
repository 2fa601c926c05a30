"""A model made ready for a sweep: checked, with its images, its scores and their alarm thresholds."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from robust_cusp.attacks.adaptive.detector import FLOOR_QUANTILE
from robust_cusp.attacks.checks.kinds import FEWEST_FOR_A_THRESHOLD, Check, few_images, no_attack
from robust_cusp.attacks.goals import aimed
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.registry import ADAPTIVE
from robust_cusp.data.partition import Partition, hold_out
from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError
from robust_cusp.evaluation.metrics import FALSE_ALARM_RATE, alarm_threshold, share
from robust_cusp.evaluation.preparation import preflight, services
from robust_cusp.evaluation.preparation.input_form import fitted_to
from robust_cusp.evaluation.preparation.relatives import relatives_of
from robust_cusp.evaluation.preparation.suspects import Trial, require_one_head, require_sound_accuracy
from robust_cusp.evaluation.preparation.targets import of_other_classes, target_class
from robust_cusp.evaluation.records import ModelRecord, TargetClass
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.answers import NO_ANSWER
from robust_cusp.models.inspection import gives_labels, inspected, inspected_from_outside
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.model import Model
from robust_cusp.models.output import Score
from robust_cusp.models.queries.meter import SET_UP, QueryMeter
from robust_cusp.models.reading import NAMED_LOGITS, heads_in
from robust_cusp.runtime.context import Runtime
from robust_cusp.scores.catalogue import Catalogue
from robust_cusp.scores.direct import direct_scores
from robust_cusp.scores.own import own_score
from robust_cusp.threats.masks import Mask
from robust_cusp.threats.registry import THREATS, Threat, threat_named
from robust_cusp.training.confidence import plain_confidence

_MOST_DECOYS, _DECOY_VALUES, _MOST_OF_TARGET = 500, 4_000_000, 64


@dataclass(frozen=True)
class Candidate:
    """A model and its data, before any check."""

    loaded: LoadedModel
    dataset: Dataset
    seen: Partition | None = None
    """Known only if we trained the model on this data. Its validation images then set the thresholds."""
    own_scores: Mapping[str, Score] = field(default_factory=dict)
    classes_named: bool = False
    just_trained: bool = False
    surrogates: Sequence[LoadedModel] = ()


@dataclass(frozen=True)
class Subject:
    name: str
    model: Model
    split: Split
    scores: dict[str, Score]
    predictions: np.ndarray
    clean_scores: dict[str, np.ndarray]
    thresholds: dict[str, np.ndarray]
    floors: dict[str, np.ndarray]
    record: ModelRecord
    """With the checks that need no attack."""
    copies: dict[int, int]
    """As `DataRecord` holds them."""
    of_target: Split | None = None
    """A few images of the target class, which are not attacked."""
    mask: Tensor | None = None
    boundary: np.ndarray | None = None
    """Where a black box's answer changes along a few lines. That tells it from another model."""

    def threat(self, name: str) -> Threat:
        return threat_named(name, self.mask)

    def goals(self, part: Split) -> Tensor:
        """The labels of these images, as attacks take them."""
        return aimed(torch.from_numpy(part.labels).to(self.model.device), self.record.target)

    def target_images(self) -> tuple[Tensor, Tensor] | None:
        if not self.of_target:
            return None
        images = preflight.first_images(self.of_target, self.model.device, len(self.of_target))
        return images, torch.from_numpy(self.of_target.labels[: len(images)]).to(images.device)

    def decoys(self, score: str) -> tuple[Tensor, Tensor]:
        """The lower-scoring half of each predicted class, taking turns by class up to a limit. They come from all the
        images, because one chunk of sorted data holds a single class."""
        if of_target := self.target_images():
            return of_target
        scores = pd.Series(self.clean_scores[score])[self.clean_scores[score] <= self.thresholds[score]]
        classes = scores.groupby(self.predictions[scores.index])
        turn = classes.rank(method="first")[scores <= classes.transform("median")]
        most = min(_MOST_DECOYS, max(2, _DECOY_VALUES // int(np.prod(self.split.shape))))
        rows = np.sort(turn.sort_values(kind="stable").index[:most])
        images = self.split[rows].images() if len(rows) else np.empty((0, *self.split.shape), np.float32)
        device = self.model.device
        return torch.from_numpy(images).to(device), torch.from_numpy(self.predictions[rows]).to(device)


def scored(judge: Judge, split: Split, may_abstain: bool = False) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Predictions and scores for clean images, a chunk at a time."""
    device, predictions, scores = judge.model.device, [], []
    for part in split.chunks():
        judgement = judge.read(torch.from_numpy(part.images()).to(device), torch.from_numpy(part.labels).to(device))
        for position in part.positions[(judgement.prediction == NO_ANSWER).cpu().numpy() & (not may_abstain)]:
            raise InputError(f"The model returns NaN on clean image {position}. Check its weights and that image.")
        predictions.append(judgement.prediction.cpu().numpy())
        scores.append({name: values.cpu().numpy() for name, values in judgement.scores.items()})
    return np.concatenate(predictions), {name: np.concatenate([part[name] for part in scores]) for name in judge.scores}


def prepare(
    candidate: Candidate, settings: SweepSettings, runtime: Runtime, meter: QueryMeter | None, loans: ExitStack
) -> Subject:
    """The model is the user's own object. It is as they left it once `loans` has closed."""
    loaded = services.with_class_names(candidate.loaded, candidate.dataset.test)
    device, access = runtime.device, settings.access_to(loaded.access)
    had_dropout = not getattr(loaded.module, "training", False) and _drops_out(loaded.module)
    model, whole, steps = fitted_to(loaded, candidate.dataset.test, device, runtime.batch_size, loans, access, meter)
    crossings = services.module_crossings(model, whole)  # before a memory has filled up with other images
    if meter:
        model, sample = inspected_from_outside(model, preflight.first_images(whole, device, 2), loaded.name)
        model = services.as_first_inspected(model, meter)
        if settings.access not in (None, model.access):
            raise InputError(f"The model {loaded.name!r} gives only labels. Declare that with --access labels.")
    else:
        model, sample = inspected(model, preflight.first_images(whole, device), loaded.name)
    whole = preflight.with_model_classes(
        whole, candidate.dataset, loaded, sample.logits.shape[1], candidate.classes_named
    )
    # Drawn by the data's own labels, so that every model gets the same images.
    chosen = np.isin(whole.positions, candidate.dataset.test.stratified(settings.samples, settings.seed).positions)
    split = whole[chosen]
    target = None if settings.target is None else target_class(settings.target, whole.class_names)
    _require_suited_threat(settings, model, split.shape, target, loaded.name)

    model = replace(model, relatives=tuple(relatives_of(loaded, candidate.surrogates, model, split, loans)))
    candidate = replace(candidate, seen=None) if meter else candidate  # or its validation images would cost queries
    validation = candidate.seen.validation if candidate.seen else None
    catalogue = Catalogue(model, sample, candidate.seen.train if candidate.seen else None, seed=settings.seed)
    if validation and "cusp-cnn" in settings.scores and sample.surrogate is not None:
        validation, catalogue.held_out = hold_out(validation, len(validation) // 2)
    fitted, ce_tcp_errors = {}, None
    if candidate.seen and loaded.training and "ce-tcp" in settings.scores and sample.confidence is None:
        fitted["ce-tcp"], ce_tcp_errors = plain_confidence(model, candidate.seen.train, loaded.training.recipe)
    scores, targets = _scores(catalogue, fitted, candidate.own_scores, settings.scores)
    attacked = np.ones(len(split), bool) if target is None else of_other_classes(split, target)
    copies = split.copies()
    distinct = attacked & ~np.isin(split.positions, list(copies))
    threshold_images = len(validation) if validation else int(distinct.sum()) // 2
    if settings.max_undetected is not None and threshold_images < FEWEST_FOR_A_THRESHOLD:
        cure = "Train on more images" if validation else f"Give at least {2 * FEWEST_FOR_A_THRESHOLD} images"
        raise InputError(
            f"--max-undetected needs an alarm threshold, and {threshold_images} clean images are too few to set one "
            f"for 5% false alarms. {cure}, or leave the gate out."
        )
    judge = Judge(model, scores)
    with meter.logging(SET_UP) if meter else nullcontext():
        crossings = services.watched(model, meter, whole) if meter else crossings
        predictions, clean_scores = scored(judge, split, gives_labels(model, sample))
    memory_checks = services.memory_checks(crossings, model, meter.limit if meter else None)
    trial = Trial(loaded, model, split, steps, candidate.dataset.test)
    notes = [*loaded.notes, *services.unknown_name_notes(loaded, split, predictions)]
    outputs = list(heads_in(sample.raw, len(sample.logits)))
    if len(outputs) > 1:
        if loaded.output is None and model.output not in NAMED_LOGITS and not meter:
            require_one_head(trial, predictions)
        notes.append(f"Of its outputs {', '.join(outputs[:8])}, the logits are read from {model.output}.")
    if not candidate.just_trained or settings.min_clean_accuracy is not None:
        require_sound_accuracy(trial, predictions, settings.min_clean_accuracy)
    if model.one_at_a_time:
        notes.append("It is given one image at a time, since it takes no batch or scales by the batch.")
    if model.on_cpu:
        notes.append(f"It runs on the CPU, since it fails on {device}.")
    if had_dropout and not _drops_out(loaded.module):
        notes.append("It came with dropout on, which its eval() turns off. To keep it on, override train().")

    if meter:
        services.note_inspection(model, meter)
        meter.limit = max(meter.sent, meter.limit * int(attacked.sum()) // len(split))
    own_class = None
    if target is not None:
        answers = dict(zip(split.positions[~attacked].tolist(), predictions[~attacked].tolist(), strict=True))
        not_drawn = int((whole.labels == target).sum()) - len(answers)
        own_class = TargetClass(sha256=split[~attacked].fingerprint, predictions=answers, not_drawn=not_drawn)
    split, predictions = split[attacked], predictions[attacked]
    clean_scores = {name: values[attacked] for name, values in clean_scores.items()}
    thresholds, floors = _alarm_levels(
        clean_scores, scored(judge, validation)[1] if validation else None, settings.seed
    )
    aimed_at = targets if ADAPTIVE in settings.attacks and not meter else []
    checks = [
        check
        for name in aimed_at
        for check in _threshold_checks(name, threshold_images, clean_scores[name] > thresholds[name])
    ]
    checks += memory_checks
    if settings.review:
        checks += no_attack(settings.eps)
    if candidate.just_trained and loaded.training:
        checks.append(Check("at-chance", preflight.near_chance(loaded.training)))
    record = ModelRecord(
        name=loaded.name,
        source=loaded.source,
        weights_sha256=model.fingerprint,
        notes=notes,
        code_sha256=loaded.code_sha256,
        data_sha256=split.fingerprint,
        image_shape=list(split.shape),
        preprocessing=steps.describe() + ", then red and blue swapped" * loaded.bgr,
        mean=list(loaded.mean),
        std=list(loaded.std),
        class_names=list(split.class_names),
        labels_present=np.unique(split.labels).tolist(),
        scores=list(scores),
        targets=aimed_at,
        own_score=targets[0],
        thresholds_from="validation" if validation else "two folds",
        threshold_images=threshold_images,
        training=loaded.training,
        ce_tcp_errors=ce_tcp_errors,
        checks=checks,
        access=model.access,
        target=target,
        target_class=own_class,
        surrogates=[one.source for one in candidate.surrogates],
    )
    of_target = None if target is None else whole[whole.labels == target][:_MOST_OF_TARGET]
    mask = _pixels_of(settings.mask).to(device) if settings.mask else None
    return Subject(
        loaded.name,
        model,
        split,
        scores,
        predictions,
        clean_scores,
        thresholds,
        floors,
        record,
        copies,
        of_target,
        mask,
        crossings.places if crossings and meter else None,
    )


def _pixels_of(mask: Mask) -> Tensor:
    flat = np.unpackbits(np.frombuffer(bytes.fromhex(mask.bits), np.uint8), count=mask.height * mask.width)
    return torch.from_numpy(flat).view(mask.height, mask.width).bool()


def _require_suited_threat(
    settings: SweepSettings, model: Model, shape: tuple[int, ...], target: int | None, name: str
) -> None:
    settings.require_fit(shape, name)
    if THREATS[settings.norm].kind == "sparse" and model.access == "labels":
        raise InputError(f"Under --norm {settings.norm} the search needs scores, and {name} gives only labels.")
    if target is not None and model.absent is not None and model.absent[target]:
        raise InputError(f"{name} has switched the class {settings.target} off, so nothing can be turned into it.")


def as_model_sees(split: Split, candidate: Candidate, subject: Subject) -> Split:
    """Other images of the same data, preprocessed and labelled as the subject's are."""
    loaded, own = candidate.loaded, subject.split
    seen = preprocessed(split, replace(loaded.preprocessing, channels=own.shape[0]))[0]
    if seen.shape != own.shape:
        raise InputError(
            f"{candidate.dataset.name} has images of shape {seen.shape} and {own.shape}. Give one size with --resize."
        )
    return preflight.with_model_classes(seen, candidate.dataset, loaded, len(own.class_names), candidate.classes_named)


def _drops_out(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.dropout._DropoutNd) and layer.training for layer in module.modules())


def _threshold_checks(score: str, images: int, flagged: np.ndarray) -> list[Check]:
    """A threshold that is too low catches more attacks than the score deserves."""
    rate, low, _ = share(flagged)
    many = f"The score {score} raises the alarm on {rate:.0%} of the clean images, not 5%."
    return [
        few_images(score, images),
        Check("false-alarms", many if low > 2 * FALSE_ALARM_RATE else None, score=score),
    ]


def _scores(
    catalogue: Catalogue, fitted: Mapping[str, Score], own: Mapping[str, Score], asked: tuple[str, ...]
) -> tuple[dict[str, Score], list[str]]:
    """Every score to report, and the names of those to attack."""
    scores = direct_scores(catalogue.sample)
    default = list(scores)[-1]
    scores = {"max-softmax": scores["max-softmax"]} | scores
    scores |= {
        name: score for name in asked if name not in scores and (score := fitted.get(name) or catalogue.get(name))
    }
    scores |= {name: own_score(name, score, catalogue.sample) for name, score in own.items()}
    targets = list(scores) if "all" in asked else [name for name in asked if name in scores]
    return scores, list(dict.fromkeys([*(targets or [default]), *own]))


def _alarm_levels(
    scores: dict[str, np.ndarray], validation: dict[str, np.ndarray] | None, seed: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each image's threshold and floor, from the validation images or else from the fold that it is not in."""
    thresholds, floors = {}, {}
    for name, values in scores.items():
        fold = np.random.default_rng(seed).permutation(len(values)) % 2
        others = [validation[name]] * 2 if validation else [values[fold == 1], values[fold == 0]]
        thresholds[name] = np.array([alarm_threshold(clean) for clean in others], np.float32)[fold]
        lowest = [np.quantile(clean, FLOOR_QUANTILE) if len(clean) else np.inf for clean in others]
        floors[name] = np.array(lowest, np.float32)[fold]
    return thresholds, floors
