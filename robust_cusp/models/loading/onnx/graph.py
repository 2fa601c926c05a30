"""An ONNX graph as a torch module, which computes in float32."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto
from torch import Tensor, nn

from robust_cusp.models.loading.onnx import nodes
from robust_cusp.models.loading.onnx.operators.common import Context, Operator, Unsupported
from robust_cusp.models.loading.onnx.operators.table import OPERATORS

_CACHED_BODIES = 16


@dataclass(frozen=True)
class Scope:
    """What gives a node its meaning."""

    opset: int
    functions: Mapping[str, FunctionProto] = field(default_factory=dict)
    types: Mapping[str, int] = field(default_factory=dict)
    rounds: bool = False
    """As in `Context`."""

    @classmethod
    def of(cls, model: ModelProto, rounds: bool = False) -> "Scope":
        graph = model.graph
        functions = {f"{one.domain}.{one.name}": one for one in model.functions}
        types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        constants = (node for node in graph.node if node.op_type == "Constant")
        types |= {node.output[0]: node.attribute[0].t.data_type for node in constants}
        return cls(_opset_of(model, 1), functions, types, rounds)

    def operator(self, node: NodeProto) -> Operator:
        """It takes `nodes.inputs_of(node)`."""
        kind = nodes.kind_of(node)
        if kind == "If":
            return _Branches(node, self)
        if kind in self.functions:
            return _Call(node, self, lambda inputs: self.functions[kind])
        if kind not in OPERATORS:
            return _Call(node, self, partial(nodes.standard_body, node, nodes.schema_with_a_body(node, self.opset)))
        attributes, parameters = nodes.attributes_of(node), inspect.signature(OPERATORS[kind]).parameters.values()
        named = {one.name for one in parameters if one.kind == one.KEYWORD_ONLY}
        # One that hands its attributes on fails when it is run.
        if not any(one.kind == one.VAR_KEYWORD for one in parameters) and (unknown := attributes.keys() - named):
            raise Unsupported(f"the attribute {min(unknown)} of its operator {node.op_type}")
        if "context" in named:
            types = tuple(self.types.get(name) for name in node.input)
            outputs = max(place for place, name in enumerate(node.output, 1) if name)
            attributes["context"] = Context(self.opset, outputs, types, self.rounds)
        return partial(OPERATORS[kind], **attributes)


def _opset_of(owner: ModelProto | FunctionProto, default: int) -> int:
    return next((entry.version for entry in owner.opset_import if entry.domain in nodes.STANDARD_DOMAINS), default)


@dataclass(frozen=True)
class Step:
    operator: Operator
    inputs: list[str]
    outputs: list[str]
    kind: str


class Graph(nn.Module):
    def __init__(self, graph: GraphProto, scope: Scope, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Raises `Unsupported`. Whatever depends on no input is computed now."""
        super().__init__()
        self.inputs, self.outputs, self.steps = list(inputs), list(outputs), list[Step]()
        needed = nodes.in_order(graph.node, outputs)
        used = {name for node in needed for name in nodes.inputs_of(node)} | set(outputs)
        constants: dict[str, Any] = {one.name: nodes.as_tensor(one) for one in graph.initializer if one.name in used}
        levels = {node.output[0] for node in needed if node.op_type == "QuantizeLinear"}
        for node in needed:
            names = nodes.inputs_of(node)
            if all(not name or name in constants for name in names):
                operator = replace(scope, rounds=True).operator(node)
                made = named(node.output, operator(*map(constants.get, names)))
                if all(isinstance(value, Tensor) for value in made.values()):
                    constants |= made
                    continue
            # torch's exporter casts levels to their own type, which here would round them.
            operator = OPERATORS["Identity"] if node.op_type == "Cast" and names[0] in levels else scope.operator(node)
            self.steps.append(Step(operator, names, list(node.output), nodes.kind_of(node)))
        self.last_use = {name: number for number, step in enumerate(self.steps) for name in step.inputs}
        self.last_use |= dict.fromkeys(["", *outputs], len(self.steps))
        self.constants = [name for name in self.last_use if name in constants]
        for number, name in enumerate(self.constants):
            self.register_buffer(f"constant{number}", constants[name])

    def forward(self, *given: Any, adjust: Callable[[Step, list[Any]], list[Any]] | None = None) -> tuple[Any, ...]:
        """`adjust` may change a step's inputs."""
        values = dict(zip(self.constants, self._buffers.values(), strict=True))
        values |= {"": None} | dict(zip(self.inputs, given, strict=False))
        for number, step in enumerate(self.steps):
            inputs = [values[name] for name in step.inputs]
            values |= named(step.outputs, step.operator(*(adjust(step, inputs) if adjust else inputs)))
            for name in {name for name in step.inputs if self.last_use[name] == number}:
                del values[name]
        return tuple(values[name] for name in self.outputs)


def named(names: Sequence[str], results: Any) -> dict[str, Any]:
    """A tuple holds several outputs. A list is one, of the kind that ONNX calls a sequence."""
    made = results if isinstance(results, tuple) else (results,)
    return {name: result for name, result in zip(names, made, strict=False) if name}


def _on_device_of(graph: Graph, inputs: Sequence[Any]) -> Graph:
    """On the device of the inputs."""
    return next((graph.to(one.device) for one in inputs if isinstance(one, Tensor)), graph)


class _Call:
    """A node that stands for a function: one that the file brings, or the body that ONNX defines for the operator."""

    def __init__(self, node: NodeProto, scope: Scope, body: Callable[[Sequence[Any]], FunctionProto]) -> None:
        self.node, self.scope, self.body = node, replace(scope, types={}), body
        self.graphs: dict[tuple[Any, ...], Graph] = {}

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        form = tuple((one.shape, one.dtype, one.device) for one in inputs if isinstance(one, Tensor))
        if form not in self.graphs:
            if len(self.graphs) == _CACHED_BODIES:
                del self.graphs[next(iter(self.graphs))]
            body = self.body(inputs)
            graph, scope = nodes.as_graph(body, self.node), replace(self.scope, opset=_opset_of(body, self.scope.opset))
            self.graphs[form] = _on_device_of(
                Graph(graph, scope, body.input, [one.name for one in graph.output]), inputs
            )
        return self.graphs[form](*inputs)


class _Branches:
    """Each is built when it is first taken, since that for training may hold what the copy lacks."""

    def __init__(self, node: NodeProto, scope: Scope) -> None:
        self.outer, self.scope, self.branches = nodes.inputs_of(node)[1:], scope, nodes.attributes_of(node)
        self.graphs: dict[str, Graph] = {}

    def __call__(self, condition: Tensor, *outer: Any) -> tuple[Any, ...]:
        name = "then_branch" if condition else "else_branch"
        if name not in self.graphs:
            branch = self.branches[name]
            self.graphs[name] = Graph(branch, self.scope, self.outer, [one.name for one in branch.output])
        return _on_device_of(self.graphs[name], outer)(*outer)
