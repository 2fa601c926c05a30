"""CUDA graphs. A small training step takes a GPU less time to run than Python needs to launch its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robust_cusp.runtime.devices import is_out_of_memory


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Graphed:
    """Runs `step` once for each shape of its arguments, then captures it, and from then on replays its kernels.

    The arguments are tensors, None, or numbers, which `step` gets as tensors. It must work in place, keep nothing
    that it allocates after its first run, even if it fails, and never wait for the device.
    """

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self.step, self.device, self.fits = step, device, True
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.inputs: dict[Any, list[Any]] = {}
        self.graphs: dict[Any, torch.cuda.CUDAGraph] = {}

    def __call__(self, *arguments: Tensor | float | None) -> None:
        shapes = tuple(one.shape if isinstance(one, Tensor) else one is None for one in arguments)
        if is_new := shapes not in self.inputs:
            self.inputs[shapes] = [None if one is None else self._room_for(one) for one in arguments]
        for held, given in zip(inputs := self.inputs[shapes], arguments, strict=True):
            if given is not None:
                held.copy_(given) if isinstance(given, Tensor) else held.fill_(given)
        with torch.cuda.device(self.device):
            if self.fits and not is_new and shapes not in self.graphs:
                self._capture(shapes)
            if shapes in self.graphs:
                self.graphs[shapes].replay()
                return
            # On the stream that will capture it, for which the libraries now set up their workspaces.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)

    def _room_for(self, argument: Tensor | float) -> Tensor:
        return torch.empty_like(argument) if isinstance(argument, Tensor) else torch.empty((), device=self.device)

    def _capture(self, shapes: Any) -> None:
        try:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self.pool, self.stream):
                self.step(*self.inputs[shapes])
            self.graphs[shapes] = graph
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.fits, self.graphs = False, {}
