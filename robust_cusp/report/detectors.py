"""Whether a score can be relied on as an attack detector. Only the adaptive attack's results count."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from robust_cusp.report.wording import budget, interval, percent
from robust_cusp.results import Sweep

RELIABLE_CATCH = 0.9


@dataclass(frozen=True)
class DetectorVerdict:
    model: str
    score: str
    answer: str
    """yes, no, undecided or not tested."""
    reason: str
    threshold: str
    false_alarms: float
    aimed_at: bool


def adaptive_rows(sweep: Sweep, model: str, score: str) -> pd.DataFrame:
    """By epsilon. For a score that was not the target, the attack on the model's own score sets a limit on its
    worth."""
    alarms, facts = sweep.alarms, sweep.models[model]
    if score in facts["targets"] or not facts["targets"]:
        return alarms[(alarms["model"] == model) & (alarms["attack"] == "adaptive") & (alarms["score"] == score)]
    samples = sweep.samples
    attacked = samples[(samples["model"] == model) & samples["target_score"].isin(facts["targets"][:1])]
    return pd.DataFrame({"eps": eps} | sweep.detection_of(model, rows, score) for eps, rows in attacked.groupby("eps"))


def detector_verdicts(sweep: Sweep) -> list[DetectorVerdict]:
    verdicts = []
    for model, facts in sweep.models.items():
        clean = sweep.clean[model]
        for score in facts["scores"]:
            aimed = score in facts["targets"]
            answer, reason = _answer(adaptive_rows(sweep, model, score), score, aimed, sweep.settings["norm"])
            if answer == "yes" and score in facts["flat_scores"]:
                answer, reason = (
                    "undecided",
                    "It caught the attacks, but it has no gradient, so they could hardly aim at it.",
                )
            thresholds = clean[f"{score}_threshold"]
            shown = " or ".join(f"{value:.3g}" for value in sorted(thresholds.unique()))
            verdicts.append(
                DetectorVerdict(model, score, answer, reason, shown, (clean[score] > thresholds).mean(), aimed)
            )
    return verdicts


def _answer(rows: pd.DataFrame, score: str, aimed: bool, norm: str) -> tuple[str, str]:
    not_tested = "not tested", f"No attack aimed at it. Run the adaptive attack with --scores {score}."
    if rows.empty:
        return not_tested
    rows = rows[rows["n_adversarial"] > 0]

    def caught(row: Any) -> str:
        return (
            f"At {budget(norm, row['eps'])} it caught {percent(row['tpr_at_5fpr'])} of {row['n_adversarial']:.0f} "
            f"successful attacks (95% interval {interval(row, 'tpr_at_5fpr')})"
        )

    if (beaten := rows[rows["tpr_at_5fpr_high"] < RELIABLE_CATCH]).size:
        worst = beaten.iloc[::-1].sort_values("tpr_at_5fpr", kind="stable").iloc[0]
        return "no", caught(worst) + ("." if aimed else ", though they were aimed at another score.")
    if not aimed:
        return not_tested
    if rows.empty:
        return "undecided", "No attack succeeded, so there was nothing to catch."
    worst = rows.sort_values("tpr_at_5fpr").iloc[0]
    if rows["tpr_at_5fpr"].min() >= RELIABLE_CATCH and rows.iloc[-1]["tpr_at_5fpr_low"] >= RELIABLE_CATCH:
        return "yes", f"{caught(worst)}, and never a smaller share. This holds for the epsilons and attacks tested."
    return "undecided", f"{caught(worst)}. More images would show whether it reaches {RELIABLE_CATCH:.0%}."
