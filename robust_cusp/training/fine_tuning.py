"""Adversarial fine-tuning of the user's model. The epoch that is kept is picked on validation images."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robust_cusp.attacks.gradient.pgd import pgd
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import cross_entropy
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.model import Model
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.networks.saving import storable_state
from robust_cusp.models.views.view import View
from robust_cusp.runtime.context import Runtime
from robust_cusp.runtime.devices import is_device_fault, private_randomness
from robust_cusp.threats.registry import THREATS
from robust_cusp.training.adversarial import Adversary
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.loop import Trainer
from robust_cusp.training.modes import InEitherMode
from robust_cusp.training.pruning import keep_pruned
from robust_cusp.training.resuming import remaining_epochs

VALIDATION_IMAGES, VALIDATION_STEPS = 1000, 10
_SMALL_MODEL = 500_000
_INSPECTED_IMAGES = 8
_CHECKPOINT = "training-state"


@dataclass(frozen=True)
class FineTuned:
    state: dict[str, Tensor]
    epochs: list[tuple[float, float]]
    """After each, validation accuracy under PGD and on clean images."""

    @property
    def kept_epoch(self) -> int:
        return self.epochs.index(max(self.epochs)) + 1


def suited_rate(module: nn.Module) -> float:
    """Adam moves every weight by about the rate, which changes the output of a wider layer more."""
    weights = sum(weight.numel() for weight in module.parameters())
    return float(f"{Recipe.learning_rate * min(1, (_SMALL_MODEL / weights) ** 0.5):.2g}")


def fine_tune(
    model: Model,
    module: nn.Module,
    train: Split,
    validation: Split,
    recipe: Recipe,
    adversary: Adversary,
    runtime: Runtime,
) -> FineTuned:
    """`module` is the user's own part of the `model`. All its weights learn, also those that it had frozen, but not
    those that are pruned."""
    storable_state(module)  # what cannot be saved is refused now
    for weight in module.parameters():
        weight.requires_grad_(weight.is_floating_point())
    keep_pruned(module)
    kept: dict[str, Any] = {"best": {}, "validated": []}
    load, store = partial(runtime.journal.load, _CHECKPOINT), partial(runtime.journal.store, _CHECKPOINT)
    try:
        network = InEitherMode(model, torch.from_numpy(train[:_INSPECTED_IMAGES].images()).to(model.device))
        trainer = Trainer(network, ResidentData(train, model.device), recipe, runtime.group, adversary)
        for _ in remaining_epochs(trainer, kept, load, store, runtime.progress, "Hardening"):
            if runtime.group.is_main:
                accuracies = _validated(model, validation.stratified(VALIDATION_IMAGES, recipe.seed), recipe)
                if all(accuracies > earlier for earlier in kept["validated"]):
                    kept["best"] = storable_state(module)
                kept["validated"].append(accuracies)
    except RuntimeError as error:
        if is_device_fault(error):
            raise
        raise InputError(
            f"The model cannot be trained ({first_line(error)}). Its output needs a gradient in its input and its "
            "weights: give the float network, without no_grad, NumPy steps or defences around it."
        ) from error
    return runtime.group.from_main(lambda: FineTuned(kept["best"], kept["validated"]))


def _validated(model: Model, validation: Split, recipe: Recipe) -> tuple[float, float]:
    judge, robust, right = Judge(model), 0, 0
    generator = torch.Generator(model.device).manual_seed(recipe.seed)
    with private_randomness(recipe.seed, model.device):
        for part in validation.chunks():
            images, labels = (torch.from_numpy(values).to(model.device) for values in (part.images(), part.labels))
            region = THREATS[recipe.norm].around(images, recipe.adversarial_eps)
            found = pgd(cross_entropy(View(model), labels), region.start(generator), region, VALIDATION_STEPS)
            is_right = ~judge.read(images, labels).wrong
            robust += int((is_right & ~judge(found.images, region, labels).wrong).sum())
            right += int(is_right.sum())
    return robust / len(validation), right / len(validation)
