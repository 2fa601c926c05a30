"""Users' weight files, read without running anything in them."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file

from robust_cusp.errors import InputError, first_line
from robust_cusp.runtime.storage import open_zip

_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter", "_rebuild_qtensor")


class Ignored(dict):
    """Stands for any object of a class that we do not know. It takes whatever a pickle gives it, and does nothing."""

    def __new__(cls, *_: Any, **__: Any) -> "Ignored":
        return super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __call__(self, *_: Any, **__: Any) -> "Ignored":
        return Ignored()

    def _drop(self, *_: Any) -> None:
        """The state or the members that it was to get."""

    __setstate__ = append = extend = add = _drop
    __hash__ = object.__hash__  # type: ignore[assignment]


class _InertUnpickler(pickle.Unpickler):
    """Builds tensors and containers. No name in the file is ever imported."""

    def find_class(self, module: str, name: str) -> Any:
        # Each callable is a fresh one, since a pickle can set attributes on whatever it is given.
        if module == "torch._utils" and name in _REBUILDERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if (module, name) == ("torch._utils", "_rebuild_parameter_with_state"):
            return lambda data, *_: data
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, _, arguments, __: rebuild(*arguments)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype | torch.qscheme)):
            return vars(torch)[name]
        return type("Ignored", (Ignored,), {})

    def load(self) -> Any:
        # The old format also stores modules' source this way, which torch would compare and may write out as a patch.
        if storage := getattr(self, "persistent_load", None):
            self.persistent_load = lambda saved: storage(saved) if saved[0] == "storage" else Ignored  # type: ignore[method-assign]
        return super().load()


_INERT = SimpleNamespace(
    __name__="inert", Unpickler=_InertUnpickler, load=lambda file, **options: _InertUnpickler(file, **options).load()
)


def read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The weights {path} do not exist. Check the path.")
    with path.open("rb") as file:
        head = file.read(64)
    # A safetensors file is the length of its JSON header, then that header.
    is_safetensors = head[8:9] == b"{"
    if not is_safetensors and head.lstrip().lower().startswith((b"<", b"version https://git-lfs")):
        raise InputError(f"{path} is a web page or a Git LFS pointer, not weights. Download the file itself again.")
    if is_torchscript(path):
        raise InputError(f"{path} is a whole TorchScript program. Give it as --model, with --trust-model.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return load_file(path) if is_safetensors else _unpickled(path)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} is truncated, damaged or not a weights file ({first_line(error)}). Copy or save it again."
        ) from error


def is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False


def _unpickled(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with open_zip(path) as archive:
            # torch.save writes checksums, unless told not to, but torch.load does not read them.
            if any(member.CRC for member in archive.infolist()) and (member := archive.testzip()):
                raise ValueError(f"{member} fails its checksum")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # Only now: the first try has refused, with another error, the formats that torch reads without our unpickler.
        return torch.load(path, map_location="cpu", weights_only=False, pickle_module=_INERT)
