"""Mixed classifiers, binarised networks and moved pictures, each against an attack that is written for it."""

import numpy as np
import pytest
import torch
from PIL import Image
from test_verdicts import gated, one_hot
from torch import nn
from torch.nn import functional
from toys import Apply, finding_ids, linear, right, survives

import robust_cusp
from robust_cusp.models.model import Model
from robust_cusp.models.views.repairs.replayed import Replayed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_random_search")]

MIXES = {
    "sharpened": lambda robust, fragile: (0.8 * robust.softmax(1) + 0.2 * (20 * fragile).softmax(1)).log(),
    "in logarithms": lambda robust, fragile: torch.logaddexp(robust.log_softmax(1) + 1, (30 * fragile).log_softmax(1)),
    "bounded logits": lambda robust, fragile: robust + 0.4 * (10 * (fragile - fragile.flip(1))).tanh(),
    "a vote": lambda robust, fragile: 0.75 * robust.softmax(1) + 0.25 * one_hot(fragile),
}


def two_branches():
    """Two linear models that agree on 30 images. The second is easily fooled, and the first is not."""
    generator = torch.Generator().manual_seed(0)
    slopes = torch.randn(2, 64, generator=generator) * torch.tensor([[0.5], [4.0]])
    leads = torch.stack([torch.linspace(0.8, 2.2, 30), torch.full((30,), 4.0)], dim=1)
    noise = 0.05 * torch.randn(30, 64, generator=generator)
    changes = noise + (leads - noise @ slopes.T) @ torch.linalg.pinv(slopes).T

    def branches(images):
        return [(images.flatten(1) - 0.5) @ torch.stack([slope, -slope], dim=1) / 2 for slope in slopes]

    return branches, slopes, (0.5 + changes).view(30, 1, 8, 8)


@pytest.mark.parametrize("name", MIXES)
def test_a_saturated_branch_is_fooled_and_the_rest_is_spent_on_the_other(name):
    (branches, slopes, images), eps = two_branches(), 0.04
    model = Apply(lambda x: MIXES[name](*branches(x)))

    def stands(weight):
        """The corners that trade one branch's lead against the other's."""
        return model(images - eps * (slopes[0] + weight * slopes[1]).sign().view(1, 8, 8)).argmax(dim=1) == 0

    by_hand = torch.stack([stands(weight) for weight in torch.logspace(-3, 1, 200)]).all(dim=0)
    assert by_hand.sum() <= stands(0).sum() - 4
    result = gated(model, (None, images, torch.zeros(30)), eps=eps, attacks="pgd", fail_under=None)
    assert "saturated-branch" in finding_ids(result) and right(result, "worst-case", eps).sum() <= by_hand.sum()


def test_an_average_of_logits_has_no_saturated_branch():
    branches, _, images = two_branches()
    result = gated(
        Apply(lambda x: sum(branches(x))), (None, images, torch.zeros(30)), eps=0.01, attacks="pgd", fail_under=None
    )
    assert "saturated-branch" not in finding_ids(result) and "worst-case" not in set(result.summary["attack"])


@pytest.mark.parametrize("sign", [lambda z: (z.sign() + 0.1).sign(), lambda z: torch.where(z >= 0, 1.0, -1.0)])
def test_a_binarised_network_falls_as_it_does_to_the_best_width_by_hand(sign):
    generator, eps = torch.Generator().manual_seed(0), 0.002
    first, last = torch.randn(144, 400, generator=generator), torch.randn(400, 2, generator=generator)
    images = 0.2 + 0.6 * torch.rand(30, 1, 12, 12, generator=generator)

    def network(images, sign=sign):
        return sign((images.flatten(1) - 0.5) @ first) @ last

    labels = network(images).argmax(dim=1)

    def by_hand(width):
        point, standing = images, torch.ones(30, dtype=torch.bool)
        for length in torch.linspace(eps, 0, 30):
            logits = network(point := point.detach().requires_grad_(), lambda z: (z / (width * z.abs().mean())).tanh())
            slope = torch.autograd.grad((logits.diff()[:, 0] * (1 - 2 * labels)).sum(), point)[0]
            point = (point + length * slope.sign()).clamp(images - eps, images + eps)
            standing &= network(point).argmax(dim=1) == labels
        return int(standing.sum())

    assert by_hand(0.03) <= by_hand(0.5) - 2
    result = gated(Apply(network), (None, images, labels), eps=eps)
    assert right(result, "worst-case", eps).sum() <= by_hand(0.03)


def in_pillow(change):
    def changed(images):
        stored = (images.detach() * 255).round().byte().movedim(1, -1).numpy()
        return torch.from_numpy(np.stack([change(Image.fromarray(one)) for one in stored])).movedim(-1, 1) / 255

    return changed


def smooth_images(count, side):
    coarse = torch.rand(count, 3, side // 3, side // 3, generator=torch.Generator().manual_seed(0))
    return (functional.interpolate(coarse, (side, side), mode="bilinear") * 255).round() / 255


def resized(images, side):
    return functional.interpolate(images, (side, side), mode="bilinear", antialias=True)


def turned(images, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0]], dtype=torch.float32).expand(len(images), 2, 3)
    return functional.grid_sample(images, functional.affine_grid(turn, images.shape, False), align_corners=False)


@pytest.mark.parametrize(
    ("change", "in_torch"),
    [
        (lambda p: p.crop((5, 0, 24, 19)).resize((24, 24), Image.BILINEAR), lambda x: resized(x[..., :19, 5:], 24)),
        (lambda p: p.crop((0, 7, 20, 22)).resize((24, 24), Image.BILINEAR), lambda x: resized(x[..., 7:22, :20], 24)),
        (lambda p: p.crop((1, 3, 21, 23)).resize((8, 8), Image.BILINEAR), lambda x: resized(x[..., 3:23, 1:21], 8)),
        (lambda p: p.crop((4, -3, 28, 21)), lambda x: functional.pad(x, (-4, 4, 3, -3))),
        (lambda p: p.crop((0, 0, 18, 18)).transpose(Image.ROTATE_90), lambda x: x[..., :18, :18].rot90(1, (2, 3))),
        (lambda p: p.rotate(12, Image.BILINEAR), lambda x: turned(x, 12)),
        (lambda p: p.crop((3, 3, 21, 21)).transpose(Image.FLIP_LEFT_RIGHT), lambda x: x[..., 3:21, 3:21].flip(3)),
    ],
)
def test_a_bridge_has_the_gradient_of_a_crop_shift_or_turn(change, in_torch):
    images = smooth_images(8, 24).requires_grad_()
    head = linear(classes=3, shape=in_torch(images).shape[1:])[0]
    model = Model.of(nn.Sequential(Apply(in_pillow(change)), head), images.device)
    bridged, true = Replayed(None)(model, images).ranking, head(in_torch(images))
    found, wanted = (torch.autograd.grad(logits[:, 0].sum(), images)[0] for logits in (bridged, true))
    assert torch.cosine_similarity(found.flatten(1), wanted.flatten(1)).min() > 0.9


def test_an_off_centre_crop_gets_the_closed_form():
    head, images, eps = linear(classes=3, shape=(3, 9, 9))[0], smooth_images(20, 12), 2 / 255
    shown = images[..., :9, 3:]
    labels = head(shown).argmax(dim=1)
    model = nn.Sequential(Apply(in_pillow(lambda picture: picture.crop((3, 0, 12, 9)))), head)
    result, truth = gated(model, (None, images, labels), eps=eps), survives(head, shown, labels, eps)
    assert 0 < truth.mean() < 1 and right(result, "worst-case", eps).tolist() == truth.tolist() and result.passed


def test_random_resizing_and_padding_is_beaten_with_averaged_true_gradients():
    def jittered(images):
        side = int(torch.randint(10, 13, ()))
        left, top = torch.randint(13 - side, (2,)).tolist()
        return functional.pad(resized(images - 0.5, side), (left, 12 - side - left, top, 12 - side - top))

    slope, images, eps = smooth_images(21, 12)[-1] - 0.5, smooth_images(20, 12), 0.02
    head = nn.Linear(432, 2, bias=False).requires_grad_(False)
    head.weight.copy_(torch.stack([slope.flatten(), -slope.flatten()]))

    def model(images):
        return head(jittered(images).flatten(1))

    torch.manual_seed(0)
    labels = torch.stack([model(images) for _ in range(100)]).mean(dim=0).argmax(dim=1)
    start = images.clone().requires_grad_()
    loss = sum(model(start).diff()[:, 0] @ (1.0 - 2 * labels) for _ in range(100))
    attacked = (images + eps * torch.autograd.grad(loss, start)[0].sign()).clamp(0, 1)
    fooled = torch.stack([model(attacked).argmax(dim=1) != labels for _ in range(100)]).float().mean(dim=0) > 0.75
    result = gated(Apply(model), (None, images, labels), eps=eps, effort="standard")
    assert 3 < fooled.sum() < 20 and not right(result, "worst-case", eps)[fooled].any()
    assert "repaired-gradient" not in finding_ids(result) and sum(result.record["passes"].values()) < 40_000


def test_steps_beside_a_smooth_path_are_not_cured_under_l2():
    model, images, labels = linear(classes=5, count=30)
    is_smooth = torch.arange(36).view(1, 6, 6) % 2 == 0
    partly = nn.Sequential(Apply(lambda x: x.where(is_smooth, (15 * x).round() / 15)), model)
    options = {"norm": "l2", "attacks": "worst-case", "effort": "quick", "fail_under": 0.01}
    result = robust_cusp.sweep(partly, ((15 * images).round() / 15, labels), 0.1, **options)
    assert result.verdict == "inconclusive" and "zero-gradients" in result.record["gates"][0]["reasons"]


def test_a_branch_that_is_asked_about_some_images_only_does_not_stop_the_search():
    model, images, labels = linear(classes=5, count=20)
    other = linear(classes=5, seed=1)[0]

    def refereed(batch):
        first, sure = model(batch).softmax(dim=1), (30 * model(batch) + 9 * other(batch)).softmax(dim=1)
        split = (first.argmax(dim=1) != sure.argmax(dim=1)).nonzero()[:, 0]
        mixed = (first + sure) / 2
        return (mixed.index_copy(0, split, model(batch[split]).softmax(dim=1)) if len(split) else mixed).log()

    result = robust_cusp.sweep(Apply(refereed), (images, labels), 0.03, attacks="worst-case", effort="quick")
    # The referee settles every dispute for the first network, so the answers are that network's.
    assert right(result, "worst-case", 0.03).tolist() == survives(model, images, labels, 0.03).tolist()
