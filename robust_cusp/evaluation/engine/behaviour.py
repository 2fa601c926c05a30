"""Recognising a model and its scores by what they do. Hashes miss the files that they import, and much else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.objectives import score_objective
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.registry import Attack
from robust_cusp.attacks.task import Task
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.evaluation.preparation.subjects import Subject
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.logits import typical_spread
from robust_cusp.models.views.view import View
from robust_cusp.runtime.devices import is_device_fault, private_randomness
from robust_cusp.threats.region import l2_norm

Probes = dict[str, np.ndarray]
"""For each model by number: some images, and what it made of them and of all its clean images."""

BOUNDARY = "decision boundary"
_IMAGES_OF_EACH_KIND = 8
# Of the values' standard deviation: room for the rounding of another batch size or number of threads.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Tryouts:
    """The user's attacks, which can change as a model can."""

    attacks: Sequence[Attack]
    settings: SweepSettings

    def on(self, subject: Subject) -> dict[str, Tensor]:
        split = next(subject.split.chunks(_IMAGES_OF_EACH_KIND))
        images, labels = torch.from_numpy(split.images()).to(subject.model.device), subject.goals(split)
        judge = Judge(subject.model, {"max-softmax": subject.scores["max-softmax"]})
        diagnosis, eps = Diagnosis.unchecked(subject.model, images, labels), self.settings.eps[-1]
        task = Task(
            "", subject.threat(self.settings.norm), eps, diagnosis, judge, labels, seed=0, positions=split.positions
        )
        region, readings = task.threat.around(images, eps), {}
        for attack in self.attacks if eps else ():
            attacked = cast(Tensor, attack.function(task, region))
            readings[f"response to {attack.name}"] = judge(attacked, region, labels).scores["max-softmax"]
        return readings


def take_probes(plans: Sequence[Plan], tryouts: Tryouts) -> Probes:
    probes: Probes = {}
    for number, plan in enumerate(plans):
        kinds = (plan.diagnosis.probe[0], *plan.diagnosis.attacked)
        images = torch.cat([kind.flip(0)[:: -(-len(kind) // _IMAGES_OF_EACH_KIND)] for kind in kinds])
        readings = {"images": images.cpu().numpy()} | _readings(plan.subject, images, tryouts)
        probes |= {f"{number}/{name}": values for name, values in readings.items()}
    return probes


def changed_behaviour(subjects: Sequence[Subject], probes: Probes, tryouts: Tryouts) -> str | None:
    """The first thing in which a model departs from its stored probes."""
    for number, subject in enumerate(subjects):
        images = probes.get(f"{number}/images")
        if images is None or images.shape[1:] != subject.split.shape:
            return f"the images that {subject.name} takes"
        for name, now in _readings(subject, torch.from_numpy(images).to(subject.model.device), tryouts).items():
            if not _alike(now, probes.get(f"{number}/{name}")):
                return f"{subject.name}'s {name}"
    return None


def _readings(subject: Subject, images: Tensor, tryouts: Tryouts) -> dict[str, np.ndarray]:
    model = subject.model
    on_clean = {"answers": subject.predictions} | {f"score {name}": row for name, row in subject.clean_scores.items()}
    on_clean = {f"{name} on clean images": values for name, values in on_clean.items()}
    if model.meter:  # these cost no further queries
        boundary = {} if subject.boundary is None else {BOUNDARY: subject.boundary}
        return {} if model.is_random else on_clean | boundary
    with private_randomness(0, model.device):
        logits = torch.cat(model.judged(images, lambda output: output.logits))
        behind = (logits.amax(dim=1, keepdim=True) - logits).clamp_max(10 * typical_spread(logits))
        judged = Judge(model, subject.scores).read(images, torch.zeros_like(logits[:, 0]))
        readings = {"logits": behind, "answers": judged.prediction}
        readings |= {f"score {name}": values for name, values in judged.scores.items()}
        # A mended gradient changes no output, but it does change the result.
        for name in dict.fromkeys(["max-softmax", subject.record.own_score, *subject.record.targets]):
            readings[f"gradient of {name}"] = _gradient_lengths(subject, name, images)
        readings |= tryouts.on(subject)
    model.take_backward_errors()
    return {name: values.cpu().numpy() for name, values in readings.items()} | on_clean


def _gradient_lengths(subject: Subject, score: str, images: Tensor) -> Tensor:
    try:
        return l2_norm(score_objective(View(subject.model), subject.scores[score]).with_gradient(images)[1])
    except Exception as error:  # the self-checks report it
        if is_device_fault(error):
            raise
        return images.new_zeros(len(images))


def _alike(now: np.ndarray, before: np.ndarray | None) -> bool:
    if before is None or now.shape != before.shape:
        return False
    if now.dtype.kind != "f":
        return np.array_equal(now, before)
    ordinary = before[np.abs(before) < 1e30].astype(float)
    spread = ordinary.std() if len(ordinary) else 0.0
    return np.allclose(now.astype(float), before, rtol=1e-5, atol=_TOLERANCE * spread, equal_nan=True)
