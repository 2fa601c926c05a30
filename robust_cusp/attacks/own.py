"""A user's attack: `function(model, images, labels, eps) -> images`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from robust_cusp.attacks.registry import Attack
from robust_cusp.attacks.task import Task
from robust_cusp.errors import InputError, ServiceStopped, first_line, place_of
from robust_cusp.models.queries.budget import LimitReached
from robust_cusp.models.views.as_module import Logits
from robust_cusp.runtime.devices import is_device_fault, private_randomness
from robust_cusp.threats.region import Region

_FORM = "It must take (model, images, labels, eps), and return the attacked images."


def own_attack(name: str, function: Callable[..., Any]) -> Attack:
    def run(task: Task, region: Region) -> Tensor:
        logits = Logits(replace(task.diagnosis.unrepaired, temperature=1.0))

        def work(rows: slice) -> Tensor:
            images = region.centre[rows]
            try:
                attacked = torch.as_tensor(function(logits, images.clone(), task.labels[rows].clone(), task.eps))
            except Exception as error:
                if is_device_fault(error) or isinstance(error, ServiceStopped | LimitReached):
                    raise
                raise InputError(f"The attack {name} failed ({first_line(error)}{place_of(error)}). {_FORM}") from error
            if attacked.shape != images.shape or not attacked.is_floating_point():
                raise InputError(
                    f"For float images of shape {tuple(images.shape)}, the attack {name} returned {attacked.dtype} of "
                    f"shape {tuple(attacked.shape)}. {_FORM}"
                )
            return attacked.detach().float().to(images.device)

        with private_randomness(task.seed, region.centre.device), torch.enable_grad():
            return torch.cat(task.exact.model.in_batches(region.centre, work, task.exact.draws))

    return Attack(name, run, is_users=True)
