"""The worst-case search against closed forms, on plain models and on those that fool other tools."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import Apply, accuracy, check_of, finding_ids, linear, right, survives, worst_lead

import robust_cusp
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.judge import Judge
from robust_cusp.models.model import Model
from robust_cusp.models.views.view import View
from robust_cusp.threats.registry import THREATS

EPS = {"linf": (0.01, 0.03, 0.06, 0.12), "l2": (0.05, 0.15, 0.3, 0.6)}


def worst(model, images, labels, norm="linf", **options):
    options = {"attacks": "worst-case", "effort": "quick", "min_clean_accuracy": 0} | options
    return robust_cusp.sweep(model, (images, labels), EPS[norm], norm=norm, **options)


def assert_exact(result, toy, norm="linf"):
    for eps in EPS[norm]:
        np.testing.assert_array_equal(right(result, "worst-case", eps), survives(*toy, eps, norm))


def truth(toy, norm="linf"):
    return np.array([survives(*toy, eps, norm).mean() for eps in EPS[norm]])


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize(("classes", "outputs"), [(2, 1), (2, 2), (3, 3), (5, 5), (10, 10)])
def test_equals_the_closed_form_image_for_image(classes, outputs, norm):
    toy = linear(classes, outputs=outputs)
    assert 0 < truth(toy, norm)[2] < truth(toy, norm)[0]
    assert_exact(worst(*toy, norm), toy, norm)


def test_standard_effort_is_exact_with_many_classes_and_names_each_break():
    toy = linear(classes=60, count=120)
    result = worst(*toy, effort="standard")
    assert_exact(result, toy)
    breaks = result.tables["breaks"]
    levels = (0, *EPS["linf"])
    smallest = [
        next((eps for eps, held in zip(levels, row, strict=True) if not held), np.nan)
        for row in np.transpose([survives(*toy, eps) for eps in levels])
    ]
    np.testing.assert_array_equal(breaks["breaking_eps"], smallest)
    assert (breaks["broken_by"].isna() == breaks["breaking_eps"].isna()).all()
    assert result.detection.empty


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("classes", [2, 3, 5])
def test_apgd_and_square_come_close_with_few_classes(classes, norm):
    toy = linear(classes, count=30)
    eps = EPS[norm][2]
    result = robust_cusp.sweep(
        toy[0], toy[1:], eps, attacks="apgd,square" if classes == 3 else "apgd", norm=norm, steps=40
    )
    assert accuracy(result, "apgd")[0] == pytest.approx(truth(toy, norm)[2], abs=0.034)
    if classes == 3:
        assert accuracy(result, "square")[0] == pytest.approx(truth(toy, norm)[2], abs=0.07)


@pytest.mark.parametrize("scale", [1000, 1e-4])
@pytest.mark.usefixtures("short_random_search")
def test_the_scale_of_the_logits_changes_nothing(scale):
    toy = linear()
    result = worst(nn.Sequential(toy[0], Apply(lambda logits: logits * scale)), *toy[1:], attacks="pgd,worst-case")
    assert_exact(result, toy)
    np.testing.assert_allclose(accuracy(result, "pgd"), truth(toy), atol=0.07)
    assert ("saturated-loss" in finding_ids(result)) == (scale > 1)


@pytest.mark.parametrize(
    "squash",
    [
        lambda z: z.softmax(dim=1),
        lambda z: (1000 * z).softmax(dim=1),
        lambda z: (50 * z).softmax(dim=1).log_softmax(dim=1),
        lambda z: z.exp() / z.exp().sum(dim=1, keepdim=True),
    ],
)
@pytest.mark.usefixtures("short_random_search")
def test_probabilities_are_attacked_through_their_logarithm(squash):
    toy = linear()
    result = worst(nn.Sequential(toy[0], Apply(squash)), *toy[1:])
    assert_exact(result, toy)
    assert "probabilities" in finding_ids(result)


def test_a_single_sigmoid_output_is_a_probability():
    toy = linear(2, outputs=1)
    assert_exact(worst(nn.Sequential(toy[0], nn.Sigmoid(), Apply(torch.squeeze)), *toy[1:]), toy)


MASKS = {
    "round": lambda images: (images * 255).round() / 255,
    "bytes": lambda images: (images * 255 + 0.5).to(torch.uint8).float() / 255,
    "detach": torch.Tensor.detach,
}


@pytest.mark.parametrize(("mask", "norm"), [("round", "linf"), ("bytes", "linf"), ("detach", "linf"), ("detach", "l2")])
@pytest.mark.parametrize("finding", ["repaired-gradient", "zero-gradients"])
@pytest.mark.usefixtures("short_random_search")
def test_masked_gradients_are_noticed_and_beaten_unasked(mask, norm, finding, request):
    if finding == "zero-gradients":
        request.getfixturevalue("no_repairs")
    toy = linear(shape=(1, 12, 12))
    result = worst(nn.Sequential(Apply(MASKS[mask]), toy[0]), *toy[1:], norm, attacks="pgd")
    np.testing.assert_allclose(accuracy(result, "worst-case"), truth(toy, norm), atol=0.05)
    assert finding in finding_ids(result)


def test_a_model_that_clamps_its_input_does_not_freeze_black_pixels():
    toy = linear()
    black_has_no_gradient = Apply(lambda images: images.relu())
    result = worst(nn.Sequential(black_has_no_gradient, toy[0]), *toy[1:], attacks="fgsm,worst-case")
    assert_exact(result, toy)
    np.testing.assert_array_equal(accuracy(result, "fgsm"), accuracy(worst(*toy, attacks="fgsm"), "fgsm"))
    assert "clamped-input" in finding_ids(result)


@pytest.mark.usefixtures("short_random_search")
def test_nan_gradients_are_counted_and_beaten():
    toy = linear()
    poison = Apply(lambda images: images + torch.where(images > 2, (images - 5).sqrt(), 0))
    result = worst(nn.Sequential(poison, toy[0]), *toy[1:], "l2", attacks="pgd")
    assert_exact(result, toy, "l2")
    assert result.record["models"][0]["counts"]["non_finite_gradients"] > 0
    assert "non-finite-gradients" in finding_ids(result)


@pytest.mark.parametrize(
    ("classes", "signs"), [(2, {"gradient-free-wins", "unbounded-survivors"}), (10, {"gradient-free-wins"})]
)
@pytest.mark.usefixtures("no_repairs")
def test_misleading_gradients_are_noticed(classes, signs):
    toy = linear(classes)
    reverse = Apply(lambda images: 2 * images.detach() - images)
    result = worst(nn.Sequential(reverse, toy[0]), *toy[1:], attacks="pgd")
    assert signs <= finding_ids(result)
    assert_exact(result, toy)


@pytest.mark.usefixtures("no_repairs")
def test_one_step_beating_many_is_noticed():
    toy = linear(classes=2)
    # The gradient is right on the 8-bit grid, where clean images lie, and reversed everywhere else.
    treacherous = Apply(lambda x: torch.where((x * 255 - (x * 255).detach().int()).abs() < 1e-3, x, 2 * x.detach() - x))
    assert "one-step-wins" in finding_ids(worst(nn.Sequential(treacherous, toy[0]), *toy[1:], attacks="pgd"))


def test_a_loss_still_rising_gets_more_steps():
    toy = linear(count=100)
    result = worst(*toy, "l2", attacks="pgd", steps=1)
    assert "loss-still-rising" in finding_ids(result)
    np.testing.assert_allclose(accuracy(result, "pgd"), truth(toy, "l2"), atol=0.06)


def test_noise_in_the_logits_is_averaged_out():
    toy = linear(classes=3)
    noisy = nn.Sequential(toy[0], Apply(lambda logits: logits + 0.2 * torch.randn_like(logits)))
    result = worst(noisy, *toy[1:])
    assert "random-outputs" in finding_ids(result)
    for eps in EPS["linf"]:
        # Three standard deviations of the median of 33 margins: nearer a tie, the majority itself is a matter of luck.
        clear = np.abs(worst_lead(*toy, eps)) > 3 * 1.25 * 0.2 * (2 / 33) ** 0.5
        assert clear.mean() > 0.8 and (right(result, "worst-case", eps) == survives(*toy, eps))[clear].all()


def test_a_sound_model_passes_every_check():
    result = worst(*linear(count=20), attacks="square,worst-case")
    assert finding_ids(result) == {"robustness", "upper-bound", "few-images"}


def test_the_worst_case_never_rises_while_raw_curves_stay_raw():
    # Wrong only while the mean brightness is between 0.54 and 0.66.
    band = Apply(lambda x: torch.stack([(x.mean(dim=(1, 2, 3)) - 0.6).abs(), torch.full((len(x),), 0.06)], dim=1))
    data = torch.full((4, 1, 6, 6), 0.5), torch.zeros(4)
    result = robust_cusp.sweep(band, data, [0.01, 0.1, 0.3], attacks="fgsm,worst-case", effort="quick")
    assert accuracy(result, "fgsm").tolist() == [1, 0, 1]
    assert accuracy(result, "worst-case").tolist() == [1, 0, 0]


def test_attacks_that_break_disjoint_halves_leave_nothing():
    model = nn.Sequential(nn.Flatten(), Apply(lambda x: x[:, :1] - 0.55))
    images, labels, rows = torch.full((6, 1, 2, 2), 0.5), torch.zeros(6, dtype=torch.long), torch.arange(6)
    judge = Judge(Model.of(model, torch.device("cpu")))
    breaks = BreakRecord(judge.read(images, labels), labels, THREATS["linf"], [0.1])
    for half in (0, 1):
        judgement = judge(
            images + 0.1 * (rows % 2 == half).view(-1, 1, 1, 1), THREATS["linf"].around(images, 0.1), labels
        )
        assert judgement.wrong.sum() == 3
        breaks.offer(rows, judgement, f"attack {half}")
    assert breaks.at(0).wrong.all() and list(breaks.broken_by) == ["attack 0", "attack 1"] * 3


def test_the_judge_credits_no_invalid_image_but_counts_no_answer_as_wrong():
    model = nn.Sequential(nn.Flatten(), Apply(lambda x: torch.where(x[:, 1:2] < 0.45, torch.nan, x[:, :1] - 0.7)))
    images, labels = torch.full((3, 1, 1, 2), 0.5), torch.zeros(3, dtype=torch.long)
    offered = torch.tensor([[torch.nan, 0.5], [0.9, 0.5], [0.5, 0.42]]).view_as(images)
    wrapped = Model.of(model, torch.device("cpu"))
    judgement = Judge(wrapped)(offered, THREATS["linf"].around(images, 0.1), labels)
    assert judgement.wrong.tolist() == [False, False, True] and judgement.images.isfinite().all()
    assert (wrapped.tally.non_finite_images, int(wrapped.tally.non_finite_outputs)) == (1, 1)


ALL = "fgm,fgsm,pgd,apgd,worst-case,adaptive"


def test_one_image_runs():
    model, images, labels = linear()
    result = worst(model, images[:1], labels[:1], attacks=ALL, steps=5)
    assert_exact(result, (model, images[:1], labels[:1]))


def test_with_every_image_wrong_detection_is_undefined():
    model, images, _ = linear()
    result = worst(model, images, model(images).argmin(dim=1), attacks=ALL, steps=5)
    assert (result.summary["accuracy"] == 0).all()
    assert result.detection[["auroc", "tpr_at_5fpr"]].isna().all(axis=None)


def test_epsilon_zero_changes_nothing():
    model, images, labels = linear()
    result = robust_cusp.sweep(model, (images, labels), 0, attacks=f"{ALL},square,torchattacks:PGD")
    assert (result.samples["perturbation"] == 0).all() and result.summary["accuracy"].nunique() == 1
    assert result.detection["auroc"].isna().all()


@pytest.mark.usefixtures("short_random_search")
def test_the_batch_size_does_not_change_the_result():
    toy = linear(count=16)
    one, many = (worst(*toy, attacks="pgd,apgd-ce,worst-case", steps=8, batch_size=size) for size in (1, 64))
    assert one.summary.equals(many.summary)


def test_soft_gradients_see_past_a_relu_that_is_just_off():
    """All 36 pixels must move together to switch on the unit that flips the answer; until then nothing points there."""
    pattern = torch.randint(2, (36,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1

    def logits(images):
        hidden = torch.stack(
            [(images.flatten(1) - 0.5) @ pattern - 3.3, 10 + 0.01 * images.flatten(1)[:, 0]], dim=1
        ).relu()
        return 50 * hidden[:, :1] - hidden[:, 1:]

    data = torch.full((8, 1, 6, 6), 0.5), torch.zeros(8)
    result = robust_cusp.sweep(Apply(logits), data, 0.1, attacks="pgd,worst-case")
    assert (accuracy(result, "pgd")[0], accuracy(result, "worst-case")[0]) == (1, 0)


@pytest.mark.parametrize("defence", [lambda x: torch.from_numpy(x.numpy()), lambda x: (x * 255 + 0.5) // 1 / 255])
@pytest.mark.usefixtures("short_random_search")
def test_a_model_that_cannot_be_differentiated_is_attacked_all_the_same(defence):
    toy = linear()
    result = worst(nn.Sequential(Apply(defence), toy[0]), *toy[1:], attacks="pgd")
    np.testing.assert_allclose(accuracy(result, "worst-case"), truth(toy), atol=0.05)


@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_masking_on_images_that_the_probe_misses_is_still_acted_on(monkeypatch):
    monkeypatch.setattr("robust_cusp.evaluation.engine.planning.PROBED_IMAGES", 2)
    model, images, labels = linear(count=100)
    hidden = images[survives(model, images, labels, 0.06) & ~survives(model, images, labels, 0.12)][:2]

    def mask(batch):
        near = (torch.cdist(batch.detach().flatten(1), hidden.flatten(1), p=torch.inf) < 0.13).any(dim=1)
        return torch.where(near.view(-1, 1, 1, 1), batch.detach(), batch)

    result = worst(nn.Sequential(Apply(mask), model), images, labels, attacks="pgd")
    assert "during the sweep" in check_of(result, "zero-gradients")["seen"]
    assert_exact(result, (model, images, labels))


def test_the_added_worst_case_is_in_the_norm_that_was_attacked():
    model, images, labels = linear()
    result = robust_cusp.sweep(
        nn.Sequential(Apply(MASKS["detach"]), model), (images, labels), 2, attacks="fgm", effort="quick"
    )
    assert set(result.summary["norm"]) == {"l2"} and accuracy(result, "worst-case")[0] == 0


def test_soft_gradients_leave_the_forward_pass_alone_even_in_place():
    def residual(images):
        hidden = images.flatten(1) - 0.5
        return hidden + 2 * nn.functional.relu(hidden, inplace=True)

    images = linear()[1]
    soft = View(Model.of(Apply(residual), torch.device("cpu")), softness=0.5)
    assert torch.equal(soft(images.clone().requires_grad_()).logits, residual(images))


@pytest.mark.usefixtures("short_random_search")
def test_l2_breaks_are_not_lost_to_rounding_on_large_images():
    toy = linear(classes=3, count=6, shape=(3, 224, 224))
    result = worst(*toy, "l2", attacks="fgm,worst-case")
    assert_exact(result, toy, "l2")
    assert "invalid-results" not in finding_ids(result)


@pytest.mark.usefixtures("short_random_search")
def test_a_distant_class_that_moves_fast_is_found_among_a_thousand_with_few_gradients():
    model, images, _ = linear(classes=1000, count=20)
    with torch.no_grad():
        model[1].weight[7] = 400 * torch.eye(36)[:4].sum(dim=0)
        images[:, 0, 0, :4] = 0.5
        model[1].bias[7] = -800 - 5
        toy = model, images, model(images).argmax(dim=1)
        assert ((model(images) > model(images)[:, 7:8]).sum(dim=1) > 500).all()
    result = robust_cusp.sweep(model, toy[1:], (0.003, 0.01), attacks="worst-case")
    assert 0 == survives(*toy, 0.01).sum() < survives(*toy, 0.003).sum()
    for eps in (0.003, 0.01):
        np.testing.assert_array_equal(right(result, "worst-case", eps), survives(*toy, eps))


@pytest.mark.usefixtures("short_random_search")
def test_a_fine_grid_of_epsilons_is_exact_and_costs_little_more_than_a_coarse_one():
    toy = linear(count=20)
    coarse, fine = (robust_cusp.review(toy[0], toy[1:], grid) for grid in ("0.05:0.2:0.05", "0.001:0.2:0.001"))
    assert sum(fine.record["passes"].values()) < 10 * sum(coarse.record["passes"].values())
    for eps in fine.record["settings"]["eps"][::7]:
        clear = np.abs(worst_lead(*toy, eps)) > 1e-3
        assert (right(fine, "worst-case", eps) == survives(*toy, eps))[clear].all()


@pytest.mark.parametrize("seed", range(4))
def test_a_hundred_classes_that_are_all_about_as_close_are_still_exact(seed):
    model, noise, _ = linear(classes=100, count=200, shape=(3, 8, 8), seed=seed)
    likeness = model[1].weight.detach().sign().repeat(2, 1).view_as(noise)
    images = ((0.3 + 0.12 * likeness + 0.4 * noise) * 255).round() / 255
    toy = model, images, model(images).argmax(dim=1)
    result = robust_cusp.sweep(model, toy[1:], epsilons := (0.04, 0.06, 0.08), attacks="worst-case")
    for eps in epsilons:
        np.testing.assert_array_equal(right(result, "worst-case", eps), survives(*toy, eps))


@pytest.mark.usefixtures("short_random_search")
def test_on_a_fine_grid_adaptive_keeps_up_at_every_epsilon():
    toy = linear(classes=2, count=100)
    fine, coarse = (
        robust_cusp.sweep(toy[0], toy[1:], eps, attacks="worst-case,adaptive")
        for eps in ("0.04:0.056:0.0005", "0.04:0.056:0.004")
    )
    assert accuracy(fine, "adaptive").tolist() == [survives(*toy, eps).mean() for eps in fine.detection["eps"]]
    assert fine.detection["undetected_error"][::8].tolist() == coarse.detection["undetected_error"].tolist()
