"""The adaptive attack against a linear detector, for which a linear programme gives the true answer."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from toys import SHAPE, accuracy, affine, finding_ids, linear

import robust_cusp
import robust_cusp.evaluation.engine.sharing

EPS = 0.08


def can_evade(model, detector, image, label, threshold):
    weight, bias = affine(model)
    pixels = image.flatten().double().numpy()
    box = list(zip((pixels - EPS).clip(0, 1), (pixels + EPS).clip(0, 1), strict=True))
    for rival in set(range(len(weight))) - {label}:
        quietest = linprog(detector, [weight[label] - weight[rival]], [bias[rival] - bias[label]], bounds=box)
        if quietest.success and quietest.fun <= threshold:
            return True
    return False


def toy_detector(classes):
    """Clean images are mostly of class 0, and the detector watches the very direction that leaves it."""
    model, images, _ = linear(classes, count=3000)
    weight, _ = affine(model)
    top = model(images).topk(2, dim=1)
    lead = top.values[:, 0] - top.values[:, 1]
    images = images[(top.indices[:, 0] == 0) & (lead > 1) & (lead < 2.5)][:80]
    detector = weight[1:].mean(axis=0) - weight[0] + 0.5 * np.random.default_rng(0).normal(size=36)
    return model, images, torch.zeros(len(images), dtype=torch.long), detector


@pytest.mark.parametrize(("classes", "differentiable"), [(2, True), (4, True), (2, False)])
def test_finds_the_known_answer(classes, differentiable):
    model, images, labels, detector = toy_detector(classes)

    def watch(output):
        pixels = output.images.flatten(1)
        return pixels @ torch.tensor(detector).float() if differentiable else pixels.numpy() @ detector

    result = robust_cusp.sweep(model, (images, labels), EPS, attacks="pgd,adaptive", scores={"watch": watch})
    thresholds = result.samples.query("attack == 'clean'")["watch_threshold"]
    truth = np.mean(
        [can_evade(model, detector, image, 0, limit) for image, limit in zip(images, thresholds, strict=True)]
    )
    found = result.detection.query("score == 'watch'").set_index("attack")["undetected_error"]
    assert found["pgd"] < truth - 0.1 and truth < 1
    assert found["adaptive"] == pytest.approx(truth)
    assert ("score-without-gradient" in finding_ids(result)) != differentiable


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_keeps_every_break_of_pgd_and_lowers_their_scores(norm):
    model, images, labels = linear(count=100)
    result = robust_cusp.sweep(
        model, (images, labels), "0.02:0.4", points=4, attacks="pgd,adaptive", scores="all", norm=norm
    )
    samples = result.samples
    plain = samples.query("attack == 'pgd' and prediction != label")
    for score in ("max-softmax", "entropy"):
        both = plain.merge(samples.query("target_score == @score"), on=["eps", "index"], suffixes=("", "_aware"))
        assert len(both) == len(plain) and (both["prediction_aware"] != both["label"]).all()
        assert (both[f"{score}_aware"] <= both[score]).all()
        flagged = both[both[score] > both[f"{score}_threshold"]]
        assert len(flagged) > 5 and (flagged[f"{score}_aware"] < flagged[score]).mean() > 0.5
    assert (accuracy(result, "adaptive") <= accuracy(result, "pgd")).all()
    assert (
        np.diff(result.detection.query("attack == 'adaptive' and score == 'entropy'")["undetected_error"]) >= 0
    ).all()


def test_also_hides_the_errors_that_the_model_makes_by_itself():
    model, images, _ = linear(count=100)
    labels = model(images).topk(2).indices[:, 1]
    result = robust_cusp.sweep(model, (images, labels), 0.05, attacks="pgd,adaptive", min_clean_accuracy=0)
    unflagged = result.detection.query("score == 'max-softmax'").set_index("attack")["undetected_error"]
    assert unflagged["pgd"] < unflagged["adaptive"] == 1


def test_a_detector_that_works_is_said_to():
    """Clean images lie far from the boundary, and an attack can only just reach it."""
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 1))
    model[1].weight.data.fill_(5)
    model[1].bias.data.fill_(-10)
    images = 0.7 + 0.01 * torch.rand(200, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    result = robust_cusp.sweep(model, (images, torch.ones(200)), 0.25, attacks="adaptive")
    row = result.detection.iloc[0]
    assert (row["n_adversarial"], row["tpr_at_5fpr"], row["undetected_error"]) == (200, 1, 0)
    assert any("max-softmax held up" in finding["message"] for finding in result.findings)


def test_a_detector_that_saturates_is_no_stronger_for_it():
    model, images, labels, detector = toy_detector(2)
    direction = torch.tensor(detector).float()
    top = (images.flatten(1) @ direction).max()
    scores = {
        "plain": lambda output: output.images.flatten(1) @ direction,
        "squashed": lambda output: (8 * (output.images.flatten(1) @ direction - top)).sigmoid(),
    }
    found = [
        robust_cusp.sweep(model, (images, labels), EPS, attacks="adaptive", scores={name: score}).detection
        for name, score in scores.items()
    ]
    assert found[1]["undetected_error"].iloc[-1] == pytest.approx(found[0]["undetected_error"].iloc[-1], abs=0.02)


@pytest.mark.usefixtures("short_random_search")
def test_a_detector_without_a_gradient_is_never_said_to_hold():
    model, images, labels = linear(count=200)

    def unseen(output):
        return (torch.cdist(output.images.flatten(1), images.flatten(1), p=torch.inf).amin(dim=1) > 0).float()

    result = robust_cusp.sweep(
        model, (images, labels), 0.11, attacks="adaptive", effort="quick", scores={"unseen": unseen}
    )
    assert any("unseen is undecided" in finding["message"] for finding in result.findings)


def test_a_detector_gets_no_credit_for_attacks_that_8_bit_files_would_hide():
    model, images, labels = linear(classes=4)

    def off_the_grid(output):
        return (output.images * 255 - (output.images * 255).round()).abs().flatten(1).mean(dim=1)

    result = robust_cusp.review(model, (images, labels), "8/255,26/255", effort="quick", scores={"grid": off_the_grid})
    unflagged = result.detection.query("score == 'grid'")["undetected_error"].to_numpy()
    assert (unflagged >= 1 - accuracy(result, "worst-case-8bit") - 1e-9).all()


class WithMaps(torch.nn.Module):
    """Dark images are class 0 and bright ones class 1. Its features are maps, not a vector."""

    def forward(self, images):
        lead = images.sum(dim=(1, 2, 3)) - 8
        return robust_cusp.Output(torch.stack([-lead, lead], dim=1) / 2, 2 * images)


def test_a_score_full_of_local_minima_is_beaten_though_each_chunk_holds_one_class(monkeypatch):
    monkeypatch.setitem(robust_cusp.evaluation.engine.sharing._CHUNK_LIMITS, "cpu", (50, 10**6))
    labels = torch.arange(100) // 50
    noise = torch.randn(100, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    images = 0.35 + 0.3 * labels.view(-1, 1, 1, 1) + 0.01 * noise

    def narrow_well(output):
        offset = output.logits.diff()[:, 0].abs() - 2.4  # near 0 on clean images
        return torch.where(offset.abs() < 0.15, offset.abs(), 1 + 0.05 * torch.cos(8 * offset))

    # Every image of the other class is within reach.
    result = robust_cusp.sweep(WithMaps(), (images, labels), 0.4, attacks="adaptive", scores={"well": narrow_well})
    assert result.detection.query("score == 'well'")["undetected_error"].tolist() == [1]


def test_a_detector_that_only_knows_large_noise_is_beaten_with_small_steps():
    model, *_ = linear(classes=2)
    images = torch.randint(1, 4, (2000, *SHAPE), generator=torch.Generator().manual_seed(0)) / 4
    logits = model(images).detach()
    # A step of 0.02 along the gradient's sign breaks these.
    near = logits.diff()[:, 0].abs() < 0.02 * np.abs(np.diff(affine(model)[0], axis=0)).sum()
    images, labels = images[near][:40], logits.argmax(dim=1)[near][:40]

    def off_the_grid(output):
        noise = (output.images - (4 * output.images).round() / 4).abs().flatten(1).mean(dim=1)
        return torch.where(noise < 0.025, 0, 2 - noise)  # beyond its reach, the slope leads away

    result = robust_cusp.sweep(model, (images, labels), 0.1, attacks="adaptive", scores={"grid": off_the_grid})
    assert result.detection.query("score == 'grid'")["undetected_error"].tolist() == [1]
