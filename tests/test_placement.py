"""The GPU path without a GPU: every tensor and generator must be where a real one would want it."""

import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from pretend_gpu import pretend_gpu
from torch import nn
from toys import Apply, linear, right, survives, write_shapes

import robust_cusp
from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.gradient.apgd import apgd
from robust_cusp.attacks.gradient.linear import linear_optima
from robust_cusp.attacks.gradient.pgd import pgd
from robust_cusp.attacks.objectives import leads, margin, top_rivals
from robust_cusp.attacks.poses import PoseSearch
from robust_cusp.data.sources import load_dataset
from robust_cusp.evaluation.engine import chunk
from robust_cusp.models.model import Model
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.views.view import View
from robust_cusp.runtime import processes
from robust_cusp.scores.names import SCORES
from robust_cusp.threats.linf import LinfBall
from robust_cusp.threats.registry import THREATS
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.loop import Trainer
from robust_cusp.training.start import initial_network

pytestmark = pytest.mark.usefixtures("short_random_search", "short_fits", "short_adaptive")
DEVICES = ["cuda:0", "mps:0"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.ones(2)[there.long()],
        lambda there: there.uniform_(generator=torch.Generator()),
        lambda there: torch.rand(2, generator=torch.Generator(there.device)),
        lambda there: np.asarray(there * 2),
        lambda there: there.double(),
        lambda there: nn.Linear(2, 2)(there),
        lambda there: torch.autograd.grad(there.requires_grad_().sum(), there)[0].numpy(),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_would(mistake):
    with pretend_gpu("mps:0") as gpu, pytest.raises((RuntimeError, TypeError)) as raised:
        mistake(torch.ones(2, device="mps:0"))
    assert gpu.errors == [raised.value]


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("device", DEVICES)
def test_training_and_the_main_job(cli, tmp_path, device):
    training = ["--data", write_shapes(tmp_path, train=240), "--width", 2, "--epochs", 2, "--methods", "cusp,dirichlet"]
    attacks = ["--eps", 0.3, "--steps", 2, "--effort", "quick", "--samples", 8, "--save-images"]
    more = ["--adversarial-training", 0.01, "--dissolve"] if device == "cuda:0" else ["--flip"]
    with pretend_gpu(device) as gpu:
        status, printed = cli("attack", *training, *attacks, *more, "--device", device, "--out", "run")
        scores = ["--eps", 0.1, "--attacks", "fgsm", "--scores", ",".join(SCORES), "--samples", 8]
        scored = cli("attack", *training, *more, *scores, "--device", device, "--out", "scores")
    assert (gpu.errors, status, scored[0]) == ([], 0, 0), printed + scored[1]
    assert gpu.placed_operations > 1000 and json.loads(Path("run/run.json").read_text())["device"] == device


@pytest.mark.parametrize(("device", "norm", "eps"), [("cuda:0", "linf", 0.03), ("mps:0", "l2", 0.15)])
def test_a_review_of_two_models_equals_the_closed_form(device, norm, eps):
    model, images, labels = linear(count=20)
    models = {"plain": model, "masked": nn.Sequential(Apply(torch.Tensor.detach), model)}
    with pretend_gpu(device) as gpu:
        options = {"norm": norm, "effort": "quick", "steps": 5, "mean": 0, "std": 1, "device": device}
        result = robust_cusp.review(models, (images, labels), eps, attacks="fgm,apgd", **options)
        assert model[1].weight.device.type == "cpu"
    assert gpu.errors == [] and gpu.placed_operations > 1000
    assert right(result, "worst-case", eps).tolist() == 2 * survives(model, images, labels, eps, norm).tolist()


@pytest.mark.parametrize("method", ["fgsm", "pgd", "apgd", "worst-case", "adaptive"])
def test_one_attack_returns_images_where_they_came_from(method):
    model, images, labels = linear(count=10)
    with pretend_gpu("cuda:0") as gpu:
        model.to("cuda:0")
        for place in ("cpu", "cuda:0"):
            attacked = robust_cusp.attack(model, images.to(place), labels, 0.03, method, steps=3, effort="quick")
            assert attacked.device == torch.device(place)
    assert gpu.errors == []


@pytest.mark.parametrize(
    ("device", "step"),
    [
        ("cuda:0", lambda images: torch.from_numpy(images.detach().numpy())),
        ("mps:0", lambda images: images.double().float()),
    ],
)
def test_a_model_that_fails_on_the_device_runs_on_the_cpu(device, step):
    model, images, labels = linear(count=20)
    with pretend_gpu(device) as gpu:
        wrapped = nn.Sequential(Apply(step), model, nn.Softmax(dim=1))
        result = robust_cusp.sweep(wrapped, (images, labels), 0.03, attacks="worst-case", effort="quick", device=device)
    assert {type(error) for error in gpu.errors} == {TypeError} and len(gpu.errors) == 2  # a batch, then one image
    assert right(result, "worst-case", 0.03).tolist() == survives(model, images, labels, 0.03).tolist()
    assert result.verdict == "ungated" and any("runs on the CPU" in finding["message"] for finding in result.findings)


@pytest.mark.parametrize("device", DEVICES)
def test_scores_in_numpy_or_float64_or_with_their_own_weights_work(device):
    model, images, labels = linear(count=20)
    scores = {
        "numpy": lambda output: output.logits.numpy().astype(float).sum(axis=1),
        "double": lambda output: output.logits.double().sum(dim=1),
        "weights": lambda output: output.logits @ torch.ones(10),
    }
    with pretend_gpu(device):
        rows = robust_cusp.sweep(model, (images, labels), 0.03, attacks="fgsm", scores=scores, device=device).samples
    for name in scores:
        np.testing.assert_allclose(rows[name][:20], model(images).detach().sum(dim=1), atol=1e-4)


@pytest.mark.parametrize("threat", [name for name, threat in THREATS.items() if threat.kind != "poses"])
@pytest.mark.parametrize(
    ("attack", "waits"),
    [
        (lambda objective, region: pgd(objective, region.centre, region, 32), 0),
        (lambda objective, region: apgd(objective, region.centre, region, 32), 0),
        (lambda objective, region: apgd(objective, region.centre, region, 32, stop_early=True), 8),
        (lambda objective, region: annealed(objective, region.centre, region, 32, softness=(0.3, 0.01)), 8),
        (lambda objective, region: square(objective, region, torch.Generator(region.centre.device), 32), 2),
    ],
)
def test_attacks_seldom_wait_for_the_device(threat, attack, waits):
    model, images, labels = linear(count=10)
    with pretend_gpu("cuda:0") as gpu:
        view, there = View(Model.of(model, gpu.device)), (images.to(gpu.device), labels.to(gpu.device))
        region, gpu.waits = THREATS[threat].around(there[0], 0.01), 0
        attack(margin(view, there[1]), region)
    assert (gpu.errors, gpu.waits) == ([], waits)


def test_a_search_of_poses_never_waits_for_the_device():
    model, images, _ = linear(count=10)
    with pretend_gpu("cuda:0") as gpu:
        model, rows = model.to(gpu.device), torch.arange(10, device=gpu.device)
        region = THREATS["spatial"].around(images.to(gpu.device), 10)
        search, gpu.waits = PoseSearch(10, "standard", torch.Generator(gpu.device), gpu.device), 0
        for _ in range(20):
            poses, seen = search.proposed(rows, region)
            search.learn(rows, poses, model(seen)[:, 0].detach())
    assert (gpu.errors, gpu.waits, search.round.tolist()) == ([], 0, [20] * 10)


def test_a_chunk_that_does_not_fit_is_done_in_halves(monkeypatch):
    model, images, labels = linear()
    record, sizes = chunk.ModelChunk._record, set()

    def cramped(self, *arguments, **more):
        if len(self.labels) > 20 and self.frames:
            raise torch.OutOfMemoryError
        sizes.add(len(self.labels))
        record(self, *arguments, **more)

    monkeypatch.setattr(chunk.ModelChunk, "_record", cramped)
    result = robust_cusp.review(model, (images, labels), 0.03, effort="quick", save_images=True)
    assert sizes == {60, 30, 15} and right(result, "worst-case", 0.03).tolist() == survives(*linear(), 0.03).tolist()
    assert torch.equal(
        model(result.images("worst-case", 0.03)).argmax(dim=1) == labels, torch.tensor(survives(*linear(), 0.03))
    )


def test_a_small_gpu_gets_small_chunks():
    model, images, labels = linear()
    with (
        pretend_gpu("cuda:0", memory=720 * 36 * 20),
        mock.patch.object(chunk, "ChunkSweep", wraps=chunk.ChunkSweep) as made,
    ):
        robust_cusp.sweep(model, (images, labels), 0.03, attacks="fgsm", device="cuda:0")
    assert made.call_count == 3


def test_the_training_set_leaves_a_full_device_before_the_batch_is_split(tmp_path, monkeypatch):
    train, recipe, loss = load_dataset(str(write_shapes(tmp_path, train=64))).train, Recipe(width=2), Trainer._loss

    def cramped(trainer, *arguments):
        if trainer.data.images.is_cuda:
            raise torch.OutOfMemoryError
        return loss(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_loss", cramped)
    with pretend_gpu("cuda:0") as gpu:
        trainer = Trainer(initial_network(recipe, train), ResidentData(train, gpu.device), recipe)
        trainer.train_epoch()
        trainer.train_epoch()
    assert (gpu.errors, trainer.parts, trainer.epochs_done) == ([], 1, 2)


def test_large_images_are_still_attacked_in_batches():
    model, images, labels = linear(classes=60, count=8, shape=(3, 224, 224))
    sizes, view = [], View(Model.of(model, torch.device("cpu"), batch_size=8))
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    linear_optima(view, LinfBall.around(images, 0.001), labels, top_rivals(leads(model(images), labels), 59))
    assert set(sizes) == {8}


@pytest.mark.parametrize("fails", [False, True])
def test_each_process_touches_its_own_gpu_alone_and_waits_for_none_after_an_error(monkeypatch, fails):
    for name, value in {"WORLD_SIZE": "4", "LOCAL_RANK": "3", "TORCHELASTIC_RUN_ID": "run"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(processes, "distributed", distributed := mock.Mock(is_initialized=lambda: False))
    with (
        pretend_gpu("cuda:3"),
        mock.patch("torch.cuda.set_device"),
        mock.patch("torch.zeros", wraps=torch.zeros) as probe,
        suppress(KeyError),
        processes.joined_group("cuda"),
    ):
        if fails:
            raise KeyError
    assert [call.kwargs["device"] for call in probe.call_args_list] == ["cuda:3"]
    assert distributed.destroy_process_group.called != fails
