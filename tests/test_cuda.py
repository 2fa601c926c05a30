"""The same answers on a GPU. Skipped where there is none."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from toys import linear, right, survives, write_shapes

import robust_cusp
from robust_cusp.data.sources import load_dataset
from robust_cusp.models.networks.recipe import METHODS, Recipe
from robust_cusp.runtime.devices import true_float32
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.loop import Trainer
from robust_cusp.training.start import initial_network

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    monkeypatch.setenv("ROBUST_CUSP_DEVICE", "cuda")


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.15)])
def test_a_review_equals_the_closed_form(norm, eps):
    model, images, labels = linear()
    result = robust_cusp.review(model, (images, labels), eps, norm=norm, attacks="fgm,apgd,square", device="cuda")
    np.testing.assert_array_equal(right(result, "worst-case", eps), survives(model, images, labels, eps, norm))
    assert next(model.parameters()).device.type == "cpu"


def test_judging_is_true_float32_even_if_the_caller_allows_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 144, 2))
    images = torch.rand(128, 3, 16, 16)
    exact = copy.deepcopy(model).double()(images.double()).detach()
    result = robust_cusp.sweep(model, (images, exact.argmax(dim=1)), 0, attacks="fgsm", device="cuda")
    scores = result.samples.query("attack == 'clean'")["max-softmax"]
    np.testing.assert_allclose(scores, -exact.diff().abs()[:, 0], atol=5e-6)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_the_main_job_runs(cli, tmp_path):
    status, printed = cli(
        "attack", "--data", write_shapes(tmp_path), "--width", 16, "--epochs", 10, "--eps", "0.05,0.5", "--out", "run"
    )
    assert status == 0, printed
    summary = pd.read_csv("run/summary.csv")
    assert summary.query("attack == 'clean'")["accuracy"].min() > 0.9
    assert summary.query("attack == 'pgd' and eps == 0.5")["accuracy"].max() == 0


def test_training_is_repeatable(cli, tmp_path, monkeypatch):
    for run in ("first", "second"):
        monkeypatch.setenv("ROBUST_CUSP_CACHE", str(tmp_path / f"{run}-cache"))
        options = ["--data", write_shapes(tmp_path), "--methods", "cusp", "--width", 16, "--epochs", 2, "--out", run]
        assert cli("train", *options)[0] == 0
    first, second = (robust_cusp.load_model(tmp_path / run / "cusp").state_dict() for run in ("first", "second"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_replayed_steps_give_the_weights_of_launched_ones(method):
    device, split, weights = torch.device("cuda:0"), load_dataset(None).train[:1003], []
    recipe = Recipe(method, width=16, epochs=3)
    for replayed in (True, False):
        trainer = Trainer(initial_network(recipe, split), ResidentData(split, device), recipe)
        trainer.step.fits = replayed
        with true_float32(device):
            for _ in range(recipe.epochs):
                trainer.train_epoch()
        assert bool(trainer.step.graphs) == replayed
        weights.append(trainer.network.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
