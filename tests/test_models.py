"""Users' models: how they are loaded, read and checked."""

import argparse
import copy
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torchattacks
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Apply, accuracy, linear, small_cnn, survives

import robust_cusp
from robust_cusp import InputError
from robust_cusp.models.loading.formats import load_spec
from robust_cusp.models.loading.weights import load_weights, read_weights
from robust_cusp.models.model import Model
from robust_cusp.models.views.fast_copy import fold_batch_norms


def quick(model, data, **options):
    return robust_cusp.sweep(model, data, 0.03, attacks="pgd", steps=5, **options)


def test_a_model_in_training_mode_is_evaluated_in_eval_mode_and_left_as_it_was():
    base, images, labels = linear()
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(0.5), base)
    expected = quick(copy.deepcopy(model).eval(), (images, labels)).summary
    base[1].eval().bias.requires_grad_(False)
    base[1].weight.grad = torch.ones_like(base[1].weight)
    modes, weights = [layer.training for layer in model.modules()], copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()

    assert quick(model, DataLoader(TensorDataset(images, labels), batch_size=7)).summary.equals(expected)
    assert modes == [layer.training for layer in model.modules()]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (base[1].weight.grad == 1).all() and model[0].weight.grad is None
    assert base[1].weight.requires_grad and not base[1].bias.requires_grad
    assert torch.equal(generators[0], torch.get_rng_state())
    assert (generators[1] == np.random.get_state()[1]).all() and generators[2] == random.getstate()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_does_not_weaken_the_attack(context):
    model, images, labels = linear()
    expected = quick(model, (images, labels)).samples
    with context():
        assert quick(model, TensorDataset(images, labels)).samples.equals(expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: (z, None),
        lambda z: {"logits": z},
        lambda z: namedtuple("Out", "loss logits")(None, z),
        lambda z: z[:, :, None, None],
    ],
)
def test_wrapped_logits_are_found(wrap):
    model, images, labels = linear()
    assert quick(nn.Sequential(model, Apply(wrap)), (images, labels)).summary.equals(
        quick(model, (images, labels)).summary
    )


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_precision_are_evaluated_in_float32(kind):
    model, images, labels = linear()
    result = quick(model.to(kind), (images, labels))
    assert next(model.parameters()).dtype == kind
    assert result.summary.equals(quick(model.float(), (images, labels)).summary)


def test_a_model_that_normalises_in_place_does_not_change_the_images():
    model, images, labels = linear()
    wrapped = nn.Sequential(Apply(lambda x: x.sub_(0.5)), Apply(lambda x: x + 0.5), model)
    assert quick(wrapped, (images, labels)).summary.equals(quick(model, (images, labels)).summary)


LAYOUTS = [
    lambda weights: {f"module.{name}": value for name, value in weights.items()},
    lambda weights: {"state_dict": {f"_orig_mod.module.{name}": value for name, value in weights.items()}, "epoch": 3},
    lambda weights: {"model": weights, "args": argparse.Namespace(rate=0.1), "accuracy": np.float64(0.9)},
    lambda weights: {"net": weights},
]


@pytest.mark.parametrize("layout", [*LAYOUTS, None])
def test_common_checkpoint_layouts_load(tmp_path, layout):
    saved, fresh, path = linear(seed=1)[0].state_dict(), linear()[0], tmp_path / "weights"
    torch.save(layout(saved), path) if layout else save_file(saved, path)
    load_weights(fresh, read_weights(path))
    torch.testing.assert_close(fresh.state_dict(), saved)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"2.weight": torch.zeros(1)}, "not in the model \\(2.weight"),
        ({"1.bias": torch.zeros(3)}, r"1.bias is \(3,\)"),
        ({"1.bias": None}, "missing"),
    ],
)
def test_a_mismatch_names_its_keys_and_loads_nothing(tmp_path, change, named):
    model = linear()[0]
    before = model[1].weight.clone()
    weights = {name: value for name, value in (linear(seed=1)[0].state_dict() | change).items() if value is not None}
    torch.save(weights, tmp_path / "weights.pt")
    with pytest.raises(InputError, match=named):
        load_weights(model, read_weights(tmp_path / "weights.pt"))
    assert torch.equal(model[1].weight, before)


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_bad_checkpoints_get_a_plain_message_and_are_not_run(tmp_path):
    path, model = tmp_path / "weights.pt", linear()[0]
    for content in (model, {"state_dict": Trap(tmp_path / "ran")}):
        torch.save(content, path)
        with pytest.raises(InputError, match="pickled object"):
            read_weights(path)
    assert not (tmp_path / "ran").exists()
    torch.save(model.state_dict(), path)
    for content, cause in (
        (path.read_bytes()[:900], "truncated"),
        (b"", "truncated"),
        (b"<!DOCTYPE html>", "web page"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            read_weights(path)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_exported_model_needs_trust_and_gives_the_same_results(tmp_path, dynamic):
    model, images, labels = small_cnn()
    shapes = ({0: torch.export.Dim("batch", max=10)},) if dynamic else None
    torch.export.save(torch.export.export(model, (images[:5],), dynamic_shapes=shapes), path := tmp_path / "net.pt2")
    with pytest.raises(InputError, match="--trust-model"):
        load_spec(str(path))
    exported = load_spec(str(path), trusted=True).module
    assert quick(exported, (images, labels)).summary.equals(quick(model, (images, labels)).summary)


def test_an_exported_model_leaves_the_device_that_it_was_exported_on(tmp_path):
    model, images, _ = small_cnn()
    shifted = nn.Sequential(Apply(lambda x: x - torch.tensor([0.1, 0.2, 0.3]).to(x.device)[:, None, None]), model)
    torch.export.save(torch.export.export(shifted, (images,)), path := tmp_path / "net.pt2")
    loaded, elsewhere = load_spec(str(path), trusted=True), torch.device("meta")
    torch.testing.assert_close(loaded.on_pixels(images.device)(images), shifted(images))
    assert Model.of(loaded.on_pixels(elsewhere), elsewhere)(images.to(elsewhere)).logits.device == elsewhere


@pytest.mark.parametrize("spec", ["torchvision:resnet18", "timm:resnet18.a1_in1k"])
def test_hub_models_take_fine_tuned_weights_and_bring_their_preprocessing(tmp_path, spec):
    tuned = torchvision.models.resnet18(num_classes=7).eval()
    torch.save(tuned.state_dict(), tmp_path / "tuned.pt")
    loaded, images = load_spec(spec, tmp_path / "tuned.pt"), torch.rand(2, 3, 32, 32)
    standardised = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(images)
    torch.testing.assert_close(loaded.on_pixels(torch.device("cpu")).eval()(images), tuned(standardised))
    assert loaded.preprocessing.crop == (224, 224)


def test_epsilon_is_in_pixels_whatever_the_normalisation():
    model, images, labels = linear()
    expects_standardised = nn.Sequential(Apply(lambda x: x * 0.2 + 0.4), model)
    result = robust_cusp.sweep(
        expects_standardised, (images, labels), 0.03, attacks="worst-case", effort="quick", mean=0.4, std=0.2
    )
    assert accuracy(result, "worst-case")[0] == survives(model, images, labels, 0.03).mean()


def test_wrong_class_order_stops_the_run_unless_the_limit_is_moved():
    model, images, labels = linear()
    with pytest.raises(InputError, match=r"--mean and --std.*--classes.*--min-clean-accuracy"):
        quick(model, (images, (labels + 3) % 10))
    assert accuracy(quick(model, (images, (labels + 3) % 10), min_clean_accuracy=0), "clean")[0] < 0.2


def test_missing_normalisation_is_caught_even_well_above_chance():
    images = torch.rand(200, 1, 1, 1, generator=torch.Generator().manual_seed(0)).expand(-1, 1, 6, 6)
    labels = (images[:, 0, 0, 0] > 0.625).long()
    expects_standardised = Apply(lambda x: (x.mean(dim=(1, 2, 3)) * 0.29 + 0.5 - 0.625) * 10)
    assert 0.7 < ((expects_standardised(images) > 0) == labels).float().mean() < 0.85
    with pytest.raises(InputError, match=r"with (pixels standardised|.* normalisation): give --mean"):
        quick(expects_standardised, (images, labels))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (linear(shape=(1, 5, 5))[0], "--resize"),
        (linear(classes=4)[0], "only 4 outputs"),
        (nn.Sequential(linear()[0], Apply(lambda z: "cat")), "float tensor of logits"),
        (nn.Sequential(linear()[0], Apply(lambda z: z * torch.nan)), "NaN"),
        (nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), linear()[0]), "others in its batch"),
    ],
)
def test_a_wrong_set_up_stops_with_its_cause(model, cause):
    with pytest.raises(InputError, match=cause):
        quick(model, linear()[1:])


def test_epsilon_applies_after_preprocessing_which_is_reported():
    model, images, labels = linear()
    large = images.repeat_interleave(3, dim=2).repeat_interleave(3, dim=3).expand(-1, 3, -1, -1)
    result = quick(model, (large, labels), resize=6, min_clean_accuracy=0.5)
    facts = result.record["models"][0]
    assert (
        facts["image_shape"] == [1, 6, 6]
        and "grey" in facts["preprocessing"]
        and "resized to 6" in facts["preprocessing"]
    )
    assert result.samples["perturbation"].max() == pytest.approx(0.03, abs=1e-6)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
@pytest.mark.parametrize("attack", ["pgd", "torchattacks:FGSM", "art:fgm"])
def test_running_out_of_memory_in_the_backward_pass_halves_the_batch(attack, error):
    model, images, labels = linear()

    def small_device(gradient):
        if len(gradient) > (12 if attack == "pgd" else 32):  # the self-checks, on 32 images, must not meet it first
            raise error

    def watched(batch):
        if batch.requires_grad:
            batch.register_hook(small_device)
        return batch

    cramped, roomy = (
        robust_cusp.sweep(module, (images, labels), 0.03, attacks=attack)
        for module in (nn.Sequential(Apply(watched), model), model)
    )
    assert cramped.summary.equals(roomy.summary) and cramped.summary["accuracy_drop"].max() > 0.2


def test_a_device_fault_is_never_taken_for_a_masked_gradient():
    model, images, labels = linear()

    def fail(gradient):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")

    def watched(batch):
        if batch.requires_grad:
            batch.register_hook(fail)
        return batch

    with pytest.raises(RuntimeError, match="CUDNN"):
        quick(nn.Sequential(Apply(watched), model), (images, labels))


class Wide(nn.Module):
    """Large enough for a fast copy. `trouble` is something that such a copy gets wrong."""

    def __init__(self, trouble):
        super().__init__()
        torch.manual_seed(0)
        self.trouble, self.norm = trouble, nn.BatchNorm2d(160)
        self.first, self.second, self.last = nn.Conv2d(3, 160, 1), nn.Conv2d(160, 160, 3), nn.Linear(160 * 4, 2)
        self.norm.running_var.fill_(0.1)
        self.last.bias.data += 100 * (trouble == "offset")
        self.mix = nn.Conv2d(2, 2, 1)
        self.mix.bias.data += 100

    def forward(self, images):
        maps = (
            self.first(images + 1000) - self.first(0 * images + 1000)
            if self.trouble == "precision"
            else self.first(images)
        )
        maps = self.second((self.norm(maps) + maps * (self.trouble == "skip")).tanh())
        logits = self.last(maps.view(len(maps), -1) if self.trouble == "view" else maps.flatten(1))
        return self.mix(logits[..., None, None]).flatten(1) if self.trouble == "late offset" else logits


@pytest.mark.parametrize("trouble", [None, "skip", "offset", "late offset", "view", "precision"])
def test_users_models_take_the_fast_path_only_where_it_is_as_strong(trouble, monkeypatch):
    monkeypatch.setattr("robust_cusp.models.views.fast_copy.has_native_bf16", lambda device: True)
    model, images = Wide(trouble).eval(), torch.rand(24, 3, 4, 4)
    labels = model(images).argmax(dim=1)
    result = robust_cusp.sweep(model, (images, labels), 0.1, attacks="pgd", steps=5)

    def lead(batch):
        return model(batch).diff()[:, 0].detach() * (1 - 2 * labels)

    plain = torchattacks.PGD(model, 0.1, 0.05, 5)(images, labels)
    gained, expected = (lead(attacked) - lead(images) for attacked in (result.images("pgd", 0.1), plain))
    assert gained.mean() > 0.97 * expected.mean() > 0 and (gained > 0.85 * expected).all()
    assert result.record["models"][0]["search_precision"] == (
        "bf16" if trouble in (None, "skip", "offset") else "float32"
    )


@pytest.mark.parametrize("trouble", [None, "skip", "view", "precision"])
def test_batch_norms_are_folded_only_where_the_output_stays(trouble):
    fold_batch_norms(model := Wide(trouble).eval(), torch.rand(1, 3, 4, 4))
    assert isinstance(model.norm, nn.Identity) == (trouble in (None, "view"))
