"""Finding the logits in whatever a user's module returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from robust_cusp.errors import InputError, unknown_name
from robust_cusp.models.output import Output

NAMED_LOGITS = ("logits", "logit")


def tensors_in(raw: Any) -> dict[str, Tensor]:
    """By key, field or position, with dots between levels. A bare tensor's name is empty."""
    if isinstance(raw, Tensor):
        return {"": raw}
    items: Any = ()
    if isinstance(raw, Mapping):
        items = raw.items()
    elif isinstance(raw, tuple | list):
        items = zip(getattr(raw, "_fields", range(len(raw))), raw, strict=True)
    elif is_dataclass(raw):
        items = ((field.name, getattr(raw, field.name)) for field in fields(raw))
    elif hasattr(raw, "logits"):
        items = [("logits", raw.logits)]
    return {f"{key}.{inner}".rstrip("."): tensor for key, value in items for inner, tensor in tensors_in(value).items()}


def heads_in(raw: Any, images: int) -> dict[str, Tensor]:
    """Those of its tensors that could be logits."""
    return {
        name: tensor
        for name, tensor in tensors_in(raw).items()
        if tensor.is_floating_point() and tensor.shape[:1] == (images,) and math.prod(tensor.shape[2:]) == 1
    }


def choose_output(raw: Any, images: int, wanted: str | None) -> str:
    """The name of the tensor to read: the one asked for, that called logits, the only one that could be, or the first
    of a tuple."""
    tensors, heads = tensors_in(raw), heads_in(raw, images)
    if wanted is not None:
        if isinstance(raw, tuple) and wanted in map(str, range(len(getattr(raw, "_fields", ())))):
            wanted = raw._fields[int(wanted)]  # type: ignore[attr-defined]
        if list(tensors) == [""]:
            raise InputError(f"The model returns one tensor, so --output {wanted} has nothing to pick. Leave it out.")
        if wanted not in tensors:
            raise unknown_name("output of the model", wanted, tensors)
        return wanted
    if named := next((name for name in NAMED_LOGITS if name in tensors), None):
        return named
    if len(heads) > 1 and not isinstance(raw, Sequence):
        shapes = ", ".join(f"{name} {tuple(tensor.shape[1:])}" for name, tensor in heads.items())
        raise InputError(f"The model returns {shapes}, so it is unclear which are the logits. Pick one with --output.")
    return next(iter(heads or tensors), "")


def as_output(
    raw: Any, key: str, images: Tensor, logarithm: Callable[[Tensor], Tensor] | None = None, labels: int = 0
) -> Output:
    """`labels` is the number of classes, for a model that answers with one of them."""
    if isinstance(raw, Output):
        return replace(raw, images=images)
    logits = tensors_in(raw).get(key)
    if labels and logits is not None and are_labels(logits, len(images), labels):
        return Output(label_logits(logits.flatten().nan_to_num(-1).long(), labels), images=images, raw=raw)
    if logits is None or are_labels(logits, len(images)):
        raise InputError(
            f"The model returned {type(raw).__name__ if logits is None else logits.dtype}. It must return a float "
            "tensor of logits, alone or in a tuple, a dict or something with .logits."
        )
    shape = tuple(logits.shape)
    if logarithm is not None:
        logits = logarithm(logits)
    if len(images) == 1 and logits.ndim < 2:  # the model ends in squeeze()
        logits = logits.reshape(1, -1)
    if logits.ndim == 0 or len(logits) != len(images) or math.prod(logits.shape[2:]) != 1:
        raise InputError(
            f"For {len(images)} images the model returned shape {shape}. It must return one row of logits an image."
        )
    return Output(as_logits(logits), images=images, raw=raw)


def are_labels(values: Tensor, images: int, classes: int = 0) -> bool:
    """With two classes, a float for each image is a score, even if it is 0 or 1."""
    return values.numel() == images and (
        not values.is_floating_point() or (classes > 2 and not (values.nan_to_num() % 1).any())
    )


def label_logits(answers: Tensor, classes: int) -> Tensor:
    """1 for the answer and 0 for the other classes. A label that is no class is no answer."""
    named = answers[:, None] == torch.arange(classes, device=answers.device)
    return named.float().where(named.any(dim=1, keepdim=True), torch.nan)


def as_logits(head: Tensor) -> Tensor:
    """A single logit is that of the second of two classes."""
    logits = head.reshape(len(head), -1).float()
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def joined(outputs: Sequence[Output]) -> Output:
    """Those of equal batches, as that of them all."""

    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0]
        return torch.cat(parts) if parts[0].shape[:1] == outputs[0].logits.shape[:1] else torch.stack(parts)

    names = [field.name for field in fields(Output) if field.name != "patterns"]
    return replace(outputs[0], **{name: tree_map(join, *(getattr(one, name) for one in outputs)) for name in names})
