"""The one wrapper through which any model is evaluated."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_cusp.errors import InputError
from robust_cusp.hardware import is_out_of_memory
from robust_cusp.models.batch_size import default_batch_size
from robust_cusp.models.network import Network
from robust_cusp.models.output import Output
from robust_cusp.models.squashing import SquashRecorder

T = TypeVar("T")
JUDGED_DRAWS = 33


@dataclass
class Tally:
    """Work done and oddities met, counted in images. The last three stay on the device until they are read."""

    forward: int = 0
    backward: int = 0
    non_finite_images: int = 0
    zero_gradients: Any = 0
    non_finite_gradients: Any = 0
    non_finite_outputs: Any = 0

    def take(self) -> dict[str, int]:
        """The counts so far, which then start again from zero."""
        counts = {name: int(value) for name, value in vars(self).items()}
        vars(self).update(dict.fromkeys(counts, 0))
        return counts


class Classifier:
    """A private float32 copy of a module, frozen and in eval mode, whose output is read as logits."""

    def __init__(self, module: nn.Module, device: torch.device, batch_size: int | None = None) -> None:
        self.module = _private_copy(module).to(device).float().requires_grad_(False)
        # Exported programs refuse eval(), and some modules override train() to keep dropout on.
        for submodule in self.module.modules():
            submodule.training = False
        if isinstance(self.module, Network):  # the same arithmetic, faster; users' models may rely on the usual layout
            self.module.to(memory_format=torch.channels_last)
        self.device, self.batch_size = device, batch_size
        self.gives_probabilities = False
        self.hides_logits = False
        """It works on after a softmax or sigmoid, whose input is then what attacks should climb."""
        self.is_random = False
        self.constant = torch.tensor(False, device=device)
        """For each class, whether its logit is the same for every image, or it is absent."""
        self.absent: Tensor | None = None
        """For each class, whether the model has switched it off; None if it has none such."""
        self.tally = Tally()
        self.backward_errors: dict[str, None] = {}

    def take_backward_errors(self) -> list[str]:
        """The distinct errors that backward passes have raised since the last call."""
        errors, self.backward_errors = list(self.backward_errors), {}
        return errors

    def __call__(self, images: Tensor, module: Callable[[Tensor], Any] | None = None) -> Output:
        """One pass of one batch, through the model or through a faster stand-in for it."""
        self.tally.forward += len(images)
        # A copy, because some models normalise their input in place.
        inputs = images.clone(memory_format=torch.contiguous_format)
        if not (self.gives_probabilities or self.hides_logits):
            return _as_output((module or self.module)(inputs), images)
        with SquashRecorder() as recorder:
            raw = (module or self.module)(inputs)
        if self.hides_logits:
            return replace(_as_output(raw, images), evidence=recorder.before)
        return _as_output(raw, images, recorder.logarithm)

    def averaged(self, images: Tensor, draws: int, module: Callable[[Tensor], Any] | None = None) -> Output:
        """The mean output over repeated passes; `assumed` is the most frequent prediction."""
        output = self(images.repeat(draws, 1, 1, 1), module)
        votes = functional.one_hot(output.prediction.view(draws, -1), output.logits.shape[1]).sum(dim=0)
        mean = output.map(lambda rows: rows.unflatten(0, (draws, -1)).float().mean(dim=0))
        return replace(mean, assumed=votes.argmax(dim=1), images=images)

    def judged(self, images: Tensor, read: Callable[[Output], T]) -> list[T]:
        """`read` of each batch's output from the unmodified model. A random model is judged by majority."""
        draws = JUDGED_DRAWS if self.is_random else 1
        with torch.no_grad():
            return self.in_batches(
                images,
                lambda rows: read(self.averaged(images[rows], draws) if draws > 1 else self(images[rows])),
                draws,
            )

    def in_batches(self, images: Tensor, work: Callable[[slice], T], draws: int = 1) -> list[T]:
        """Call `work` on consecutive rows. When the device runs out of memory, halve the batch and go on."""
        if self.batch_size is None:
            self.batch_size = default_batch_size(self.module, images)
        results, start = [], 0
        while start < len(images):
            left = len(images) - start
            size = math.ceil(left / math.ceil(left / max(1, self.batch_size // draws)))
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except RuntimeError as error:
                self.halve_batch(error, size, draws)
        return results

    def halve_batch(self, error: RuntimeError, size: int, draws: int = 1) -> None:
        """After a batch of `size` ran out of memory. Any other error is raised again."""
        if not is_out_of_memory(error):
            raise error
        if size == 1:
            raise InputError(
                f"One image does not fit in the memory of {self.device}. Use another --device, or a smaller --resize."
            ) from error
        self.batch_size = size * draws // 2


def _private_copy(module: nn.Module) -> nn.Module:
    # deepcopy refuses computed tensors, such as those that weight_norm leaves on a layer.
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    computed = {
        id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


def _as_output(raw: Any, images: Tensor, logarithm: Callable[[Tensor], Tensor] | None = None) -> Output:
    if isinstance(raw, Output):
        return replace(raw, images=images)
    logits = raw
    if isinstance(raw, Mapping):
        logits = raw.get("logits")
    elif hasattr(raw, "logits"):
        logits = raw.logits
    elif isinstance(raw, Sequence) and raw:
        logits = raw[0]
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        kind = logits.dtype if isinstance(logits, Tensor) else type(raw).__name__
        raise InputError(
            f"The model returned {kind}. It must return a float tensor of logits, a tuple that starts with one, "
            "or something with .logits."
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
    logits = logits.reshape(len(images), -1).float()
    if logits.shape[1] == 1:
        logits = functional.pad(logits, (1, 0))
    return Output(logits, images=images, raw=raw)
