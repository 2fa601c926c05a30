"""The features of a network that is not ours: what its last linear layer reads."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def inputs_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    """One for each of its calls inside the block."""
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        yield seen


def classifier_layer(module: nn.Module, run: Callable[[], object], classes: Collection[int]) -> str | None:
    """The name of the last linear layer that `run` calls, if it is called once, and gives a row of so many classes."""
    calls: list[tuple[str, Tensor]] = []
    with ExitStack() as hooks, torch.no_grad():
        for name, layer in module.named_modules():
            if isinstance(layer, nn.Linear):
                hook = layer.register_forward_hook(lambda _, inputs, made, name=name: calls.append((name, made)))
                hooks.enter_context(hook)
        run()
    if not calls:
        return None
    name, made = calls[-1]
    return name if made.ndim == 2 and made.shape[1] in classes and sum(name == one for one, _ in calls) == 1 else None
