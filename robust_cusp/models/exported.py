"""Programs saved by `torch.export.save`."""

import logging
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from robust_cusp.errors import InputError, first_line


class AnyBatchSize(nn.Module):
    """An exported program takes only the batch sizes it was exported for, so others are padded or split."""

    def __init__(self, program: nn.Module, fewest: int, most: int) -> None:
        super().__init__()
        self.program, self.fewest, self.most = program, fewest, most

    def forward(self, images: Tensor) -> object:
        def run(batch: Tensor) -> object:
            padding = batch[:1].expand(max(0, self.fewest - len(batch)), -1, -1, -1)
            return tree_map(lambda rows: rows[: len(batch)], self.program(torch.cat([batch, padding])))

        return tree_map(lambda *parts: torch.cat(parts), *(run(batch) for batch in images.split(self.most)))


def load_exported(path: Path, trusted: bool) -> nn.Module:
    if not trusted:
        raise InputError(f"{path} can hold pickled code, which loading would run. If you trust it, add --trust-model.")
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
        return AnyBatchSize(program.module(), batch, batch)
    allowed = program.range_constraints[batch.node.expr]
    return AnyBatchSize(program.module(), int(allowed.lower), int(min(allowed.upper, sys.maxsize)))
