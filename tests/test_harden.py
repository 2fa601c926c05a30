"""`harden`, and the tutorial that leads up to it."""

import json
import re
import runpy
import shlex
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from scipy.special import rel_entr, softmax
from test_hugging_face import saved
from toys import survives

from robust_cusp.training.adversarial import Adversary

pytestmark = pytest.mark.usefixtures("no_figures", "short_random_search", "short_adaptive")
NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.twin, self.drop = nn.Linear(144, 4), nn.Linear(144, 4), nn.Dropout(0.1)
        self.twin.weight, self.spare = self.layer.weight, nn.Parameter(torch.zeros(()))
        self.layer.requires_grad_(False)
    def forward(self, images):
        logits = self.layer(self.drop(images.view(len(images), -1)))
        return (logits, logits) if self.training else logits

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 4))

def probabilities():
    return nn.Sequential(*build(), nn.Softmax(dim=1))

def without_gradients():
    (model := build()).register_forward_hook(lambda _, inputs, made: made.detach())
    return model

ONE = build()

def singleton():
    return ONE
"""
MODEL = ["--model", "net.py:build", "--weights", "net.pt"]
QUICK = ["--eps", "2/255", "--epochs", 3, "--samples", 60, "--effort", "quick"]


@pytest.fixture
def brittle(tmp_path):
    """A linear model that reads a mark of one level, in images whose bright bar would tell the class too."""
    marks = np.zeros((4, 12, 12), np.uint8)
    marks[np.arange(4), 11, 8 + np.arange(4)] = 1
    bars = np.zeros((4, 12, 12), int)  # each its own mirror image, since CIFAR's recipe mirrors
    bars[0, :3] = bars[1, 8:] = bars[2, :, 4:8] = bars[3, :, :2] = bars[3, :, 10:] = 130
    for part, count, seed in (("train", 1500, 0), ("test", 100, 1)):
        labels = np.arange(count) % 4
        images = (np.random.default_rng(seed).integers(0, 120, (count, 12, 12)) + bars[labels]).astype(np.uint8)
        images[:, 11, 8:] = 0
        np.savez(tmp_path / f"cifar10-{part}.npz", x=images + marks[labels], y=labels)
    # The same small weight for every class changes no prediction. Exact zeros would make it a pruned model.
    state = {"1.weight": torch.from_numpy(marks).flatten(1) * 0.05 + 1e-6, "1.bias": torch.zeros(4)}
    torch.save(state, tmp_path / "net.pt")
    (tmp_path / "net.py").write_text(NET)
    return state


def accuracies(folder):
    return pd.read_csv(f"{folder}/summary.csv").set_index(["model", "attack", "eps"])["accuracy"]


def test_the_tutorial(cli, brittle):
    text = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text().replace("\\\n", "")
    original = Path("net.pt").read_bytes()
    results = [cli(*shlex.split(command)) for command in re.findall(r"^robust-cusp (.*)", text, re.MULTILINE)]
    assert [status for status, _ in results] == [1, 0, 0, 0, 1], results
    assert "robust-cusp harden --model net.py:build --weights net.pt --data cifar10 --eps 2/255\n" in results[0][1]
    assert Path("net.pt").read_bytes() == original

    (model := runpy.run_path("net.py")["build"]()).load_state_dict(load_file("hardened/weights.safetensors"))
    test = np.load("cifar10-test.npz")
    truth = survives(model, torch.from_numpy(test["x"][:, None] / 255), torch.from_numpy(test["y"]), 2 / 255).mean()
    assert truth > 0.9 and accuracies("before").iloc[:3].tolist() == [1, 0, 0]
    assert accuracies("after").iloc[2] == accuracies("hardened").loc["after"].iloc[2] == truth
    record = json.loads(Path("hardened/run.json").read_text())["hardening"]
    assert record["epochs"][record["kept_epoch"] - 1] == max(record["epochs"])
    page = Path("hardened/report.html").read_text()
    assert cli("report", "hardened")[0] == 0 and Path("hardened/report.html").read_text() == page


@pytest.mark.parametrize(("build", "loss"), [("Net", "trades"), ("probabilities", "pgd"), ("singleton", "pgd")])
def test_awkward_models_are_hardened(cli, brittle, build, loss):
    if build == "Net":
        (model := runpy.run_path("net.py")["Net"]()).layer.load_state_dict({k[2:]: v for k, v in brittle.items()})
        torch.save(model.state_dict(), "net.pt")
    options = ["--model", f"net.py:{build}", "--weights", "net.pt", "--data", "cifar10", *QUICK, "--loss", loss]
    status, printed = cli("harden", *options, "--out", "run")
    assert status == 0 and "Accuracy under attack rose" in printed, printed
    assert accuracies("run").loc["before"].iloc[2] == 0 and accuracies("run").loc["after"].iloc[2] > 0.8


def test_images_that_it_was_hardened_on_are_never_reviewed(cli, brittle):
    assert cli("harden", *MODEL, "--data", "cifar10-train.npz", *QUICK, "--out", "run")[0] == 0
    hardened = ["attack", "--model", "net.py:build", "--weights", "run/weights.safetensors", "--eps", 0.01]
    status, printed = cli(*hardened, "--attacks", "fgsm", "--data", "cifar10-train.npz", "--out", "again")
    assert status == 0 and "1,375 images are left out" in printed
    assert set(pd.read_csv("again/summary.csv")["n"]) == {125}
    seen = np.setdiff1d(np.arange(1500), pd.read_csv("again/breaks.csv")["index"])
    np.savez("seen.npz", **{name: array[seen] for name, array in np.load("cifar10-train.npz").items()})
    status, printed = cli(*hardened, "--data", "seen.npz")
    assert status == 2 and "was hardened on" in printed
    status, printed = cli(*hardened, "--data", "seen.npz", "--resize", 13, "--crop", 12)
    assert status == 2 and "was hardened on" in printed
    Path("run/trained_images.npy").unlink()
    status, printed = cli(*hardened, "--data", "cifar10-train.npz")
    assert status == 2 and "was hardened on many" in printed
    assert cli(*hardened, "--attacks", "fgsm", "--data", "cifar10-test.npz")[0] == 0


def test_hugging_face_weights_load_back(cli):
    saved(Path("hub"))
    images = np.random.default_rng(0).integers(0, 256, (60, 20, 20, 3), np.uint8)
    np.savez("data.npz", x=images, y=np.arange(60) % 3)
    options = ["--model", "hub", "--data", "data.npz", "--eps", 0.01, "--min-clean-accuracy", 0, "--effort", "quick"]
    status, printed = cli("harden", *options, "--epochs", 1, "--out", "run")
    assert status == 0 and "too few images to tell" in printed, printed
    assert (
        cli("attack", *options, "--weights", "run/weights.safetensors", "--attacks", "fgsm", "--out", "again")[0] == 0
    )
    (before, after), (again,) = (json.loads(Path(run, "run.json").read_text())["models"] for run in ("run", "again"))
    assert before["weights_sha256"] != after["weights_sha256"] == again["weights_sha256"]


@pytest.mark.parametrize(("data", "offered"), [("cifar10-test.npz", "cifar10"), ("alone.npz", "TRAINING_IMAGES")])
def test_a_failed_review_never_offers_its_test_images_for_training(cli, brittle, data, offered):
    Path("alone.npz").write_bytes(Path("cifar10-test.npz").read_bytes())
    options = [*MODEL, "--mean", "0", "--std", "0.5", "--data", data, "--classes", "a,b c,d,e"]
    status, printed = cli("review", *options, "--fail-under", "0.5@0.01", "--effort", "quick")
    (command,) = (shlex.split(line) for line in printed.splitlines() if "robust-cusp harden" in line)
    expected = [*MODEL, "--mean", "0.0", "--std", "0.5", "--data", offered, "--classes", "a,b c,d,e", "--eps", "0.01"]
    assert (status, command[2:]) == (1, expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["--eps", "1/255,2/255"], "one size"),
        (["--eps", 2], "did you mean 2/255"),
        (["--out", "."], "never overwrites"),
        (["--bgr", "--mean", 1, "--std", 0.5, "--classes", "3,2,1,0"], "clean"),
        (["--train-samples", 5], "too few"),
    ],
)
def test_bad_requests_are_refused(cli, brittle, changes, cause):
    status, printed = cli("harden", *MODEL, "--data", "cifar10", *QUICK, *changes)
    assert status == 2 and cause in printed, printed


def test_a_model_without_gradients_is_refused(cli, brittle):
    status, printed = cli("harden", "--model", "net.py:without_gradients", *MODEL[2:], "--data", "cifar10", *QUICK)
    assert status == 2 and "cannot be trained" in printed


def test_a_killed_run_ends_with_the_same_weights_and_two_processes_harden_too(launcher, tmp_path, brittle):
    (model := runpy.run_path(tmp_path / "net.py")["Net"]()).layer.load_state_dict(
        {k[2:]: v for k, v in brittle.items()}
    )
    torch.save(model.state_dict(), tmp_path / "net.pt")
    arguments = ["harden", "--model", "net.py:Net", "--weights", "net.pt", "--data", "cifar10", *QUICK, "--out"]
    unbroken = launcher.start(*arguments, "unbroken")
    _, first, _ = launcher.start(*arguments, "broken", DIE_AT=2, SIGNAL=int(signal.SIGKILL))()
    status, rest, printed = launcher.start(*arguments, "broken")()
    assert status == 0 and first + rest == unbroken()[1], printed
    assert len({(tmp_path / run / "weights.safetensors").read_bytes() for run in ("broken", "unbroken")}) == 1
    status, _, printed = launcher.torchrun(*arguments, "shared")()
    assert status == 0 and accuracies(tmp_path / "shared").loc["after"].iloc[2] > 0.8, printed


def test_trades_loss_is_the_published_one_and_takes_masked_classes():
    generator = np.random.default_rng(0)
    (clean, attacked), labels = generator.normal(size=(2, 6, 5)), generator.integers(4, size=6)
    clean[:, 4] = attacked[:, 4] = -np.inf
    before, after = softmax(clean, axis=1), softmax(attacked, axis=1)
    expected = (-np.log(before[np.arange(6), labels]) + 6 * rel_entr(before, after).sum(axis=1)).mean()
    found = Adversary(trades_weight=6).trades_loss(*map(torch.from_numpy, (clean, attacked, labels)))
    assert float(found) == pytest.approx(expected)
