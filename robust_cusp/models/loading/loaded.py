"""A model as a loader gives it, before any check."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.trained_images import TrainedImages
from robust_cusp.errors import InputError
from robust_cusp.models.answers import Access
from robust_cusp.models.loading.exported import AnyBatchSize
from robust_cusp.models.model import Forward, layers_of
from robust_cusp.models.networks.heads import Normalise, SwapRedAndBlue
from robust_cusp.models.networks.network import Network
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.models.networks.saving import weights_hash


@dataclass(frozen=True)
class LoadedModel:
    name: str
    source: str
    forward: Forward
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: tuple[str, ...] = ()
    code_sha256: str | None = None
    training: TrainingRecord | None = None
    """Known only for models that we trained."""
    trained_on: TrainedImages | None = None
    """For hardened weights."""
    bgr: bool = False
    output: str | None = None
    notes: tuple[str, ...] = ()
    """What loading it decided, for the report."""
    access: Access = "weights"
    """The most that its form allows. A function may turn out to give labels only."""
    checksum: str | None = None
    """Of its weights, if it is no module."""
    twin: tuple[str, nn.Module] | None = None
    """For one that runs outside torch: how a module differs from it, and that module."""
    settle: Callable[["LoadedModel", Tensor, Tensor], "LoadedModel"] | None = None
    """Finishes loading it, from some of the user's images and their labels."""

    def __post_init__(self) -> None:
        if bool(self.mean) != bool(self.std):
            raise InputError("--mean and --std go together. Give both, or neither if the model normalises by itself.")
        if self.std and min(self.std) <= 0:
            raise InputError(
                f"--std {min(self.std):g} is not positive. Give the values that the model was trained with."
            )
        if self.mean and max(self.mean) > 1 and max(self.std) > 1:
            raise InputError("--mean and --std apply to pixels from 0 to 1. Divide values for 0 to 255 by 255.")

    @classmethod
    def from_network(cls, name: str, source: str, network: Network) -> "LoadedModel":
        record, architecture = network.record, network.architecture
        steps = replace(record.preprocessing if record else Preprocessing(), channels=architecture.image_shape[0])
        return cls(name, source, network, preprocessing=steps, class_names=architecture.class_names, training=record)

    @property
    def module(self) -> nn.Module:
        return layers_of(self.forward)

    @cached_property
    def fingerprint(self) -> str | None:
        return weights_hash(self.forward) if isinstance(self.forward, nn.Module) else self.checksum

    def on_pixels(self, device: torch.device) -> Forward:
        """The model with its normalisation inside, so that epsilon is measured in pixels."""
        if isinstance(self.forward, AnyBatchSize):
            self.forward.move_to(device)
        layers: list[nn.Module] = [SwapRedAndBlue()] * self.bgr
        layers += [Normalise(torch.tensor(self.mean), torch.tensor(self.std)).to(device)] if self.mean else []
        if not layers:
            return self.forward
        if isinstance(self.forward, nn.Module):
            return nn.Sequential(*layers, self.forward)
        before = nn.Sequential(*layers)
        return lambda images: self.forward(before(images))
