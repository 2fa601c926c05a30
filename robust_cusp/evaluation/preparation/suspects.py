"""Why clean accuracy is low. The usual mistakes are tried one by one, and the one that helps is named."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.preflight import well_above
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.reading import as_logits, heads_in
from robust_cusp.runtime.devices import unless_it_fails
from robust_cusp.threats.epsilon import parse_number

_TRIED_IMAGES, _SCREENED_IMAGES = 200, 32
_TELLING_GAIN, _FEWEST_GAINED = 0.15, 8
_MOST_MATCHED_CLASSES = 1000
_NORMALISATIONS = {
    "ImageNet's normalisation": ("0.485,0.456,0.406", "0.229,0.224,0.225"),
    "CIFAR-10's normalisation": ("0.4914,0.4822,0.4465", "0.247,0.2435,0.2616"),
    "pixels from -1 to 1": ("0.5", "0.5"),
    "pixels from 0 to 255": ("0", "1/255"),
    "no normalisation": ("0", "1"),
}

Guess = Callable[[Split], np.ndarray]
"""From images to the labels that the model would give them under a suspect's cure."""


@dataclass(frozen=True)
class Trial:
    """A model as it was set up for a sweep."""

    loaded: LoadedModel
    model: Model
    split: Split
    steps: Preprocessing
    stored: Split
    """The same images before preprocessing."""

    def guess(
        self, change: Callable[[Tensor], Tensor] = lambda images: images, read: Callable[[Output], Tensor] | None = None
    ) -> Guess:
        def predict(part: Split) -> np.ndarray:
            batches = (change(torch.from_numpy(chunk.images()).to(self.model.device)) for chunk in part.chunks())
            found = (self.model.judged(batch, read or (lambda output: output.prediction)) for batch in batches)
            return torch.cat([rows for batch in found for rows in batch]).cpu().numpy()

        return predict

    def other_heads(self) -> dict[str, Guess]:
        with torch.no_grad():
            sample = self.model(torch.from_numpy(self.split[np.zeros(2, int)].images()).to(self.model.device))
        return {
            name: self.guess(
                read=lambda output, name=name: as_logits(heads_in(output.raw, len(output.logits))[name]).argmax(dim=1)  # type: ignore[misc]
            )
            for name in heads_in(sample.raw, 2)
            if name != self.model.output
        }


def require_sound_accuracy(trial: Trial, predictions: np.ndarray, limit: float | None) -> None:
    split, absent = trial.split, trial.model.absent
    accuracy = float((predictions == split.labels).mean())
    chance = 1 / (len(split.class_names) - (0 if absent is None else int(absent.sum())))
    lowest = well_above(chance) if limit is None else limit
    constant = limit is None and len(split) >= 20 and len(set(predictions)) == 1 < len(set(split.labels))
    # A model that lacks its normalisation can stay well above chance. Ours bring their own.
    suspicious = limit is None and accuracy < 1 - _TELLING_GAIN and not (trial.loaded.training or trial.model.meter)
    hint = _what_helps(trial, predictions) if suspicious or accuracy < lowest else None
    if accuracy < lowest or constant or hint:
        loaded = trial.loaded
        why = "It gives every image the same class. " * constant + (
            hint
            or "No usual normalisation, channel order, size or order of labels helps: check that --weights are given "
            "and trained, and that --classes and the images are those that it was trained for."
        )
        normalisation = (
            f"--mean {_listed(loaded.mean)} --std {_listed(loaded.std)}" if loaded.mean else "no --mean and --std"
        )
        raise InputError(
            f"The model {loaded.name!r} gets only {accuracy:.1%} of the clean images right (chance is {chance:.1%}), "
            f"so attacking it would say nothing. It was given {'BGR ' * loaded.bgr}images of shape {split.shape} with "
            f"preprocessing: {trial.steps.describe()}; {normalisation}. {why} If the accuracy is as expected, lower "
            "--min-clean-accuracy."
        )


def require_one_head(trial: Trial, predictions: np.ndarray) -> None:
    """The first of a tuple is evidently meant only if no other output classifies as well, and differently."""
    rows = _tried_rows(trial.split)
    part, classes = trial.split[rows], len(trial.split.class_names)
    least = well_above(1 / classes)
    for name, guess in trial.other_heads().items() if (predictions == trial.split.labels).mean() >= least else ():
        theirs = guess(part)
        if (theirs == part.labels).mean() >= least and (differ := (theirs != predictions[rows]).sum()):
            raise InputError(
                f"The outputs {trial.model.output} and {name} of the model {trial.loaded.name!r} both classify "
                f"these images, and disagree on {differ} of {len(part)}. Pick the one that you use with --output."
            )


def _numbers(listed: str) -> tuple[float, ...]:
    return tuple(map(parse_number, listed.split(",")))


def _listed(values: Sequence[float]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def _tried_rows(split: Split) -> np.ndarray:
    most = len(next(split.chunks(_TRIED_IMAGES)))
    return np.random.default_rng(0).permutation(len(split))[: max(most, _SCREENED_IMAGES)]


def _what_helps(trial: Trial, predictions: np.ndarray) -> str | None:
    rows = _tried_rows(trial.split)
    part, right = trial.split[rows], predictions[rows] == trial.split.labels[rows]
    reached = {}
    for cure, guess in _suspects(trial):
        with unless_it_fails():  # images that the model refuses are not what it wants
            first = guess(part[:_SCREENED_IMAGES]) == part.labels[:_SCREENED_IMAGES]
            if first.sum() > right[:_SCREENED_IMAGES].sum():
                reached[cure] = (guess(part) == part.labels).mean()
    reached |= dict(_other_labels(predictions, trial.split.labels))
    best = max(reached, key=reached.__getitem__)
    gain = reached[best] - right.mean()
    telling = gain >= _TELLING_GAIN and round(gain * len(part)) >= min(_FEWEST_GAINED, max(4, len(part) / 2))
    return f"It gets {reached[best]:.0%} with {best}." if telling else None


def _suspects(trial: Trial) -> Iterator[tuple[str, Guess]]:
    loaded, channels = trial.loaded, trial.split.shape[0]
    pixels = torch.from_numpy(trial.split[_tried_rows(trial.split)[:_SCREENED_IMAGES]].images())
    own = pixels.mean(dim=(0, 2, 3)), pixels.std(dim=(0, 2, 3)).clamp_min(1e-3)
    known = _NORMALISATIONS | {"pixels standardised": tuple(_listed(values.tolist()) for values in own)}

    def column(values: tuple[float, ...]) -> Tensor:
        return torch.tensor(values, device=trial.model.device).view(-1, 1, 1)

    def as_if(mean: str, std: str, swap: bool) -> Guess:
        """Undoes what the model then does again."""

        def change(images: Tensor) -> Tensor:
            images = images.flip(1) if swap != loaded.bgr else images
            images = (images - column(_numbers(mean))) / column(_numbers(std))
            images = images * column(loaded.std or (1.0,)) + column(loaded.mean or (0.0,))
            return images.flip(1) if loaded.bgr else images

        return trial.guess(change)

    swapped = "leave --bgr out, or give --no-bgr if its file asks for blue first" if loaded.bgr else "give --bgr"
    if channels == 3:
        yield f"red and blue swapped: {swapped}", trial.guess(lambda images: images.flip(1))
    for name, (mean, std) in known.items():
        if len(_numbers(mean)) in (1, channels) and (loaded.mean or name != "no normalisation"):
            yield f"{name}: give --mean {mean} --std {std}", as_if(mean, std, swap=False)
    if channels == 3:
        mean, std = "0.4076,0.458,0.485", "1/255"
        yield f"Caffe's input: give --bgr --mean {mean} --std {std}", as_if(mean, std, swap=not loaded.bgr)
    yield "black and white swapped: invert the images", trial.guess(lambda images: 1 - images)
    if trial.steps.resize or trial.steps.crop:
        as_stored = preprocessed(trial.stored[:1], Preprocessing(channels=channels))[0].source
        yield (
            "the images at their own size: give --resize none",
            lambda part: trial.guess()(replace(part, source=as_stored)),
        )
    for name, guess in trial.other_heads().items():
        yield f"another of its outputs: give --output {name}", guess


def _other_labels(predictions: np.ndarray, labels: np.ndarray) -> Iterator[tuple[str, float]]:
    for shift, words in ((-1, "one lower"), (1, "one higher")):
        cure = f"every label {words}: renumber them from 0 as the model does, or list its order with --classes"
        yield cure, float((predictions == labels + shift).mean())
    (answers, answer), (classes, label) = (np.unique(values, return_inverse=True) for values in (predictions, labels))
    if max(len(answers), len(classes)) <= _MOST_MATCHED_CLASSES:
        # Matched on one half and counted on the other, since some order always suits a few images.
        half = np.random.default_rng(0).permutation(len(labels)) % 2 == 0
        together = np.zeros((len(answers), len(classes)))
        np.add.at(together, (answer[half], label[half]), 1)
        matched = np.full(len(answers), -1)
        rows, columns = linear_sum_assignment(together, maximize=True)
        matched[rows] = columns
        if (~half).any() and (answers[rows] != classes[columns]).any():
            share = (matched[answer] == label)[~half].mean() - 1e-9  # of equals, a plain shift is the likelier
            yield "the classes in another order: list them in that of its outputs with --classes", float(share)
