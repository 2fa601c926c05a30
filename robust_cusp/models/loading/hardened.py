"""The files that `harden` writes: weights, and beside them the hashes of the images that they were trained on."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from robust_cusp.data.trained_images import TrainedImages
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.loaded import LoadedModel

WEIGHTS, TRAINED_IMAGES = "weights.safetensors", "trained_images.npy"
"""The hashes stay out of the weights, which would otherwise tell whoever gets them what they were trained on."""
_ABOUT = "robust-cusp harden"


def hardened_weights(original: LoadedModel, state: dict[str, Tensor], trained_on: TrainedImages) -> bytes:
    """With the names that a hub's model would lose along with its published weights."""
    about = {"name": f"{original.name.removesuffix('-hardened')}-hardened", "class_names": original.class_names}
    return save(state, {_ABOUT: json.dumps(about | {"sketch": trained_on.sketch})})


def with_history(loaded: LoadedModel, weights: Path) -> LoadedModel:
    try:
        with safe_open(weights, "pt") as file:
            about = (file.metadata() or {}).get(_ABOUT)
    except SafetensorError:  # a torch checkpoint
        return loaded
    if about is None:
        return loaded
    try:
        known, hashes = json.loads(about), weights.with_name(TRAINED_IMAGES)
        seen = TrainedImages(str(known["sketch"]), np.load(hashes) if hashes.exists() else None)
        names = loaded.class_names or tuple(known["class_names"])  # 0.5.0 stored them cut at the first comma
        return replace(loaded, name=str(known["name"]), class_names=names, trained_on=seen)
    except (ValueError, KeyError, TypeError, EOFError) as error:
        raise InputError(f"{weights} or its {TRAINED_IMAGES} is damaged ({first_line(error)}). Restore it.") from error
