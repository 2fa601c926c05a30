"""Working on a user's own module, which may not survive a copy, and leaving it as it was."""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import is_not, setitem
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CONTAINERS = (OrderedDict, dict, list, set, deque)
# A module may hold its whole trainer and data, which running it does not change.
_DEEPEST, _MOST_OBJECTS, _LARGEST_ARRAY = 6, 1_000_000, 10_000_000


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Inside, the module holds frozen copies of its weights. Afterwards it has its own back, and every attribute."""
    copies: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    with ExitStack() as undo:
        _remember(module, undo)
        for layer in module.modules():
            if isinstance(layer, torch.jit.ScriptModule) and hasattr(layer, "training"):  # which it keeps in C++
                undo.callback(setattr, layer, "training", layer.training)
            tables: list[Any] = [layer._parameters, layer._buffers]
            for table, name, tensor in [(own, *entry) for own in tables for entry in own.items()]:
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    undo.callback(setitem, table, name, tensor)
                    table[name] = copies.setdefault(id(tensor), _frozen_copy(tensor))
        yield


def _frozen_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy


def _remember(module: nn.Module, undo: ExitStack) -> None:
    """Whatever the module holds, nearest first. Contents go back into the same objects, which a hook may hold on to."""
    waiting, seen = deque[tuple[Any, int]]((layer, 0) for layer in module.modules()), set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        value, depth = waiting.popleft()
        if id(value) in seen or depth > _DEEPEST:
            continue
        seen.add(id(value))
        inside: list[Any] = []
        if kind := next((kind for kind in _CONTAINERS if isinstance(value, kind)), None):
            inside = _members(value)
            undo.callback(_refill, kind, value, inside)
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.size < _LARGEST_ARRAY:
            undo.callback(np.copyto, value, value.copy())
        elif isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                _remember_tensor(value, undo)
        elif _is_plain_object(value):
            inside = [vars(value)]
        waiting.extend((member, depth + 1) for member in inside if not isinstance(member, str | int | float | None))


def _members(container: Any) -> list[Any]:
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _refill(kind: Any, container: Any, members: list[Any]) -> None:
    """Through the base class, whose methods a subclass may forbid."""
    now = _members(container)
    if len(now) != len(members) or any(map(is_not, now, members)):
        kind.clear(container)
        if isinstance(container, dict):
            for key, value in zip(members[::2], members[1::2], strict=True):
                kind.__setitem__(container, key, value)
        else:
            (kind.update if kind is set else kind.extend)(container, members)


def _remember_tensor(value: Tensor, undo: ExitStack) -> None:
    if not (value.requires_grad or nn.parameter.is_lazy(value) or value.is_inference()):
        before, version = value.clone(), value._version
        undo.callback(lambda: value._version == version or value.resize_as_(before).copy_(before))


def _is_plain_object(value: Any) -> bool:
    """Not Python's own machinery: a thread, a logger or a class has a life beyond the model."""
    is_foreign = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return hasattr(value, "__dict__") and (
        isinstance(value, SimpleNamespace) or not (is_foreign or isinstance(value, type))
    )


def put_in_eval_mode(module: nn.Module) -> None:
    """By its own `eval()`, which may build caches or keep dropout on."""
    for layer in module.modules():
        if isinstance(layer, torch.fx.GraphModule):  # an exported program has no modes, and stubs that say so
            for stub in ("train", "eval"):
                vars(layer).pop(stub, None)
    module.eval()


@contextmanager
def lent(module: nn.Module) -> Iterator[Tensor | None]:
    """For a short while, with no copy: in eval mode and frozen. Yields its first float weight, if it has any."""
    modes = {layer: getattr(layer, "training", False) for layer in module.modules()}
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    learning = [weight for weight in weights if weight.requires_grad]
    switched = any(modes.values())
    try:
        for weight in learning:
            weight.requires_grad_(False)
        if switched:
            put_in_eval_mode(module)
        yield next(iter(weights), None)
    finally:
        for weight in learning:
            weight.requires_grad_()
        if switched:
            module.train(modes[module])
            for layer in (layer for layer, mode in modes.items() if layer.training != mode):
                layer.training = modes[layer]
