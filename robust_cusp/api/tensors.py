"""One attack on one batch of tensors, on the user's live model."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.detector import FLOOR_QUANTILE, Detector
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.checks.probe import PROBED_IMAGES, diagnose
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.goals import aimed, true_classes
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import cross_entropy
from robust_cusp.attacks.registry import ADAPTIVE, DEFAULT_STEPS, OUTSIDERS, WORST_CASE, attack_named, require_suited
from robust_cusp.attacks.task import Task
from robust_cusp.config.options import Options
from robust_cusp.data.arrays import as_labels
from robust_cusp.data.in_memory import as_array
from robust_cusp.data.masks import read_mask
from robust_cusp.data.pixels import ROUNDING_DUST
from robust_cusp.errors import InputError, unknown_name
from robust_cusp.evaluation.metrics import alarm_threshold
from robust_cusp.models.batch_size import BatchSize, default_batch_size
from robust_cusp.models.borrowing import lent
from robust_cusp.models.inspection import inspected
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.model import Forward, Model, layers_of
from robust_cusp.models.output import Output
from robust_cusp.models.reading import NAMED_LOGITS, as_output, choose_output, heads_in
from robust_cusp.models.squashing import SquashRecorder
from robust_cusp.runtime.devices import private_randomness, true_float32, uncompiled
from robust_cusp.scores.direct import direct_scores
from robust_cusp.scores.own import own_score
from robust_cusp.threats.epsilon import parse_eps, parse_number
from robust_cusp.threats.region import Region
from robust_cusp.threats.registry import DEFAULT_THREAT, THREATS, threat_named

_OPTIONS = ("norm", "target", "mask", "steps", "effort", "seed", "mean", "std", "output")
_NAME = "model"


def attack(
    model: Forward, images: Tensor, labels: Any, eps: Any, method: str = "pgd", norm: str | None = None, **options: Any
) -> Tensor:
    """The attacked images, on the device of `images`, which are (N, C, H, W) from 0 to 1.

    `method` is the name of any attack, and `norm` is linf unless the method has its own. `options` are
    `steps`, `effort`, `seed`, `mean`, `std`, `output`, `target` (a number) and `mask` as in a sweep, and the method's
    own settings. The model runs in eval mode, and ends as it began. Without a `seed`, random starts follow torch's
    global generator.
    """
    if not isinstance(method, str) or ".py:" in method:
        raise InputError("The method must be the name of an attack. To have your own judged, give it to sweep.")
    chosen, options = attack_named(method), {name: value for name, value in options.items() if value is not None}
    given = Options.read({"norm": norm} | {name: options.pop(name) for name in _OPTIONS if name in options}, _OPTIONS)
    threat = chosen.threat_in(given.norm or DEFAULT_THREAT)
    if given.norm not in (None, threat):
        raise InputError(f"{chosen.name} is an attack under {threat}, not {given.norm}. Use another method or norm.")
    for name in () if chosen.is_library else options.keys() - set(chosen.settings):
        raise unknown_name(f"option of {chosen.name}:", name, [*_OPTIONS, *chosen.settings])
    require_suited(chosen, threat, given.target is not None, given.mask is not None)
    if "queries" in options and not chosen.is_library:
        options |= Options.read({"queries": options["queries"]}, ["queries"]).given()
    if "step_size" in options and not chosen.is_library:
        options["step_size"] = _step_size(options["step_size"])
    if not callable(model):
        raise InputError("The model must be a torch.nn.Module, or a function from a tensor of images to logits.")
    mean, std = (values[0] if values else () for values in (given.mean, given.std))
    module = layers_of(getattr(model, "__self__", model))
    searches, wanted = chosen.name in (WORST_CASE, ADAPTIVE), given.output[0] if given.output else None
    seed = int(torch.randint(2**32, ())) if given.seed is None else given.seed
    settings = {"keep_best": False} | options if "keep_best" in chosen.settings else options

    with torch.inference_mode(False), torch.no_grad(), uncompiled(), lent(module) as weight:
        pixels = _pixels(images, weight)
        sizes = _sizes(eps, 1 if searches or chosen.is_library or chosen.name in OUTSIDERS else len(pixels))
        (limits := threat_named(threat, _mask(given.mask, pixels, threat))).check(sizes, "eps", pixels.shape[1:])
        target = None if given.target is None else _target(given.target)
        numbers = as_labels(as_array(labels), len(pixels), "the batch")
        if max(sizes) == 0:
            return images.detach().clone()
        if not {len(mean), len(std)} <= {0, 1, pixels.shape[1]}:
            raise InputError(f"Give mean and std one value, or one for each of the {pixels.shape[1]} channel(s).")
        loaded = LoadedModel(
            _NAME, _NAME, lambda batch: model(batch if weight is None else batch.to(weight.dtype)), mean, std
        )
        forward = _Reader(loaded.on_pixels(pixels.device), wanted, max(int(numbers.max()), target or 0))
        truth, steps = (
            aimed(torch.from_numpy(numbers).to(pixels.device), target),
            given.steps or chosen.steps or DEFAULT_STEPS,
        )
        is_long = (steps if chosen.steps else chosen.cost) > 3
        # A batch that fits in a CPU's caches is faster, but finding its size takes a pass.
        batch = default_batch_size(module, forward, pixels) if pixels.is_cpu and is_long else len(pixels)

        def run(layout: torch.memory_format) -> Tensor:
            region = limits.around(pixels.contiguous(memory_format=layout), sizes)
            wrapped = Model(forward, pixels.device, BatchSize(batch), layout=layout)
            diagnosis, judge = Diagnosis.unchecked(wrapped, pixels, truth), Judge(wrapped)
            task = Task(chosen.name, limits, max(sizes), diagnosis, judge, truth, seed, steps, settings=settings)
            if searches:
                task = replace(task, effort=given.effort or task.effort)
                with private_randomness(seed, pixels.device), true_float32(pixels.device):
                    found = chosen.function(_diagnosed(task, region), region)
            else:
                found = chosen.function(task, region)
                if chosen.access == "weights":
                    _require_gradients(task, pixels, chosen.is_library)
            found = found.images if isinstance(found, Found) else found
            found = judge.brought_inside(found, region) if chosen.is_library else found
            return found.to(images.device, torch.promote_types(images.dtype, torch.float32)).contiguous()

        # On a CPU, convolutions are faster with the channels last, which the images' layout alone brings about.
        if pixels.is_cpu and weight is not None and weight.ndim == 4 and not (searches or chosen.is_library):
            with suppress(RuntimeError):  # .view() fails on such tensors
                return run(torch.channels_last)
        return run(torch.contiguous_format)


def _pixels(images: Any, weight: Tensor | None) -> Tensor:
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point() or not images.numel():
        raise InputError("The images must be a float tensor of shape (N, C, H, W), with pixels from 0 to 1.")
    low, high = map(float, images.aminmax())
    if not -ROUNDING_DUST <= low <= high <= 1 + ROUNDING_DUST:
        raise InputError(
            f"The pixels run from {low:.4g} to {high:.4g}, but must be from 0 to 1. Give the images before any "
            "normalisation, and that as mean= and std=."
        )
    pixels = images.detach().float().to(images.device if weight is None else weight.device)
    return pixels if 0 <= low <= high <= 1 and not pixels.is_inference() else pixels.clamp(0, 1)


def _target(given: str) -> int:
    if not given.isdecimal():
        raise InputError(f"target {given} is not valid. Give one class by its number.")
    return int(given)


def _mask(given: Any, pixels: Tensor, threat: str) -> Tensor | None:
    if given is None:
        return None
    mask = read_mask(given)
    if mask.shape != pixels.shape[2:] or THREATS[threat].kind == "poses":
        raise InputError(
            f"A mask needs the images' shape, {tuple(pixels.shape[2:])}, and a threat that changes pixels."
        )
    return torch.from_numpy(mask).to(pixels.device)


def _step_size(given: Any) -> float:
    with suppress(ValueError):
        if (size := parse_number(str(given.item() if hasattr(given, "item") else given))) > 0:
            return size
    raise InputError(f"step_size {given} is not valid. Give a number above 0, in the units of eps.")


def _sizes(eps: Any, images: int) -> Any:
    """One for all, or one for each of these images."""
    given = eps.flatten().tolist() if hasattr(eps, "tolist") else eps
    sizes = [size for one in (given if isinstance(given, list | tuple) else [given]) for size in parse_eps(one)]
    if len(sizes) not in (1, images) or (len(sizes) > 1 and isinstance(given, str)):
        raise InputError(f"Give one eps{', or one for each image' * (images > 1)}. For a curve, call sweep.")
    return sizes


@dataclass
class _Reader:
    """Reads each pass as it comes, since a trial pass beforehand would slow a short attack."""

    forward: Forward
    wanted: str | None
    largest_label: int
    may_squash: bool = True

    def __call__(self, batch: Tensor) -> Output:
        recorder = SquashRecorder()
        with recorder if self.may_squash else nullcontext():
            raw = self.forward(batch)

        def unsquashed(values: Tensor) -> Tensor:
            logits = recorder.input_of(values)
            self.may_squash = logits is not None
            return values if logits is None else logits

        key, heads = choose_output(raw, len(batch), self.wanted), heads_in(raw, len(batch))
        output = as_output(raw, key, batch, unsquashed)
        if self.wanted is None and key not in NAMED_LOGITS and not isinstance(raw, Output):
            for name in (
                name for name, head in heads.items() if self.largest_label < head[0].numel() < heads[key][0].numel()
            ):
                raise InputError(
                    f"The model's outputs {key} and {name} could both be the logits. Pick one with output=."
                )
        if self.largest_label >= (classes := output.logits.shape[1]):
            raise InputError(f"There is a label {self.largest_label}, but the model has only {classes} outputs.")
        return output


def _diagnosed(task: Task, region: Region) -> Task:
    """With the self-checks that steer `worst-case` and `adaptive`, and the detector that the latter aims at."""
    model, output = inspected(task.judge.model, region.centre[:8], _NAME)
    score, known = task.settings.get("score"), direct_scores(output)
    if isinstance(score, str) and score not in known:
        raise unknown_name("score of this model:", score, known)
    name = "own" if callable(score) else score or list(known)[-1]
    judge = Judge(model, {name: own_score(name, score, output) if callable(score) else known[name]})
    clean = judge.read(region.centre, task.labels)
    rows = clean.wrong.argsort(stable=True)[: min(PROBED_IMAGES, int((~clean.wrong).sum()) or PROBED_IMAGES)]
    probe, own = (region.centre[rows], true_classes(task.labels)[rows]), judge.scores if callable(score) else {}
    diagnosis = Diagnosis.unchecked(model, *probe)
    if task.threat.follows_gradients:
        threat = THREATS[task.threat.name]
        diagnosis = diagnose(model, *probe, threat, [task.eps], task.generator, own, many_steps=False)
    for check in (check for check in diagnosis.checks if check.in_doubt):
        warnings.warn(f"{check.seen} Images that survive may not be robust.", RuntimeWarning, stacklevel=3)
    scores = clean.scores[name]
    limit = task.settings.get("threshold", alarm_threshold(scores.cpu().numpy()))
    threshold, unflagged = torch.full_like(scores, limit), scores <= limit
    floor = threshold.minimum(scores.quantile(FLOOR_QUANTILE))
    decoys = region.centre[unflagged], clean.prediction[unflagged]
    detector = Detector.of(name, judge.scores[name], threshold, floor, lambda: decoys, diagnosis)
    return replace(task, diagnosis=diagnosis, judge=judge, detector=detector)


def _require_gradients(task: Task, images: Tensor, unwatched: bool) -> None:
    """Without them the images would come back as good as clean. A new network may well ignore its input at first."""
    model = task.judge.model
    if unwatched:  # a library takes its own gradients
        model.tally.take()
        cross_entropy(task.exact, task.labels).with_gradient(images)
    tally, errors = model.tally, model.take_backward_errors()
    useless, taken = int(tally.zero_gradients + tally.non_finite_gradients), tally.backward
    if not errors and not (useless and model(torch.cat([images[:4], 1 - images[:4]])).logits.diff(dim=0).any()):
        return
    cure = "Use method='worst-case', which repairs it."
    if errors or useless > taken / 2:
        cause = f"its backward pass raised {errors[0]}" if errors else "its gradient is zero or NaN"
        raise InputError(f"This attack cannot work on the model: {cause}. {cure}")
    # The same words each time, so that a training loop shows them once.
    warnings.warn(f"Some images had no gradient, and were hardly attacked. {cure}", RuntimeWarning, stacklevel=4)
