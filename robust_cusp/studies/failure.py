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
from robust_cusp.evaluation.results import Study
from robust_cusp.scores import direct
from robust_cusp.scores.catalogue import outputs_of
from robust_cusp.studies.setup import Setup, over_seeds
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
_BINS = np.linspace(0, 1, 21)


def run(setup: Setup) -> Study:
    test, measures, curves, histograms = setup.test, [], [], []
    aurocs: dict[str, list[Measure]] = defaultdict(list)
    for seed in setup.seeds:
        for method in setup.methods:
            # The slides' networks have no surrogate layer.
            scorer = setup.model(method, seed, surrogate=method == "cusp" or setup.recipe.backbone == "preact-resnet18")
            own, trained_on = {}, {"dirichlet-tcp": scorer.saved.training.confidence_errors}
            if method == "baseline":
                own["ce-tcp"], trained_on["ce-tcp"] = plain_confidence(
                    scorer.catalogue.model, setup.data.train, replace(setup.recipe, seed=seed)
                )
            if method == "cusp":
                trained_on["cusp-cnn"] = round(
                    (1 - scorer.saved.training.validation_accuracy) * len(setup.data.validation)
                )
            predictions, scores = scorer.read(test, *DETECTORS[method], **own)
            wrong = predictions != test.labels
            output = outputs_of(scorer.catalogue.model, test)
            truth = replace(output, assumed=torch.from_numpy(test.labels).to(setup.runtime.device))
            scores["oracle"] = (direct.cusp_mse if method == "cusp" else direct.max_softmax)(truth).cpu().numpy()
            for score, name in (DETECTORS[method] | {"oracle": ORACLES[method]}).items():
                key = {"model": method, "detector": name}
                facts = {"accuracy": 1 - wrong.mean(), **failure_measures(scores[score], wrong)}
                measures.append({"seed": seed} | key | facts | {"errors_trained_on": trained_on.get(score, np.nan)})
                aurocs[name].append(Measure.auroc(scores[score][wrong], wrong, scores[score][~wrong], ~wrong))
                if seed == setup.seeds[0] and score != "oracle":
                    curves.append(pd.DataFrame(key | failure_curves(scores[score], wrong)))
                if seed == setup.seeds[0] and name.endswith(("TCP", "MCP")):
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
        for learned, plain in RIVALS
        if learned in aurocs and plain in aurocs
    ]
    tables["leads"] = pd.DataFrame(leads)
    return Study(setup.record(), tables | {"histograms": pd.concat(histograms)})
