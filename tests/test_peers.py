"""With equal settings our attacks give the images that ART and torchattacks give, and the libraries run as
back ends."""

import logging
import sys

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from toys import linear, right, small_cnn, survives

import robust_cusp
from robust_cusp.attacks.gradient.one_step import one_step
from robust_cusp.attacks.gradient.pgd import pgd
from robust_cusp.attacks.objectives import cross_entropy
from robust_cusp.attacks.registry import ATTACKS
from robust_cusp.models.model import Model
from robust_cusp.models.views.view import View
from robust_cusp.threats.registry import THREATS


def objective_of(model, labels):
    return cross_entropy(View(Model.of(model, torch.device("cpu"))), labels)


def estimator_of(model, images):
    return PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), images.shape[1:], 5, clip_values=(0, 1), device_type="cpu"
    )


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("linf", 0.5), ("l2", 0.5), ("l2", 9.0)])
def test_one_step_matches_the_peers(norm, eps):
    model, images, labels = small_cnn()
    ours = one_step(objective_of(model, labels).with_gradient(images)[1], THREATS[norm].around(images, eps))
    art = FastGradientMethod(estimator_of(model, images), np.inf if norm == "linf" else 2, eps, eps)
    np.testing.assert_allclose(ours, art.generate(images.numpy(), labels.numpy()), atol=1e-4)
    if norm == "linf":
        torch.testing.assert_close(ours, torchattacks.FGSM(model, eps)(images, labels))


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.1)])
def test_pgd_matches_the_peers(norm, eps):
    model, images, labels = small_cnn()
    ours = pgd(objective_of(model, labels), images, THREATS[norm].around(images, eps), steps=5, step=eps / 4).images
    art = ProjectedGradientDescent(
        estimator_of(model, images), np.inf if norm == "linf" else 2, eps, eps / 4, max_iter=5, verbose=False
    )
    other = (torchattacks.PGD if norm == "linf" else torchattacks.PGDL2)(model, eps, eps / 4, 5, random_start=False)
    np.testing.assert_allclose(ours, art.generate(images.numpy(), labels.numpy()), atol=1e-4)
    torch.testing.assert_close(ours, other(images, labels), atol=1e-4, rtol=0)


def test_one_gradient_serves_every_epsilon():
    model, images, labels = linear()
    few, many = (
        robust_cusp.sweep(model, (images, labels), [0] * 1 + eps, attacks="fgm,fgsm")
        for eps in ([0.1], [0.1, 0.10001, 0.10002])
    )
    assert few.record["passes"]["backward"] == many.record["passes"]["backward"]


SHORTENED = {
    "art:SquareAttack": {"max_iter": 150},
    "art:HopSkipJump": {"max_iter": 8, "max_eval": 200, "init_eval": 50},
    "art:CarliniL2Method": {"max_iter": 10, "binary_search_steps": 3, "initial_const": 1.0},
    "art:CarliniLInfMethod": {"initial_const": 1.0, "largest_const": 2.0, "decrease_factor": 0.5},
    "art:AutoProjectedGradientDescent": {"max_iter": 10},
    "torchattacks:Square": {"n_queries": 150},
    "torchattacks:FAB": {"steps": 10},
    "torchattacks:APGDT": {"steps": 10},
}


# Random, shortened, or aimed at something other than the label: these need only break a third of what can be broken.
WEAK = {
    "art:SquareAttack", "art:HopSkipJump", "art:CarliniL2Method", "art:CarliniLInfMethod", "torchattacks:Square",
    "torchattacks:CW", "torchattacks:DeepFool", "torchattacks:TPGD", "torchattacks:DIFGSM", "torchattacks:Jitter",
}  # fmt: skip


@pytest.mark.parametrize("name", [name for name in ATTACKS if ATTACKS[name].is_library and name != "autoattack"])
def test_each_library_attack_breaks_what_can_be_broken_and_nothing_else(name):
    model, images, labels = linear(classes=4, count=24, shape=(1, 10, 10))
    norm = ATTACKS[name].threat_in("linf")
    eps = 0.07 if norm == "linf" else 0.6
    settings = {name: SHORTENED[name]} if name in SHORTENED else {}
    result = robust_cusp.sweep(model, (images, labels), eps, attacks=name, norm=norm, attack_settings=settings)
    robust, standing = survives(model, images, labels, eps, norm), right(result, name, eps)
    breakable = right(result, "clean", 0) & ~robust
    assert standing[robust].all() and breakable.sum() >= 15
    assert standing[breakable].sum() <= (2 / 3 * breakable.sum() if name in WEAK else 1)
    assert result.samples["perturbation"].max() <= eps + 1e-5


def test_autoattack_runs_below_ten_classes_and_leaves_no_trace():
    model, images, labels = linear(classes=3, count=10)
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), sys.gettrace(), logging.root.manager.disable
    result = robust_cusp.sweep(model, (images, labels), 0.05, attacks="autoattack")
    assert (right(result, "autoattack", 0.05) == survives(model, images, labels, 0.05)).all()
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()
    assert before[2:] == (sys.gettrace(), logging.root.manager.disable)


def test_an_unknown_library_setting_is_refused():
    model, images, labels = linear()
    with pytest.raises(robust_cusp.InputError, match="max_iter"):
        robust_cusp.sweep(
            model, (images, labels), 0.1, attacks="art:pgd", attack_settings={"art:pgd": {"max_iters": 3}}
        )
