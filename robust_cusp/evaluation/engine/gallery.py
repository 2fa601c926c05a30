"""The few images that the figures show, stored so that a report can be redrawn without the model."""

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.goals import true_classes
from robust_cusp.attacks.judge import Judgement
from robust_cusp.attacks.registry import ADAPTIVE, CLEAN, WORST_CASE
from robust_cusp.evaluation.examples import EXAMPLES, telling_rows
from robust_cusp.evaluation.preparation.subjects import Subject

SHOWN_IMAGES = 4


def shown_cells(attacks: tuple[str, ...], epsilons: tuple[float, ...]) -> list[tuple[str, float]]:
    """Clean images, one plain attack and the one that knows the detector, at the middle epsilon."""
    plain = next((name for name in (WORST_CASE, "fgsm", "pgd", *attacks) if name in attacks), attacks[0])
    middle = epsilons[len(epsilons) // 2]
    return [(CLEAN, 0.0), (plain, middle), (ADAPTIVE, middle)]


def shown_rows(clean: Judgement, labels: Tensor) -> Tensor:
    """The first images that are right when clean, of different classes. They are not picked for how they turn out."""
    is_right = clean.prediction == labels
    right = is_right.nonzero()[:, 0] if is_right.any() else torch.arange(len(labels), device=labels.device)
    return right[np.sort(np.unique(labels[right].cpu().numpy(), return_index=True)[1])[:SHOWN_IMAGES]]


def gallery_entry(
    subject: Subject, attack: str, eps: float, judgement: Judgement, labels: Tensor
) -> dict[str, np.ndarray]:
    entry = {
        "images": judgement.images.half(),
        "labels": labels,
        "predictions": judgement.prediction,
        "scores": judgement.scores[subject.record.own_score],
        "eps": torch.tensor(eps, dtype=torch.float64),
    }
    if "cusp-mse" in subject.scores:
        with torch.no_grad():
            output = subject.model(judgement.images)
        assert output.surrogate is not None and output.patterns is not None
        entry |= {"surrogates": output.surrogate.sigmoid(), "patterns": output.patterns[judgement.prediction]}
    return {f"{attack}/{name}": values.cpu().numpy() for name, values in entry.items()}


def broken_examples(breaks: BreakRecord, epsilons: tuple[float, ...], positions: np.ndarray) -> dict[str, np.ndarray]:
    labels = true_classes(breaks.labels)
    broken = ((breaks.level < len(epsilons)) & (breaks.clean.prediction == labels)).nonzero()[:, 0]
    sizes = np.array(epsilons)[breaks.level[broken].cpu().numpy()]
    picked = telling_rows(labels[broken].cpu().numpy(), sizes)
    rows = broken[picked]
    on_device = {
        "clean": breaks.clean.images[rows].half(),
        "images": breaks.best.images[rows].half(),
        "labels": labels[rows],
        "predictions": breaks.best.prediction[rows],
    }
    entry = {name: values.cpu().numpy() for name, values in on_device.items()}
    entry |= {"eps": sizes[picked], "index": positions[rows.cpu().numpy()]}
    return {f"{EXAMPLES}/{name}": values for name, values in entry.items()}
