"""Does uncertainty tell the model's wrong predictions from its right ones?"""

import operator
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from robust_cusp.evaluation.intervals import Measure, lead
from robust_cusp.evaluation.metrics import failure_curves, failure_measures
from robust_cusp.evaluation.results import SOFTMAX, Study
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.scores import direct
from robust_cusp.scores.catalogue import outputs_of
from robust_cusp.studies.setup import Scorer, Setup, over_seeds
from robust_cusp.training.confidence import plain_confidence

# Each method's scores, with the names that the papers give them.
DETECTORS = {
    "baseline": {
        "max-softmax": "CE-MCP",
        "ce-tcp": "CE-TCP",
        "entropy": "entropy",
        "functional": "functional",
        "trust": "trust score",
    },
    "cusp": {"max-softmax": "CUSP MCP", "cusp-mse": "CUSP MSE", "cusp-bce": "CUSP BCE", "cusp-cnn": "CUSP CNN"},
    "dirichlet": {"max-softmax": "IAD-MCP", "dirichlet-tcp": "IAD-TCP"},
}
ORACLES = {
    "baseline": "oracle: true CE-TCP",
    "cusp": "oracle: MSE to the true pattern",
    "dirichlet": "oracle: true IAD-TCP",
}
# Each learned score, and the largest softmax that it must beat.
RIVALS = (
    ("CUSP MSE", "CE-MCP"),
    ("CUSP CNN", "CE-MCP"),
    ("CUSP MSE", "CUSP MCP"),
    ("CE-TCP", "CE-MCP"),
    ("IAD-TCP", "CE-MCP"),
    ("IAD-TCP", "IAD-MCP"),
)
_OF_THE_SLIDES = ("lenet", "vgg", "vgg-large")
"""Which have no surrogate layer."""
_CONFIDENCES = (SOFTMAX, "ce-tcp", "dirichlet-tcp")
_BINS = np.linspace(0, 1, 21)


def run(setup: Setup) -> Study:
    measures, curves, histograms, rivals = [], [], [], list(RIVALS) * (not setup.given)
    aurocs: dict[str, list[Measure]] = defaultdict(list)
    has_surrogate = setup.recipe.backbone not in _OF_THE_SLIDES
    for seed in setup.seeds:
        for scorer in setup.scorers(seed, lambda method: {"surrogate": has_surrogate or method == "cusp"}):
            wrong, scores, trained_on = _scored(scorer, replace(setup.recipe, seed=seed))
            names = _names(scorer, scores)
            if setup.given:
                rivals += [(names[score], names[SOFTMAX]) for score in scores if score not in (SOFTMAX, "oracle")]
            for score, name in names.items():
                key = {"model": scorer.name, "detector": name}
                facts = {"accuracy": 1 - wrong.mean(), **failure_measures(scores[score], wrong)}
                measures.append({"seed": seed} | key | facts | {"errors_trained_on": trained_on.get(score, np.nan)})
                aurocs[name].append(Measure.auroc(scores[score][wrong], wrong, scores[score][~wrong], ~wrong))
                if seed == setup.seeds[0] and score != "oracle":
                    curves.append(pd.DataFrame(key | failure_curves(scores[score], wrong)))
                if seed == setup.seeds[0] and (
                    score in _CONFIDENCES or (score == "oracle" and scorer.method != "cusp")
                ):
                    counts = {
                        side: np.histogram(expit(-scores[score][rows]), _BINS)[0]
                        for side, rows in (("right", ~wrong), ("wrong", wrong))
                    }
                    histograms.append(
                        pd.DataFrame(key | {"confidence_from": _BINS[:-1], "confidence_to": _BINS[1:]} | counts)
                    )
    table = pd.DataFrame(measures)
    tables = {
        "failure": over_seeds(table, ["model", "detector"]),
        "failure_by_seed": table,
        "curves": pd.concat(curves),
    }
    leads = [
        {"detector": learned, "against": plain} | lead(list(map(operator.sub, aurocs[learned], aurocs[plain])))
        for learned, plain in rivals
        if learned in aurocs and plain in aurocs
    ]
    tables["leads"] = pd.DataFrame(leads)
    return Study(setup.record(), tables | {"histograms": pd.concat(histograms)})


def _scored(scorer: Scorer, recipe: Recipe) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, float]]:
    """Which predictions are wrong, the scores, and how many errors each learned one was trained on."""
    catalogue, test, own, trained_on = scorer.catalogue, scorer.test, {}, dict[str, float]()
    if scorer.training and scorer.method == "dirichlet":
        trained_on["dirichlet-tcp"] = scorer.training.confidence_errors or 0
    if scorer.training and catalogue.held_out:
        trained_on["cusp-cnn"] = round((1 - scorer.training.validation_accuracy) * len(catalogue.held_out))
    if scorer.method == "baseline" and catalogue.train and catalogue.sample.features is not None:
        own["ce-tcp"], trained_on["ce-tcp"] = plain_confidence(catalogue.model, catalogue.train, recipe)
    predictions, scores = scorer.read(test, *DETECTORS[scorer.method], **own)
    truth = replace(outputs_of(catalogue.model, test), assumed=torch.from_numpy(test.labels).to(catalogue.model.device))
    scores["oracle"] = (direct.cusp_mse if scorer.method == "cusp" else direct.max_softmax)(truth).cpu().numpy()
    return predictions != test.labels, scores, trained_on


def _names(scorer: Scorer, scores: dict[str, np.ndarray]) -> dict[str, str]:
    """The papers' for their own networks, and ours for the user's."""
    names = {score: name for score, name in DETECTORS[scorer.method].items() if score in scores}
    if scorer.prefix is None:
        return names | {"oracle": ORACLES[scorer.method]}
    return {score: scorer.prefix + score for score in names} | {"oracle": f"oracle: {scorer.prefix}with the true label"}
