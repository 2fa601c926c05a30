"""A sound gradient is kept, doubt about a few images costs those images, and only what was tested has passed."""

import numpy as np
import pytest
import torch
from extensions.darkening import Darkening
from test_verdicts import after, before, first_row_detached, gated, is_exact, one_hot
from torch import nn
from toys import Apply, check_of, doubts, finding_ids, linear, right, survives

import robust_cusp
from robust_cusp.attacks.checks.probe import diagnose
from robust_cusp.attacks.judge import Judge
from robust_cusp.models.model import Model
from robust_cusp.threats.region import per_image
from robust_cusp.threats.registry import THREATS, Threat, threat_named

pytestmark = pytest.mark.filterwarnings("ignore")
CPU, FLOOR = torch.device("cpu"), 0.3


def diagnosis_of(model, images, labels, eps, in_doubt=False):
    generator = torch.Generator().manual_seed(0)
    return diagnose(Model.of(model, CPU), images, labels, THREATS["linf"], [eps], generator, {}, False, in_doubt)


def passed_checks(result):
    return {check["id"] for check in result.record["models"][0]["checks"] if not check["seen"]}


def just_off(count=20):
    """A ReLU network whose first units mostly lie just below zero. A bridge sees them, and so wins the race."""
    head, images, _ = linear(classes=3, count=count)
    network = nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU(), head)
    images = images.where(images > 0.6, FLOOR - 1e-3)
    with torch.no_grad():
        network[0].weight.fill_(1)
        network[0].bias.fill_(-FLOOR)
        head[1].bias -= network(images).mean(dim=0)
        return network, images, network(images).argmax(dim=1)


def survives_just_off(network, images, labels, eps):
    """Each unit rises with its own pixel, so the worst point is a corner."""
    weight = network[2][1].weight.detach()
    corners = [(images + eps * (row - weight[labels]).sign().view_as(images)).clamp(0, 1) for row in weight]
    return torch.stack([network(corner).argmax(dim=1) == labels for corner in corners]).all(dim=0).numpy()


@pytest.mark.usefixtures("short_random_search")
def test_a_bridge_that_wins_on_a_plain_network_only_adds_attempts():
    toy = just_off()
    result = gated(toy[0], toy, attacks="pgd", eps=0.04, fail_under=None)
    assert 0 < survives_just_off(*toy, 0.04).mean() < 1
    assert right(result, "worst-case", 0.04).tolist() == survives_just_off(*toy, 0.04).tolist()
    assert result.verdict == "ungated" and "repaired-gradient" not in finding_ids(result)


@pytest.mark.parametrize("in_doubt", [False, True])
def test_no_guess_replaces_a_sound_gradient_even_under_doubt(in_doubt):
    diagnosis = diagnosis_of(*just_off(), 0.04, in_doubt)
    assert diagnosis.exact.repair is None and not diagnosis.causes
    assert [view.repair.mends.bypass for view in diagnosis.contenders] == [True]


def test_the_gradient_of_a_converted_network_is_kept_too():
    network, images, labels = just_off()
    closed = Model(torch.no_grad()(lambda x: network(x)), CPU, relatives=(("converted", Model.of(network, CPU)),))
    diagnosis = diagnose(closed, images, labels, THREATS["linf"], [0.04], torch.Generator(), {}, False)
    assert {cause.kind for cause in diagnosis.causes} == {"converted"} and len(diagnosis.contenders) == 1


@pytest.mark.parametrize("change", [lambda x: x + 2e-4 * (5e4 * x).sin(), lambda x: 2 * x.detach() - x])
def test_a_gradient_that_was_replaced_is_still_tried(change):
    toy = linear(count=20)
    diagnosis = diagnosis_of(before(toy, change), toy[1], toy[0](toy[1]).argmax(dim=1), 0.02)
    assert diagnosis.exact.repair and [view.repair for view in diagnosis.contenders] == [None]


class Watched(nn.Module):
    """The linear toy, with another gradient near some images. It counts the passes near each image."""

    def __init__(self, toy, odd, slope):
        super().__init__()
        self.inner, self.images, self.odd, self.slope = toy[0], toy[1].flatten(1), odd, slope
        passes = torch.zeros(len(self.images))
        self.count, self.passes = lambda rows: passes.index_add_(0, rows, torch.ones(len(rows))), lambda: passes

    def forward(self, images):
        distance, nearest = torch.cdist(images.detach().flatten(1), self.images, p=torch.inf).min(dim=1)
        self.count(nearest[distance < 0.1])
        slope = torch.where(torch.isin(nearest, self.odd) & (distance < 0.1), self.slope, 1.0)
        return self.inner(images.detach() + per_image(slope) * (images - images.detach()))


@pytest.mark.parametrize(
    ("slope", "count", "attacks", "probed"),
    [(0.0, 1, "pgd,worst-case", 4), (0.0, 3, "worst-case", 32), (-1.0, 3, "worst-case", 4)],
)
@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_doubt_about_a_few_images_costs_only_those(slope, count, attacks, probed, monkeypatch):
    monkeypatch.setattr("robust_cusp.evaluation.engine.planning.PROBED_IMAGES", probed)
    toy = linear(classes=3, count=32)
    breakable, firm = (survives(*toy, 0) & (survives(*toy, 0.04) == stands) for stands in (False, True))
    odd = torch.tensor([np.flatnonzero(firm)[-1], *np.flatnonzero(breakable)[-2:]])[:count]
    sound, model = Watched(toy, odd, 1.0), Watched(toy, odd, slope)
    gated(sound, toy, eps=0.04, attacks=attacks)
    assert is_exact(gated(model, toy, eps=0.04, attacks=attacks), toy, [0.04])
    others = ~torch.isin(torch.arange(32), odd)
    # A doubt that only the sweep shows repeats the sweep once.
    assert model.passes()[others].sum() < 2.2 * sound.passes()[others].sum()
    assert model.passes()[odd[0]] > model.passes()[others].max()


@pytest.mark.usefixtures("no_repairs")
def test_doubt_about_many_images_is_doubt_about_all():
    toy = linear(classes=3, count=32)
    labels = toy[0](toy[1]).argmax(dim=1)
    few, many = (diagnosis_of(Watched(toy, torch.arange(count), 0.0), toy[1], labels, 0.001) for count in (3, 4))
    assert few.needs_search and not few.doubted and torch.equal(few.suspects, toy[1][:3])
    assert many.doubted


@pytest.mark.usefixtures("short_random_search")
def test_checks_are_repeated_on_a_repaired_view():
    toy = linear(count=20)
    model = nn.Sequential(Apply(lambda x: ((x * 255).round() / 255).relu()), toy[0], nn.Softmax(dim=1))
    result = gated(model, toy, eps=5 / 255)
    assert all(check_of(result, check)["cured"] for check in ("repaired-gradient", "probabilities"))
    clamped = gated(before(toy, lambda x: x.detach().relu()), toy, eps=0.03, attacks="fgsm")
    assert check_of(clamped, "clamped-input")["cured"] and is_exact(clamped, toy, [0.03])
    steep = gated(after(toy, lambda z: 1000 * z.detach()), toy, eps=0.03)
    assert check_of(steep, "saturated-loss")["cured"]


@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_a_check_with_nothing_to_test_has_not_passed():
    toy = linear(count=12)
    on_gradients = {"non-finite-gradients", "clamped-input", "one-step-wins", "gradient-free-wins"}
    on_survivors = {"gradient-free-wins", "wrong-gradients", "misleading-gradients"}
    assert on_gradients | on_survivors <= passed_checks(gated(toy[0], toy, eps=0.01))
    assert not on_gradients & passed_checks(gated(after(toy, one_hot), toy, eps=0.01))
    assert not on_survivors & passed_checks(gated(before(toy, first_row_detached), toy, eps=0.9))
    unattacked = robust_cusp.sweep(toy[0], toy[1:], 0, attacks="adaptive")
    assert not {"invalid-results", "non-finite-outputs", "wrong-score-gradient"} & passed_checks(unattacked)


class ForgetsTheMaskTwice(Darkening):
    def contains(self, images):
        return self.distance(images) <= self.reach(self.eps)


class Overshoots(Darkening):
    def project(self, images):
        return self.within_mask(images.clamp((self.centre - 2 * per_image(self.eps)).clamp_min(0), self.centre))


@pytest.mark.parametrize("kind", [Darkening, ForgetsTheMaskTwice, Overshoots])
@pytest.mark.usefixtures("short_random_search")
def test_a_faulty_projection_gives_no_break_outside_the_threat_and_no_pass(kind, monkeypatch):
    toy, mask = linear(count=20), torch.arange(36).view(6, 6) < 12
    model = Model.of(toy[0], CPU)
    judged = Judge(model)(toy[1] - 0.5, kind.around(toy[1], 0.1, mask=mask), toy[2]).images
    assert torch.equal(judged[..., ~mask], toy[1][..., ~mask]) and (judged - toy[1]).abs().max() < 0.1001
    monkeypatch.setitem(THREATS, "own", Threat("Own", f"{kind.__module__}:{kind.__name__}", "darken by {eps}"))
    result = gated(toy[0], toy, eps=0.1, norm="own", mask=mask.numpy())
    assert result.verdict == "inconclusive" and "faulty-projection" in doubts(result)


@pytest.mark.parametrize(
    ("norm", "eps"), [("linf", 1e-3), ("l2", 1e-3), ("l2", 3), ("l1", 0.01), ("l1", 50), ("l0", 5), ("patch", 5)]
)
@pytest.mark.parametrize("masked", [False, True])
def test_rounding_does_not_make_our_own_projections_faulty(norm, eps, masked):
    generator, model = torch.Generator().manual_seed(0), Model.of(nn.Flatten(), CPU)
    noise = torch.rand(3, 3, 96, 96, generator=generator)
    images = torch.cat([noise, torch.full_like(noise, 0.7)])
    changes = torch.stack([noise[0] - 0.5, 0 * noise[0] + 0.2, 10 * noise[2] - 5]).repeat(2, 1, 1, 1)
    region = threat_named(norm, noise[1, 0] < 0.5 if masked else None).around(images, eps)
    inside = Judge(model).brought_inside(images + changes, region)
    assert region.contains(inside).all() and model.tally.faulty_projections == 0
