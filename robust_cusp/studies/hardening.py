"""Does any method leave fewer images wrong and unflagged than adversarial training with max-softmax?"""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from robust_cusp.attacks.registry import ADAPTIVE, REVIEW_ATTACKS, WORST_CASE
from robust_cusp.evaluation.engine.sweep import Evaluation
from robust_cusp.evaluation.metrics import holm, paired_p_value
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.results import Study, Sweep
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.networks.network import Network
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.studies.setup import Setup, over_seeds
from robust_cusp.threats.registry import DEFAULT_THREAT, THREATS

DEFAULT_SAMPLES = 200
REFERENCE = ("baseline", "hardened")
_ALARM_COLUMNS = ["false_alarms", "undetected_error", "undetected_error_low", "undetected_error_high"]
_WITHIN_A_SEED = ("undetected_error_low", "undetected_error_high", "p_holm")


def run(setup: Setup) -> Study:
    norm = setup.options.norm or DEFAULT_THREAT
    trained = setup.recipe.adversarial_eps or THREATS[norm].typical_eps
    epsilons = setup.options.eps or (trained, min(2 * trained, THREATS[norm].largest_eps))
    settings = SweepSettings(
        tuple(sorted(set(epsilons))),
        REVIEW_ATTACKS,
        norm=norm,
        effort=setup.options.effort or SweepSettings.effort,
        samples=setup.samples,
        seed=setup.seeds[0],
    )
    variants: dict[str, dict[str, Any]] = {
        "plain": {"adversarial_eps": 0.0, "norm": Recipe.norm},
        "hardened": {"adversarial_eps": trained, "norm": norm},
        "dissolving": {"adversarial_eps": trained, "norm": norm, "dissolve": True},
    }
    dataset, sweeps = replace(setup.dataset, test=setup.dataset.test[setup.data.test.positions]), []
    for seed in setup.seeds:
        candidates = [
            Candidate(
                LoadedModel.from_network(f"{method} {variant}", method, cast(Network, scorer.catalogue.model.module)),
                dataset,
                setup.data,
                just_trained=True,
            )
            for method in setup.methods
            for variant, changes in variants.items()
            for scorer in [setup.model(method, seed, None, variant, **changes)]
        ]
        sweeps.append(Evaluation(candidates, settings, setup.runtime.for_seed(seed)).run())
    table = pd.concat([_measures(sweep).assign(seed=seed) for seed, sweep in zip(setup.seeds, sweeps, strict=True)])
    summary = over_seeds(table.drop(columns=list(_WITHIN_A_SEED)), ["model", "training", "score", "eps"])
    tables = {"hardening": summary, "hardening_by_seed": table.reset_index(drop=True)}
    doubted = {name for sweep in sweeps for name, record in sweep.models.items() if record.doubts(*record.targets)}
    return Study(setup.record(trained_eps=trained, norm=norm, inconclusive=sorted(doubted)), tables, sweeps=sweeps)


def _measures(sweep: Sweep) -> pd.DataFrame:
    rows, accuracy = [], sweep.accuracy.set_index(["model", "attack", "eps"])["accuracy"]

    alarms = sweep.alarms[sweep.alarms["attack"] == ADAPTIVE].set_index(["model", "eps"])

    def slipped(name: str, eps: float) -> np.ndarray:
        return sweep.undetected(name, sweep.rows(name, ADAPTIVE, eps), sweep.models[name].own_score)

    reference = " ".join(REFERENCE)
    for name, record in sweep.models.items():
        for eps in sweep.settings.eps:
            compared = name != reference and reference in sweep.models
            rows.append(
                dict(zip(("model", "training"), name.split(), strict=True))
                | {"score": record.own_score, "eps": eps, "clean_accuracy": accuracy[name, "clean", 0.0]}
                | {"worst_case_accuracy": accuracy[name, WORST_CASE, eps]}
                | alarms.loc[(name, eps), _ALARM_COLUMNS].to_dict()
                | {"p_holm": paired_p_value(slipped(name, eps), slipped(reference, eps)) if compared else np.nan}
            )
    table = pd.DataFrame(rows)
    tested = table["p_holm"].notna()
    table.loc[tested, "p_holm"] = holm(table.loc[tested, "p_holm"].to_numpy())
    return table
