"""Hugging Face image classifiers, with their own preprocessing and labels. Code that comes with one is never run."""

from typing import Any

from PIL import Image

from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.loaded import LoadedModel

# ConvNeXt's processor, which ResNets share, squashes to a square from this size on.
_UNCROPPED_FROM = 384


def load_hugging_face(name: str, source: str) -> LoadedModel:
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{source} needs the hf extra. Install it with: pip install transformers") from error
    try:
        module, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
        processor: Any = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # unknown names, and each HTTP client's own errors
        raise InputError(
            f"{source} could not be loaded ({first_line(error)}). It must be an image classifier of a kind that "
            "transformers has built in, with its preprocessor_config.json. Code from a model's repository is never run."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source} has no weights for {missing[0]}, so it is no trained classifier. Give a fine-tuned one."
        )
    settings = processor.to_dict()
    # Its factor is for pixels from 0 to 255, and ours end at 1.
    gain = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
    mean, std = (
        tuple(value / gain for value in (settings[key] if settings.get("do_normalize") else [neutral]))
        for key, neutral in (("image_mean", 0), ("image_std", 1))
    )
    labels = module.config.id2label
    names = tuple(labels[label].split(",")[0] for label in range(len(labels)) if labels[label] != f"LABEL_{label}")
    title, bgr = name.rstrip("/").rpartition("/")[2], bool(settings.get("do_flip_channel_order"))
    return LoadedModel(title, source, module, mean, std, _steps(settings), names, bgr=bgr)


def _steps(settings: dict[str, Any]) -> Preprocessing:
    size, cropped = (dict(settings.get(key) or {}) for key in ("size", "crop_size"))
    interpolation = Image.Resampling(settings.get("resample", 2)).name.lower()
    crop = (cropped["height"], cropped["width"]) if settings.get("do_center_crop") else None
    if not settings.get("do_resize"):
        return Preprocessing(None, crop, interpolation)
    if not (side := size.get("shortest_edge")):
        return Preprocessing((size["height"], size["width"]), crop, interpolation)
    if not (share := settings.get("crop_pct")):
        return Preprocessing(side, crop, interpolation)
    if side >= _UNCROPPED_FROM:
        return Preprocessing((side, side), crop, interpolation)
    return Preprocessing(int(side / share), crop or (side, side), interpolation)
