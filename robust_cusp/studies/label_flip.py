"""Does uncertainty rise on classes whose training labels were partly flipped?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats

from robust_cusp.data.damage import class_pairs, flip_elsewhere, flip_labels
from robust_cusp.data.split import Split, stratified_rows
from robust_cusp.evaluation.metrics import auroc
from robust_cusp.evaluation.results import Study
from robust_cusp.scores.catalogue import outputs_of
from robust_cusp.scores.names import OWN_SCORES
from robust_cusp.studies.setup import Scorer, Setup, as_uncertainty, over_seeds

_SEARCHED_IMAGES = 10_000
_SUREST = 1e-12


def run(setup: Setup) -> Study:
    test, names = setup.test, setup.test.class_names
    pairs = class_pairs(names, setup.options.pairs or ())
    sources, targets = (np.isin(test.labels, side) for side in zip(*pairs, strict=True))
    groups = {"flipped from": sources, "flipped to": targets & ~sources, "affected": sources | targets}
    classes, rises, finding = [], [], []
    for seed in setup.seeds:
        for method in setup.methods:
            score, train = OWN_SCORES[method], setup.data.train

            def trained(split: Split, note: str, seed: int = seed, method: str = method) -> Scorer:
                return setup.model(method, seed, replace(setup.data, train=split), note, split is not setup.data.train)

            # Any other seed shows how much two trainings differ by chance.
            other_seed = seed + 1 if seed == setup.seeds[0] else seed - 1
            retrained = _uncertainty(trained(train, "retrained", other_seed), score, test)[1]
            for rate in sorted({0.0, *(setup.options.rates or (0.3,))}):
                noisy = flip_labels(train, pairs, rate, seed) if rate else train
                predictions, uncertainty = _uncertainty(scorer := trained(noisy, f"{rate:.0%} flipped"), score, test)
                key = {"seed": seed, "model": method, "score": score, "rate": rate}
                for label in np.unique(test.labels):
                    rows = test.labels == label
                    role = next((name for name, members in groups.items() if members[rows].any()), "other")
                    measures = {
                        "uncertainty": uncertainty[rows].mean(),
                        "accuracy": (predictions[rows] == label).mean(),
                    }
                    classes.append(key | {"class_name": names[label], "role": role} | measures)
                if rate == 0:
                    unflipped, noise = uncertainty, training_noise(uncertainty, retrained, test.labels)
                    continue
                control = None
                if elsewhere := flip_elsewhere(train, pairs, rate, seed):
                    control = _uncertainty(trained(elsewhere, f"control for {rate:.0%}"), score, test)[1]
                rises += [key | row for row in rises_by_group(unflipped, uncertainty, control, noise, groups)]
                finding.append(key | _finding(scorer, score, train, noisy))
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
    tables["rises"]["p"] = tables["rises_by_seed"].groupby([*keys, "classes"], sort=False)["p"].max().to_numpy()
    tables["rises"].pop("p_sd")
    return Study(setup.record(pairs=[(names[source], names[target]) for source, target in pairs]), tables)


def _uncertainty(scorer: Scorer, score: str, test: Split) -> tuple[np.ndarray, np.ndarray]:
    """After the predictions."""
    predictions, scores = scorer.read(test, score)
    return predictions, as_uncertainty(score, scores[score])


class TrainingNoise(NamedTuple):
    share: float
    """By how much of itself a class's mean uncertainty typically differs between two trainings."""
    classes: int


def training_noise(first: np.ndarray, second: np.ndarray, labels: np.ndarray) -> TrainingNoise:
    means = pd.DataFrame({"first": first, "second": second}).groupby(labels).mean() + _SUREST
    return TrainingNoise(float(np.expm1(np.sqrt(np.mean(np.log(means["first"] / means["second"]) ** 2)))), len(means))


def rises_by_group(
    before: np.ndarray,
    after: np.ndarray,
    control: np.ndarray | None,
    noise: TrainingNoise,
    groups: dict[str, np.ndarray],
) -> Iterator[dict[str, Any]]:
    """The `control` was trained with flips in other classes. Whatever noisy labels do to all classes, it has too, so
    only what the same images gain over it counts."""
    rise, rest = after - before, ~groups["affected"]
    for name, members in groups.items():
        if not members.any():
            continue
        row = {
            "classes": name,
            "rise": rise[members].mean(),
            "rise_elsewhere": rise[rest].mean() if rest.any() else np.nan,
        }
        if control is None:
            yield row | dict.fromkeys(["rise_in_control", "auroc", "p"], np.nan)
            continue
        own, other = after[members], control[members]
        error = np.hypot((own - other).std() / np.sqrt(len(own)), noise.share * other.mean()) + _SUREST
        yield row | {
            "rise_in_control": (other - before[members]).mean(),
            "auroc": auroc(own, other),
            "p": stats.t.sf((own - other).mean() / error, min(noise.classes, len(own))),
        }


def _finding(scorer: Scorer, name: str, clean: Split, noisy: Split) -> dict[str, float]:
    """How well the score picks out the flipped training images: as it is, held against the given label, and if it knew
    no more than which classes were flipped from."""
    rows = stratified_rows(clean.labels, min(len(clean), _SEARCHED_IMAGES), seed=0)
    flipped, score = (clean.labels != noisy.labels)[rows], scorer.scores(name)[name]
    output = outputs_of(scorer.catalogue.model, noisy[rows])
    given = replace(output, assumed=torch.from_numpy(noisy.labels[rows]).to(output.logits.device))
    # The confidence network cannot be asked about a class; the Dirichlet mean, which it estimates, can.
    against_label = scorer.scores("max-softmax")["max-softmax"] if name == "dirichlet-tcp" else score
    values = {
        "auroc": score(output).cpu().numpy(),
        "auroc_given_label": against_label(given).cpu().numpy(),
        "auroc_class_alone": np.isin(clean.labels[rows], clean.labels[rows][flipped]).astype(float),
    }
    return {column: auroc(found[flipped], found[~flipped]) for column, found in values.items()}
