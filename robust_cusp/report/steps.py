"""What to do after a sweep."""

import shlex
from dataclasses import dataclass

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.evaluation.records import TRAINED, GateRecord
from robust_cusp.evaluation.results import Sweep
from robust_cusp.report.gates import TOO_FEW_IMAGES
from robust_cusp.report.hardening import review_again
from robust_cusp.threats.epsilon import format_eps

TRAINING_IMAGES = "TRAINING_IMAGES"
"""Stands in a command for data that the run did not know of."""
_MOST_STEPS = 3


@dataclass(frozen=True)
class Step:
    text: str
    command: str = ""


def next_steps(sweep: Sweep, eps: float, doubts: dict[str, Check]) -> list[Step]:
    record, several = sweep.record, len(sweep.models) > 1
    steps = [
        Step(f"{model}: " * several + f"The self-check {check.id} failed. {check.advice}".strip())
        for model, check in doubts.items()
    ]
    steps += more_images(record.gates, is_sampled=sweep.not_drawn() > 0)
    if record.hardening:
        return [*steps, Step(*review_again(record.hardening))]
    failed = [gate for gate in record.gates if gate.status == "fail"]
    if any(model.training and model.source == TRAINED for model in record.models):
        return [*steps, *_for_our_methods(sweep, eps)][:_MOST_STEPS]
    remedies = [
        _remedy(sweep, model, max(sizes))
        for model in sweep.models
        if (sizes := [gate.eps or eps for gate in failed if gate.model == model])
    ]
    if not record.gates and eps:
        gate = f"{'--max-target-rate 0.1' if sweep.target else '--fail-under 0.5'}@{format_eps(eps)}"
        steps.append(Step(f"Decide what is good enough under what attack, and set that as a gate, such as {gate}."))
        weakest = min(sweep.models, key=lambda model: sweep.curve(model).loc[eps, "accuracy"])
        if sweep.curve(weakest).loc[eps, "accuracy"] < sweep.clean_accuracy(weakest)["accuracy"] / 2:
            steps.append(_remedy(sweep, weakest, eps))
    elif record.gates and record.verdict == "pass":
        text = "Keep this folder, and hold the next release to it:"
        steps.append(Step(text, "robust-cusp compare THIS_FOLDER NEW_FOLDER --max-drop 0.02"))
    return [*remedies, *steps][: max(_MOST_STEPS, len(remedies))]


def more_images(gates: list[GateRecord], is_sampled: bool) -> list[Step]:
    """The step for gates that had too few images, if any had."""
    if not (short := [gate.images_needed for gate in gates if TOO_FEW_IMAGES in gate.reasons]):
        return []
    if None in short:
        return [Step("Leave copies of images out, and set each gate so that it allows some errors.")]
    source = "Raise --samples" if is_sampled else "Add test images"
    return [Step(f"{source} until {max(filter(None, short)):,} distinct images are attacked, or set a milder gate.")]


def _for_our_methods(sweep: Sweep, eps: float) -> list[Step]:
    steps = []
    if len(sweep.trainings) == 1 and len(sweep.models) > 1:
        steps.append(Step("One seed speaks only of these networks. To compare the methods, add --seeds 5."))
    if (
        eps
        and sweep.settings.follows_gradients
        and not any(model.training and model.training.recipe.adversarial_eps for model in sweep.record.models)
    ):
        steps.append(Step(f"To train them against such attacks, add --adversarial-training {format_eps(eps)}."))
    return steps


def _remedy(sweep: Sweep, model: str, eps: float) -> Step:
    if not sweep.settings.follows_gradients:
        return Step(f"Train {model} on images that are turned and shifted so, with black corners.")
    if (options := sweep.models[model].harden_with) is None:
        if sweep.models[model].training:
            return Step(f"Train {model} again, with --adversarial-training {format_eps(eps)}.")
        return Step(f"Train {model} on attacked images. robust-cusp harden does that for a torch model, from its code.")
    command = shlex.join(["robust-cusp", "harden", *options, "--eps", format_eps(eps)])
    data = f", with your own for {TRAINING_IMAGES} and never those reviewed here" * (TRAINING_IMAGES in options)
    return Step(f"Train {model} on attacked images{data}. Then review the new weights.", command)
