"""Users' weight files, read without running anything in them and loaded whole or not at all."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from robust_cusp.errors import InputError, first_line

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "net", "model_state", "weights")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
# Plain data that training scripts save beside their weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(code)) for code in "fdil"),
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"The weights {path} do not exist. Check the path.")
    with path.open("rb") as file:
        head = file.read(64)
    if head[8:9] != b"{" and head.lstrip().lower().startswith((b"<", b"version https://git-lfs")):
        raise InputError(f"{path} is a web page or a Git LFS pointer, not weights. Download the file itself again.")
    try:
        _check_archive(path)
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
            # A safetensors file is the length of its JSON header, then that header.
            loaded = load_file(path) if head[8:9] == b"{" else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        if (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)) or "TorchScript" in str(error):
            raise InputError(
                f"{path} holds a pickled object or a program, and loading it could run code, so nothing in it was run. "
                "Save the weights alone: torch.save(model.state_dict(), file)."
            ) from error
        cause = type(error).__name__ if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise InputError(
            f"{path} is truncated, damaged or not a weights file ({cause}). Copy or save it again."
        ) from error
    while isinstance(loaded, Mapping) and (
        key := next((k for k in _NESTED_UNDER if isinstance(loaded.get(k), Mapping)), None)
    ):
        loaded = loaded[key]
    if not isinstance(loaded, Mapping) or not any(isinstance(value, Tensor) for value in loaded.values()):
        found = f"the keys {list(loaded)[:6]}" if isinstance(loaded, Mapping) else f"a {type(loaded).__name__}"
        raise InputError(f"{path} holds {found}, not a state dict. Save it with torch.save(model.state_dict(), file).")
    return {str(name): value for name, value in loaded.items()}


def _check_archive(path: Path) -> None:
    """torch.save writes checksums, unless told not to, but torch.load does not read them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.CRC for member in archive.infolist()) and (member := archive.testzip()):
                raise ValueError(f"{member} fails its checksum")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    wanted = module.float().state_dict()
    own_name = {_WRAPPERS.sub("", name): name for name in wanted}
    given = {own_name.get(_WRAPPERS.sub("", name), name): value for name, value in weights.items()}
    # Old checkpoints lack this counter, and nothing reads it in eval mode.
    given = {name: value for name, value in wanted.items() if name.endswith("num_batches_tracked")} | given
    reshaped = [
        f"{name} is {tuple(value.shape)} in the file but {tuple(wanted[name].shape)} in the model"
        for name, value in given.items()
        if isinstance(value, Tensor)
        and name in wanted
        and not nn.parameter.is_lazy(wanted[name])
        and value.shape != wanted[name].shape
    ]
    problems = {
        "missing from the file": [name for name in wanted if name not in given],
        "not in the model": [name for name in given if name not in wanted],
        "of another shape": reshaped,
    }
    if details := [f"{len(names)} {what} ({', '.join(names[:3])})" for what, names in problems.items() if names]:
        raise InputError(
            f"The keys in {origin} do not fit the model: {'; '.join(details)}. Build the model that was saved."
        )
    module.load_state_dict(given)
