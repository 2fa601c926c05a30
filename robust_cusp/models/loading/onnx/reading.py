"""Reading an ONNX file with its weights, and making it a graph from images alone to tensors."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from robust_cusp.errors import InputError
from robust_cusp.models.loading.onnx import nodes

_SWITCHES = {re.compile(r"keep_?prob"): 1, re.compile(r"training|phase_train|learning_phase"): 0}
"""Further inputs that only training needs, with their values for inference."""


def read_model(path: Path) -> onnx.ModelProto:
    model = onnx.load(path, load_external_data=False)
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
        place = {entry.key: entry.value for entry in tensor.external_data}
        with _data_file(path, place["location"]).open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            tensor.raw_data = file.read(int(place.get("length", -1)))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in nodes.of_model(model):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)


def _data_file(path: Path, location: str) -> Path:
    """A name in the file cannot leave its folder. A link can, but only into a store of blobs such as Hugging Face's, or
    if the model is such a link too."""
    named, file = PureWindowsPath(location), path.parent / location  # which knows both kinds of slash
    if named.anchor or ".." in named.parts:
        raise InputError(f"{path} names the data file {location!r}, which lies outside its folder. That is never read.")
    if not file.is_file():
        raise InputError(f"{path} has its weights in {location}, which is missing: keep that beside it.")
    target = file.resolve()
    if not (target.is_relative_to(path.parent.resolve()) or target.parent.name == "blobs" or path.is_symlink()):
        raise InputError(f"{file} is a link that leaves the model's folder. Copy the data file there.")
    return file


def image_input(model: onnx.ModelProto, path: Path) -> tuple[onnx.ValueInfoProto, list[str]]:
    """With notes on the other inputs, which become constants."""
    graph, notes = model.graph, []
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    for value in inputs[:]:
        kind = value.type.tensor_type
        fixed = next((fixed for name, fixed in _SWITCHES.items() if name.search(value.name.lower())), None)
        if fixed is not None and len(kind.shape.dim) <= 1 and len(inputs) > 1:
            constant = np.full([1] * len(kind.shape.dim), fixed, helper.tensor_dtype_to_np_dtype(kind.elem_type))
            graph.initializer.append(numpy_helper.from_array(constant, value.name))
            notes.append(f"Its input {value.name} is set to {fixed}, as for inference.")
            inputs.remove(value)
    if len(inputs) != 1:
        raise InputError(
            f"{path} has the inputs {', '.join(value.name for value in inputs) or '(none)'}, and must take the images "
            "alone. Export it with the others as constants, or call it in a function that is given as FILE.py:FUNCTION."
        )
    return inputs[0], notes


def without_maps(model: onnx.ModelProto) -> tuple[str, ...]:
    """An output that pairs each class with its score becomes the scores. Returns those classes, unless they are the
    numbers from 0."""
    names: tuple[str, ...] = ()
    for node in (node for node in model.graph.node if node.op_type == "ZipMap"):
        classes = helper.get_attribute_value(node.attribute[0])
        if classes != list(range(len(classes))):
            names = tuple(name.decode() if isinstance(name, bytes) else str(name) for name in classes)
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
    # What follows from the maps changes its type with them.
    for value in (*model.graph.output, *model.graph.value_info):
        if value.type.sequence_type.elem_type.HasField("map_type"):
            value.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return names
