"""What `--model` means. A new format is a function that gives a `LoadedModel`, and a line in `FORMATS`."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakSet

from torch import nn

from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.adapters import ADAPTER_CONFIG
from robust_cusp.models.loading.callables import Service
from robust_cusp.models.loading.checkpoints import is_torchscript
from robust_cusp.models.loading.exported import load_exported, load_torchscript
from robust_cusp.models.loading.float_twins import with_float_twin
from robust_cusp.models.loading.hardened import with_history
from robust_cusp.models.loading.hubs import load_from_hub
from robust_cusp.models.loading.hugging_face import load_hugging_face
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.loading.user_code import import_function
from robust_cusp.models.loading.weights import Weights, load_weights, read_weights, weights_note
from robust_cusp.models.networks.network import Network
from robust_cusp.models.networks.saving import load_model

_BUILT = WeakSet[nn.Module]()
"""A factory may return the same object each time."""


@dataclass(frozen=True)
class Source:
    """A model as the user named it."""

    spec: Any
    weights_file: Path | None = None
    trusted: bool = False
    weights_key: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.spec).expanduser()

    @cached_property
    def weights(self) -> Weights | None:
        return read_weights(self.weights_file, self.weights_key) if self.weights_file else None


@dataclass(frozen=True)
class Format:
    title: str
    matches: Callable[[Source], bool]
    load: Callable[[Source], LoadedModel]
    takes_weights: bool = False
    origin: Literal["ours", "hub", "user"] = "user"
    """Ours have their normalisation inside and know their training images. A hub's publish their normalisation."""
    takes_other_weights: bool = False
    """It brings its own, but those that `harden` writes can replace them."""

    @property
    def can_be_hardened(self) -> bool:
        return self.takes_weights or self.takes_other_weights


def _program(load: Callable[[Path, bool], nn.Module], source: Source) -> LoadedModel:
    module = load(source.path, source.trusted)
    with source.path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return _with_weights(LoadedModel(source.path.stem, source.spec, module, code_sha256=checksum), source.weights)


def _from_hub(source: Source) -> LoadedModel:
    hub, _, name = source.spec.partition(":")
    return _with_weights(*load_from_hub(hub, name, source.weights))


def _from_onnx(source: Source) -> LoadedModel:
    try:
        from robust_cusp.models.loading.onnx.files import load_onnx
    except ImportError as error:
        raise InputError(
            f"{source.spec} needs the onnx extra. Install it with: pip install onnx onnxruntime"
        ) from error
    return load_onnx(source.path)


def _built(source: Source) -> LoadedModel:
    spec = source.spec
    build, code_hash = import_function(spec)
    try:
        module = build if isinstance(build, nn.Module) else build()
    except Exception as error:
        raise InputError(f"Calling {spec} failed ({first_line(error)}). It must work with no arguments.") from error
    weights = source.weights  # only now, since importing torchao is what lets torch read its tensors
    if not isinstance(module, nn.Module):
        if not callable(module) or weights:
            wanted = "for --weights" if weights else "or a function from images to scores or labels"
            raise InputError(f"{spec} returned a {type(module).__name__}. It must return a torch.nn.Module, {wanted}.")
        return LoadedModel(spec.rpartition(":")[2], spec, Service(module), code_sha256=code_hash, access="scores")
    if weights and module in _BUILT:  # or they would replace the other model's
        module = copy.deepcopy(module)
    _BUILT.add(module)
    return _with_weights(LoadedModel(spec.rpartition(":")[2], spec, module, code_sha256=code_hash), weights)


def _with_weights(loaded: LoadedModel, weights: Weights | None) -> LoadedModel:
    if weights is None:
        return loaded
    notes = (*loaded.notes, *weights_note(weights, load_weights(loaded.module, weights)))
    loaded.module.train()  # so that eval() builds anew whatever it had cached from the former weights
    loaded = replace(loaded, name=weights.origin.stem, source=f"{loaded.source} with {weights.origin}", notes=notes)
    return with_history(loaded, weights.origin)


def _saved(source: Source) -> LoadedModel:
    return LoadedModel.from_network(
        source.path.resolve().name, source.spec, load_model(source.path, source.trusted).network
    )


def _in_memory(source: Source) -> LoadedModel:
    if isinstance(source.spec, Network):
        return LoadedModel.from_network("model", "trained by robust-cusp", source.spec)
    if isinstance(source.spec, nn.Module):
        return LoadedModel("model", type(source.spec).__name__, source.spec)
    return LoadedModel("model", "a function", Service(source.spec), access="scores")


# The first that matches decides.
FORMATS = [
    Format(
        "a Hugging Face folder",
        lambda source: any((source.path / file).is_file() for file in ("config.json", ADAPTER_CONFIG)),
        lambda source: _with_weights(load_hugging_face(str(source.path.resolve()), source.spec), source.weights),
        origin="hub",
        takes_other_weights=True,
    ),
    Format("a saved model folder", lambda source: source.path.is_dir(), _saved, origin="ours"),
    Format(
        "an exported .pt2",
        lambda source: source.path.suffix.lower() == ".pt2" and source.path.is_file(),
        partial(_program, load_exported),
    ),
    Format(
        "an .onnx file",
        lambda source: source.path.suffix.lower() == ".onnx" and source.path.is_file(),
        _from_onnx,
    ),
    Format(
        "TorchScript",
        lambda source: is_torchscript(source.path),
        partial(_program, load_torchscript),
        takes_other_weights=True,
    ),
    Format(
        "hf:NAME",
        lambda source: source.spec.startswith("hf:"),
        lambda source: _with_weights(load_hugging_face(source.spec.removeprefix("hf:"), source.spec), source.weights),
        origin="hub",
        takes_other_weights=True,
    ),
    Format("timm:NAME", lambda source: source.spec.startswith("timm:"), _from_hub, True, "hub"),
    Format("torchvision:NAME", lambda source: source.spec.startswith("torchvision:"), _from_hub, True, "hub"),
    Format(
        "FILE.py:FUNCTION (with --weights FILE) or MODULE:FUNCTION",
        lambda source: ":" in source.spec and not source.path.is_file(),
        _built,
        takes_weights=True,
    ),
]


def format_of(spec: Any) -> Format:
    if callable(spec):
        return Format(
            "a module or a function", bool, _in_memory, origin="ours" if isinstance(spec, Network) else "user"
        )
    if not isinstance(spec, str):
        raise InputError(
            "The model must be a torch.nn.Module, a function, anything that --model takes, or a dict of them by name."
        )
    source = Source(spec)
    if found := next((known for known in FORMATS if known.matches(source)), None):
        return found
    cause = "names no function" if source.path.suffix == ".py" else "is not a whole model"
    raise InputError(
        f"--model {spec} {cause if source.path.exists() else 'does not exist'}. "
        f"Give {', '.join(known.title for known in FORMATS)}."
    )


def load_spec(
    spec: Any, weights_file: Path | None = None, trusted: bool = False, weights_key: str | None = None
) -> LoadedModel:
    loaded = format_of(spec).load(Source(spec, weights_file, trusted, weights_key))
    for name, tensor in (*loaded.module.named_parameters(), *loaded.module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"The model's {name} belongs to a lazy layer that has no weights yet. Give --weights, or load them "
                "before passing the model."
            )
    return with_float_twin(loaded)
