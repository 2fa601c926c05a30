"""The one wrapper through which any model is evaluated."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from robust_cusp.errors import InputError
from robust_cusp.models.batch_size import default_batch_size
from robust_cusp.models.borrowing import put_in_eval_mode
from robust_cusp.models.networks.network import Network
from robust_cusp.models.output import Output
from robust_cusp.models.reading import as_output, choose_output, joined
from robust_cusp.models.squashing import SquashRecorder
from robust_cusp.runtime.devices import is_out_of_memory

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


class Model:
    """A module, frozen and in eval mode, whose output is read as logits. This changes the module: see `borrowed`."""

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        batch_size: int | None = None,
        output: str | None = None,
        as_float32: bool = True,
    ) -> None:
        self.module = module.to(device, torch.float32 if as_float32 else None)
        for weight in module.parameters():
            weight.requires_grad_(False)
        put_in_eval_mode(module)
        if isinstance(self.module, Network):  # the same arithmetic, faster; users' models may rely on the usual layout
            self.module.to(memory_format=torch.channels_last)
        self.device, self.batch_size = device, batch_size
        self.wanted_output = output
        self.output: str | None = None
        """Which of the module's tensors holds the logits, once it has been called."""
        self.one_at_a_time = any(".quantized.dynamic" in type(layer).__module__ for layer in module.modules())
        """It takes no batches, or, like dynamic int8, scales each by its largest value."""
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
        if self.one_at_a_time and len(images) > 1:
            return joined([self(image, module) for image in images.split(1)])
        self.tally.forward += len(images)
        recorder = SquashRecorder()
        with recorder if self.gives_probabilities or self.hides_logits else nullcontext():
            # A copy, because some models normalise their input in place.
            raw = (self.module if module is None else module)(images.clone(memory_format=torch.contiguous_format))
        if self.output is None:
            self.output = choose_output(raw, len(images), self.wanted_output)
        output = as_output(raw, self.output, images, recorder.logarithm if self.gives_probabilities else None)
        return replace(output, evidence=recorder.before) if self.hides_logits else output

    def averaged(self, images: Tensor, draws: int, module: Callable[[Tensor], Any] | None = None) -> Output:
        """The mean output over repeated passes; `assumed` is the most frequent prediction."""
        output = self(images.repeat(draws, 1, 1, 1), module)
        votes = functional.one_hot(output.prediction.view(draws, -1), output.logits.shape[1]).sum(dim=0)

        def mean(rows: Tensor) -> Tensor:
            has_rows = rows.shape[:1] == (draws * len(images),)
            return rows.unflatten(0, (draws, -1)).float().mean(dim=0) if has_rows else rows

        raw = tree_map_only(Tensor, mean, output.raw)
        return replace(output.map(mean), assumed=votes.argmax(dim=1), images=images, raw=raw)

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
