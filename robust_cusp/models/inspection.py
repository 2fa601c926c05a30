"""Finding out from a few images what a model returns, and how it behaves."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_cusp.errors import InputError
from robust_cusp.models.logits import absent_classes, constant_classes, rounding_scale, typical_spread
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.reading import are_labels, tensors_in
from robust_cusp.models.squashing import SquashRecorder

# As a share of the logits' spread: more than rounding to int8 explains.
_BATCH_ROUNDING = 0.25
_SERVICE_ROUNDING = 1e-3
_REPEATS = 16


@torch.no_grad()
def reading_logits(model: Model, images: Tensor, name: str) -> tuple[Model, Output]:
    """The model, told how to get logits from what it returns, and its output."""
    with SquashRecorder() as recorder:
        output = model(images)
    logits = output.logits
    if gives_labels(model, output):
        return model, output
    if not output.has_answer.all():
        raise InputError(f"The model {name!r} returns NaN on clean images. Check its weights and --std.")
    if output.raw is not None and _are_probabilities(model, images, logits):
        model = replace(model, gives_probabilities=True)
        return model, model(images)
    if output.raw is not None and recorder.before is not None and not recorder.repeated:
        model = replace(model, hides_logits=_ranks_as(recorder.before.float().to(logits.device), logits))
    return model, output


def gives_labels(model: Model, output: Output) -> bool:
    chosen = tensors_in(output.raw).get(model.output or "")
    return model.access == "labels" or (chosen is not None and are_labels(chosen, len(output.logits), model.labels))


@torch.no_grad()
def inspected_from_outside(model: Model, images: Tensor, name: str) -> tuple[Model, Output]:
    """In two passes or three, since a black box's queries count."""
    model, output = reading_logits(model, images, name)
    model = replace(model, access="labels") if gives_labels(model, output) else model
    moved = (model(images).logits - output.logits).abs() > _SERVICE_ROUNDING * rounding_scale(output.logits)
    return replace(model, is_random=bool(moved.any())), output


@torch.no_grad()
def inspected(model: Model, images: Tensor, name: str) -> tuple[Model, Output]:
    """As `reading_logits`, and also whether it is random, depends on its batch, or has classes switched off."""
    model, output = reading_logits(model, images, name)

    def differs(first: Tensor, second: Tensor, tolerance: float) -> bool:
        return bool(((first - second).abs() > tolerance * rounding_scale(output.logits)[: len(first)]).any())

    alone = model(images[:1]).logits
    is_random = differs(model(images).logits, output.logits, 1e-5) or any(
        differs(model(images[:1]).logits, alone, 1e-5) for _ in range(_REPEATS)
    )
    twins = (model(images[:1].expand(2, -1, -1, -1)).logits.split(1) for _ in range(_REPEATS))
    by_call = is_random and not any(differs(first, second, 1e-5) for first, second in twins)
    model = replace(model, is_random=is_random, is_random_by_call=by_call)
    beside_others = model(torch.cat([images[:1], 1 - images])).logits[:1]
    if not model.is_random and differs(beside_others, output.logits[:1], 5e-3):
        moved = (beside_others - output.logits[:1]).nan_to_num(0, 0, 0).abs().max()
        if moved > _BATCH_ROUNDING * typical_spread(output.logits) or _uses_batch_statistics(model.module):
            raise InputError(
                f"What the model {name!r} says about an image depends on the others in its batch, as with batch "
                "norm fixed in training mode. Call model.eval() before exporting it, and keep running statistics."
            )
        model = replace(model, one_at_a_time=True)
    noise = torch.rand_like(images)
    varied = torch.cat([model(batch).ranking for batch in (images, 1 - images, noise, noise.round())])
    absent = absent_classes(varied := varied[~varied.isnan().any(dim=1)] if gives_labels(model, output) else varied)
    return replace(model, constant=constant_classes(varied) | absent, absent=absent if absent.any() else None), output


def _are_probabilities(model: Model, images: Tensor, values: Tensor) -> bool:
    if not ((values >= 0) & (values <= 1)).all():
        return False
    single = values.shape[1] == 2 and bool((values[:, 0] == 0).all())
    return bool((values.sum(dim=1) - 1).abs().max() < 1e-3) or (
        single and (model.access != "weights" or _stays_in_unit_range(model, images))
    )


def _uses_batch_statistics(module: nn.Module) -> bool:
    norms = (layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def _ranks_as(squashed: Tensor, logits: Tensor) -> bool:
    """Whether the output puts all classes in the order of what went into the last softmax or sigmoid, ties aside."""
    if squashed.shape != logits.shape:
        return False
    ordered = logits.gather(1, squashed.argsort(dim=1))
    return bool((ordered[:, 1:] >= ordered[:, :-1]).all()) and torch.equal(squashed.argmax(dim=1), logits.argmax(dim=1))


def _stays_in_unit_range(model: Model, images: Tensor) -> bool:
    """One logit can lie in [0, 1] on a few images by chance; a probability does so on any input."""
    wild = model(torch.cat([images * 50, images * -50, (images - 0.5) * 50, (0.5 - images) * 50])).logits
    return not bool(((wild < 0) | (wild > 1)).any())
