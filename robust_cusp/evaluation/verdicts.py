"""Pass, fail or inconclusive. A break is proof; that no break was found counts only if the attack could work."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.attacks.registry import ADAPTIVE, TRANSFER, WORST_CASE
from robust_cusp.evaluation.detectors import DetectorVerdict, detector_verdict
from robust_cusp.evaluation.metrics import SIGNIFICANT
from robust_cusp.evaluation.records import Status
from robust_cusp.evaluation.results import Sweep


@dataclass(frozen=True)
class Verdict:
    status: Status
    reasons: tuple[Check, ...] = ()
    """The failed checks that leave it inconclusive."""

    @classmethod
    def of(cls, met: bool, doubts: tuple[Check, ...]) -> "Verdict":
        return cls("fail") if not met else cls("inconclusive", doubts) if doubts else cls("pass")


@dataclass(frozen=True)
class Gate:
    name: str
    model: str
    limit: float
    value: float
    images: int
    verdict: Verdict


@dataclass(frozen=True)
class Outcome:
    status: Status
    """The worst gate's. With no gate, pass means only that every figure has grounds."""
    gates: list[Gate]
    accuracy: dict[str, Verdict]
    """For each model, whether its accuracies under attack have grounds."""
    detectors: list[DetectorVerdict]
    leads: pd.DataFrame
    """The significant rows of the comparison. `stands` is false where the model ahead may only have hidden its
    weaknesses better."""


def decide(sweep: Sweep) -> Outcome:
    accuracy = {model: Verdict.of(True, accuracy_doubts(sweep, model)) for model in sweep.models}
    detectors = [
        detector_verdict(sweep, model, score) for model, record in sweep.models.items() for score in record.scores
    ]
    gates = [gate for model in sweep.models for gate in _gates(sweep, model)]
    verdicts = [gate.verdict for gate in gates] or [
        *accuracy.values(),
        *(Verdict.of(True, detector.doubts) for detector in detectors),
    ]
    return Outcome(worst_status(verdict.status for verdict in verdicts), gates, accuracy, detectors, _leads(sweep))


def worst_status(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=["pass", "inconclusive", "fail"].index)


def accuracy_doubts(sweep: Sweep, model: str) -> tuple[Check, ...]:
    """None where no image survived: an accuracy of 0 is exact, however it was reached."""
    curve = sweep.envelope[(sweep.envelope["model"] == model) & (sweep.envelope["eps"] > 0)]
    return sweep.models[model].doubts() if curve["accuracy"].any() else ()


def _gates(sweep: Sweep, model: str) -> Iterator[Gate]:
    """Each is held against the worst epsilon."""
    images = len(sweep.clean[model])
    if (limit := sweep.settings.fail_under) is not None:
        rows = sweep.accuracy[(sweep.accuracy["model"] == model) & (sweep.accuracy["attack"] == WORST_CASE)]
        value = float(rows["accuracy"].min())
        yield Gate("fail-under", model, limit, value, images, Verdict.of(value >= limit, sweep.models[model].doubts()))
    if (limit := sweep.settings.max_undetected) is not None:
        rows = sweep.alarms[(sweep.alarms["model"] == model) & (sweep.alarms["attack"] == ADAPTIVE)]
        value, doubts = float(rows["undetected_error"].max()), sweep.models[model].doubts(*sweep.models[model].targets)
        yield Gate("max-undetected", model, limit, value, images, Verdict.of(value <= limit, doubts))


def may_claim_a_lead(sweep: Sweep, model: str, attack: str, *scores: str) -> bool:
    """Nor where only its single attacks were misled, or the worst case is 0: their rows stay raw."""
    record = sweep.models[model]
    misled = any(check.escalates for check in record.checks) and not attack.startswith(WORST_CASE)
    return not (misled or (record.doubts(*scores) if scores else accuracy_doubts(sweep, model)))


def _leads(sweep: Sweep) -> pd.DataFrame:
    leads = sweep.comparison[sweep.comparison["p_holm"] < SIGNIFICANT]
    ahead = leads["model"].where(leads["accuracy_difference"] > 0, leads["reference"])
    erased = [
        _transferred_share(sweep, model, lead) > abs(lead.accuracy_difference) / 2
        for model, lead in zip(ahead, leads.itertuples(), strict=True)
    ]
    grounded = [may_claim_a_lead(sweep, model, attack) for model, attack in zip(ahead, leads["attack"], strict=True)]
    hidden = ~np.array(grounded, bool) | np.array(erased, bool)
    return leads.assign(ahead=ahead, stands=~hidden | (leads["attack"] == "clean") | (leads["eps"] == 0))


def _transferred_share(sweep: Sweep, model: str, lead: Any) -> float:
    """Of the images that stood in this row of the comparison, but fell to another model's attack of that size."""
    breaks = sweep.breaks[sweep.breaks["model"] == model]
    fell = (breaks["broken_by"] == TRANSFER) & (breaks["breaking_eps"] <= lead.eps) & (lead.norm == sweep.norm)
    return float((fell.to_numpy(bool) & sweep.right[model, lead.attack, lead.norm, lead.eps]).mean())
