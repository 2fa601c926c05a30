"""Whether a score can be relied on as an attack detector. Only the adaptive attack's results count."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.attacks.registry import ADAPTIVE
from robust_cusp.evaluation.metrics import RELIABLE_CATCH
from robust_cusp.evaluation.results import Sweep

Answer = Literal["yes", "no", "undecided", "not tested"]


@dataclass(frozen=True)
class DetectorVerdict:
    model: str
    score: str
    answer: Answer
    aimed_at: bool
    worst: pd.Series | None = None
    """The row of `adaptive_rows` with the smallest share caught; None if no attack succeeded."""
    doubts: tuple[Check, ...] = ()
    """Why the attack may not have worked. Empty for a score that it beat all the same."""


def adaptive_rows(sweep: Sweep, model: str, score: str) -> pd.DataFrame:
    """By epsilon. For a score that was not the target, the attack on the model's own score sets a limit on its
    worth."""
    alarms, record = sweep.alarms, sweep.models[model]
    if score in record.targets or not record.targets:
        return alarms[(alarms["model"] == model) & (alarms["attack"] == ADAPTIVE) & (alarms["score"] == score)]
    samples = sweep.samples
    attacked = samples[(samples["model"] == model) & samples["target_score"].isin(record.targets[:1])]
    return pd.DataFrame({"eps": eps} | sweep.detection_of(model, rows, score) for eps, rows in attacked.groupby("eps"))


def detector_verdict(sweep: Sweep, model: str, score: str) -> DetectorVerdict:
    aimed, rows = score in sweep.models[model].targets, adaptive_rows(sweep, model, score)
    rows = rows[rows["n_adversarial"] > 0]
    if len(beaten := rows[rows["tpr_at_5fpr_high"] < RELIABLE_CATCH]):
        return DetectorVerdict(model, score, "no", aimed, _least_caught(beaten))
    if not aimed:
        return DetectorVerdict(model, score, "not tested", aimed)
    doubts = sweep.models[model].doubts(score)
    if rows.empty:
        return DetectorVerdict(model, score, "undecided", aimed, None, doubts)
    holds = min(rows["tpr_at_5fpr"].min(), rows.iloc[-1]["tpr_at_5fpr_low"]) >= RELIABLE_CATCH and not doubts
    return DetectorVerdict(model, score, "yes" if holds else "undecided", aimed, _least_caught(rows), doubts)


def _least_caught(rows: pd.DataFrame) -> pd.Series:
    """Of equals, the one at the largest epsilon, which rests on the most attacks."""
    return rows.iloc[::-1].sort_values("tpr_at_5fpr", kind="stable").iloc[0]
