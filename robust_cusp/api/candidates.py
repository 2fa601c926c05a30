"""The models and data that the options name."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from robust_cusp.config.options import Options
from robust_cusp.data.options import DataOptions
from robust_cusp.data.partition import partition
from robust_cusp.data.parts import require_test_images
from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.sources import load_dataset
from robust_cusp.data.split import Dataset
from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.settings import check_own_score_name
from robust_cusp.models.loading.formats import HUBS, LoadedModel, holds_its_weights, load_spec
from robust_cusp.models.loading.user_code import import_function
from robust_cusp.models.networks.patterns import FAMILIES, make_patterns
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.output import Score
from robust_cusp.runtime.storage import digest_of


def dataset_of(options: Options, key: str = "data") -> Dataset:
    if key != "data":
        return load_dataset(options[key], **{name: options[name] for name in ("layout", "encoding") if name in options})
    # Of the models that can be given, only our own saved ones know which images they were trained on.
    with_training = any(Path(spec).expanduser().is_dir() for spec in options.get("model", ["."]))
    given = {name: options[name] for name in DataOptions.__dataclass_fields__ if name in options}
    return load_dataset(options.get(key), with_training=with_training, **given)


def preprocessing_of(options: Options, own: Preprocessing | None = None) -> Preprocessing:
    """--resize and --crop replace a model's own steps."""
    own = own or Preprocessing()
    if "resize" in options or "crop" in options:
        return Preprocessing(options.get("resize"), options.get("crop"), own.interpolation, own.channels)
    return own


def own_scores(options: Options) -> tuple[dict[str, Score], list[str]]:
    """The user's scores by name, and the hashes of their files."""
    scores, hashes = {}, []
    for spec in (spec for spec in options.get("scores", ()) if ":" in spec):
        name = spec.rpartition(":")[2]
        check_own_score_name(name)
        if name in scores:
            raise InputError(f"Two of your scores are called {name}. Rename one.")
        scores[name], code_hash = import_function(spec)
        hashes.append(code_hash)
    return scores, hashes


def _for_each(options: Options, name: str, takes_it: list[bool], one_for_all: bool) -> list[Any]:
    """Match a repeated option with the models: one value for every model, or for every model that takes it."""
    values = list(options.get(name, ()))
    if not values:
        return [None] * len(takes_it)
    if len(values) == len(takes_it):
        return values
    if one_for_all and len(values) == 1 and any(takes_it):
        values *= sum(takes_it)
    if len(values) != sum(takes_it):
        raise InputError(
            f"--{name.replace('_', '-')} is given {len(values)} time(s) for {len(takes_it)} model(s). "
            "Give it once for each --model, in the same "
            f"order{'' if name == 'name' else ', with none for a model that needs none'}."
        )
    return [values.pop(0) if takes else None for takes in takes_it]


def load_models(options: Options) -> list[LoadedModel]:
    specs = options["model"]
    is_folder = [Path(spec).expanduser().is_dir() for spec in specs]
    weights = _for_each(options, "weights", [not holds_its_weights(spec) for spec in specs], one_for_all=False)
    # A lone --mean is for the models that bring no normalisation, or for hub models if there are no others.
    bare = [not folder and spec.partition(":")[0] not in HUBS for spec, folder in zip(specs, is_folder, strict=True)]
    normalised = bare if any(bare) else [not folder for folder in is_folder]
    means, stds = (_for_each(options, name, normalised, one_for_all=True) for name in ("mean", "std"))
    names = _for_each(options, "name", [True] * len(specs), one_for_all=False)
    keys = _for_each(options, "weights_key", [file is not None for file in weights], one_for_all=True)
    outputs = _for_each(options, "output", [not folder for folder in is_folder], one_for_all=True)
    models, seen = [], Counter[str]()
    for spec, folder, file, mean, std, name, key, output in zip(
        specs, is_folder, weights, means, stds, names, keys, outputs, strict=True
    ):
        key, output = (None if value == "none" else value for value in (key, output))
        file = None if file is None or file.lower() == "none" else Path(file).expanduser()
        if (file and holds_its_weights(spec)) or (folder and (mean or std)):
            raise InputError(
                f"{spec} brings its own {'weights' if file else 'normalisation'}. Leave that option out for it."
            )
        model = load_spec(spec, file, options.get("trust_model", False), key)
        model = replace(model, output=output, bgr=options.get("bgr", False) and not folder)
        if mean or std:
            model = replace(model, mean=mean or (), std=std or ())
        name = name or model.name
        seen[name] += 1
        while seen[name] > 1:
            seen[name := f"{name} ({seen[name]})"] += 1
        models.append(replace(model, name=name, preprocessing=preprocessing_of(options, model.preprocessing)))
    return models


def given_candidates(
    models: list[LoadedModel], dataset: Dataset, scores: dict[str, Score], classes_named: bool
) -> list[Candidate]:
    """A saved model that was trained on this data is kept away from its training images, and so are its rivals."""
    partitions = []
    for model in models:
        seen = None
        if model.training:
            pool = preprocessed(dataset.train or dataset.test, model.preprocessing)[0]
            if pool.fingerprint == model.training["pool_sha256"]:
                if dataset.train is None and not model.training["test_from_pool"]:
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
    return [
        Candidate(model, dataset, seen, scores, classes_named) for model, seen in zip(models, partitions, strict=True)
    ]


def pattern_hashes(options: Options, recipe: Recipe, class_names: tuple[str, ...]) -> dict[str, list[str]]:
    """For the identity of a run whose patterns come from files. Patterns that cannot be made fail here."""
    made = {family: make_patterns(family, class_names, recipe.pattern_size) for family in options.get("patterns", ())}
    hashes = [digest_of(patterns.tolist())[:16] for family, patterns in made.items() if family not in FAMILIES]
    return {"the patterns": hashes} if hashes else {}
