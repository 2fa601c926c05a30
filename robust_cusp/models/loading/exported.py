"""Programs saved by `torch.export.save` or `torch.jit.save`."""

import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map

from robust_cusp.errors import InputError, first_line


class AnyBatchSize(nn.Module):
    """An exported program takes only the batch sizes it was exported for, so others are padded or split."""

    def __init__(self, program: ExportedProgram, fewest: int, most: int) -> None:
        super().__init__()
        self.program, self.fewest, self.most = program.module(), fewest, most
        # A function, because a deep copy of this module passes those by.
        self._module_on = lambda device: move_to_device_pass(program, device).module()

    def move_to(self, device: torch.device) -> None:
        """`to` moves the weights, but not the constants and devices that exporting wrote into the graph."""
        self.program = self._module_on(device)

    def forward(self, images: Tensor) -> object:
        return in_allowed_batches(self.program, images, self.fewest, self.most)


def in_allowed_batches(forward: Callable[[Tensor], object], images: Tensor, fewest: int, most: float) -> object:
    def run(batch: Tensor) -> object:
        padding = batch[:1].expand(max(0, fewest - len(batch)), *batch.shape[1:])
        return tree_map(lambda rows: rows[: len(batch)], forward(torch.cat([batch, padding])))

    return tree_map(lambda *parts: torch.cat(parts), *map(run, images.split(int(min(most, len(images))))))


def _require_trust(path: Path, trusted: bool) -> None:
    if not trusted:
        raise InputError(f"{path} can hold pickled code, which loading would run. If you trust it, add --trust-model.")


def load_torchscript(path: Path, trusted: bool) -> nn.Module:
    _require_trust(path, trusted)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.load(path, map_location="cpu")
    except Exception as error:
        raise InputError(f"{path} cannot be loaded as TorchScript ({first_line(error)}). Save it again.") from error


def load_exported(path: Path, trusted: bool) -> nn.Module:
    _require_trust(path, trusted)
    # torch logs a traceback for a damaged file before it raises.
    logger = logging.getLogger("torch.export")
    disabled, logger.disabled = logger.disabled, True
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise InputError(
            f"{path} is not an exported program ({first_line(error)}). Save it with torch.export.save."
        ) from error
    finally:
        logger.disabled = disabled
    first_input = program.graph_signature.user_inputs[0]
    batch = next(node for node in program.graph.nodes if node.name == first_input).meta["val"].shape[0]
    if isinstance(batch, int):
        return AnyBatchSize(program, batch, batch)
    allowed = program.range_constraints[batch.node.expr]
    return AnyBatchSize(program, int(allowed.lower), int(min(allowed.upper, sys.maxsize)))
