"""The training loop. Given one seed, every method starts from the same weights and sees the same batches."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robust_cusp.errors import InputError
from robust_cusp.models.networks.network import Network, is_built_in
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.views.convolutions import use_winograd
from robust_cusp.runtime.cuda_graphs import Graphed, is_capturing
from robust_cusp.runtime.devices import is_out_of_memory, mixed_precision, private_randomness
from robust_cusp.runtime.processes import SOLO, ProcessGroup
from robust_cusp.runtime.progress import Advance, unwatched
from robust_cusp.runtime.storage import derived_seed
from robust_cusp.training.adversarial import Adversary
from robust_cusp.training.arithmetic import settle_arithmetic
from robust_cusp.training.batches import ResidentData, shrunk
from robust_cusp.training.methods import dissolved_loss, method_loss, regulariser_at
from robust_cusp.training.muon import Muon

DISSOLVE_POWER = 10
MAX_GRADIENT_NORM = 5.0
_SMALLEST_PART = 4
_WARM_UP = 0.05
_MUON_RATE, _MUON_DECAY = 12, 0.2
"""As multiples of AdamW's."""
_FULL_SIZE_STEPS = 500


@dataclass
class Trainer:
    """Trains an epoch at a time, so that its state can be stored in between."""

    network: nn.Module
    """From pixels to an `Output`."""
    data: ResidentData
    recipe: Recipe
    group: ProcessGroup = SOLO
    adversary: Adversary = field(default_factory=Adversary)
    epochs_done: int = 0
    parts: int = 1
    """How many passes a batch takes."""

    def __post_init__(self) -> None:
        self.device = self.data.device
        self.is_built_in = self.bf16 = is_built_in(self.network.to(self.device))
        if self.is_built_in:
            use_winograd(self.network.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        else:
            self.bf16 = settle_arithmetic(self.network, self.data.images[:_SMALLEST_PART].to(self.device))
        if isinstance(self.network, Network) and self.network.confidence is not None:
            self.network.confidence.requires_grad_(False)
        self.weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimisers = self._optimisers()
        self.batch_size = max(self.recipe.batch_size, 8 * self.group.size)
        self.steps_per_epoch = self.data.batch_count(self.batch_size)
        self.forward: nn.Module = self.network
        self.generator = torch.Generator(self.device)
        self.step: Callable[..., None] = self._step
        if self.group.size > 1:
            self._rehearse()
            self.forward = DistributedDataParallel(self.network, find_unused_parameters=not self.is_built_in)
        elif self.device.type == "cuda" and self.is_built_in and not self.recipe.adversarial_eps:
            self.step = Graphed(self._step, self.device)

    def _optimisers(self) -> list[torch.optim.Optimizer]:
        """Muon takes our convolutions after the first, if batch norm makes up for its steps' fixed size."""
        layers, decay = list(self.network.modules()) * self.is_built_in, self.recipe.weight_decay
        kernels = [layer.weight for layer in layers if isinstance(layer, nn.Conv2d)][1:]
        kernels *= any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
        others = [weight for weight in self.weights if not any(weight is kernel for kernel in kernels)]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": decay},
            {"params": [weight for weight in others if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=self.is_built_in or None)
        return [adam, Muon(kernels, _MUON_DECAY * decay)] if kernels else [adam]

    def _rehearse(self) -> None:
        """Finds how many parts a batch needs. Once processes wait for each other's gradients, none can start again."""
        untouched = copy.deepcopy(self.network.state_dict())
        images, labels = next(self.data.epoch(self.batch_size, shift=0, flip=False, seed=0))
        share = slice(0, None, self.group.size)
        # Room for what comes later: the optimisers' moments, and the buckets in which gradients are shared.
        reserved = [weight.new_empty(3, *weight.shape) for weight in self.weights]
        self._take_gradients(images[share], labels[share], 1.0, regulariser_at(self.recipe, 1.0))
        del reserved
        self.network.zero_grad()
        self.network.load_state_dict(untouched)

    def state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "epochs": self.epochs_done,
            "parts": self.parts,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        for optimiser, stored in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(stored)
        self.epochs_done, self.parts = state["epochs"], max(self.parts, state["parts"])

    def train_epoch(self, advance: Advance = unwatched) -> None:
        recipe = self.recipe
        seed = derived_seed("epoch", recipe.seed, self.epochs_done)
        self.generator.manual_seed(seed + self.group.rank)
        share = slice(self.group.rank, None, self.group.size)
        with private_randomness(seed + self.group.rank, self.device):  # for dropout
            for step, (images, labels) in enumerate(self.data.epoch(self.batch_size, recipe.shift, recipe.flip, seed)):
                progress = (self.epochs_done + (step + 0.5) / self.steps_per_epoch) / recipe.epochs
                images = shrunk(images[share], self._scale(progress))
                rate = recipe.learning_rate * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
                self.step(images, labels[share], progress, rate, regulariser_at(recipe, progress))
                advance(1 / self.steps_per_epoch)
        self.network.eval()
        self.epochs_done += 1
        if not all(weight.isfinite().all() for weight in self.weights):
            raise InputError(f"Training diverged in epoch {self.epochs_done}. Lower --learning-rate.")

    def _step(self, images: Tensor, labels: Tensor, progress: float, rate: float, regulariser: float | None) -> None:
        try:
            self._take_gradients(images, labels, progress, regulariser)
            nn.utils.clip_grad_norm_(self.weights, MAX_GRADIENT_NORM, foreach=self.device.type != "mps")
            for optimiser in self.optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = rate * (_MUON_RATE if isinstance(optimiser, Muon) else 1)
                    group["capturable"] = is_capturing()
                optimiser.step()
        finally:  # a capture that runs out of memory is followed by a plain step, which would add to its gradients
            self.network.zero_grad()

    def _scale(self, progress: float) -> float:
        """A network that pools its last maps learns the coarse shapes from smaller images, in less time. That takes
        up to half of a training that is long enough to adapt to the full size afterwards."""
        if self.recipe.backbone != Recipe.backbone or self.recipe.adversarial_eps:
            return 1.0
        until = min(0.5, 1 - _FULL_SIZE_STEPS / (self.steps_per_epoch * self.recipe.epochs))
        return 0.5 if progress < 0.6 * until else 0.75 if progress < until else 1.0

    def _take_gradients(self, images: Tensor, labels: Tensor, progress: float, regulariser: float | None) -> None:
        """Out of memory, the training set leaves the device. After that, the batch goes through in twice as many
        parts, whose gradients add up."""
        shared = self.forward if isinstance(self.forward, DistributedDataParallel) else None
        while True:
            parts = zip(images.tensor_split(self.parts), labels.tensor_split(self.parts), strict=True)
            try:
                for number, (part, truth) in enumerate(parts, 1):
                    with shared.no_sync() if shared and number < self.parts else nullcontext():
                        (self._loss(part, truth, progress, regulariser) * (len(truth) / len(labels))).backward()
                return
            except RuntimeError as error:
                self.network.zero_grad()
                if not is_out_of_memory(error) or is_capturing():
                    raise
                if not shared and self.data.move_to_cpu():
                    continue
                if shared or len(labels) < 2 * self.parts * _SMALLEST_PART:
                    raise InputError(
                        f"Training does not fit in the memory of {self.device}. Lower the batch size or --width, "
                        "or use a smaller --resize."
                    ) from error
                self.parts *= 2

    def _loss(self, images: Tensor, labels: Tensor, progress: float, regulariser: float | None) -> Tensor:
        recipe = self.recipe
        # Dissolving needs clean images beside the attacked ones, or nothing would be left to learn.
        clean = len(labels) // 2 if recipe.dissolve else 0
        if recipe.adversarial_eps:
            self.network.eval()
            attacked, used = self.adversary.perturb(
                self._logits, images[clean:], labels[clean:], recipe, progress, self.generator
            )
            images = torch.cat([images if self.adversary.trades_weight else images[:clean], attacked])
        if not self.network.training:
            self.network.train()
        with mixed_precision(self.device, self.bf16):
            output = self.forward(images)
        if self.adversary.trades_weight:
            return self.adversary.trades_loss(output.ranking[: len(labels)], output.ranking[len(labels) :], labels)
        if not recipe.dissolve:
            return method_loss(recipe, output, labels, regulariser)
        on_clean = method_loss(recipe, output.map(lambda rows: rows[:clean]), labels[:clean], regulariser)
        kept = (1 - used).clamp_min(0) ** DISSOLVE_POWER
        return (on_clean + dissolved_loss(output.map(lambda rows: rows[clean:]), labels[clean:], kept)) / 2

    def _logits(self, images: Tensor) -> Tensor:
        with mixed_precision(self.device, self.bf16):
            return self.network(images).ranking
