"""`robust_cusp.attack`: tensors in, tensors out."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torchattacks
from torch import nn
from toys import Apply, linear, small_cnn, survives

from robust_cusp import attack
from robust_cusp.attacks.registry import ATTACKS, OUTSIDERS
from robust_cusp.errors import InputError

OURS = [name for name in ATTACKS if not ATTACKS[name].is_library]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("method", [*OURS, "art:pgd", "torchattacks:APGD"])
def test_each_method_stays_within_epsilon_and_reaches_the_closed_form(method, norm):
    model, images, labels = linear(classes=2, count=30)
    eps = {"linf": 0.06, "l2": 0.3}[norm]
    if ATTACKS.get(method, ATTACKS["pgd"]).threat_in(norm) != norm:
        with pytest.raises(InputError, match="is an attack under"):
            attack(model, images, labels, eps, method, norm)
        return
    limit = {"queries": 1500} if method in OUTSIDERS else {}
    attacked = attack(model, images, labels, eps, method, norm, seed=0, steps=20, effort="quick", **limit)
    assert (attacked - images).flatten(1).norm(p=np.inf if norm == "linf" else 2, dim=1).max() <= eps + 1e-6
    assert attacked.min() >= 0 and attacked.max() <= 1 and not attacked.requires_grad
    missed = int((model(attacked).argmax(dim=1) == labels).sum()) - survives(model, images, labels, eps, norm).sum()
    # These clip after their step, which under L2 wastes budget on black and white pixels.
    assert 0 <= missed <= (2 if norm == "l2" and (method == "fgm" or ":" in method) else 0)
    assert survives(model, images, labels, eps, norm).sum() < survives(model, images, labels, 0).sum() - 3


def test_with_equal_settings_it_gives_the_images_of_torchattacks():
    model, images, labels = small_cnn()
    torch.testing.assert_close(attack(model, images, labels, "8/255", "fgsm"), torchattacks.FGSM(model)(images, labels))
    ours = attack(model, images, labels, 0.01, steps=5, step_size=0.0025, random_start=False)
    torch.testing.assert_close(ours, torchattacks.PGD(model, 0.01, 0.0025, 5, random_start=False)(images, labels))


@pytest.mark.parametrize("method", ["pgd", "worst-case"])
def test_a_model_in_training_is_neither_copied_nor_changed(method):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 5))
    images, labels, seen = torch.rand(6, 3, 8, 8), torch.arange(6) % 5, set()
    model[2].eval(), model[0].bias.requires_grad_(False)
    pending = model(images).sum()
    model.register_forward_pre_hook(lambda own, _: seen.add((id(own), own[4].weight.data_ptr(), own[1].training)))
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        attack(model, images.clone(), labels, 0.03, method, effort="quick")
    assert seen == {(id(model), model[4].weight.data_ptr(), False)}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert all(weight.grad is None for weight in model.parameters())
    pending.backward()
    assert [weight.grad is not None for weight in model.parameters()] == [True, False, True, True, True, True]


def test_random_starts_follow_the_seed_or_the_global_generator():
    model, images, labels = small_cnn()
    start = partial(attack, model, images, labels, 0.1, steps=1, step_size=1e-4)
    torch.manual_seed(1)
    first, second = start(), start()
    torch.manual_seed(1)
    assert torch.equal(start(), first) and not torch.equal(first, second) and torch.equal(start(seed=3), start(seed=3))


def test_each_image_can_have_its_own_epsilon():
    model, images, labels = small_cnn()
    sizes = torch.linspace(0, 0.2, len(images))
    torch.testing.assert_close((attack(model, images, labels, sizes, "fgsm") - images).amax(dim=(1, 2, 3)), sizes)


class UsesView(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model[3](self.model[:2](images).view(len(images), -1))


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda model: nn.Sequential(model, Apply(lambda logits: logits.softmax(dim=1))), {}),
        (lambda model: nn.Sequential(model, Apply(lambda logits: {"a": -logits, "b": logits})), {"output": "b"}),
        (
            lambda model: nn.Sequential(Apply(lambda images: images.mul_(0.25).add_(0.5)), model),
            {"mean": 0.5, "std": 0.25},
        ),
        (lambda model: lambda images: model(images), {}),
        (lambda model: copy.deepcopy(model).double(), {}),
        (UsesView, {}),
    ],
)
def test_the_same_model_in_another_form_gets_the_same_images(wrap, options):
    model, images, labels = small_cnn()
    plain = attack(model, images, labels, 0.03, "fgsm")
    assert (attack(wrap(model), images, labels.tolist(), 0.03, "fgsm", **options) != plain).float().mean() < 1e-3


@pytest.mark.parametrize("mask", [torch.Tensor.detach, lambda images: (images * 255).round() / 255])
def test_a_model_without_gradients_is_refused_by_pgd_and_broken_by_worst_case(mask):
    model, images, labels = linear(count=20)
    masked = nn.Sequential(Apply(mask), model)
    with pytest.raises(InputError, match="worst-case"):
        attack(masked, images, labels, "8/255")
    with warnings.catch_warnings(action="ignore"):
        attacked = attack(masked, images, labels, "8/255", "worst-case", effort="quick", seed=0)
    assert (masked(attacked).argmax(dim=1) == labels).tolist() == survives(model, images, labels, 8 / 255).tolist()


def test_a_new_network_that_ignores_its_input_can_start_training():
    model, images, labels = linear()
    model[1].weight.data.zero_()
    assert (attack(model, images, labels, 0.1) - images).abs().max() <= 0.1 + 1e-6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"images": torch.randn(60, 1, 6, 6)}, "before any normalisation"),
        ({"images": torch.full((60, 1, 6, 6), torch.nan)}, "from 0 to 1"),
        ({"images": torch.rand(1, 6, 6)}, "shape"),
        ({"labels": torch.zeros(3)}, "one label an image"),
        ({"labels": torch.full((60,), 10)}, "only 10 outputs"),
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "negative"),
        ({"eps": "0.1,0.2"}, "call sweep"),
        ({"eps": [0.1] * 60, "method": "worst-case"}, "call sweep"),
        ({"steps": 0}, "whole number"),
        ({"step_size": -1}, "step_size"),
        ({"alpha": 0.1}, "step_size"),
        ({"method": "adaptive", "score": "cusp-mse"}, "max-softmax"),
        ({"model": "net.py:build"}, "torch.nn.Module"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    given = dict(zip(("model", "images", "labels"), linear(), strict=True)) | {"eps": 0.1}
    with pytest.raises(InputError, match=cause):
        attack(**given | change)


@pytest.mark.parametrize("method", ["fgsm", "torchattacks:PGD", "art:pgd"])
def test_a_single_image_without_a_gradient_is_refused_too(method):
    model, images, labels = linear(count=1)
    with pytest.raises(InputError, match="worst-case"):
        attack(nn.Sequential(Apply(torch.Tensor.detach), model), images, labels, 0.1, method)


def test_a_few_images_without_a_gradient_bring_a_warning():
    model, images, labels = linear(count=10)
    first_is_stuck = Apply(lambda batch: torch.cat([batch[:1].detach(), batch[1:]]))
    with pytest.warns(RuntimeWarning, match="no gradient"):
        attack(nn.Sequential(first_is_stuck, model), images, labels, 0.1, "fgsm")


def test_features_before_the_logits_are_not_taken_for_them():
    model, images, labels = small_cnn()
    both = Apply(lambda batch: (model[:3](batch), model(batch)))
    with pytest.raises(InputError, match="output="):
        attack(both, images, labels, 0.03)
    assert torch.equal(
        attack(both, images, labels, 0.03, "fgsm", output=1), attack(model, images, labels, 0.03, "fgsm")
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "form", [torch.fx.symbolic_trace, lambda model: model.forward, partial(torch.compile, backend="eager")]
)
def test_a_traced_compiled_or_bound_model_is_attacked_in_eval_mode(form):
    model, images, labels = small_cnn()
    model.insert(1, nn.BatchNorm2d(6)).train()
    assert torch.equal(attack(form(model), images, labels, 0.03, seed=0), attack(model, images, labels, 0.03, seed=0))
    assert model[1].training and model[1].num_batches_tracked == 0


def test_a_bf16_model_takes_a_normalisation():
    model, images, labels = small_cnn()
    attacked = attack(model.bfloat16(), images, labels, 0.03, mean=0, std=1, step_size="2/255")
    assert (model(attacked.bfloat16()).argmax(dim=1) != labels).float().mean() > 0.5
