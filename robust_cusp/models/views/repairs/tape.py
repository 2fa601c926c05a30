"""A record of every operator that a pass ran, whatever the gradient mode, also inside TorchScript."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from robust_cusp.errors import users_line

T = TypeVar("T")
Key = tuple[Any, ...]


def key_of(tensor: Tensor) -> Key:
    """By its memory, so that a detached tensor is still the same value."""
    storage = tensor.untyped_storage().data_ptr()
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@dataclass(eq=False)
class Value:
    tensor: Tensor
    """As it was at the time, even if it was overwritten later."""
    key: Key
    varies: bool
    """With the inputs."""
    detached_at: str | None

    @property
    def storage(self) -> int:
        return self.key[0]

    @property
    def is_real(self) -> bool:
        return self.tensor.is_floating_point() or self.tensor.is_quantized

    def as_float(self) -> Tensor:
        tensor = self.tensor.dequantize() if self.tensor.is_quantized else self.tensor.detach().float()
        return tensor.clone() if tensor.is_inference() else tensor


@dataclass(eq=False)
class Step:
    operator: Any
    arguments: dict[str, Any]
    inputs: list[Value]
    results: list[Value]
    gradients_off: bool
    place: str

    @property
    def name(self) -> str:
        """The same for the form that works in place."""
        return self.operator.overloadpacket.__name__.strip("_")

    @property
    def in_place(self) -> bool:
        return self.operator._schema.is_mutable and self.operator.overloadpacket.__name__.endswith("_")


def mapped(change: Callable[[Any], Any], kind: type, value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(item, kind) for item in value):
        return [mapped(change, kind, item) for item in value]
    return change(value) if isinstance(value, kind) else value


def _stack() -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(sys._getframe(1)))[::-1]


class Tape(TorchDispatchMode):
    def __init__(self, inputs: Iterable[Tensor], located: bool = False) -> None:
        """With `located`, each step knows the line of the user's code that ran it."""
        super().__init__()
        self.located, self.steps = located, list[Step]()
        self.last_write: dict[int, int] = {}
        """For each storage that was overwritten, the number of the last step that did so."""
        self.views: dict[int, set[Key]] = defaultdict(set)
        self._depth = len(_stack()) - 2 if located else 0
        self._varying = {key_of(tensor)[0] for tensor in inputs}
        self._current: dict[int, list[Value]] = defaultdict(list)
        self._detached: dict[int, str] = {}
        self._alive: list[Tensor] = []  # or another tensor could come to have the same memory

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to import

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs, inputs = operator._schema.arguments, kwargs or {}, list[Value]()
        place = users_line(_stack()[self._depth :]) if self.located else ""
        given = {parameter.name: value for parameter, value in zip(schema, args, strict=False)} | kwargs
        arguments = {name: mapped(lambda one: self._seen(one, inputs), Tensor, value) for name, value in given.items()}
        for parameter in schema if operator._schema.is_mutable else ():
            if parameter.alias_info and parameter.alias_info.is_write and parameter.name in arguments:
                mapped(self._before_writing, Value, arguments[parameter.name])

        result = operator(*args, **kwargs)
        step = Step(operator, arguments, inputs, [], not torch.is_grad_enabled(), place)
        made = [one for one in (result if isinstance(result, list | tuple) else [result]) if isinstance(one, Tensor)]
        # A short list that enters from NumPy or Python is a constant, such as a mean or a prior.
        if any(value.varies for value in inputs) or (step.name == "lift_fresh" and result.ndim > 1):
            self._varying.update(key_of(tensor)[0] for tensor in made if tensor.numel())
        for tensor in made:
            self._seen(tensor, step.results)
        if step.name == "detach":
            self._detached[id(result)] = place
        elif made:
            self.steps.append(step)
        return result

    def _seen(self, tensor: Tensor, among: list[Value]) -> Value:
        key = key_of(tensor)
        among.append(value := Value(tensor, key, key[0] in self._varying, self._detached.get(id(tensor))))
        self._alive.append(tensor)
        self._current[value.storage].append(value)
        self.views[value.storage].add(key)
        return value

    def _before_writing(self, target: Value) -> None:
        self.last_write[target.storage], copies = len(self.steps), {}
        for value in self._current.pop(target.storage, ()):
            if value.key not in copies:
                copies[value.key] = value.tensor.detach().clone()
            value.tensor = copies[value.key]


def recorded(work: Callable[[], T], inputs: Iterable[Tensor], located: bool = False) -> tuple[T, Tape]:
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # its fused operators have no gradient
    try:
        with torch.enable_grad(), Tape(inputs, located) as tape:
            return work(), tape
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
