"""Operators that make tensors, or move values about without changing them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.loading.onnx.operators.common import Context, Operator, chosen, listed

_REDUCTIONS = {"none": None, "add": "sum", "mean": "mean", "mul": "prod", "max": "amax", "min": "amin"}


def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    given = next(one for one in (value, value_float, value_floats, value_int, value_ints) if one is not None)
    return torch.as_tensor(given, dtype=None if value_ints is None else torch.int64)


def _filled(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).to(shape.device).expand(shape.tolist())


def _range(start: Tensor, stop: Tensor, step: Tensor, *, stash_type: int = 1) -> Tensor:
    count = max(0, math.ceil((stop.item() - start.item()) / step.item()))
    return (start + step * torch.arange(count, device=start.device)).to(start.dtype)


def _reshape(values: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sides = shape.tolist()
    return values.reshape(sides if allowzero else [side or values.shape[axis] for axis, side in enumerate(sides)])


def _squeeze(values: Tensor, given_axes: Any = None, *, axes: Any = None) -> Tensor:
    return values.squeeze(listed(given_axes, axes) or list(range(values.ndim)))


def _unsqueeze(values: Tensor, given_axes: Any = None, *, axes: Any = None) -> Tensor:
    axes = listed(given_axes, axes)
    return reduce(Tensor.unsqueeze, sorted(axis % (values.ndim + len(axes)) for axis in axes), values)


def _slice(values: Tensor, *inputs: Any, starts: Any = None, ends: Any = None, axes: Any = None) -> Tensor:
    starts, ends, axes, steps = map(listed, (*inputs, None, None, None, None), (starts, ends, axes, None))
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = values.shape[axis]
        kept = range(size)[max(start, -size) : end : step]
        if step < 0:  # which torch cannot take
            values, kept = values.flip(axis), range(size - 1 - kept.start, size - 1 - kept.stop, -step)
        values = values[(slice(None),) * (axis % values.ndim) + (slice(kept.start, kept.stop, kept.step),)]
    return values


def _split(
    values: Tensor, sizes: Any = None, *, context: Context, axis: int = 0, split: Any = None, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    size, parts = values.shape[axis], num_outputs or context.outputs
    ends = np.minimum(math.ceil(size / parts) * np.arange(parts + 1), size)
    return values.split(listed(sizes, split) or np.diff(ends).tolist(), axis)


def _split_to_list(values: Tensor, sizes: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if sizes is None:
        return list(values.split(1, axis) if keepdims else values.unbind(axis))
    return list(values.split(sizes.tolist(), axis))


def padded(values: Tensor, before: Sequence[int], after: Sequence[int], filling: float = 0) -> Tensor:
    """On the last axes."""
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return functional.pad(values, sides, value=filling) if any(sides) else values


def _pad(
    values: Tensor,
    widths: Any = None,
    filling: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
    pads: Any = None,
    value: float = 0,
) -> Tensor:
    pads, axes = listed(widths, pads), listed(axes, range(values.ndim))
    before, after = np.zeros((2, values.ndim), int)
    before[axes], after[axes] = pads[: len(axes)], pads[len(axes) :]
    if mode == "constant":  # negative widths cut, perhaps into what the other side adds
        filling = value if filling is None else filling.item()
        grown = padded(values, before.clip(0).tolist(), after.clip(0).tolist(), filling)
        return padded(grown, before.clip(max=0).tolist(), after.clip(max=0).tolist())
    numpy_mode = chosen("mode", mode, {"reflect": "reflect", "edge": "edge", "wrap": "wrap"})
    for axis in np.flatnonzero(before | after).tolist():
        kept = np.arange(max(0, -before[axis]), values.shape[axis] + min(0, after[axis]))
        places = np.pad(kept, (max(0, before[axis]), max(0, after[axis])), numpy_mode)
        values = values.index_select(axis, torch.from_numpy(places).to(values.device))
    return values


def _gather(values: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return values[(slice(None),) * (axis % values.ndim) + (indices.long(),)]


def _gather_slices(values: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows = [
        torch.arange(side, device=values.device).view(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, side in enumerate(values.shape[:batch_dims])
    ]
    return values[(*rows, *indices.long().unbind(-1))]


def _scatter_elements(
    values: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices, how = indices.long() % values.shape[axis], chosen("reduction", reduction, _REDUCTIONS)
    return values.scatter_reduce(axis, indices, updates, how) if how else values.scatter(axis, indices, updates)


def _scatter_slices(values: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    leading = values.shape[: indices.shape[-1]]
    rows = torch.arange(math.prod(leading), device=values.device).view(leading)[indices.long().unbind(-1)].view(-1, 1)
    table = values.reshape(math.prod(leading), -1)
    updates = updates.reshape(len(rows), table.shape[1])
    return _scatter_elements(table, rows.expand_as(updates), updates, reduction=reduction).view(values.shape)


def _one_hot(indices: Tensor, depth: Tensor, off_and_on: Tensor, *, axis: int = -1) -> Tensor:
    classes, places = torch.arange(int(depth), device=indices.device), indices.long()[..., None]
    return off_and_on[((places == classes) | (places == classes - len(classes))).long()].movedim(-1, axis)


def _triangle(values: Tensor, diagonal: Any = 0, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(values, int(diagonal or 0))


SHAPES: dict[str, Operator] = {
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConcatFromSequence": lambda parts, *, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Expand": lambda values, shape: values.expand(torch.broadcast_shapes(values.shape, tuple(shape.tolist()))),
    "Flatten": lambda values, *, axis=1: values.reshape(math.prod(values.shape[:axis]), math.prod(values.shape[axis:])),
    "Gather": _gather,
    "GatherElements": lambda values, indices, *, axis=0: values.gather(axis, indices.long() % values.shape[axis]),
    "GatherND": _gather_slices,
    "Identity": lambda values: values,
    "NonZero": lambda values: values.nonzero().T,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_slices,
    "SequenceAt": lambda parts, place: parts[int(place)],
    "SequenceConstruct": lambda *parts: list(parts),
    "Shape": lambda values, *, start=0, end=None: values.new_tensor(values.shape[start:end], dtype=torch.int64),
    "Size": lambda values: values.new_tensor(values.numel(), dtype=torch.int64),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_list,
    "Squeeze": _squeeze,
    "Tile": lambda values, times: values.tile(times.tolist()),
    "Transpose": lambda values, *, perm=None: values.permute(perm or list(range(values.ndim))[::-1]),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
