"""Loading an ONNX file, and giving it a copy in torch once that has been held to onnxruntime."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.callables import Service
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.loading.onnx.input_form import InputForm
from robust_cusp.models.loading.onnx.metadata import with_metadata
from robust_cusp.models.loading.onnx.operators.common import Unsupported
from robust_cusp.models.loading.onnx.reading import image_input, read_model, without_maps
from robust_cusp.models.loading.onnx.session import Session
from robust_cusp.models.loading.onnx.torch_copy import TorchCopy
from robust_cusp.models.loading.onnx.verification import difference, is_quantised
from robust_cusp.models.reading import as_output, choose_output

_VERIFIED_IMAGES, _NOISE = 3, 0.05


def load_onnx(path: Path) -> LoadedModel:
    try:
        model = read_model(path)
        images, notes = image_input(model, path)
        class_names = without_maps(model)
        session = Session(model, path, form := InputForm(images, model.graph.output))
    except InputError:
        raise
    except Exception as error:  # the two libraries have many kinds
        raise InputError(f"{path} cannot be loaded as ONNX ({first_line(error)}).") from error
    if not (session.outputs or session.text_outputs):
        raise InputError(f"{path} gives neither scores nor labels: none of its outputs is a tensor.")
    checksum = hashlib.sha256()
    for part in (*model.graph.node, *model.graph.initializer, *model.functions):
        checksum.update(part.SerializeToString())
    if form.in_bytes:
        notes.append("Its input is bytes, so pixels are rounded to 255 levels.")
    loaded = LoadedModel(path.stem, str(path), session, class_names=class_names, checksum=checksum.hexdigest())
    loaded = with_metadata(replace(loaded, notes=tuple(notes)), model, form)
    if not session.outputs:
        return replace(loaded, forward=Service(session.class_names), access="labels")
    return replace(loaded, settle=partial(_settled, session))


@torch.no_grad()
def _settled(session: Session, loaded: LoadedModel, images: Tensor, labels: Tensor) -> LoadedModel:
    normalised = replace(loaded, forward=nn.Identity()).on_pixels(torch.device("cpu"))
    output = choose_output(session(normalised(images[:2])), len(images[:2]), loaded.output)
    if session.form.is_flat and images.shape[1] > 1:
        _choose_layout(session, normalised(images), labels, output)
    if session.form.channels_last:
        loaded = replace(loaded, notes=(*loaded.notes, "Its input is read as having the channels last."))
    # With a little noise, as under attack: an even background would hide many a fault.
    tried = images[:_VERIFIED_IMAGES]
    tried = torch.lerp(tried, torch.rand(tried.shape, generator=torch.Generator().manual_seed(0)), _NOISE)
    return _with_copy(replace(loaded, settle=None), session, normalised(tried), output)


def _choose_layout(session: Session, images: Tensor, labels: Tensor, output: str) -> None:
    """Whichever gets more images right."""
    right = {}
    for channels_last in (False, True):
        session.form.channels_last = channels_last
        answers = as_output(session(images), output, images, labels=max(2, int(labels.max()) + 1)).prediction
        right[channels_last] = int((answers == labels).sum())
    session.form.channels_last = right[True] > right[False]


def _with_copy(loaded: LoadedModel, session: Session, images: Tensor, output: str) -> LoadedModel:
    try:
        copy = TorchCopy(session, output or session.outputs[0])
        fault = difference(session, copy, images, output)
    except Unsupported as lack:
        fault = f"its copy in torch lacks {lack}"
    except Exception as error:  # in the part that is computed once
        fault = f"its copy in torch fails ({first_line(error)})"
    if fault:
        return replace(loaded, access="scores", notes=(*loaded.notes, f"It is attacked as a black box, since {fault}."))
    kind = "quantised" if is_quantised(session.model) else "rounding" if session.form.in_bytes else "converted"
    return replace(loaded, twin=(kind, copy))
