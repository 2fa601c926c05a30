"""Weights as training scripts save them, and hub models as their libraries build them."""

import argparse
import os
import random
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from toys import linear, survives, write_user_files

from robust_cusp import InputError
from robust_cusp.data.preprocessing import from_picture
from robust_cusp.models.loading.formats import load_spec
from robust_cusp.models.loading.weights import load_weights, read_weights, weights_note

pytestmark = pytest.mark.filterwarnings("ignore")
SAVED, OTHER = (linear(seed=seed)[0].state_dict() for seed in (1, 2))


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Settings(dict):
    pass


def under(prefix, weights=SAVED):
    return {prefix + name: value for name, value in weights.items()}


def loaded(tmp_path, content, model=None, key=None, **options):
    torch.save(content, tmp_path / "w.pt", **options)
    model = model or linear()[0]
    return load_weights(model, read_weights(tmp_path / "w.pt", key)), model.state_dict()


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ({"state_dict": under("model.") | {"criterion.weight": torch.ones(10)}, "epoch": 3}, "state_dict.model"),
        ({"whatever": {"deeper": under("net.module.")}}, "whatever.deeper.net.module"),
        (under("module.") | {"n_averaged": torch.tensor(4)}, "module"),
        ([dict(SAVED), {"state": {0: {"step": torch.ones(())}}}], "0"),
        ({**SAVED, "epoch": 3, "optimiser": {"state": {0: {"exp_avg": torch.ones(3)}}}}, ""),
        ({"model": dict(SAVED), "best": {name: value.clone() for name, value in SAVED.items()}}, "model"),
        ({"1": {"weight": SAVED["1.weight"], "bias": SAVED["1.bias"]}}, ""),
        ({"teacher": linear(classes=3)[0].state_dict(), "student": SAVED}, "student"),
    ],
)
def test_weights_are_found_by_what_fits(tmp_path, content, place):
    found, state = loaded(tmp_path, content)
    assert found == place
    torch.testing.assert_close(state, SAVED)


def test_a_prefix_of_the_models_own_is_no_obstacle(tmp_path):
    state = loaded(tmp_path, SAVED, nn.Sequential(OrderedDict(net=linear()[0])))[1]
    torch.testing.assert_close(dict(state), under("net."))


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_whatever_lies_beside_the_weights_is_ignored_and_never_run(tmp_path, options):
    marker = tmp_path / "ran"
    beside = {
        "arrays": [np.ones(5), np.float32(1), np.random.get_state(), np.random.default_rng(0), pd.Series([1])],
        "plain": [Path("a"), defaultdict(list, a=[1]), deque([1]), {1, 2}, random.getstate(), torch.__version__],
        "objects": [argparse.Namespace(a=1), Settings(a=Path("b")), nn.ReLU(), range(3), torch.device("cpu")],
        "calls": [Call(Path.touch, marker), Call(os.mkdir, str(marker)), Call(exec, f"open({str(marker)!r}, 'w')")],
        Path("key"): torch.get_rng_state(),
    }
    torch.testing.assert_close(loaded(tmp_path, {**beside, "w": Settings(SAVED)}, **options)[1], SAVED)
    assert not marker.exists()


def test_a_deeper_network_is_never_loaded_partly(tmp_path):
    with pytest.raises(InputError, match=r"1 not in the model \(2.weight"):
        loaded(tmp_path, {"state_dict": under("model.", {**SAVED, "2.weight": torch.ones(1)})})


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"state_dict": OTHER, "state_dict_ema": SAVED}, "state_dict_ema"),
        ({"state_dict": under("model.", OTHER) | under("ema.module.")}, "state_dict.ema"),
        ({"state_dict": SAVED | under("ema.", OTHER)}, "state_dict"),
        ({**SAVED, "ema": OTHER}, "."),
    ],
)
def test_two_sets_that_fit_need_a_choice(tmp_path, content, key):
    with pytest.raises(InputError, match=f"{key}.*--weights-key"):
        loaded(tmp_path, content)
    with pytest.raises(InputError, match="nothing under --weights-key"):
        loaded(tmp_path, content, key="state")
    torch.testing.assert_close(loaded(tmp_path, content, key=key)[1], SAVED)


def test_what_is_passed_over_is_named(tmp_path):
    torch.save({"w": under("model.") | {"temperature": torch.ones(())}, "ema": nn.ReLU()}, tmp_path / "w.pt")
    weights = read_weights(tmp_path / "w.pt")
    assert weights_note(weights, load_weights(linear()[0], weights))[1] == "Not loaded from it: w.temperature, ema."


def test_a_models_own_state_is_never_replaced_by_a_dummy(tmp_path):
    class Tempered(nn.Linear):
        def get_extra_state(self):
            return {"temperature": np.float64(2)}

        def set_extra_state(self, state):
            self.temperature = state["temperature"]

    with pytest.raises(InputError, match="only running code could rebuild"):
        loaded(tmp_path, Tempered(2, 2).state_dict(), Tempered(2, 2))


def test_quantised_weights_load(tmp_path):
    saved, fresh = (torch.ao.quantization.quantize_dynamic(linear(seed=seed)[0]) for seed in (1, 2))
    loaded(tmp_path, {"model": saved.state_dict(), "path": Path("a")}, fresh)
    assert torch.equal(fresh(linear()[1]), saved(linear()[1]))


@pytest.mark.usefixtures("no_figures")
def test_the_choice_of_weights_is_stated_and_torchscript_needs_trust(cli, tmp_path):
    toy, options = write_user_files(tmp_path)
    save_file(under("raw.", OTHER) | under("ema.", toy[0].state_dict()), "net.pt")
    settings = ["--eps", 0.03, "--attacks", "worst-case", "--effort", "quick"]
    status, printed = cli("attack", *options, *settings, "--weights-key", "ema", "--out", "run")
    assert status == 0
    for shown in (printed, Path("run/summary.md").read_text(), Path("run/report.html").read_text()):
        assert "The weights are those under" in shown
    torch.jit.save(torch.jit.script(toy[0]), "net.pt")
    assert "Give it as --model" in cli("attack", *options, *settings)[1]
    script = ["attack", "--model", "net.pt", *options[4:], *settings, "--out", "script"]
    assert "--trust-model" in cli(*script)[1] and cli(*script, "--trust-model")[0] == 0
    for run in ("run", "script"):
        assert pd.read_csv(f"{run}/summary.csv")["accuracy"][1] == pytest.approx(survives(*toy, 0.03).mean())


@pytest.mark.parametrize(("name", "side"), [("googlenet", 64), ("inception_v3", 80)])
def test_torchvisions_input_transform_is_kept(tmp_path, name, side):
    theirs = torchvision.models.get_model(name, transform_input=True, aux_logits=True, init_weights=False)
    theirs.fc = nn.Linear(theirs.fc.in_features, 7)
    torch.save(theirs.state_dict(), tmp_path / "w.pt")
    ours, images = load_spec(f"torchvision:{name}", tmp_path / "w.pt").module.eval(), torch.rand(1, 3, side, side)
    assert ours.transform_input and torch.equal(ours(images), theirs.eval()(images))


def test_a_vits_size_comes_from_its_weights(tmp_path, monkeypatch):
    def narrow(name, **settings):
        return torchvision.models.VisionTransformer(settings.pop("image_size"), 16, 1, 1, 4, 4, **settings)

    monkeypatch.setattr(torchvision.models, "get_model", narrow)
    torch.save(narrow("", image_size=384, num_classes=3).state_dict(), tmp_path / "w.pt")
    for spec in ("torchvision:vit_b_16", "torchvision:vit_b_16.IMAGENET1K_SWAG_E2E_V1"):
        ours = load_spec(spec, tmp_path / "w.pt")
        assert ours.preprocessing.crop == (384, 384) and ours.module.image_size == 384


def test_densenets_old_keys_load(tmp_path):
    theirs = torchvision.models.densenet121(num_classes=3).state_dict()
    old = {name: value for name, value in theirs.items() if "num_batches" not in name}
    for layer in ("norm1", "norm2", "conv1", "conv2"):
        old = {name.replace(f".{layer}.", f".{layer[:-1]}.{layer[-1]}."): value for name, value in old.items()}
    torch.save(old, tmp_path / "w.pt")
    torch.testing.assert_close(load_spec("torchvision:densenet121", tmp_path / "w.pt").module.state_dict(), theirs)


@pytest.mark.parametrize("size", [(32, 32), (32, 24)])
@pytest.mark.parametrize(("mode", "share"), [("center", 1.15), ("border", 1.0), ("border", 0.9), ("squash", 0.875)])
def test_timms_crops_are_its_own(tmp_path, monkeypatch, mode, share, size):
    config = {"input_size": (3, *size), "interpolation": "bicubic", "crop_pct": share, "crop_mode": mode}
    config |= {"mean": (0.4, 0.5, 0.6), "std": (1, 1, 1)}
    monkeypatch.setattr(timm.data, "resolve_model_data_config", lambda module: config)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pt")
    steps = load_spec("timm:test_resnet", tmp_path / "w.pt").preprocessing
    for shape in ((50, 37), (29, 61)):
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8))
        theirs = timm.data.create_transform(**config, normalize=False)(picture) / 255
        np.testing.assert_array_equal(from_picture(steps.apply(picture)), theirs)
