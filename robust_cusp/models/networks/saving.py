"""Saved model folders: `weights.safetensors` and a versioned `model.json`."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from torch.utils._pytree import tree_leaves

from robust_cusp.errors import InputError, first_line
from robust_cusp.models.networks.network import Architecture, Network
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.runtime.storage import atomically, with_tuples, write_json

FORMAT_VERSION = 1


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
                values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
                digest.update(name.encode())
                digest.update(values.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def save_model(model: SavedModel, folder: Path) -> None:
    with atomically(folder) as draft:
        draft.mkdir(parents=True)
        weights = {name: tensor.cpu().contiguous() for name, tensor in model.network.state_dict().items()}
        # Not save_file, which makes a file that only its owner can read.
        (draft / "weights.safetensors").write_bytes(save(weights))
        if model.history is not None:
            (draft / "history.safetensors").write_bytes(save({"surrogates": model.history.contiguous()}))
        description = {
            "format_version": FORMAT_VERSION,
            "architecture": asdict(model.network.architecture),
            "weights_sha256": weights_hash(model.network),
            "training": model.training.model_dump(),
        }
        write_json(draft / "model.json", description)


def load_model(folder: Path) -> SavedModel:
    try:
        description = json.loads((folder / "model.json").read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was saved by a newer robust-cusp. Upgrade robust-cusp to open it.")
        architecture = Architecture(**with_tuples(description["architecture"]))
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
