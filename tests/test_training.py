import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special
from toys import save_picture, write_shapes

import robust_cusp
from robust_cusp import InputError
from robust_cusp.data.partition import partition
from robust_cusp.data.sources import load_dataset
from robust_cusp.models.networks.patterns import FAMILIES, make_patterns
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.networks.saving import load_model, save_model
from robust_cusp.models.views.fast_copy import fast_copies
from robust_cusp.training import losses
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.loop import Trainer
from robust_cusp.training.muon import orthogonalised
from robust_cusp.training.start import initial_network
from robust_cusp.training.store import ModelStore

CPU = torch.device("cpu")
RECIPE = Recipe(width=4, epochs=3, batch_size=32, learning_rate=0.01)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return partition(load_dataset(str(write_shapes(tmp_path_factory.mktemp("shapes")))))


def test_the_dirichlet_risk_matches_a_monte_carlo_mean():
    concentrations = np.array([3.0, 1.2, 7.5, 1.0])
    draws = np.random.default_rng(0).dirichlet(concentrations, 400_000)
    risks = losses.log_risk(torch.tensor(concentrations).log().expand(4, -1), torch.arange(4), order=4)
    np.testing.assert_allclose(
        (4 * risks).exp(), [(np.abs(row - draws) ** 4).sum(axis=1).mean() for row in np.eye(4)], rtol=0.01
    )


def test_the_dirichlet_regulariser_matches_its_formula_and_the_loss_stays_finite():
    wrong = np.array([1.2, 7.5])
    expected = 0.5 * ((wrong - 1) ** 2 * (special.polygamma(1, wrong) - special.polygamma(1, 1 + wrong.sum()))).sum()
    assert losses.wrong_class_information(
        torch.tensor([[3.0, 1.2, 7.5]]).log(), torch.tensor([0])
    ).item() == pytest.approx(expected, rel=1e-4)
    extreme = torch.tensor([[200.0, 0, 0], [0, 200.0, 0]], requires_grad=True)
    losses.dirichlet_loss(extreme, torch.tensor([0, 0])).backward()
    assert extreme.grad.isfinite().all()


def test_the_confidence_loss_matches_its_formula():
    logits = torch.tensor([[0.7, 0.2, 0.1]] * 2).log()
    if_right, if_wrong = 0.1**2 + 0.3 * special.expit(-5 * 0.1), 0.4**2 + 0.3 * special.expit(5 * (0.6 - 1 / 3))
    loss = losses.confidence_loss(torch.tensor([0.6, 0.6]).logit(), logits, torch.tensor([0, 1]), 4, 0.3, 5)
    assert loss.item() == pytest.approx((if_right + 4 * if_wrong) / 2)


def test_methods_share_initial_weights_and_batches(data):
    seen = {}
    for method in ("baseline", "cusp", "dirichlet"):
        recipe = replace(RECIPE, method=method, flip=True)
        torch.manual_seed(len(method))
        network = initial_network(recipe, data.train)
        inputs = [weight.clone() for name, weight in network.state_dict().items() if not name.startswith("confidence")]
        network.register_forward_pre_hook(lambda _, batch, inputs=inputs: inputs.append(batch[0]))
        Trainer(network, ResidentData(data.train[:100], CPU), recipe).train_epoch()
        seen[method] = inputs
    for method in ("cusp", "dirichlet"):
        torch.testing.assert_close(seen[method], seen["baseline"], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(8, 72), (16, 8)])
def test_muon_steps_keep_the_gradients_singular_vectors_and_even_out_their_sizes(shape):
    gradient = np.random.default_rng(0).normal(size=shape)
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    uneven = torch.tensor(left * np.geomspace(1000, 50, 8) @ right).float()
    sizes = left.T @ orthogonalised(uneven[None])[0].float().numpy() @ right.T
    assert np.abs(sizes - np.diag(np.diag(sizes))).max() < 0.1 and 0.6 < np.diag(sizes).min() < sizes.max() < 1.3


def test_the_first_layer_whitens_the_images():
    train = load_dataset(None).train[:600]
    network = initial_network(replace(RECIPE, width=9), train)
    maps = network.backbone.stem(network.normalise(torch.from_numpy(train.images()))).transpose(0, 1).flatten(1)
    torch.testing.assert_close(maps @ maps.T / maps.shape[1], torch.eye(9), rtol=0, atol=0.2)


def test_only_a_long_training_starts_on_smaller_images(monkeypatch):
    train, sides = load_dataset(None).train[:64], []
    monkeypatch.setattr(Trainer, "_take_gradients", lambda _, images, *rest: sides.append(images.shape[2]))
    monkeypatch.setattr("robust_cusp.training.muon.Muon.step", lambda _: None)
    for epochs, expected in ((200, {28: 400}), (500, {16: 300, 20: 200, 28: 500})):
        recipe = replace(RECIPE, epochs=epochs)
        trainer = Trainer(initial_network(recipe, train), ResidentData(train, CPU), recipe)
        sides.clear()
        for _ in range(epochs):
            trainer.train_epoch()
        assert sides == [side for side, steps in expected.items() for _ in range(steps)]


def test_augmentation_only_shifts_and_mirrors(data):
    resident = ResidentData(data.train[:2], CPU)
    ((images, labels),) = resident.epoch(2, shift=2, flip=True, seed=1)
    for image, label in zip(images, labels, strict=True):
        padded = np.pad(resident.images[resident.labels == label][0, 0], 2, mode="edge")
        crops = [padded[top : top + 12, left : left + 12] for top in range(5) for left in range(5)]
        assert any((image[0].numpy() == view).all() for crop in crops for view in (crop, crop[:, ::-1]))


@pytest.mark.parametrize("method", ["baseline", "cusp", "dirichlet"])
def test_each_method_learns_every_class_and_is_trained_once(data, method, monkeypatch):
    recipe = replace(RECIPE, method=method, epochs=6)
    saved = ModelStore(CPU).trained(recipe, data)
    assert min(saved.training.validation_recall.values()) > 0.8
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: pytest.fail("trained again"))
    torch.testing.assert_close(ModelStore(CPU).trained(recipe, data).network.state_dict(), saved.network.state_dict())
    for other_recipe, other_data in ((replace(recipe, seed=1), data), (recipe, replace(data, train=data.train[1:]))):
        with pytest.raises(pytest.fail.Exception):
            ModelStore(CPU).trained(other_recipe, other_data)


def test_training_that_runs_out_of_memory_takes_its_batches_in_parts(data, monkeypatch):
    loss = Trainer._loss

    def with_room_for(most):
        def cramped(trainer, images, *rest):
            if len(images) > most:
                raise torch.OutOfMemoryError
            return loss(trainer, images, *rest)

        monkeypatch.setattr(Trainer, "_loss", cramped)

    with_room_for(10)
    facts = ModelStore(CPU).trained(replace(RECIPE, epochs=4, seed=7), data).training
    assert facts.batch_parts == 4 and facts.validation_accuracy > 0.9
    with_room_for(1)
    with pytest.raises(InputError, match="does not fit"):
        ModelStore(CPU).trained(replace(RECIPE, seed=8), data)


def test_fast_copies_compute_what_the_model_does(data):
    network = ModelStore(CPU).trained(replace(RECIPE, method="cusp", epochs=6), data).network.requires_grad_(False)
    images = torch.from_numpy(data.test.images())
    for precision, build in fast_copies(network, images):
        torch.testing.assert_close(
            build()(images).logits, network(images).logits, rtol=0, atol=0.5 if precision == "bf16" else 1e-3
        )


def test_saved_models_reopen_and_damaged_or_newer_ones_are_refused(data, tmp_path):
    saved = ModelStore(CPU).trained(replace(RECIPE, method="dirichlet", epochs=6), data)
    save_model(saved, folder := tmp_path / "model")
    images = torch.from_numpy(data.test.images())
    assert torch.equal(robust_cusp.load_model(folder)(images).confidence, saved.network(images).confidence)
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(InputError, match="differ"):
        load_model(folder)
    (folder / "model.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match="newer"):
        load_model(folder)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("classes", [10, 100])
def test_patterns_are_binary_and_distinct(family, classes):
    patterns = make_patterns(family, [f"class {label}" for label in range(classes)]).flatten(1)
    assert set(patterns.unique().tolist()) == {0, 1} and len(patterns.unique(dim=0)) == classes
    if family == "orthogonal":
        assert patterns.sum(dim=0).max() == 1
    if family == "separated":
        assert torch.pdist(patterns, p=1).min() >= 128


def test_patterns_can_be_the_users_pictures_at_any_size(tmp_path):
    for label, name in enumerate(["cat", "1"]):
        save_picture(np.eye(3)[label][:, None, None] * np.ones((3, 9, 9)), tmp_path / f"{name}.png")
    patterns = make_patterns(str(tmp_path), ["cat", "dog"], (4, 6))
    assert patterns.shape == (2, 3, 4, 6) and patterns.mean(dim=(2, 3)).tolist() == [[1, 0, 0], [0, 1, 0]]
