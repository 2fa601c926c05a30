"""Working on a user's own module, which may not survive a copy, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Inside, the module holds frozen copies of its weights. Afterwards it has its own back, and every attribute."""
    copies: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    with ExitStack() as undo:
        for layer in module.modules():
            if isinstance(layer, torch.jit.ScriptModule) and hasattr(layer, "training"):  # which it keeps in C++
                undo.callback(setattr, layer, "training", layer.training)
            for value in (vars(layer), *vars(layer).values()):
                _remember(value, undo)
            tables: list[Any] = [layer._parameters, layer._buffers]
            for table, name, tensor in [(own, *entry) for own in tables for entry in own.items()]:
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    undo.callback(setitem, table, name, tensor)
                    table[name] = copies.setdefault(id(tensor), _frozen_copy(tensor))
        yield


def _frozen_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy


def _remember(value: Any, undo: ExitStack) -> None:
    """Contents are put back into the same object, since a hook may hold on to it."""
    if isinstance(value, dict | set):
        undo.callback(value.update, value.copy())
        undo.callback(value.clear)
    elif isinstance(value, list):
        undo.callback(setitem, value, slice(None), value.copy())
    elif isinstance(value, Tensor) and not value.requires_grad and not value.is_inference():
        before, version = value.clone(), value._version
        undo.callback(lambda: value._version == version or value.resize_as_(before).copy_(before))


def put_in_eval_mode(module: nn.Module) -> None:
    """By its own `eval()`, which may build caches or keep dropout on."""
    for layer in module.modules():
        if isinstance(layer, torch.fx.GraphModule):  # an exported program has no modes, and stubs that say so
            for stub in ("train", "eval"):
                vars(layer).pop(stub, None)
    module.eval()
