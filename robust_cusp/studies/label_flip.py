"""Does uncertainty rise on classes whose training labels were partly flipped?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special, stats

from robust_cusp.data.damage import class_pairs, flip_labels
from robust_cusp.data.split import Split, stratified_rows
from robust_cusp.evaluation.metrics import auroc
from robust_cusp.evaluation.results import Study
from robust_cusp.scores.catalogue import outputs_of
from robust_cusp.studies.setup import OWN_SCORES, Scorer, Setup, as_uncertainty, over_seeds

_SEARCHED_IMAGES = 10_000
_RESAMPLES = 200
_SUREST, _ROUNDING = 1e-15, 1e-4


def run(setup: Setup) -> Study:
    test, names = setup.test, setup.test.class_names
    pairs = class_pairs(names, setup.options.pairs or ())
    sources, targets = (np.isin(test.labels, side) for side in zip(*pairs, strict=True))
    groups = {"flipped from": sources, "flipped to": targets & ~sources, "affected": sources | targets}
    classes, rises, finding = [], [], []
    for seed in setup.seeds:
        for method in setup.methods:
            score = OWN_SCORES[method]
            for rate in sorted({0.0, *(setup.options.rates or (0.3,))}):
                noisy = flip_labels(setup.data.train, pairs, rate, seed)
                scorer = setup.model(
                    method, seed, replace(setup.data, train=noisy), f"{rate:.0%} flipped", spoilt=rate > 0
                )
                predictions, scores = scorer.read(test, score)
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
                    rises += [key | row for row in rises_by_group(unflipped, uncertainty, groups)]
                    finding.append(key | _finding(scorer, score, setup.data.train, noisy))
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


def rises_by_group(before: np.ndarray, after: np.ndarray, groups: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    rise, rest = after - before, ~groups["affected"]
    log_odds = special.logit(np.stack([before, after]).clip(_SUREST, 1 - _SUREST))
    for name, members in groups.items():
        if not members.any():
            continue
        row = {"classes": name, "rise": rise[members].mean(), "rise_elsewhere": np.nan, "auroc": np.nan, "p": np.nan}
        if rest.any():
            inside, outside = log_odds[:, members], log_odds[:, rest]
            row |= {
                "rise_elsewhere": rise[rest].mean(),
                "auroc": auroc(_excess_rise(inside, outside), _excess_rise(outside, outside)),
                "p": _p_of_no_excess(inside, outside),
            }
        yield row


def _excess_rise(images: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Each image's rise beyond the stretch and shift that the `rest` went through. Both are log-odds, before and after.

    On plain rises, a model that lost confidence everywhere would rise most on the hardest classes, which the look-alike
    ones are. On ranks, a class that was the most uncertain already could not rise at all.
    """
    centres = rest.mean(axis=1)
    before, after = images - centres[:, None]
    stretch = rest[1].std() / rest[0].std() if np.ptp(rest[0]) else 1.0
    # Images that are all alike give a wild stretch, so it is held between a pure shift's and a pure temperature's.
    least, most = sorted((1.0, centres[1] / centres[0]))
    return after - before * np.clip(stretch, least, most)


def _p_of_no_excess(images: np.ndarray, rest: np.ndarray) -> float:
    """One-sided. The bootstrap fits the stretch anew each time, since its error grows with a class's distance."""
    generator = np.random.default_rng(0)
    means = [
        _excess_rise(*(generator.choice(side, side.shape[1], axis=1) for side in (images, rest))).mean()
        for _ in range(_RESAMPLES)
    ]
    return float(stats.norm.sf(_excess_rise(images, rest).mean() / max(float(np.std(means)), _ROUNDING)))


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
