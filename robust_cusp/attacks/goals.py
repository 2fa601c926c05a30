"""What an attack is after. Labels of shape (N,) ask for any other answer; of shape (N, 2), for the second class."""

import torch
from torch import Tensor


def aimed(labels: Tensor, target: int | None) -> Tensor:
    return labels if target is None else torch.stack([labels, torch.full_like(labels, target)], dim=1)


def is_aimed(labels: Tensor) -> bool:
    return labels.ndim == 2


def true_classes(labels: Tensor) -> Tensor:
    return labels[:, 0] if is_aimed(labels) else labels


def is_reached(answers: Tensor, labels: Tensor) -> Tensor:
    """`answers` has one for each image, or a row of several for each."""
    own = labels[:, 1] if is_aimed(labels) else labels
    return (answers == own.view(-1, *[1] * (answers.ndim - 1))) == is_aimed(labels)
