"""The one type through which any model is evaluated."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from robust_cusp.models.answers import NO_ANSWER, Access
from robust_cusp.models.batch_size import BatchSize, default_batch_size
from robust_cusp.models.borrowing import put_in_eval_mode
from robust_cusp.models.networks.network import is_built_in
from robust_cusp.models.output import Output
from robust_cusp.models.queries.meter import QueryMeter
from robust_cusp.models.reading import as_output, choose_output, joined, label_logits
from robust_cusp.models.squashing import SquashRecorder

T = TypeVar("T")
Forward = Callable[[Tensor], Any]
JUDGED_DRAWS = 33


@dataclass
class Tally:
    """Work done and oddities met, counted in images. The last three stay on the device until they are read."""

    forward: int = 0
    backward: int = 0
    non_finite_images: int = 0
    faulty_projections: int = 0
    zero_gradients: Any = 0
    non_finite_gradients: Any = 0
    non_finite_outputs: Any = 0

    def take(self) -> dict[str, int]:
        """The counts so far, which then start again from zero."""
        counts = {name: int(value) for name, value in vars(self).items()}
        vars(self).update(dict.fromkeys(counts, 0))
        return counts


def layers_of(forward: Forward) -> nn.Module:
    """An empty module, for a model that is no module."""
    return forward if isinstance(forward, nn.Module) else nn.Module()


def _scales_by_the_batch(layer: nn.Module) -> bool:
    """As dynamic int8 does: torch's always, and torchao's if it has one scale for the whole input."""
    settings = (getattr(weight, "act_quant_kwargs", None) for weight in layer.parameters(recurse=False))
    scopes = {type(getattr(one, "granularity", None)).__name__ for one in settings}
    return ".quantized.dynamic" in type(layer).__module__ or "PerTensor" in scopes


@dataclass(frozen=True, eq=False)
class Model:
    """Images to an `Output`. Inspecting it gives a new one; only the batch size and the records of its work change."""

    forward: Forward
    device: torch.device
    batch: BatchSize = field(default_factory=BatchSize)
    access: Access = "weights"
    """With less than the weights, its output is cut down to what such an attacker sees."""
    meter: QueryMeter | None = None
    takes_gradients: bool = True
    """False for one that fails on images that ask for a gradient."""
    labels: int = 0
    """How many classes the data has, should it answer with labels."""
    fingerprint: str | None = None
    """A hash of its weights. Without one, nothing that was stored for the model is reused."""
    output: str | None = None
    """Which of its tensors holds the logits; None leaves that to each call."""
    on_cpu: bool = False
    """It cannot run on `device`, so images go to the CPU and outputs come back."""
    one_at_a_time: bool = False
    """It takes no batches, or, like dynamic int8, scales each by its largest value."""
    ignores_small_changes: bool = False
    """A near copy of an image got the very same output, as from a quantiser or a cache."""
    layout: torch.memory_format = torch.contiguous_format
    gives_probabilities: bool = False
    hides_logits: bool = False
    """It works on after a softmax or sigmoid, whose input is then what attacks should climb."""
    is_random: bool = False
    is_random_by_call: bool = False
    """All images of a batch meet the same draw."""
    constant: Tensor | None = None
    """For each class, whether its logit is the same for every image, or it is absent."""
    absent: Tensor | None = None
    """For each class, whether the model has switched it off; None if it has none such."""
    relatives: tuple[tuple[str, "Model"], ...] = ()
    """Differentiable networks whose gradients may serve for this one, each after how it is related."""
    tally: Tally = field(default_factory=Tally)
    backward_errors: dict[str, None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        forward: Forward,
        device: torch.device,
        batch_size: int | None = None,
        as_float32: bool = True,
        on_cpu: bool = False,
    ) -> "Model":
        """Moves a module, freezes it and puts it in eval mode. To have that undone, see `borrowed`."""
        module = layers_of(forward).to("cpu" if on_cpu else device, torch.float32 if as_float32 else None)
        for weight in module.parameters():
            weight.requires_grad_(False)
        put_in_eval_mode(module)
        if is_built_in(module):  # the same arithmetic, faster; users' models may rely on the usual layout
            module.to(memory_format=torch.channels_last)
        singly = any(map(_scales_by_the_batch, module.modules()))
        return cls(forward, device, BatchSize(batch_size), on_cpu=on_cpu, one_at_a_time=singly)

    @property
    def module(self) -> nn.Module:
        return layers_of(self.forward)

    @property
    def judged_draws(self) -> int:
        return JUDGED_DRAWS if self.is_random else 1

    def with_output(self, wanted: str | None, images: Tensor) -> "Model":
        """Settles which tensor holds the logits."""
        images = images[:1] if self.one_at_a_time else images
        return replace(self, output=choose_output(self._raw(images), len(images), wanted))

    def take_backward_errors(self) -> list[str]:
        """The distinct errors that backward passes have raised since the last call."""
        errors = list(self.backward_errors)
        self.backward_errors.clear()
        return errors

    def _raw(self, images: Tensor, forward: Forward | None = None) -> Any:
        def call() -> Any:
            # A copy, because some models normalise their input in place.
            copy = (images.cpu() if self.on_cpu else images).clone(memory_format=self.layout)
            return (self.forward if forward is None else forward)(copy)

        return self.meter.send(len(images), call) if self.meter else call()

    def __call__(self, images: Tensor, forward: Forward | None = None) -> Output:
        """One pass of one batch, through the model or through a faster copy of it."""
        if self.one_at_a_time and len(images) > 1:
            return joined([self(image, forward) for image in images.split(1)])
        self.tally.forward += len(images)
        if self.meter and self.meter.log:
            return self._logged(images, self.meter)
        return self._fresh(images, forward)

    def _logged(self, images: Tensor, meter: QueryMeter) -> Output:
        if self.output:  # one tensor among several, which only a module returns, so that asking again is free
            meter.used += len(images)
            return self._fresh(images)

        def ask(rows: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._read(raw := self._raw(images[rows]), images[rows], SquashRecorder()).logits
            raw = raw.detach().reshape(len(rows), -1).to(images.device)
            return raw.float() if raw.is_floating_point() else raw, logits.clone()

        return self._read(meter.answers(images, ask, decides=True), images, SquashRecorder())

    def reading(self, images: Tensor, read: Callable[[Output, Tensor | slice], Tensor]) -> Tensor:
        """`read` of one batch's output, which is also told the rows. Of a black box's answers only this is kept."""
        if not (self.meter and self.meter.log):
            return read(self(images), slice(None))

        def ask(rows: Tensor) -> tuple[Tensor, Tensor]:
            output = self._fresh(images[rows])
            return read(output, rows), output.logits.clone()

        self.tally.forward += len(images)
        return self.meter.answers(images, ask, decides=False)

    @torch.no_grad()
    def fresh_logits(self, images: Tensor) -> Tensor:
        """Never from a black box's stored answers."""
        return torch.cat(self.in_batches(images, lambda rows: self._fresh(images[rows]).logits))

    def _fresh(self, images: Tensor, forward: Forward | None = None) -> Output:
        recorder = SquashRecorder()
        with (
            recorder if (self.gives_probabilities or self.hides_logits) and self.access == "weights" else nullcontext()
        ):
            raw = self._raw(images, forward)
        return self._read(raw, images, recorder)

    def _read(self, raw: Any, images: Tensor, recorder: SquashRecorder) -> Output:
        key = choose_output(raw, len(images), None) if self.output is None else self.output
        output = as_output(raw, key, images, recorder.logarithm if self.gives_probabilities else None, self.labels)
        if self.access == "labels":
            answers = output.prediction.where(output.has_answer, NO_ANSWER)
            output = Output(label_logits(answers, output.logits.shape[1]), images=images)
        elif self.access == "scores":
            output = Output(output.logits.detach(), images=images, raw=output.raw)
        elif self.hides_logits:
            output = replace(output, evidence=recorder.before)
        return output if output.logits.device == images.device else output.to(images.device)

    def judged(self, images: Tensor, read: Callable[[Output], T]) -> list[T]:
        """`read` of each batch's output from the unmodified model. A random model is judged by majority."""
        draws = self.judged_draws
        with torch.no_grad():
            return self.in_batches(
                images,
                lambda rows: read(self.averaged(self, images[rows], draws) if draws > 1 else self(images[rows])),
                draws,
            )

    def in_batches(self, images: Tensor, work: Callable[[slice], T], draws: int = 1) -> list[T]:
        """Call `work` on consecutive rows. When the device runs out of memory, halve the batch and go on."""
        results, start = [], 0
        while start < len(images):
            left = len(images) - start
            size = math.ceil(left / math.ceil(left / max(1, self.batch_size(images) // draws)))
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except RuntimeError as error:
                self.batch.halve(error, size, draws)
        return results

    def batch_size(self, images: Tensor) -> int:
        if self.meter and self.one_at_a_time:  # so that each answer is kept as it comes
            return 1
        if self.batch.size is None:
            self.batch.size = default_batch_size(self.module, self._raw, images)
        return self.batch.size

    def averaged(self, run: Callable[[Tensor], Output], images: Tensor, draws: int) -> Output:
        """The mean output over repeated passes; `assumed` is the most frequent prediction."""
        output = (
            joined([run(images) for _ in range(draws)])
            if self.is_random_by_call
            else run(images.repeat(draws, 1, 1, 1))
        )

        def mean(rows: Tensor) -> Tensor:
            has_rows = rows.shape[:1] == (draws * len(images),)
            return rows.unflatten(0, (draws, -1)).float().mean(dim=0) if has_rows else rows

        votes = functional.one_hot(output.prediction.view(draws, -1), output.logits.shape[1]).sum(dim=0)
        raw = tree_map_only(Tensor, mean, output.raw)
        return replace(output.map(mean), assumed=votes.argmax(dim=1), images=images, raw=raw)
