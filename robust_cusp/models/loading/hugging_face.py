"""Hugging Face image classifiers, with their own preprocessing and labels. Code that comes with one is never run."""

import re
from collections.abc import Mapping
from typing import Any

from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.adapters import adapter_in
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.loading.processors import fed_by

_PLACEHOLDER = re.compile(r"LABEL_\d+")


def load_hugging_face(name: str, source: str) -> LoadedModel:
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{source} needs the hf extra. Install it with: pip install transformers") from error
    try:
        if adapter := adapter_in(name, source):
            module = adapter.merged_into(*_classifier(adapter.base, config=adapter.model_config()))
        else:
            module = _whole(*_classifier(name), source)
        processor = transformers.AutoImageProcessor.from_pretrained(
            adapter.processor_place if adapter else name, trust_remote_code=False
        )
    except InputError:
        raise
    except Exception as error:  # unknown names, and each HTTP client's own errors
        raise InputError(
            f"{source} could not be loaded ({first_line(error)}). It must be an image classifier of a kind that "
            "transformers has built in, with its preprocessor_config.json. Code from a model's repository is never run."
        ) from error
    plain = LoadedModel(
        name.rstrip("/").rpartition("/")[2],
        source,
        module,
        class_names=_class_names(module.config.id2label),
        notes=(f"It is an adapter, merged into {adapter.base}.",) if adapter else (),
    )
    return fed_by(processor, plain)


def _classifier(name: str, **settings: Any) -> tuple[Any, list[str]]:
    """With the names of the weights that its files lack or hold in another shape. Those are left random."""
    import transformers

    module, report = transformers.AutoModelForImageClassification.from_pretrained(
        name,
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **settings,
    )
    return module, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def _whole(module: Any, unloaded: list[str], source: str) -> Any:
    if unloaded:
        raise InputError(
            f"{source} has no weights for {unloaded[0]} that fit its config.json, so it is no trained classifier. "
            "Give a fine-tuned one, whose id2label has an entry for each output."
        )
    return module


def _class_names(labels: Mapping[int, str]) -> tuple[str, ...]:
    """The keys may count from 0 or from 1. Any others do not say which output each name belongs to."""
    keys = sorted(labels)
    names = [str(labels[key]) for key in keys]
    counts_outputs = any(keys == list(range(first, first + len(keys))) for first in (0, 1))
    if not counts_outputs or all(map(_PLACEHOLDER.fullmatch, names)):
        return ()
    return tuple(str(output) if _PLACEHOLDER.fullmatch(name) else name for output, name in enumerate(names))
