"""Does uncertainty tell unfamiliar images from familiar ones?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from robust_cusp.data.damage import keep_classes
from robust_cusp.data.partition import Partition
from robust_cusp.data.split import Split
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
SCORES = {"baseline": COMPARED, "cusp": ("cusp-mse", "cusp-bce"), "dirichlet": ("dirichlet-tcp",)}
HELD_OUT = 5


def run(setup: Setup) -> Study:
    rows, held_out = [], dict[str, list[str]]()
    for seed in setup.seeds:
        for family, scorer in _scorers(setup, seed, held_out):
            familiar, unfamiliar = (
                scorer.test,
                cast(Split, scorer.other).stratified(setup.samples if setup.other else None, setup.seeds[0]),
            )
            names = SCORES[scorer.method]
            if setup.given:
                names = tuple(dict.fromkeys([*COMPARED, *names]))
            scores = scorer.scores(
                *(name for name in names if name != "odin" or scorer.catalogue.model.access == "weights")
            )
            (predictions, inside), (_, outside) = (scorer.read(split, **scores) for split in (familiar, unfamiliar))
            found = {name: auroc(outside[name], inside[name]) for name in scores}
            if "entropy" in found:
                found["oracle"] = _oracle(scorer, familiar, unfamiliar)
            key = {"seed": seed, "model": scorer.name, "patterns": family or "none"}
            accuracy = (predictions == familiar.labels).mean()
            rows += [key | {"score": name, "auroc": value, "accuracy": accuracy} for name, value in found.items()]
    table = pd.DataFrame(rows)
    record = setup.record(held_out_classes=held_out, other_data=setup.other and setup.other.name)
    return Study(record, {"ood": over_seeds(table, ["model", "patterns", "score"]), "ood_by_seed": table})


def _scorers(setup: Setup, seed: int, held_out: dict[str, list[str]]) -> Iterator[tuple[str, Scorer]]:
    """Each after its family of patterns. The classes that this seed holds out are noted in `held_out`."""
    if setup.given:
        yield from (("", scorer) for scorer in setup.given)
        return
    if setup.other:
        data, familiar, unfamiliar = setup.data, setup.test, setup.other.test
    else:
        data, familiar, unfamiliar = _held_out_classes(setup, seed)
        held_out[str(seed)] = [unfamiliar.class_names[label] for label in np.unique(unfamiliar.labels)]
    for method in setup.methods:
        for family in (setup.options.patterns or FAMILIES) if method == "cusp" else [""]:
            changes: dict[str, Any] = {"patterns": family} if family else {}
            yield family, replace(setup.model(method, seed, data, family, **changes), test=familiar, other=unfamiliar)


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
    features = np.concatenate(
        [(one.logits.clamp_min(-1e4) if one.features is None else one.features).cpu().numpy() for one in outputs]
    )
    is_new = np.arange(len(features)) >= len(familiar)
    if min(len(familiar), len(unfamiliar)) < 2:
        return np.nan
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    scores = cross_val_predict(classifier, features, is_new, cv=2, method="decision_function")
    return auroc(scores[is_new], scores[~is_new])
