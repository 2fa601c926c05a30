"""Finding how a model takes its images, or else the real reason why it does not."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.split import Split
from robust_cusp.errors import CallFailed, InputError, ServiceStopped, UnreadableAnswer, first_line, place_of
from robust_cusp.evaluation.preparation.preflight import first_images
from robust_cusp.models.answers import Access
from robust_cusp.models.borrowing import borrowed
from robust_cusp.models.loading.callables import FORM
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.model import Forward, Model, layers_of
from robust_cusp.models.queries.meter import QueryMeter
from robust_cusp.models.reading import heads_in
from robust_cusp.runtime.devices import is_device_fault, private_randomness

_NUDGE = 1e-3
_USUAL_SIDES = (224, 32, 28, 64, 96, 128, 256, 299, 384, 227, 160, 192, *range(2, 64))


def fitted_to(
    loaded: LoadedModel,
    split: Split,
    device: torch.device,
    batch_size: int | None,
    loans: ExitStack,
    access: Access = "weights",
    meter: QueryMeter | None = None,
    is_second_look: bool = False,
) -> tuple[Model, Split, Preprocessing]:
    """The model, on loan until `loans` closes, and the images as it takes them. Grey and RGB are converted if need
    be; sizes never are unless asked."""
    failures, fingerprint = [], loaded.fingerprint
    mixed = any(weight.is_floating_point() and weight.dtype != torch.float32 for weight in loaded.module.parameters())
    places = (False,) if device.type == "cpu" else (False, True)
    for seen, steps in _forms(loaded, split):
        images = first_images(seen, device, 2)
        # A model that casts its input needs its weights' own types. One that calls NumPy may need the CPU.
        for on_cpu, singly, as_float32 in product(places, (False, True), (True, False) if mixed else (True,)):
            forward = loaded.on_pixels(torch.device("cpu") if on_cpu else device)
            with ExitStack() as loan, torch.no_grad():
                loan.enter_context(borrowed(layers_of(forward)))
                try:
                    model = Model.of(forward, device, batch_size, as_float32, on_cpu)
                    model = replace(model, one_at_a_time=model.one_at_a_time or singly, fingerprint=fingerprint)
                    model = replace(model, access=access, meter=meter, labels=max(2, len(split.class_names)))
                    with borrowed(model.module):
                        model = model.with_output(loaded.output, images)
                    if meter is None:
                        model = _without_state(model, images, loaded.name)
                except Exception as error:
                    failures.append((error, images, on_cpu))
                    if is_device_fault(error) or isinstance(error, _KeepsState):
                        raise
                    continue
                if meter and failures and not is_second_look:  # the service may have been down, whatever the form
                    loan.close()
                    return fitted_to(loaded, split, device, batch_size, loans, access, meter, is_second_look=True)
                if meter:
                    meter.form_is_known = True
                loans.push(loan.pop_all())
                return model, seen, steps
        if isinstance(failures[-1][0], UnreadableAnswer):  # it took these images
            break
    cause, images, _ = max(failures, key=lambda failure: failure[2])  # on the CPU, the device is not to blame
    if isinstance(cause, CallFailed):
        advice = "" if meter and meter.is_resumed else f" {FORM}"
        raise (ServiceStopped if meter and cause.may_be_transient else InputError)(f"{cause}{advice}") from cause
    if isinstance(cause, InputError):
        raise cause
    with borrowed(layers_of(forward)), torch.no_grad():
        cure = "Check --resize and --crop." if meter else _cure(forward, images.cpu())
    raise InputError(
        f"On images of shape {tuple(images.shape[1:])} (preprocessing: {loaded.preprocessing.describe()}) the model "
        f"{loaded.name!r} raised {first_line(cause)}{place_of(cause)}. {cure}"
    ) from cause


def _forms(loaded: LoadedModel, split: Split) -> list[tuple[Split, Preprocessing]]:
    own = loaded.preprocessing.channels or preprocessed(split[:1], loaded.preprocessing)[0].shape[0]
    others = () if loaded.preprocessing.channels else {1: (3,), 2: (1, 3), 3: (1,), 4: (3, 1)}.get(own, ())
    counts = [count for count in (own, *others) if {len(loaded.mean), len(loaded.std)} <= {0, 1, count}]
    if not counts:
        raise InputError(
            f"--mean and --std have {len(loaded.mean)} and {len(loaded.std)} values, but the images {own} channel(s). "
            "Give one value, or one for each channel."
        )
    return [preprocessed(split, replace(loaded.preprocessing, channels=count)) for count in counts]


class _KeepsState(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The model {name!r} keeps state between calls, so what it says about an image depends on those before "
            "it. Reset that state at the start of forward()."
        )


def _without_state(model: Model, images: Tensor, name: str) -> Model:
    """Refuses a model that keeps state, and notes whether near copies get the very same output.

    A second call differs from the first in a random model too. But only one with a state gives the first answer again
    once its attributes are put back.
    """

    def logits(batch: Tensor) -> Tensor:
        with private_randomness(0, model.device):
            return model(batch).logits.nan_to_num()

    with borrowed(model.module):
        first, second = logits(images), logits(images)
    with borrowed(model.module):
        if not torch.allclose(first, second, atol=1e-5 * float(first.abs().median())) and torch.equal(
            first, logits(images)
        ):
            raise _KeepsState(name)
    larger = torch.cat([images, images[:1]])
    with borrowed(model.module):
        before = logits(larger)[: len(images)]
        try:
            nudged = logits(images + _NUDGE * (0.5 - images).sign())
        except RuntimeError as error:  # each size worked as the first
            raise _KeepsState(name) from error
    return replace(model, ignores_small_changes=torch.equal(before, nudged))


def _cure(forward: Forward, images: Tensor) -> str:
    """Only what has been tried, and worked."""
    Model.of(forward, images.device)

    def works(make: Callable[[], Tensor]) -> bool:
        try:
            batch = make()
            return bool(heads_in(forward(batch), len(batch)))
        except Exception:
            return False

    for size in (4, 8, 16, 32, 64, 128):
        if works(partial(images[:1].repeat, size, 1, 1, 1)):
            return f"It takes only batches of {size}: let forward() take any number of images, or one."
    for advice, form in (
        ("with the channels last: start forward() with x.permute(0, 2, 3, 1)", lambda: images.permute(0, 2, 3, 1)),
        ("flattened: start forward() with x.flatten(1)", lambda: images.flatten(1)),
        ("without a channel axis: start forward() with x[:, 0]", lambda: images[:, 0]),
        ("as bytes, which have no gradient: let forward() take floats from 0 to 1", lambda: (images * 255).byte()),
    ):
        if works(form):
            return f"It takes them {advice}."
    for side in dict.fromkeys(_USUAL_SIDES):
        for channels in dict.fromkeys([images.shape[1], 3, 1]):
            if works(partial(images.new_zeros, 1, channels, side, side)):
                return f"It takes images of {side}x{side}: if it was trained at that size, give --resize {side}."
    return "No usual size or layout helps. It must take one float32 tensor of shape (N, C, H, W)."
