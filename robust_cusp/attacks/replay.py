"""Attacked images from elsewhere, offered as an attack's."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.registry import REPLAY, Attack
from robust_cusp.attacks.task import Task
from robust_cusp.data.split import ImageSource
from robust_cusp.errors import InputError
from robust_cusp.threats.region import Region

_ORDER = "Give one for each image, in the data's order, as the model takes it before normalisation."


def replay_attack(source: ImageSource, positions: np.ndarray, largest_eps: float) -> Attack:
    """`positions` holds, in rising order, the place in the user's data of the image behind each of the `source`."""

    def read(task: Task, region: Region) -> Tensor:
        assert task.positions is not None
        clean = region.centre
        if source.shape != clean.shape[1:]:
            raise InputError(f"The --replay images have shape {source.shape}, not {tuple(clean.shape[1:])}. {_ORDER}")
        images = torch.from_numpy(source.read(np.searchsorted(positions, task.positions))).to(clean.device)
        # Brought back into the region, other pictures would be mere noise, and the model would look robust.
        distances = torch.cdist(images.flatten(1), clean.flatten(1))
        strangers = distances.amin(dim=1) < 0.99 * distances.diagonal()
        if (strangers & ~region.like(clean, largest_eps).contains(images)).sum() > len(images) / 4:
            raise InputError(f"Many of the --replay images are closer to another image than to their own. {_ORDER}")
        return images

    return Attack(REPLAY, lambda task, region: task.once(REPLAY, partial(read, task, region)), cost=0.5, is_users=True)
