"""L0, L1, the patch, rotation, masks and targets, against answers worked out without any attack."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from pretend_gpu import pretend_gpu
from scipy.optimize import linprog, minimize
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import affine as turned
from toys import Apply, affine, doubts, linear, right, save_picture, survives, worst_lead, write_user_files

import robust_cusp
from robust_cusp.report.page import draw_figures
from robust_cusp.threats.registry import threat_named

pytestmark = pytest.mark.usefixtures("no_figures", "short_adaptive")
SHAPE = (2, 7, 9)
SIZES = {"linf": (0.05, 0.1, 0.15), "l2": (0.1, 0.2, 0.4), "l1": (0.3, 1, 2), "l0": (1, 2, 3), "patch": (1, 2, 3)}
MASK = np.random.default_rng(0).random(SHAPE[1:]) < 0.5


def toy(classes=10, count=60):
    """Images far enough from the boundary that a few pixels do not break them all."""
    model, images, labels = linear(classes, count, SHAPE)
    pull = model[1].weight.detach()[labels].sign().view_as(images)
    images = ((images + torch.linspace(0, 0.25, count).view(-1, 1, 1, 1) * pull).clamp(0, 1) * 255).round() / 255
    return model, images, labels


def best_leads(model, images, labels, norm, eps, mask):
    """For each image and class, the most that it can lead the true one by."""
    weight, bias = affine(model)
    toward = (weight[None] - weight[labels][:, None]).reshape(len(labels), -1, *SHAPE)
    pixels = images.double().numpy()[:, None]
    clean = (toward * pixels).sum(axis=(2, 3, 4)) + bias - bias[labels][:, None]
    slope, room = np.abs(toward) * mask, np.where(toward > 0, 1 - pixels, pixels)
    gains = (slope * room).sum(axis=2)
    if norm == "l0":
        return clean + np.sort(gains.reshape(*clean.shape, -1))[..., -int(eps) :].sum(axis=-1)
    if norm == "patch":
        return clean + sliding_window_view(gains, (int(eps),) * 2, (2, 3)).sum(axis=(4, 5)).max(axis=(2, 3))
    slope, room = (values.reshape(*clean.shape, -1) for values in (slope, room))
    if norm == "linf":
        return clean + (slope * room.clip(max=eps)).sum(axis=-1)
    if norm == "l1":  # by duality: the price of a unit of change is one of the slopes, or nothing
        prices = np.concatenate([slope, 0 * slope[..., :1]], axis=-1)[..., None]
        return clean + (prices[..., 0] * eps + ((slope[:, :, None] - prices).clip(0) * room[:, :, None]).sum(-1)).min(
            -1
        )
    low, high = np.zeros((*clean.shape, 1)), np.full((*clean.shape, 1), 1e4)
    for _ in range(60):
        inside = np.linalg.norm(np.minimum((middle := (low + high) / 2) * slope, room), axis=-1, keepdims=True) <= eps
        low, high = np.where(inside, middle, low), np.where(inside, high, middle)
    return clean + (slope * np.minimum(low * slope, room)).sum(axis=-1)


def withstands(model, images, labels, norm, eps, mask=1):
    leads = best_leads(model, images, labels, norm, eps, mask)
    return np.where(np.arange(leads.shape[1]) == labels.numpy()[:, None], -1, leads).max(axis=1) <= 0


def size_of(change, norm):
    moved = np.argwhere(change.any(axis=0))
    if norm in ("l0", "patch"):
        return len(moved) if norm == "l0" or not len(moved) else np.ptp(moved, axis=0).max() + 1
    return np.linalg.norm(change.ravel(), {"l1": 1, "l2": 2, "linf": np.inf}[norm])


@pytest.mark.parametrize(("norm", "mask"), [*product(["l0", "l1", "patch"], [None]), *product(SIZES, [MASK])])
@pytest.mark.usefixtures("short_random_search")
def test_a_review_equals_the_closed_form_and_its_images_keep_to_the_threat(norm, mask, tmp_path):
    model, images, labels = toy()
    result = robust_cusp.review(model, (images, labels), SIZES[norm], norm=norm, mask=mask, attacks="pgd")
    assert result.verdict == "ungated"
    for eps in SIZES[norm]:
        truth = withstands(model, images, labels, norm, eps, 1 if mask is None else mask)
        np.testing.assert_array_equal(right(result, "worst-case", eps), truth)
        for attack in ("pgd", "worst-case", "worst-case-8bit", "adaptive"):
            changes = (result.images(attack, eps).double() - images).numpy()
            assert max(size_of(change, norm) for change in changes) <= eps * (1 + 1e-5)
            assert mask is None or not changes[..., ~mask].any()
        if norm in ("l0", "patch"):
            np.testing.assert_array_equal(right(result, "worst-case-8bit", eps), truth)
    assert truth.sum() < right(result, "worst-case", SIZES[norm][0]).sum() < right(result, "clean", 0).sum()
    assert len(pd.read_csv(result.save(tmp_path / "run").parent / "evidence" / "index.csv")) > 5


@pytest.mark.parametrize("norm", SIZES)
def test_with_two_classes_the_target_is_the_closed_form(norm):
    model, images, labels = toy(classes=2)
    result = robust_cusp.sweep(model, (images, labels), SIZES[norm], norm=norm, target=1, attacks="worst-case")
    for eps in SIZES[norm]:
        truth = withstands(model, images, labels, norm, eps)[labels == 0]
        np.testing.assert_array_equal(right(result, "worst-case", eps), truth)
    assert result.summary["target_rate"].iloc[-1] == pytest.approx(1 - truth.mean()) and truth.size < 60


def target_is_within(model, image, target, norm, eps):
    """By a linear programme, over how far each value rises and falls."""
    (weight, bias), pixels = affine(model), image.flatten().double().numpy()
    toward = np.delete(weight[target] - weight, target, axis=0)
    lead, count = toward @ pixels + np.delete(bias[target] - bias, target), len(pixels)
    rooms = np.concatenate([1 - pixels, pixels]).clip(max=eps)
    rows, limits = np.hstack([-toward, toward, np.ones((len(lead), 1))]), lead
    if norm == "l1":
        rows, limits = np.vstack([rows, [1] * 2 * count + [0]]), [*lead, eps]
    return -linprog([0] * 2 * count + [-1], rows, limits, bounds=[*((0, room) for room in rooms), (None, None)]).fun > 0


@pytest.mark.parametrize(("norm", "sizes"), [("linf", (0.05, 0.1, 0.2)), ("l1", (2, 4, 8))])
@pytest.mark.usefixtures("short_random_search")
def test_among_many_classes_the_target_is_the_linear_programmes(norm, sizes):
    model, images, labels = toy()
    result = robust_cusp.review(model, (images, labels), sizes, norm=norm, target=3, attacks="pgd,apgd", steps=20)
    assert result.verdict == "ungated" and set(result.samples["index"]) == set(np.flatnonzero(labels != 3))
    rates = result.summary.set_index(["attack", "eps"])["target_rate"]
    for eps in sizes:
        truth = [target_is_within(model, image, 3, norm, eps) for image in images[labels != 3]]
        rows = result.samples.query("attack == 'worst-case' and eps == @eps")
        assert (rows["prediction"] == 3).tolist() == truth and rates["worst-case", eps] == pytest.approx(np.mean(truth))
    assert rates["worst-case", sizes[0]] < 0.5 and rates.xs(sizes[-1], level="eps").min() > np.mean(truth) / 2 > 0.3
    # Square spends all its queries on any image that it cannot turn, so it gets only those that can be.
    within = images[labels != 3][truth], labels[labels != 3][truth]
    attacked = robust_cusp.attack(model, *within, sizes[-1], "square", norm, target=3, seed=0)
    assert (model(attacked).argmax(dim=1) == 3).float().mean() > 0.5


@pytest.mark.parametrize(
    ("norm", "access", "more"),
    [
        ("l0", "scores", {}),
        ("patch", "scores", {}),
        ("l1", "scores", {"mask": MASK}),
        ("linf", "labels", {"target": 1}),
        ("l2", "scores", {"mask": MASK}),
        ("patch", "scores", {"target": 1, "mask": MASK}),
    ],
)
def test_a_black_box_is_attacked_nearly_as_well_and_within_its_queries(norm, access, more):
    (model, images, labels), asked, sizes = toy(2 if "target" in more else 10, 30), [], SIZES[norm][1:]

    def service(batch):
        asked.append(len(batch))
        return model(torch.from_numpy(batch)).detach().numpy()

    result = robust_cusp.sweep(service, (images, labels), sizes, norm=norm, access=access, queries=2000, **more)
    attacked = (labels != more.get("target", -1)).numpy()
    assert sum(asked) <= 2000 * attacked.sum() and result.verdict == "ungated"
    for eps in sizes:
        truth, found = (
            withstands(model, images, labels, norm, eps, more.get("mask", 1)),
            right(result, "worst-case", eps),
        )
        assert (found >= truth[attacked]).all() and found.sum() <= truth[attacked].sum() + 2
    assert found.sum() < right(result, "clean", 0).sum()


@pytest.mark.parametrize("norm", ["l0", "patch"])
@pytest.mark.usefixtures("short_random_search")
def test_at_thorough_effort_no_single_pixel_is_missed(norm):
    model, images, labels = linear(3, 6, (3, 12, 12))

    def with_a_back_door(batch):
        is_open = (batch[:, :, 10, 5] == torch.tensor([1.0, 0, 1])).all(dim=1, keepdim=True)
        return (1e-3 * model(batch) + torch.tensor([5.0, 0, 0])) * (1 - 2 * is_open.float())

    data = (images * 0.8 + 0.1, 0 * labels)
    options = {"norm": norm, "attacks": "worst-case", "effort": "thorough"}
    result = robust_cusp.sweep(Apply(with_a_back_door), data, 1, **options)
    assert right(result, "clean", 0).all() and not right(result, "worst-case", 1).any()


def test_scores_that_never_move_leave_a_sparse_search_in_doubt():
    model, images, labels = toy(count=20)
    rounded = lambda batch: (100 * model(torch.from_numpy(batch))).softmax(dim=1).round(decimals=2).detach().numpy()  # noqa: E731
    result = robust_cusp.review(rounded, (images, labels), 1, norm="l0", access="scores", queries=200, fail_under=0.01)
    assert result.verdict == "inconclusive" and "no-start" in doubts(result)


@pytest.mark.usefixtures("no_repairs")
@pytest.mark.parametrize("norm", ["l0", "l1", "patch"])
@pytest.mark.usefixtures("short_random_search")
def test_masked_gradients_cannot_pass(norm):
    model, images, labels = toy(count=20)
    masked = torch.nn.Sequential(model, Apply(lambda logits: 10.0 * (logits == logits.amax(dim=1, keepdim=True))))
    result = robust_cusp.review(masked, (images, labels), 1, norm=norm, effort="quick", fail_under=0.01)
    assert result.verdict == "inconclusive"


def test_a_sound_model_of_large_images_is_not_doubted_for_its_curvature():
    noise = torch.randn(5, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    weights = noise[0].sign() * 0.046

    def saturating(batch):
        lead = ((batch - 0.5) * weights).sum(dim=(1, 2, 3)).tanh() - 0.9
        return torch.stack([-lead, lead], dim=1)

    data = (0.5 + 0.01 * noise[1:], torch.zeros(4, dtype=torch.long))
    result = robust_cusp.sweep(Apply(saturating), data, 1, norm="patch", attacks="worst-case", effort="quick")
    assert right(result, "worst-case", 1).all() and result.verdict == "ungated"


def pose_of(degrees, across, down):
    return lambda images: turned(
        images, degrees, [across * SHAPE[2], down * SHAPE[1]], 1, [0], InterpolationMode.BILINEAR
    )


def test_a_pose_is_drawn_as_torchvision_draws_it_and_nothing_else_is_one():
    images = toy(count=4)[1]
    region, poses = threat_named("spatial").around(images, 30), torch.tensor([[0.5, -1, 0.3]] * 4)
    drawn = region.drawn(poses * torch.tensor([[1], [1], [0.5], [0.5]]))
    torch.testing.assert_close(drawn[:2], pose_of(15, -0.1, 0.03)(images[:2]), atol=1e-5, rtol=0)
    assert region.distance(drawn).tolist() == [30, 30, 15, 15]
    assert not region.contains(drawn.flip(0)).any() and torch.equal(region.project(drawn * 0.99), images)


@pytest.mark.parametrize("gives", ["logits", "labels"])
def test_rotation_breaks_whatever_a_dense_grid_does_with_or_without_gradients(gives):
    model, images, labels = toy(count=40)
    subject = model if gives == "logits" else lambda batch: model(torch.from_numpy(batch)).argmax(dim=1).numpy()
    result = robust_cusp.review(subject, (images, labels), (4, 10), norm="spatial", fail_under=0.01)
    assert result.passed and (len(result.detection) > 0) == (gives == "logits")
    for eps in (4, 10):
        grid = product(np.linspace(-eps, eps, 11), *[np.linspace(-eps, eps, 5) / 300] * 2)
        on_grid = np.all([(model(pose_of(*pose)(images)).argmax(dim=1) == labels).numpy() for pose in grid], axis=0)
        found = right(result, "worst-case", eps)
        assert (found <= on_grid).all() and on_grid.sum() - 2 <= found.sum() < right(result, "clean", 0).sum()
        assert right(result, "worst-case-8bit", eps).sum() <= found.sum() + 1
    assert result.samples.query("eps == 4")["perturbation"].max() <= 4.0001


@pytest.mark.parametrize(("norm", "eps"), [("l0", 6), ("l1", 8), ("patch", 4), ("spatial", 30)])
def test_the_adaptive_attack_gets_past_an_alarm_that_the_smallest_breaks_raise(norm, eps):
    model, images, labels = linear(shape=SHAPE)
    result = robust_cusp.review(model, (images, labels), eps, norm=norm, effort="quick", max_undetected=0.5)
    assert result.verdict == "fail" and result.detection["undetected_error"].max() > 0.95


@pytest.mark.parametrize("norm", SIZES)
def test_one_attack_takes_a_target_and_a_mask(norm):
    model, images, labels = linear(shape=SHAPE)
    eps = {"linf": 0.5, "l2": 3, "l1": 12, "l0": 12, "patch": 6}[norm]
    for method in ("pgd", "worst-case"):
        attacked = robust_cusp.attack(model, images, labels, eps, method, norm, target=2, mask=MASK, seed=0)
        assert (model(attacked).argmax(dim=1) == 2).float().mean() > 0.8
        assert not (attacked - images).numpy()[..., ~MASK].any()
        assert max(size_of(change, norm) for change in (attacked - images).numpy()) <= eps * (1 + 1e-5)


def test_l1_projection_is_the_nearest_point_of_ball_and_box():
    _, images, _ = linear(count=4, shape=(1, 3, 3))
    far = images + torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    for image, aim, ours in zip(images, far, threat_named("l1").around(images, 1.2).project(far), strict=True):
        centre, offset = image.flatten().double().numpy(), (aim - image).flatten().double().numpy()
        bounds, limit = (
            [(0, room) for room in np.where(offset > 0, 1 - centre, centre)],
            lambda sizes: 1.2 - sizes.sum(),
        )
        nearest = minimize(
            lambda sizes, offset=offset: ((sizes - abs(offset)) ** 2).sum(),
            np.zeros(9),
            bounds=bounds,
            constraints={"type": "ineq", "fun": limit},
        )
        np.testing.assert_allclose(ours.flatten(), centre + np.sign(offset) * nearest.x, atol=2e-3)


@pytest.mark.parametrize("norm", ["l0", "l1", "patch", "spatial"])
@pytest.mark.usefixtures("short_random_search")
def test_tensors_stay_on_the_device(norm):
    model, images, labels = toy(count=12)
    more = {"target": 1} | ({} if norm == "spatial" else {"mask": MASK})
    with pretend_gpu("cuda:0") as gpu:
        robust_cusp.review(model, (images, labels), 2, norm=norm, effort="quick", queries=50, device="cuda:0", **more)
    assert gpu.errors == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"norm": "l0", "eps": 0.5}, "number of pixel positions"),
        ({"norm": "l0", "eps": "1.5:8"}, "number of pixel positions"),
        ({"norm": "l0", "eps": 64}, "at most 63"),
        ({"norm": "patch", "eps": 8}, "side of a square"),
        ({"norm": "patch", "eps": "8/255"}, "side of a square"),
        ({"norm": "l1", "eps": 500}, "sum of the changes"),
        ({"norm": "spatial", "eps": "8/255"}, "degrees"),
        ({"norm": "spatial", "eps": "8/255,10"}, "degrees"),
        ({"norm": "spatial", "eps": 200}, "degrees"),
        ({"norm": "spatial", "eps": 5, "attacks": "pgd"}, "changes pixels"),
        ({"norm": "spatial", "eps": 5, "mask": MASK}, "no --mask"),
        ({"norm": "l0", "eps": 1, "access": "labels"}, "needs scores"),
        ({"mask": MASK.T}, "is 9x7"),
        ({"mask": 0 * MASK}, "lets nothing change"),
        ({"mask": np.linspace(0, 1, 63).reshape(7, 9)}, "greys"),
        ({"mask": np.where(MASK, 255, np.eye(7, 9))}, "map of labels"),
        ({"mask": np.where(MASK, 255, 250)}, "light everywhere"),
        ({"mask": 2 * MASK - 1}, "negative"),
        ({"mask": MASK, "attacks": "art:pgd"}, "--mask"),
        ({"target": 10}, "from 0 to 9"),
        ({"target": "cat"}, "Unknown target"),
        ({"target": 1, "fail_under": 0.5}, "--max-target-rate"),
        ({"target": 1, "attacks": "art:pgd"}, "--target"),
        ({"max_target_rate": 0.1}, "Add --target"),
    ],
)
def test_what_makes_no_sense_is_refused(options, cause):
    model, *data = toy(count=10)
    with pytest.raises(robust_cusp.InputError, match=cause):
        robust_cusp.sweep(model, tuple(data), **{"eps": 0.1} | options)


def test_a_range_of_pixels_is_rounded_and_a_mask_is_read_from_any_picture(tmp_path):
    model, *data = toy(count=10)
    Image.fromarray(MASK).save(tmp_path / "one-bit.png")
    Image.fromarray(MASK.astype(np.uint8)).save(tmp_path / "zero-and-one.png")
    save_picture(np.stack([MASK, 0 * MASK, 0 * MASK]), tmp_path / "red.png")
    Image.fromarray(MASK.astype(np.uint16)).save(tmp_path / "16-bit.png")
    Image.fromarray((MASK[..., None] * [255, 0, 0, 255]).astype(np.uint8)).save(tmp_path / "on-nothing.png")
    np.save(tmp_path / "mask.npy", MASK[..., None])
    for file in sorted(tmp_path.iterdir()):
        result = robust_cusp.sweep(model, tuple(data), "1:4", norm="l0", mask=file, attacks="pgd", steps=1)
        assert result.record["settings"]["eps"] == [1, 2, 3, 4]
        assert result.record["settings"]["mask"]["bits"] == np.packbits(MASK).tobytes().hex()


@pytest.mark.usefixtures("short_random_search", "unrendered_figures")
def test_a_target_has_its_gate_and_its_page(cli, tmp_path, monkeypatch):
    (model, images, labels), options = write_user_files(tmp_path, classes=3)
    rate = np.mean([target_is_within(model, image, 2, "linf", 0.05) for image in images[labels != 2]])
    options += ["--classes", "stop,yield,{speed limit}", "--target", "{Speed Limit}", "--max-target-rate"]
    assert cli("review", *options, f"{rate + 0.001}@0.05")[0] == 0
    monkeypatch.setattr("robust_cusp.report.page.draw_figures", draw_figures)
    assert cli("review", *options, f"{rate - 0.001}@0.05", "--queries", 50, "--out", "run")[0] == 1
    page = Path("run/report.html").read_text()
    assert f'Turned into {{speed limit}} at ε = 0.05</span><span class="value">{rate:.1%}' in page
    assert "any other wrong answer" in page and "target_rate" in pd.read_csv("run/queries.csv")
    assert cli("report", "run")[0] == 0 and Path("run/report.html").read_text() == page


SUITE = """
effort = "standard"
[[threats]]
eps = "0.01,0.03"
fail-under = "0.1@0.01"
[[threats]]
norm = "l2"
eps = 0.06
[[threats]]
norm = "l1"
eps = 0.2
target = 1
"""


@pytest.mark.usefixtures("short_random_search")
def test_a_suite_counts_the_images_that_survive_every_threat(cli, tmp_path):
    (model, images, labels), options = write_user_files(tmp_path)
    is_turned = np.array([target_is_within(model, image, 1, "l1", 0.2) for image in images]) & (labels != 1).numpy()
    left = (
        survives(model, images, labels, 0.03) & (worst_lead(model, images, labels, 0.06, "l2") <= 0) & ~is_turned
    ).mean()
    Path("suite.toml").write_text(SUITE)
    options += ["--config", "suite.toml", "--fail-under"]
    assert cli("review", *options, left + 0.001)[0] == 1
    for _ in range(2):
        status, printed = cli("review", *options, left - 0.001, "--out", "run")
        assert status == 0, printed
    assert pd.read_csv("run/all_threats.csv")["accuracy"].item() == pytest.approx(left)
    assert [gate["status"] for gate in json.loads(Path("run/run.json").read_text())["gates"]] == ["pass"] * 2
    page = Path("run/report.html").read_text()
    gaps = page.partition("What was not tested")[2]
    assert re.findall(r"\((L.|patch|spatial)\)", gaps) == ["L0", "patch", "spatial"] and "Under L1" in gaps
    assert cli("report", "run")[0] == 0 and Path("run/report.html").read_text() == page
    assert cli("compare", "run/2-l2", "run/2-l2")[0] == 0 and cli("compare", "run", "run")[0] == 2
    shutil.rmtree("run/2-l2")
    assert cli("review", *options, left - 0.001, "--out", "run")[0] == 2
    shutil.copytree("run/1-linf", "run/2-l2")
    assert cli("report", "run")[0] == 2


@pytest.mark.usefixtures("short_random_search")
def test_a_suites_gates_cannot_be_weakened_unawares(cli, tmp_path):
    (model, images, labels), options = write_user_files(tmp_path)
    options += ["--config", "suite.toml"]
    Path("suite.toml").write_text('[[threats]]\neps = "0.001,0.3"\nmax-undetected = "1@0.001"')
    assert cli("review", *options)[0] == 0 and cli("review", *options, "--max-undetected", 0.01)[0] == 1
    assert survives(model, images, labels, 0.3).mean() < 0.1 < survives(model, images, labels, 0.001).mean()
    assert cli("review", *options, "--fail-under", 0.1)[0] == 1
    Path("suite.toml").write_text("[[threats]]\neps = 0.01\ntarget = 1")
    assert cli("review", *options, "--fail-under", 0.1)[0] == 2


@pytest.mark.usefixtures("short_random_search")
def test_targeted_runs_are_compared_on_their_true_clean_accuracy(cli, tmp_path):
    model, images, labels = toy(classes=3)
    collapsed = torch.nn.Sequential(model, Apply(lambda logits: logits + torch.tensor([100.0, 0, 0])))
    for name, subject in (("old", model), ("new", collapsed)):
        options = {"target": 2, "attacks": "pgd", "min_clean_accuracy": 0, "out": tmp_path / name}
        robust_cusp.sweep(subject, (images, labels), 0.001, effort="quick", **options)
    assert cli("compare", "old", "new", "--max-drop", 0.05, "--out", "both")[0] == 1
    clean = pd.read_csv("both/difference.csv").iloc[0]
    assert clean["new_accuracy"] == pytest.approx((labels == 0).float().mean().item())


def test_a_search_of_poses_that_is_cut_short_cannot_pass():
    model, *data = toy(count=20)
    result = robust_cusp.review(model, tuple(data), (5, 30, 90), norm="spatial", access="labels", queries=20)
    assert result.verdict == "inconclusive" and "poses-left" in doubts(result)


@pytest.mark.parametrize(("norm", "eps"), [("l1", 1.0), ("l2", 0.2)])
def test_images_that_are_not_8_bit_still_get_8_bit_versions(norm, eps):
    generator = torch.Generator().manual_seed(0)
    region = threat_named(norm).around(torch.rand(50, *SHAPE, generator=generator), eps)
    corner = region.extreme(torch.randn(50, *SHAPE, generator=generator))
    rounded = region.snap(corner)
    assert region.contains(rounded).all() and torch.equal((rounded * 255).round() / 255, rounded)
    assert (region.like(corner, eps).distance(rounded) < eps / 3).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("size = 3", "In threat 3: Unknown key"),
        ("[[threats]]", "In threat 4: --eps"),
        ('[[threats]]\nnorm = "patch"\neps = 99', "side of a square"),
        ('[[threats]]\neps = 0.1\nmask = "small.npy"', "small.npy is 2x2"),
    ],
)
def test_a_faulty_suite_is_refused_before_any_of_it_runs(cli, tmp_path, change, cause):
    Path("suite.toml").write_text(SUITE + change)
    np.save("small.npy", np.eye(2))
    status, printed = cli("review", *write_user_files(tmp_path)[1], "--config", "suite.toml")
    assert status == 2 and cause in printed and not Path("reports").exists()


@pytest.mark.usefixtures("short_random_search")
def test_a_suite_builds_a_model_without_weights_from_the_seed(cli, tmp_path):
    data = write_user_files(tmp_path)[1][4:]
    with (tmp_path / "net.py").open("a") as file:
        file.write("def noted():\n    model = build()\n    with open('biases', 'a') as file:\n")
        file.write("        print(model[1].bias[0].item(), file=file)\n    return model\n")
    Path("suite.toml").write_text("[[threats]]\neps = 0.01")
    options = ["--model", "net.py:noted", "--config", "suite.toml", "--effort", "quick", "--min-clean-accuracy", 0]
    status, printed = cli("review", *data, *options)
    assert status == 0 and len(set(Path("biases").read_text().split())) == 1, printed
