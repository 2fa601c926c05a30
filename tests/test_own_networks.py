"""The papers' methods and experiments on the user's network."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from toys import write_shapes, write_user_files

import robust_cusp
from robust_cusp.models.networks.own_backbones import OwnBackbone

pytestmark = pytest.mark.usefixtures("no_figures", "short_random_search", "short_fits", "short_adaptive")
NET = """
from torch import nn
import helper

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps, self.head = maps(), nn.Linear(8 * 25, 4)
    def forward(self, images):
        return self.head(self.maps(images).view(len(images), -1)).log_softmax(dim=1)

def maps():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), helper.activation())
"""


@pytest.fixture
def trained_on(cli, tmp_path):
    Path("net.py").write_text(NET.replace("helper", f"helper_{tmp_path.name}"))
    Path(f"helper_{tmp_path.name}.py").write_text("from torch import nn\nactivation = nn.ReLU\n")
    return ["--data", write_shapes(tmp_path), "--backbone", "net.py:Classifier", "--epochs", 8, "--learning-rate", 0.01]


def test_all_methods_train_on_a_factory_which_opening_runs_only_on_trust(cli, trained_on):
    status, printed = cli("train", *trained_on, "--batch-size", 32, "--out", "models")
    assert status == 0, printed
    records = json.loads(Path("models/run.json").read_text())["models"]
    assert min(record["validation_accuracy"] for record in records.values()) > 0.9
    attack = ["attack", "--model", "models/cusp", *trained_on[:2], "--eps", 0.5, "--attacks", "pgd,adaptive"]
    status, printed = cli(*attack)
    assert status == 2 and "--trust-model" in printed
    assert cli(*attack, "--trust-model", "--effort", "quick", "--out", "run")[0] == 0
    assert pd.read_csv("run/summary.csv")["accuracy"].round().tolist() == [1, 0, 0]
    assert robust_cusp.load_model("models/cusp", trust_model=True)(torch.rand(2, 1, 12, 12)).features.shape == (2, 200)


def test_a_change_in_an_imported_file_is_not_served_from_the_cache(cli, trained_on, tmp_path, monkeypatch):
    options = ["train", *trained_on, "--methods", "baseline", "--out"]
    assert "Training" in cli(*options, "first")[1] and "Training" not in cli(*options, "second")[1]
    monkeypatch.setattr(f"helper_{tmp_path.name}.activation", torch.nn.Tanh)
    assert "Training" in cli(*options, "third")[1] and "the backbone was" in cli(*options, "first")[1]


def test_label_flips_run_on_it(cli, trained_on):
    status, printed = cli(
        "experiment", "label-flip", *trained_on, "--methods", "cusp", "--pairs", "0:1", "--out", "run"
    )
    assert status == 0, printed
    assert pd.read_csv("run/rises.csv").set_index("classes").loc["flipped from", "rise"] > 0


@pytest.mark.parametrize("spec", ["timm:resnet10t", "torchvision:resnet18", "torchvision:googlenet"])
def test_a_hubs_backbone_gives_what_its_classifier_reads(spec):
    backbone, images = OwnBackbone(spec, False, (1, 32, 32), 4), torch.rand(2, 1, 32, 32)
    features, whole = backbone(images), backbone.body(images.expand(-1, 3, -1, -1))
    assert features.shape[1] in (512, 1024)
    torch.testing.assert_close(backbone.body.fc(features), whole)


def test_pretrained_weights_are_loaded(monkeypatch):
    from torchvision import models

    published = models.resnet18().state_dict()
    monkeypatch.setattr(models.ResNet18_Weights, "get_state_dict", lambda *_, **__: published)
    for pretrained in (True, False):
        first = OwnBackbone("torchvision:resnet18", pretrained, (3, 32, 32), 4).body.conv1.weight
        assert torch.equal(first, published["conv1.weight"]) == pretrained


def test_experiments_on_a_given_model_agree_with_scikit_learn(cli, tmp_path):
    (model, images, labels), options = write_user_files(tmp_path, count=400)
    for part, rows in (("train", slice(200)), ("test", slice(200, None))):
        np.savez(f"own-{part}.npz", x=images[rows], y=labels[rows])
    np.savez("grey.npz", x=(other := 0.4 + 0.2 * torch.rand(50, 1, 6, 6)), y=np.arange(50) % 2)
    with torch.no_grad():
        doubt, doubt_elsewhere = (-model(some).double().softmax(dim=1).amax(dim=1) for some in (images[200:], other))
        wrong = model(images[200:]).argmax(dim=1) != labels[200:]
    for name, more in (("failure", []), ("ood", ["--other", "grey.npz"]), ("corruption", options[:4])):
        status, printed = cli("experiment", name, *options[:4], "--data", "own", *more, "--out", name)
        assert status == 0 and cli("report", name)[0] == 0, printed
    failure, ood = (
        pd.read_csv(f"{name}/{name}.csv", index_col=key)["auroc"]
        for name, key in (("failure", "detector"), ("ood", "score"))
    )
    assert failure["max-softmax"] == pytest.approx(roc_auc_score(wrong, doubt))
    assert ood["max-softmax"] == pytest.approx(
        roc_auc_score(np.arange(250) >= 200, torch.cat([doubt, doubt_elsewhere]))
    )
    assert {"ce-tcp", "trust"} <= set(failure.index) and "distance" in ood.index
    levels = pd.read_csv("corruption/levels.csv")
    assert levels["model"].nunique() == 2 and set(levels.query("level == 0")["accuracy"]) == {0.9}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["experiment", "ood", "--model", "net.py:build"], "--other"),
        (["experiment", "label-flip", "--model", "net.py:build"], "--backbone"),
        (["experiment", "failure", "--model", "net.py:build", "--seeds", 3], "is for training"),
        (["train", "--pretrained"], "timm:NAME"),
        (["train", "--backbone", "timm:nothing"], "could not be built"),
        (["train", "--backbone", "timm:vit_tiny_patch16_224"], "--resize"),
    ],
)
def test_bad_requests_are_refused(cli, arguments, cause):
    status, printed = cli(*arguments)
    assert status == 2 and cause in printed, printed
