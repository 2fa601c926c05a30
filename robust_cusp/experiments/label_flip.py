"""Does uncertainty rise on classes whose training labels were partly flipped?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

from robust_cusp.data.damage import class_pairs, flip_labels
from robust_cusp.data.split import Split, stratified_rows
from robust_cusp.experiments.study import OWN_SCORES, Scorer, Setup, as_uncertainty, over_seeds
from robust_cusp.metrics import auroc
from robust_cusp.results import Study
from robust_cusp.scores.catalogue import outputs_of

_SEARCHED_IMAGES = 10_000


def run(setup: Setup) -> Study:
    test, names = setup.test, setup.test.class_names
    pairs = class_pairs(names, setup.options.get("pairs", ()))
    sources, targets = (np.isin(test.labels, side) for side in zip(*pairs, strict=True))
    groups = {"flipped from": sources, "flipped to": targets & ~sources, "affected": sources | targets}
    classes, rises, finding = [], [], []
    for seed in setup.seeds:
        for method in setup.methods:
            score = OWN_SCORES[method]
            for rate in sorted({0.0, *setup.options.get("rates", (0.3,))}):
                noisy = flip_labels(setup.data.train, pairs, rate, seed)
                model = setup.model(method, seed, replace(setup.data, train=noisy), f"{rate:.0%} flipped")
                predictions, scores = model.read(test, score)
                uncertainty, key = (
                    as_uncertainty(score, scores[score]),
                    {"seed": seed, "model": method, "score": score, "rate": rate},
                )
                for label in np.unique(test.labels):
                    rows = test.labels == label
                    role = next((name for name, members in groups.items() if members[rows].any()), "other")
                    measures = {
                        "uncertainty": uncertainty[rows].mean(),
                        "accuracy": (predictions[rows] == label).mean(),
                    }
                    classes.append(key | {"class_name": names[label], "role": role} | measures)
                if rate == 0:
                    unflipped = uncertainty
                else:
                    rises += [key | row for row in _rises(uncertainty - unflipped, groups)]
                    finding.append(key | _finding(model, score, setup.data.train, noisy))
    keys = ["model", "score", "rate"]
    tables = {
        "classes": pd.DataFrame(classes),
        "rises_by_seed": pd.DataFrame(rises),
        "finding_by_seed": pd.DataFrame(finding),
    }
    tables |= {
        "rises": over_seeds(tables["rises_by_seed"], [*keys, "classes"]),
        "finding": over_seeds(tables["finding_by_seed"], keys),
    }
    return Study({"pairs": [[names[source], names[target]] for source, target in pairs]}, tables)


def _rises(rise: np.ndarray, groups: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    rest = rise[~groups["affected"]]
    for name, members in groups.items():
        row = {"classes": name, "rise": rise[members].mean()} if members.any() else None
        if row and len(rest):
            p_value = stats.mannwhitneyu(rise[members], rest, alternative="greater").pvalue
            yield row | {"rise_elsewhere": rest.mean(), "auroc": auroc(rise[members], rest), "p": p_value}
        elif row:
            yield row | dict.fromkeys(["rise_elsewhere", "auroc", "p"], np.nan)


def _finding(model: Scorer, name: str, clean: Split, noisy: Split) -> dict[str, float]:
    """How well the score picks out the flipped training images: as it is, and held against the given label."""
    rows = stratified_rows(clean.labels, min(len(clean), _SEARCHED_IMAGES), seed=0)
    flipped, score = (clean.labels != noisy.labels)[rows], model.scores(name)[name]
    output = outputs_of(model.catalogue.classifier, noisy[rows])
    given = replace(output, assumed=torch.from_numpy(noisy.labels[rows]).to(output.logits.device))
    # The confidence network cannot be asked about a class; the Dirichlet mean, which it estimates, can.
    against_label = model.scores("max-softmax")["max-softmax"] if name == "dirichlet-tcp" else score
    values = {"auroc": score(output).cpu().numpy(), "auroc_given_label": against_label(given).cpu().numpy()}
    return {column: auroc(found[flipped], found[~flipped]) for column, found in values.items()}
