"""A detector is reliable, and its gate passes, only if the attack on it could work."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import check_of, doubts, linear

import robust_cusp
from robust_cusp import InputError
from robust_cusp.attacks.checks.audit import leaping
from robust_cusp.evaluation.preparation.subjects import _threshold_checks
from robust_cusp.models.model import Model
from robust_cusp.models.views.view import View
from robust_cusp.threats.registry import THREATS


def watched(score, count=80, **options):
    """An attack only just crosses the boundary, which gives it away. But the model ignores the first pixel, and
    raising that one can pay the alarm off."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(5, 1))
    model[1].weight.data, model[1].bias.data = torch.tensor([[0.0, 5, 5, 5, 5]]), torch.tensor([-10.0])
    images = 0.7 + 0.01 * torch.rand(count, 1, 1, 5, generator=torch.Generator().manual_seed(0))

    def own(output):
        return score(-output.logits.diff().abs()[:, 0], output.images.flatten(1)[:, 0])

    options = {"attacks": "adaptive", "effort": "quick", "scores": {"own": own}} | options
    return robust_cusp.sweep(model, (images, torch.ones(count)), 0.25, **options)


def unflagged(result):
    return result.detection.query("score == 'own'")["undetected_error"].item()


def said(result):
    return next(found["message"] for found in result.findings if "model: own" in found["message"])


@pytest.mark.parametrize(
    "hide", [torch.Tensor.detach, lambda pixel: torch.from_numpy(pixel.detach().numpy()), lambda p: 2 * p.detach() - p]
)
def test_a_term_without_its_gradient_gains_a_score_nothing(hide):
    result = watched(lambda doubt, pixel: doubt - 15 * hide(pixel))
    assert unflagged(result) == unflagged(watched(lambda doubt, pixel: doubt - 15 * pixel)) == 1


@pytest.mark.parametrize(
    "relief", [lambda p: 5 * (p > 0.9), lambda p: 5 * (p > 0.94), lambda p: 200 * (p - 0.9).relu()]
)
def test_a_quiet_region_that_no_gradient_leads_to_is_found(relief):
    assert watched(lambda doubt, pixel: doubt - relief(pixel), max_undetected=0.5).verdict == "fail"


HOLDING = {
    "detached term": lambda doubt, pixel: doubt - 3 * pixel.detach(),
    "all in NumPy": lambda doubt, pixel: doubt.detach().numpy(),
    "hard term": lambda doubt, pixel: 0.1 * doubt + 5 * (doubt > -2),
    "ripple": lambda doubt, pixel: doubt + 0.01 * (1e4 * pixel).sin(),
}


@pytest.mark.parametrize("name", HOLDING)
@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_a_score_with_a_false_gradient_never_holds(name):
    result = watched(HOLDING[name], max_undetected=0.5)
    assert unflagged(result) == 0 and result.verdict == "inconclusive"
    assert "undecided" in said(result) and "inconclusive" in said(result)


@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_doubt_about_a_score_leaves_the_accuracy_gate_alone():
    result = watched(HOLDING["detached term"], fail_under=0)
    assert doubts(result) == {"wrong-score-gradient"} and result.passed


def test_a_sound_score_holds_and_its_share_is_a_lower_bound():
    result = watched(lambda doubt, pixel: doubt - 3 * pixel, count=299, max_undetected=0.01)
    assert result.passed and "held up" in said(result)
    assert "At least 0.0% of all images" in said(result) and "Up to" not in said(result)


def test_a_score_that_depends_on_the_predicted_class_may_leap_with_it():
    model, images, _ = linear(count=40)
    view, generator = View(Model.of(model, torch.device("cpu"))), torch.Generator().manual_seed(0)
    region, elsewhere = THREATS["linf"].around(images, 0.01), images.flip(0)
    assert not leaping(
        view, lambda output: output.logits.amax(1) + 9 * output.prediction, region, elsewhere, generator
    ).any()
    assert leaping(view, lambda output: output.logits[:, 0].floor(), region, elsewhere, generator).sum() > 20


@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_a_detector_does_not_hold_on_a_model_in_doubt():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    model[1].weight.data.fill_(5)
    model[1].bias.data.fill_(-10)
    model.register_forward_pre_hook(lambda _, x: torch.cat([x[0][..., :1].detach(), x[0][..., 1:]], dim=3))
    images = 0.7 + 0.01 * torch.rand(80, 1, 1, 4, generator=torch.Generator().manual_seed(0))
    result = robust_cusp.sweep(model, (images, torch.ones(80)), (0.1, 0.25), effort="quick", max_undetected=0.5)
    assert result.verdict == "inconclusive" and "held up" not in repr(result)


@pytest.mark.usefixtures("short_random_search")
def test_an_error_in_a_scores_backward_pass_is_shown_and_blamed_on_the_score():
    def failing(doubt, pixel):
        if doubt.requires_grad:
            doubt.register_hook(lambda _: 1 / 0)
        return doubt

    result = watched(failing, max_undetected=0.5, fail_under=0)
    assert [gate["status"] for gate in result.record["gates"]] == ["pass", "inconclusive"]
    assert "ZeroDivisionError" in check_of(result, "backward-error", "own")["seen"]


@pytest.mark.usefixtures("short_random_search")
def test_too_few_images_for_a_threshold_refuse_the_gate_and_decide_nothing():
    with pytest.raises(InputError, match="at least 38 images"):
        watched(lambda doubt, pixel: doubt, count=37, max_undetected=0.5)
    with pytest.raises(InputError, match="at least 38 images"):
        robust_cusp.sweep(linear()[0], linear()[1:], 0.1, samples=10, max_undetected=0.5)
    assert "held up" not in said(watched(lambda doubt, pixel: doubt, count=37))
    assert watched(lambda doubt, pixel: doubt, count=38, max_undetected=0.5).passed


@pytest.mark.parametrize(("alarms", "in_doubt"), [(14, False), (60, True)])
def test_a_threshold_that_flags_many_clean_images_is_in_doubt(alarms, in_doubt):
    assert any(check.in_doubt for check in _threshold_checks("own", 100, np.arange(200) < alarms)) == in_doubt
