"""Saved model folders: `weights.safetensors` and a versioned `model.json`."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from robust_cusp.errors import InputError, first_line
from robust_cusp.models.networks.network import Architecture, Network, is_built_in
from robust_cusp.models.networks.recipe import BACKBONES
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.runtime.storage import atomically, with_tuples, write_json

FORMAT_VERSION = 2
"""2 added the user's backbones. The others are still saved as 1, which earlier releases open."""
_FROM_A_HUB = re.compile(r"(timm|torchvision):[\w.-]+")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class SavedModel:
    network: Network
    history: torch.Tensor | None = None
    """CUSP's surrogates for one image of each class, after each epoch."""

    @property
    def training(self) -> TrainingRecord:
        assert self.network.record is not None
        return self.network.record


def weights_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, entry in sorted(module.state_dict().items()):
        for tensor in tree_leaves(entry):  # a quantised layer packs its weights into a tuple
            if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor):
                digest.update(name.encode())
                for content in _contents(tensor):
                    digest.update(content)
    return digest.hexdigest()


def _contents(tensor: torch.Tensor) -> Iterator[bytes]:
    if is_traceable_wrapper_subclass(tensor):  # as torchao's are: integers, scales, and settings for using them
        inner, settings = tensor.__tensor_flatten__()
        yield _ADDRESS.sub("", repr(settings)).encode()
        for name in inner:
            yield from _contents(getattr(tensor, name))
    else:
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        yield values.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or is_traceable_wrapper_subclass(value):
        return False
    return not value.is_quantized and value.layout == torch.strided


def storable_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Copies, since safetensors takes no tied weights."""
    state = module.state_dict()
    for name in (name for name, value in state.items() if not _is_plain(value)):
        raise InputError(f"The model's {name} is no plain tensor, so it cannot be trained. Give the float network.")
    return {name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in state.items()}


def save_model(model: SavedModel, folder: Path) -> None:
    with atomically(folder) as draft:
        draft.mkdir(parents=True)
        # Not save_file, which makes a file that only its owner can read.
        (draft / "weights.safetensors").write_bytes(save(storable_state(model.network)))
        if model.history is not None:
            (draft / "history.safetensors").write_bytes(save({"surrogates": model.history.contiguous()}))
        description = {
            "format_version": 1 if is_built_in(model.network) else FORMAT_VERSION,
            "architecture": asdict(model.network.architecture),
            "weights_sha256": weights_hash(model.network),
            "training": model.training.model_dump(),
        }
        write_json(draft / "model.json", description)


def load_model(folder: Path, trusted: bool = False) -> SavedModel:
    try:
        description = json.loads((folder / "model.json").read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was saved by a newer robust-cusp. Upgrade robust-cusp to open it.")
        architecture = Architecture(**with_tuples(description["architecture"]))
        if not (trusted or architecture.backbone in BACKBONES or _FROM_A_HUB.fullmatch(architecture.backbone)):
            raise InputError(
                f"{folder} names {architecture.backbone} as its backbone, and opening it runs that code. If you trust "
                "it, add --trust-model."
            )
        with torch.random.fork_rng(devices=[]):
            network = Network(architecture)
        network.load_state_dict(load_file(folder / "weights.safetensors"))
        if weights_hash(network) != description["weights_sha256"]:
            raise ValueError("the weights differ from those that were saved")
        network.record = TrainingRecord(**description["training"])
        history = folder / "history.safetensors"
        return SavedModel(network, load_file(history)["surrogates"] if history.exists() else None)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a whole saved model ({first_line(error)}). "
            "Give a folder written by 'robust-cusp train', such as OUT/cusp."
        ) from error
