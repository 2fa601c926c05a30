"""Does uncertainty tell unfamiliar images from familiar ones?"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from robust_cusp.data.damage import keep_classes
from robust_cusp.data.partition import Partition
from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError
from robust_cusp.evaluation.metrics import auroc
from robust_cusp.evaluation.results import Study
from robust_cusp.models.networks.patterns import FAMILIES
from robust_cusp.scores.catalogue import outputs_of
from robust_cusp.studies.setup import Scorer, Setup, over_seeds

COMPARED = (
    "max-softmax", "functional", "entropy", "geometrical", "odin", "distance", "covariance", "pca", "distillation",
    "certificates", "random",
)  # fmt: skip
HELD_OUT = 5


def run(setup: Setup) -> Study:
    rows, held_out = [], {}
    for seed in setup.seeds:
        data, familiar, unfamiliar = _other_data(setup, setup.other) if setup.other else _held_out_classes(setup, seed)
        if not setup.other:
            held_out[str(seed)] = [unfamiliar.class_names[label] for label in np.unique(unfamiliar.labels)]
        for method in setup.methods:
            names = {"baseline": COMPARED, "cusp": ("cusp-mse", "cusp-bce"), "dirichlet": ("dirichlet-tcp",)}[method]
            for family in (setup.options.patterns or FAMILIES) if method == "cusp" else [""]:
                changes: dict[str, Any] = {"patterns": family} if family else {}
                scorer = setup.model(method, seed, data, family, **changes)
                scores = scorer.scores(*names)
                (predictions, inside), (_, outside) = (scorer.read(split, **scores) for split in (familiar, unfamiliar))
                found = {name: auroc(outside[name], inside[name]) for name in names}
                if method == "baseline":
                    found["oracle"] = _oracle(scorer, familiar, unfamiliar)
                key = {"seed": seed, "model": method, "patterns": family or "none"}
                accuracy = (predictions == familiar.labels).mean()
                rows += [key | {"score": name, "auroc": value, "accuracy": accuracy} for name, value in found.items()]
    table = pd.DataFrame(rows)
    record = setup.record(held_out_classes=held_out, other_data=setup.other and setup.other.name)
    return Study(record, {"ood": over_seeds(table, ["model", "patterns", "score"]), "ood_by_seed": table})


def in_shape(other: Dataset, shape: tuple[int, int, int]) -> Dataset:
    return replace(other, test=preprocessed(other.test, Preprocessing(shape[1:], channels=shape[0]))[0])


def _other_data(setup: Setup, other: Dataset) -> tuple[Partition, Split, Split]:
    return setup.data, setup.test, other.test.stratified(setup.samples, setup.seeds[0])


def _held_out_classes(setup: Setup, seed: int) -> tuple[Partition, Split, Split]:
    data, classes = setup.data, np.unique(setup.data.train.labels)
    if len(classes) < 4:
        raise InputError(
            f"Holding classes out needs at least 4, and the data has {len(classes)}. Give --other DATA instead."
        )
    kept = np.sort(np.random.default_rng(seed).permutation(classes)[min(HELD_OUT, len(classes) // 2) :])
    if len(set(np.isin(setup.test.labels, kept))) < 2:
        raise InputError("The test images do not cover both the kept and the held-out classes. Give more --samples.")
    known = replace(data, train=keep_classes(data.train, kept), validation=keep_classes(data.validation, kept))
    return known, keep_classes(setup.test, kept), setup.test[~np.isin(setup.test.labels, kept)]


def _oracle(scorer: Scorer, familiar: Split, unfamiliar: Split) -> float:
    """A classifier that is told which images are which; each image is scored by the fold that left it out."""
    outputs = (outputs_of(scorer.catalogue.model, split) for split in (familiar, unfamiliar))
    features = np.concatenate([output.features.cpu().numpy() for output in outputs if output.features is not None])
    is_new = np.arange(len(features)) >= len(familiar)
    if min(len(familiar), len(unfamiliar)) < 2:
        return np.nan
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    scores = cross_val_predict(classifier, features, is_new, cv=2, method="decision_function")
    return auroc(scores[is_new], scores[~is_new])
