"""What `--model` means."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.checkpoints import is_torchscript
from robust_cusp.models.loading.exported import AnyBatchSize, load_exported, load_torchscript
from robust_cusp.models.loading.hubs import load_from_hub
from robust_cusp.models.loading.user_code import import_function
from robust_cusp.models.loading.weights import load_weights, read_weights, weights_note
from robust_cusp.models.networks.heads import Normalise, SwapRedAndBlue
from robust_cusp.models.networks.saving import SavedModel, load_model
from robust_cusp.runtime.storage import with_tuples

HUBS = ("timm", "torchvision")


@dataclass(frozen=True)
class LoadedModel:
    name: str
    source: str
    module: nn.Module
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: tuple[str, ...] = ()
    code_sha256: str | None = None
    training: dict[str, Any] | None = None
    """Known only for models that we trained."""
    bgr: bool = False
    output: str | None = None
    notes: tuple[str, ...] = ()
    """What loading it decided, for the report."""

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
    def from_saved(cls, name: str, source: str, saved: SavedModel) -> "LoadedModel":
        steps = with_tuples(saved.training["preprocessing"])
        architecture = saved.network.architecture
        preprocessing = replace(Preprocessing(**steps), channels=architecture.image_shape[0])
        return cls(name, source, saved.network, (), (), preprocessing, architecture.class_names, None, saved.training)

    def on_pixels(self, device: torch.device) -> nn.Module:
        """The model with its normalisation inside, so that epsilon is measured in pixels."""
        if isinstance(self.module, AnyBatchSize):
            self.module.move_to(device)
        layers: list[nn.Module] = [SwapRedAndBlue()] * self.bgr
        layers += [Normalise(torch.tensor(self.mean), torch.tensor(self.std))] if self.mean else []
        return nn.Sequential(*layers, self.module) if layers else self.module


def holds_its_weights(spec: str) -> bool:
    path = Path(spec).expanduser()
    return spec.lower().endswith(".pt2") or path.is_dir() or is_torchscript(path)


def load_spec(
    spec: str, weights_file: Path | None = None, trusted: bool = False, weights_key: str | None = None
) -> LoadedModel:
    path = Path(spec).expanduser()
    if path.is_dir():
        return LoadedModel.from_saved(path.resolve().name, spec, load_model(path))
    if holds_its_weights(spec) and path.is_file():
        module = (load_exported if spec.lower().endswith(".pt2") else load_torchscript)(path, trusted)
        with path.open("rb") as file:
            return LoadedModel(path.stem, spec, module, code_sha256=hashlib.file_digest(file, "sha256").hexdigest())
    prefix, colon, name = spec.partition(":")
    if not colon or path.is_file():
        cause = (
            "does not exist"
            if not path.exists()
            else "names no function"
            if path.suffix == ".py"
            else "is not a whole model"
        )
        raise InputError(
            f"--model {spec} {cause}. Give a saved model folder, FILE.py:FUNCTION (with --weights FILE), "
            "MODULE:FUNCTION, timm:NAME, torchvision:NAME, TorchScript or an exported .pt2."
        )
    weights = read_weights(weights_file, weights_key) if weights_file else None
    if prefix in HUBS:
        hub = load_from_hub(prefix, name, weights)
        loaded = LoadedModel(
            name, spec, hub.module, hub.mean, hub.std, hub.preprocessing, hub.class_names, notes=hub.notes
        )
        weights = hub.weights
    else:
        loaded = _built(spec)
    if weights_file and weights is not None:
        place = load_weights(loaded.module, weights)
        loaded.module.train()  # so that eval() builds anew whatever it had cached from the former weights
        notes = (*loaded.notes, *weights_note(weights, place))
        loaded = replace(loaded, name=weights_file.stem, source=f"{spec} with {weights_file}", notes=notes)
    return loaded


def _built(spec: str) -> LoadedModel:
    build, code_hash = import_function(spec)
    try:
        module = build if isinstance(build, nn.Module) else build()
    except Exception as error:
        raise InputError(f"Calling {spec} failed ({first_line(error)}). It must work with no arguments.") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{spec} returned a {type(module).__name__}. It must return a torch.nn.Module.")
    return LoadedModel(spec.rpartition(":")[2], spec, module, code_sha256=code_hash)
