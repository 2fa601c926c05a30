"""Other ways to run a backward pass that raises an error. All give the true gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor


@dataclass(frozen=True)
class Backward:
    whole_graph: bool = False
    """Re-entrant checkpointing refuses `autograd.grad`."""
    copies: bool = False
    """For a model that overwrites a tensor which its backward pass needs."""
    no_cudnn: bool = False
    """cuDNN differentiates its recurrent layers in training mode only."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the forward pass."""
        with ExitStack() as stack:
            if self.copies:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy, lambda saved: saved))
            if self.no_cudnn:
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            yield

    def gradient(self, total: Tensor, images: Tensor, keep_graph: bool) -> Tensor | None:
        if not self.whole_graph:
            return torch.autograd.grad(total, images, retain_graph=keep_graph, allow_unused=True)[0]
        images.grad = None
        total.backward(retain_graph=keep_graph)
        return images.grad


def _copy(saved: Tensor) -> Tensor:
    return saved.detach().clone()


WAYS = [Backward(*switches) for switches in sorted(product((False, True), repeat=3), key=sum)]
"""The plainest first."""
