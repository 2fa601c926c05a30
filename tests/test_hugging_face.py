"""Local Hugging Face folders, against the library's own preprocessing."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import robust_cusp
from robust_cusp.data.preprocessing import from_picture
from robust_cusp.models.loading.formats import load_spec

NAMES = {0: "tench, Tinca tinca", 1: "cat", 2: "dog"}
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)).resize((66, 46))


def saved(folder, processor=None, kind=transformers.ResNetForImageClassification):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label=NAMES)
    (model := kind(config).eval()).save_pretrained(folder)
    (processor or transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8)).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "processor",
    [
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 384}),
        transformers.ViTImageProcessor(size={"height": 24, "width": 20}),
        transformers.ViTImageProcessor(size={"height": 24, "width": 24}, do_rescale=False, do_normalize=False),
        transformers.LevitImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28}),
        transformers.EfficientNetImageProcessor(size={"height": 24, "width": 24}, include_top=True, resample=2),
        transformers.BitImageProcessor(size={"shortest_edge": 23}, crop_size={"height": 17, "width": 17}),
        transformers.MobileViTImageProcessor(size={"shortest_edge": 23}, crop_size={"height": 17, "width": 17}),
    ],
)
def test_the_network_gets_the_pixels_that_its_processor_would_give(processor, tmp_path):
    saved(tmp_path, processor)
    loaded, seen = load_spec(str(tmp_path)), []
    loaded.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loaded.on_pixels(torch.device("cpu"))(torch.from_numpy(from_picture(loaded.preprocessing.apply(PICTURE)))[None])
    wanted = processor(PICTURE, return_tensors="pt")["pixel_values"].float()
    assert (seen[0] - wanted).abs().max() < 0.012 * (wanted.max() - wanted.min())  # the libraries round differently


def test_class_folders_are_matched_to_its_labels(tmp_path):
    saved(tmp_path / "model")
    for name in ("dog", "tench"):
        (tmp_path / "data" / name).mkdir(parents=True)
        PICTURE.save(tmp_path / "data" / name / "0.png")
    result = robust_cusp.sweep(tmp_path / "model", tmp_path / "data", 0.01, attacks="fgsm", min_clean_accuracy=0)
    record = result.record["models"][0]
    assert (record["labels_present"], record["image_shape"]) == ([0, 2], [3, 16, 16])
    assert not any(check["seen"] for check in record["checks"] if check["id"] == "repaired-gradient")


def test_a_backbone_without_a_head_is_refused(tmp_path):
    saved(tmp_path, kind=transformers.ResNetModel)
    with pytest.raises(robust_cusp.InputError, match="no trained classifier"):
        load_spec(str(tmp_path))


def test_code_in_the_folder_is_never_run(tmp_path):
    saved(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModelForImageClassification": "own.M"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own))
    with pytest.raises(robust_cusp.InputError, match="never run"):
        load_spec(str(tmp_path), trusted=True)
    assert not (tmp_path / "ran").exists()
