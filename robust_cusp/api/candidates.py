"""The models, data, scores and attacks that the options name."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robust_cusp.attacks.registry import ATTACKS, OUTSIDERS, WORST_CASE
from robust_cusp.config.options import Options, flag_of
from robust_cusp.data.arrays import ArrayImages
from robust_cusp.data.in_memory import read_python_data
from robust_cusp.data.options import DataOptions
from robust_cusp.data.partition import partition
from robust_cusp.data.parts import require_test_images
from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.sources import load_dataset
from robust_cusp.data.split import Dataset, Split
from robust_cusp.data.trained_images import thumbnail_hashes
from robust_cusp.data.unlabelled import read_unlabelled
from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.loading.formats import format_of, load_spec
from robust_cusp.models.loading.hardened import TRAINED_IMAGES
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.loading.user_code import import_function
from robust_cusp.models.networks.patterns import FAMILIES, make_patterns
from robust_cusp.models.networks.recipe import BACKBONES, Recipe
from robust_cusp.models.output import Score
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.runtime.storage import digest_of
from robust_cusp.training.start import backbone_fingerprint, initial_network


def dataset_of(options: Options, with_training: bool = False) -> Dataset:
    about = options.fields_of(DataOptions)
    if options.data is not None and not isinstance(options.data, str):
        with private_randomness(options.seed or 0, torch.device("cpu")):  # a DataLoader draws from the global generator
            return Dataset("data from Python", read_python_data(options.data, DataOptions(**about)))
    # Of the models that can be given, only our own know which images they were trained on.
    with_training |= not options.model or any(format_of(spec).origin == "ours" for spec in options.model)
    return load_dataset(options.data, with_training=with_training, **about)


def preprocessing_of(options: Options, own: Preprocessing | None = None) -> Preprocessing:
    """--resize and --crop replace a model's own steps."""
    own = own or Preprocessing()
    if options.given("resize", "crop"):
        return Preprocessing(options.resize, options.crop, own.interpolation, own.channels)
    return own


def own_functions(given: Mapping[str, Any] | None) -> tuple[dict[str, Any], list[str]]:
    """Of the scores or attacks, the user's by name; and the hashes of their files."""
    own = {name: one for name, one in (given or {}).items() if one != name}
    loaded = {name: import_function(one) if isinstance(one, str) else (one, "") for name, one in own.items()}
    return {name: function for name, (function, _) in loaded.items()}, [checksum for _, checksum in loaded.values()]


def replayed_images(options: Options, test: Split, used: Split) -> tuple[ArrayImages, np.ndarray]:
    """With the positions of the images that they were made from."""
    source = read_unlabelled(options.replay, "--replay", DataOptions(**options.given("layout", "bit_depth")))
    for split in (used, test):
        if source.count == len(split):
            return source, split.positions
    raise InputError(
        f"--replay holds {source.count:,} images, but {len(used):,} of {len(test):,} test images are attacked. "
        "Give one for each, in the data's order."
    )


def _for_each(options: Options, name: str, takes_it: list[bool], one_for_all: bool) -> list[Any]:
    """Match a repeated option with the models: one value for every model, or for every model that takes it."""
    values = list(getattr(options, name) or ())
    if not values:
        return [None] * len(takes_it)
    if len(values) == len(takes_it):
        return values
    if one_for_all and len(values) == 1 and any(takes_it):
        values *= sum(takes_it)
    if len(values) != sum(takes_it):
        raise InputError(
            f"{flag_of(name)} is given {len(values)} time(s) for {len(takes_it)} model(s). "
            "Give it once for each --model, in the same "
            f"order{'' if name == 'name' else ', with none for a model that needs none'}."
        )
    return [values.pop(0) if takes else None for takes in takes_it]


def for_each_model(options: Options) -> list[Options]:
    """The options as they would be with that model alone."""
    specs = options.model or ()
    formats = [format_of(spec) for spec in specs]
    weights = _for_each(options, "weights", [form.takes_weights for form in formats], one_for_all=False)
    # A lone --mean is for the models that bring no normalisation, or for hub models if there are no others.
    bare, not_ours = [form.origin == "user" for form in formats], [form.origin != "ours" for form in formats]
    normalised = bare if any(bare) else not_ours
    columns = {
        "model": specs,
        "weights": [file if _weights_file(file) else None for file in weights],
        **{name: _for_each(options, name, normalised, one_for_all=True) for name in ("mean", "std")},
        "name": _for_each(options, "name", [True] * len(specs), one_for_all=False),
        "weights_key": _for_each(options, "weights_key", [file is not None for file in weights], one_for_all=True),
        "output": _for_each(options, "output", not_ours, one_for_all=True),
    }

    def own(name: str, value: Any) -> tuple[Any] | None:
        return None if value is None or (name in ("weights_key", "output") and value == "none") else (value,)

    return [
        options.model_copy(update={name: own(name, value) for name, value in zip(columns, row, strict=True)})
        for row in zip(*columns.values(), strict=True)
    ]


def load_models(options: Options) -> list[LoadedModel]:
    models, seen = [], Counter[str]()
    for model in map(_loaded, for_each_model(options)):
        seen[name := model.name] += 1
        while seen[name] > 1:
            seen[name := f"{name} ({seen[name]})"] += 1
        models.append(replace(model, name=name))
    return models


def _loaded(options: Options) -> LoadedModel:
    spec, file, mean, std, name, key, output = (
        (getattr(options, name) or [None])[0]
        for name in ("model", "weights", "mean", "std", "name", "weights_key", "output")
    )
    form = format_of(spec)
    ours, shown = form.origin == "ours", spec if isinstance(spec, str) else "The model"
    if (file and not form.can_be_hardened) or (ours and (mean or std)):
        raise InputError(
            f"{shown} brings its own {'weights' if file else 'normalisation'}. Leave that option out for it."
        )
    model = load_spec(spec, _weights_file(file), bool(options.trust_model), key)
    if options.bgr and options.no_bgr:
        raise InputError("--bgr and --no-bgr contradict each other. Give one.")
    model = replace(model, output=output, bgr=(model.bgr or (bool(options.bgr) and not ours)) and not options.no_bgr)
    if mean or std:
        model = replace(model, mean=mean or (), std=std or ())
    return replace(model, name=name or model.name, preprocessing=preprocessing_of(options, model.preprocessing))


def load_surrogates(options: Options) -> list[LoadedModel]:
    specs = options.surrogate or ()
    files = _for_each(
        options, "surrogate_weights", [format_of(spec).takes_weights for spec in specs], one_for_all=False
    )
    models = [
        load_spec(spec, _weights_file(file), bool(options.trust_model)) for spec, file in zip(specs, files, strict=True)
    ]
    for model in (model for model in models if model.access != "weights"):
        raise InputError(f"The surrogate {model.name!r} has no gradients. Give a torch.nn.Module, or a model's file.")
    return models


def _weights_file(given: str | None) -> Path | None:
    return None if given is None or given.lower() == "none" else Path(given).expanduser()


def require_access(options: Options, settings: SweepSettings, model: LoadedModel) -> None:
    """What was asked for must be possible with what the attacker has."""
    if (access := settings.access_to(model.access)) == "weights":
        return
    if settings.access == "weights":
        raise InputError(f"The model {model.name!r} gives no access to its weights. Give --access scores or labels.")
    if settings.max_undetected is not None:
        raise InputError(f"--max-undetected needs the weights, and the attacker of {model.name!r} has only {access}.")
    for name in (name for name in options.attacks or () if name in ATTACKS and name not in (WORST_CASE, *OUTSIDERS)):
        raise InputError(
            f"The attacker of {model.name!r} has no weights, so worst-case runs all attacks, Square among them, within "
            f"--queries. Leave {name} out of --attacks."
        )


def given_candidates(
    models: list[LoadedModel], dataset: Dataset, scores: dict[str, Score], classes_named: bool
) -> list[Candidate]:
    """A saved model that was trained on this data is kept away from its training images, and so are its rivals."""
    partitions = []
    for model in models:
        seen = None
        if model.training:
            pool = preprocessed(dataset.train or dataset.test, model.preprocessing)[0]
            if pool.fingerprint == model.training.pool_sha256:
                if dataset.train is None and not model.training.test_from_pool:
                    raise InputError(
                        f"{model.name} was trained on {dataset.name}. Give --data images that it has not seen."
                    )
                seen = partition(dataset, model.preprocessing)
        partitions.append(seen)
    if not any(partitions):
        require_test_images(dataset)
    if dataset.train is None and (known := next((seen for seen in partitions if seen), None)):
        note = "Only the images that were held out from training are used."
        dataset = replace(dataset, test=dataset.test[known.test.positions], notes=(*dataset.notes, note))
    dataset = without_trained_images(dataset, models)
    return [
        Candidate(model, dataset, seen, scores, classes_named) for model, seen in zip(models, partitions, strict=True)
    ]


def without_trained_images(dataset: Dataset, models: list[LoadedModel]) -> Dataset:
    known = [(model.name, model.trained_on) for model in models if model.trained_on]
    hashes = thumbnail_hashes(dataset.test) if known else np.empty(0)
    for name, trained in known:
        is_seen = np.isin(hashes, hashes[:0] if trained.hashes is None else trained.hashes)
        if is_seen.all():
            raise InputError(f"{name} was hardened on {dataset.name}. Give --data images that it has not seen.")
        if trained.hold_many_of(hashes := hashes[~is_seen]):
            raise InputError(
                f"{name} was hardened on many of the images in {dataset.name}. Give others, or put its "
                f"{TRAINED_IMAGES} beside the weights, so that those can be left out."
            )
        if is_seen.any():
            note = f"{is_seen.sum():,} images are left out, since {name} was hardened on them."
            dataset = replace(dataset, test=dataset.test[~is_seen], notes=(*dataset.notes, note))
    return dataset


def training_inputs(options: Options, recipe: Recipe, train: Split) -> dict[str, Any]:
    """For the identity of a run whose patterns or backbone come from files. Those that cannot be made fail here."""
    made = {family: make_patterns(family, train.class_names, recipe.pattern_size) for family in options.patterns or ()}
    hashes = [digest_of(patterns.tolist())[:16] for family, patterns in made.items() if family not in FAMILIES]
    inputs: dict[str, Any] = {"the patterns": hashes} if hashes else {}
    if recipe.backbone not in BACKBONES:
        inputs["the backbone"] = backbone_fingerprint(initial_network(recipe, train), train)[:16]
    return inputs
