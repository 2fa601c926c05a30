"""Reading a graph's nodes: their names, attributes and order, and the bodies that ONNX defines for some operators."""

import re
from collections.abc import Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, defs, helper
from torch import Tensor

from robust_cusp.models.loading.onnx.operators.common import Unsupported, from_array

STANDARD_DOMAINS = ("", "ai.onnx")


def kind_of(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def described(node: NodeProto) -> str:
    return f"{node.name or node.output[0]!r} ({node.op_type})"


def as_tensor(proto: TensorProto) -> Tensor:
    return from_array(onnx.numpy_helper.to_array(proto))


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """By their names in snake case."""
    found = {}
    for attribute in node.attribute:
        value, name = helper.get_attribute_value(attribute), re.sub("(?<=[a-z])(?=[A-Z])", "_", attribute.name).lower()
        found[name] = as_tensor(value) if isinstance(value, TensorProto) else value
        if isinstance(value, bytes):
            found[name] = value.decode()
    return found


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def of_model(model: onnx.ModelProto) -> Iterator[NodeProto]:
    """Also those in its functions."""
    return all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])


def outer_names(graph: GraphProto) -> list[str]:
    """What a subgraph takes from the graph around it."""
    own = {one.name for one in (*graph.input, *graph.initializer)} | {
        name for node in graph.node for name in node.output
    }
    used = [*(name for node in graph.node for name in inputs_of(node)), *(output.name for output in graph.output)]
    return sorted(set(used) - own - {""})


def inputs_of(node: NodeProto) -> list[str]:
    return [*node.input, *(name for graph in subgraphs(node) for name in outer_names(graph))]


def in_order(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Those that the outputs need, each after its inputs. Some converters leave them unsorted."""
    maker = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    waiting = [maker[name] for name in outputs if name in maker]
    while waiting:
        if (number := waiting.pop()) not in needs:
            needs[number] = [maker[name] for name in inputs_of(nodes[number]) if name in maker]
            waiting += needs[number]
    is_sorted = all(earlier < number for number in needs for earlier in needs[number])
    return [nodes[number] for number in (sorted(needs) if is_sorted else TopologicalSorter(needs).static_order())]


def schema_with_a_body(node: NodeProto, opset: int) -> defs.OpSchema:
    """That of the graph's opset or, since many bodies were written later than their operators, the newest."""
    for version in (opset, defs.onnx_opset_version()):
        if node.domain in STANDARD_DOMAINS and defs.has(node.op_type, version):
            schema = defs.get_schema(node.op_type, version)
            knows_attributes = all(attribute.name in schema.attributes for attribute in node.attribute)
            if knows_attributes and (schema.has_function or schema.has_context_dependent_function):
                return schema
    raise Unsupported(f"its operator {node.op_type}")


def standard_body(node: NodeProto, schema: defs.OpSchema, inputs: Sequence[Tensor | None]) -> FunctionProto:
    """Some depend on the types and shapes of the inputs."""
    if schema.has_context_dependent_function:
        types = [_type_of(one).SerializeToString() for one in inputs]
        body = FunctionProto.FromString(schema.get_context_dependent_function(node.SerializeToString(), types))
    else:
        body = schema.function_body
    if not body.node:
        raise Unsupported(f"this form of its operator {node.op_type}")
    body.attribute_proto.extend(one.default_value for one in schema.attributes.values() if one.default_value.name)
    return body


def _type_of(values: Tensor | None) -> onnx.TypeProto:
    if values is None:
        return onnx.TypeProto()
    kind = helper.np_dtype_to_tensor_dtype(values.new_empty(0, device="cpu").numpy().dtype)
    return helper.make_tensor_type_proto(kind, values.shape)


def as_graph(body: FunctionProto, call: NodeProto) -> GraphProto:
    """With the call's attributes filled in, and without the inputs and outputs that it leaves out."""
    given = {attribute.name: attribute for attribute in (*body.attribute_proto, *call.attribute)}
    absent = {
        name for name, passed in zip(body.input, [*call.input, *[""] * len(body.input)], strict=False) if not passed
    }
    graph = GraphProto(node=body.node)
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in body.input)
    wanted = zip(body.output, call.output, strict=False)
    graph.output.extend(onnx.ValueInfoProto(name=name if is_used else "") for name, is_used in wanted)
    for node in all_nodes(graph.node):
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in [one for one in node.attribute if one.ref_attr_name]:
            if (source := given.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(source)
                attribute.name = name
    return graph
