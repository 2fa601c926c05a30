"""Local Hugging Face folders, against the library's own preprocessing."""

import json
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import robust_cusp
from robust_cusp.data.preprocessing import from_picture
from robust_cusp.models.loading.formats import load_spec

NAMES = {0: "tench, Tinca tinca", 1: "cat", 2: "dog"}
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)).resize((66, 46))
NOISE = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    for size in [(427, 640), (67, 46), (9, 13)]
]
CPU = torch.device("cpu")


def saved(folder, processor=None, kind=transformers.ResNetForImageClassification, **settings):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], **{"id2label": NAMES} | settings)
    (model := kind(config).eval()).save_pretrained(folder)
    (processor or transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8)).save_pretrained(folder)
    return model


def output_for(picture, loaded):
    return loaded.on_pixels(CPU)(torch.from_numpy(from_picture(loaded.preprocessing.apply(picture)))[None])


def given_to_the_network(picture, loaded):
    seen = []
    with loaded.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        output_for(picture, loaded)
    return seen[0]


def attacked(model, data, eps=0, **options):
    options = {"attacks": "fgsm", "min_clean_accuracy": 0, "scores": {"z": lambda out: out.logits[:, 0]}} | options
    return robust_cusp.sweep(model, data, eps, **options)


def first_logits(result):
    return result.samples.query("attack == 'clean'")["z"].to_numpy()


def write_pictures(folder, pictures):
    (folder / "0").mkdir(parents=True)
    for number, picture in enumerate(pictures):
        picture.save(folder / "0" / f"{number}.png")
    return folder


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
        transformers.MobileViTImageProcessor(size={"shortest_edge": 14}, crop_size={"height": 19, "width": 19}),
        transformers.EfficientNetImageProcessor(size={"height": 24, "width": 24}, rescale_offset=True),
        transformers.PoolFormerImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 20, "width": 20}),
        transformers.PerceiverImageProcessor(size={"height": 20, "width": 20}, crop_size={"height": 23, "width": 23}),
        transformers.ViTImageProcessor(do_resize=False),
        transformers.BitImageProcessor(do_resize=False, crop_size={"height": 16, "width": 16}),
        transformers.BitImageProcessor(size={"shortest_edge": 23}, do_center_crop=False),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_the_network_gets_the_pixels_that_its_processor_would_give(processor, tmp_path):
    saved(tmp_path, processor)
    loaded = load_spec(str(tmp_path))
    for picture in NOISE:
        wanted = processor(picture, return_tensors="pt")["pixel_values"].float()
        torch.testing.assert_close(given_to_the_network(picture, loaded), wanted, rtol=1e-5, atol=1e-5)
    red = loaded.preprocessing.apply(Image.new("RGB", (30, 30), "red"))
    assert red.getpixel((red.width // 2, red.height // 2)) == (255, 0, 0)  # also where the network takes blue first


@pytest.mark.parametrize(("channels", "crop_mode"), [(3, "center"), (3, "border"), (1, "squash")])
def test_a_timm_folder_is_fed_as_timm_feeds_it(channels, crop_mode, tmp_path):
    steps = {"input_size": (channels, 32, 24), "crop_pct": 0.9, "crop_mode": crop_mode, "interpolation": "bicubic"}
    steps |= {"mean": (0.4, 0.5, 0.6)[:channels], "std": (0.2, 0.3, 0.4)[:channels]}
    arguments = {"in_chans": channels}
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=steps, **arguments)
    timm.models._hub.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    loaded, transform = load_spec(str(tmp_path)), timm.data.create_transform(**steps)
    for picture in NOISE:
        wanted = transform(picture.convert("RGB" if channels == 3 else "L"))[None]
        torch.testing.assert_close(given_to_the_network(picture, loaded), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("form", "size"), [("files", (21, 33)), ("arrays", (16, 16)), ("grey arrays", (21, 33))])
def test_a_run_gives_the_logits_of_the_library_from_any_form_of_data(form, size, tmp_path):
    """The processor enlarges and crops even the pictures that already have its size."""
    model, processor = saved(tmp_path / "model"), transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")
    images = np.random.default_rng(0).integers(0, 256, (3, *size) if "grey" in form else (3, *size, 3), np.uint8)
    pictures = [Image.fromarray(image).convert("RGB") for image in images]
    data = write_pictures(tmp_path / "data", pictures) if form == "files" else (images, np.zeros(3, int))
    result = attacked(tmp_path / "model", data)
    wanted = model(**processor(pictures, return_tensors="pt")).logits[:, 0].detach()
    np.testing.assert_allclose(first_logits(result), wanted, atol=1e-5)
    assert "fitted to 16x16 by its own ConvNextImageProcessor" in result.record["models"][0]["preprocessing"]


@pytest.mark.parametrize("channels", [1, 3])
def test_a_processor_that_does_not_resize_leaves_float_images_as_they_are(channels, tmp_path):
    processor = transformers.ViTImageProcessor(do_resize=False, image_mean=[0.5] * channels, image_std=[0.5] * channels)
    model, images = saved(tmp_path, processor, num_channels=channels), torch.rand(3, channels, 9, 14)
    result = attacked(tmp_path, (images, np.zeros(3, int)))
    np.testing.assert_allclose(first_logits(result), model(2 * images - 1).logits[:, 0].detach(), atol=1e-6)


def test_values_that_no_picture_gives_are_refused_until_resize_replaces_those_steps(tmp_path):
    """It pads only the pictures that are not wide, so nothing but the user's own shows it."""
    size, pad_size = {"max_height": 16, "max_width": 24}, {"height": 16, "width": 24}
    saved(tmp_path / "model", transformers.ViTImageProcessor(size=size, do_pad=True, pad_size=pad_size))
    data = write_pictures(tmp_path / "data", [PICTURE.resize((48, 32)), PICTURE.resize((32, 48))])
    with pytest.raises(robust_cusp.InputError, match=r"0\.5 levels from any 8-bit picture.*--resize"):
        attacked(tmp_path / "model", data)
    assert attacked(tmp_path / "model", data, resize=12).record["models"][0]["image_shape"] == [3, 12, 12]


def test_a_processor_that_gives_no_image_is_refused(tmp_path):
    saved(tmp_path, transformers.ImageGPTImageProcessor(clusters=np.eye(3), size={"height": 4, "width": 4}))
    with pytest.raises(robust_cusp.InputError, match="input_ids, which is not one image"):
        load_spec(str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "size"),
    [({"size": {"shortest_edge": 512}}, (400, 1)), ({"do_resize": False}, (2100, 2100)), ({"size": 50_000}, (8, 8))],
)
def test_sizes_are_checked_before_the_processor_allocates_them(settings, size, tmp_path, monkeypatch):
    saved(tmp_path, transformers.ViTImageProcessor(**settings))
    with pytest.raises(robust_cusp.InputError, match="limit"):
        steps = load_spec(str(tmp_path)).preprocessing
        monkeypatch.setattr(transformers.ViTImageProcessor, "preprocess", None)
        steps.apply(Image.new("RGB", size))


def test_siglip_2_is_attacked_in_pixels_and_gets_its_patches(tmp_path):
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Siglip2Config(vision_config=vision | {"patch_size": 4, "num_patches": 16}, id2label=NAMES)
    model = transformers.Siglip2ForImageClassification(config).eval()
    processor = transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=16)
    model.save_pretrained(folder := tmp_path / "model"), processor.save_pretrained(folder)
    pictures = [PICTURE, NOISE[1].resize(PICTURE.size)]
    result = attacked(folder, data := write_pictures(tmp_path / "data", pictures), 0.01)
    wanted = model(**processor(pictures, return_tensors="pt")).logits[:, 0].detach()
    np.testing.assert_allclose(first_logits(result), wanted, atol=1e-5)
    assert np.array_equal(load_spec(str(folder)).preprocessing.apply(fitting := NOISE[0].resize((16, 16))), fitting)
    NOISE[1].save(data / "0" / "tall.png")
    with pytest.raises(robust_cusp.InputError, match=r"once fitted by its own Siglip2ImageProcessor.*--resize"):
        attacked(folder, data)
    with pytest.raises(robust_cusp.InputError, match="multiples of 4"):
        attacked(folder, data, resize=10)


def saved_adapter(folder, classes=5, head=("classifier",), base_kind=transformers.ViTForImageClassification):
    import peft

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label=NAMES, initializer_range=0.5, **sizes)
    base_kind(config).save_pretrained(folder / "base")
    transformers.ViTImageProcessor(size=8).save_pretrained(folder / "base")
    base = transformers.ViTForImageClassification.from_pretrained(
        folder / "base", num_labels=classes, ignore_mismatched_sizes=True
    )
    lora = peft.LoraConfig(r=2, target_modules=r".*\.(query|q_proj)", modules_to_save=head, init_lora_weights=False)
    (model := peft.get_peft_model(base, lora).eval()).save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    ("classes", "head", "base_kind", "names"),
    [
        (5, ["classifier"], transformers.ViTModel, ()),
        (5, ["classifier"], transformers.ViTForImageClassification, ()),
        (3, ["classifier"], transformers.ViTForImageClassification, ()),
        (3, None, transformers.ViTForImageClassification, tuple(NAMES.values())),
    ],
)
def test_an_adapter_gives_the_logits_that_it_was_saved_with(classes, head, base_kind, names, tmp_path):
    model, processor = saved_adapter(tmp_path, classes, head, base_kind), transformers.ViTImageProcessor(size=8)
    if base_kind is transformers.ViTModel:  # it may bring its own processor
        processor = transformers.ViTImageProcessor(size=8, image_mean=[0.1] * 3)
        processor.save_pretrained(tmp_path / "adapter")
    loaded = load_spec(str(tmp_path / "adapter"))
    wanted = model(**processor(PICTURE, return_tensors="pt")).logits
    torch.testing.assert_close(output_for(PICTURE, loaded).logits, wanted, rtol=1e-4, atol=1e-4)
    assert loaded.class_names == names


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no head", "no trained classifier"),
        ("a lost weight", "do not fit its base"),
        ("a weight too many", "do not fit its base"),
        ("no peft", "pip install peft"),
        ("a model beside it", "both a whole model and an adapter"),
        ("code", "never run"),
    ],
)
def test_an_adapter_is_never_loaded_partly_or_passed_over(fault, cause, tmp_path, monkeypatch):
    saved_adapter(tmp_path, 3, None if fault == "no head" else ["classifier"], transformers.ViTModel)
    folder = tmp_path / "adapter"
    file = folder / "adapter_model.safetensors"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    if fault == "a lost weight":
        save_file({key: value for key, value in weights.items() if "lora_B" not in key}, file)
    elif fault == "a weight too many":
        save_file(weights | {"base_model.model.vit.other.lora_A.weight": torch.ones(2, 8)}, file)
    elif fault == "no peft":
        monkeypatch.setitem(sys.modules, "peft", None)
    elif fault == "a model beside it":
        saved(folder)
    elif fault == "code":
        settings = json.loads((file := folder / "adapter_config.json").read_text())
        file.write_text(json.dumps(settings | {"megatron_config": {"a": 1}, "megatron_core": "adapter.own"}))
    with pytest.raises(robust_cusp.InputError, match=cause):
        load_spec(str(folder))


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ({0: "leaf, rust", 1: "leaf, healthy", 2: "root"}, ("leaf, rust", "leaf, healthy", "root")),
        ({3: "c", 1: "b", 2: "a"}, ("b", "a", "c")),
        ({0: "dog", 1: "LABEL_1", 2: "cat"}, ("dog", "1", "cat")),
        ({0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"}, ()),
        ({0: "a", 2: "b", 7: "c"}, ()),
    ],
)
def test_each_output_gets_its_whole_name(labels, names, tmp_path):
    saved(tmp_path, id2label=labels)
    assert load_spec(str(tmp_path)).class_names == names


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
