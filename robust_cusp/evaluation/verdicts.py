"""The verdict. A break is proof; that none was found counts only if the attack could work, and on enough images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pandas as pd

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.attacks.registry import ADAPTIVE, TRANSFER, WORST_CASE
from robust_cusp.evaluation.detectors import DetectorVerdict, detector_verdict
from robust_cusp.evaluation.metrics import SIGNIFICANT
from robust_cusp.evaluation.records import Status
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.sample_size import Shortage, share_shortage
from robust_cusp.evaluation.settings import each_limit


@dataclass(frozen=True)
class Verdict:
    status: Status
    reasons: tuple[Check, ...] = ()
    """The failed checks that leave it inconclusive."""
    shortage: Shortage | None = None
    """Why its images cannot give a pass."""

    @classmethod
    def of_gate(cls, met: bool, doubts: tuple[Check, ...], shortage: Shortage | None) -> "Verdict":
        if not met:
            return cls("fail")
        return cls("inconclusive", doubts, shortage) if doubts or shortage else cls("pass")

    @classmethod
    def without_gate(cls, doubts: tuple[Check, ...]) -> "Verdict":
        return cls("inconclusive", doubts) if doubts else cls("ungated")


@dataclass(frozen=True)
class Gate:
    name: str
    model: str
    limit: float
    eps: float
    is_at_one_eps: bool
    value: float
    images: int
    verdict: Verdict


@dataclass(frozen=True)
class Outcome:
    status: Status
    """The worst gate's. With no gate, whether every figure has grounds."""
    gates: list[Gate]
    detectors: list[DetectorVerdict]
    leads: pd.DataFrame
    """The significant rows of the comparison. `stands` is false where the model ahead may only have hidden its
    weaknesses better."""


def decide(sweep: Sweep) -> Outcome:
    detectors = [
        detector_verdict(sweep, model, score) for model, record in sweep.models.items() for score in record.scores
    ]
    gates = gates_of(sweep)
    verdicts = [gate.verdict for gate in gates] or [
        *(Verdict.without_gate(accuracy_doubts(sweep, model)) for model in sweep.models),
        *(Verdict.without_gate(detector.doubts) for detector in detectors),
    ]
    return Outcome(worst_status(verdict.status for verdict in verdicts), gates, detectors, _leads(sweep))


def counted_doubts(sweep: Sweep, model: str) -> tuple[Check, ...]:
    """The failed checks on a model that keep its figures, or the verdict, from standing. The most telling first."""
    doubts = [*accuracy_doubts(sweep, model)]
    for one in sweep.trainings:
        if gates := gates_of(one):
            doubts += [check for gate in gates if gate.model == model for check in gate.verdict.reasons]
        else:
            verdicts = (detector_verdict(one, model, score) for score in one.models[model].scores)
            doubts += [check for verdict in verdicts for check in verdict.doubts]
    return tuple(doubts)


def worst_status(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=get_args(Status).index)


def accuracy_doubts(sweep: Sweep, model: str) -> tuple[Check, ...]:
    """None where no image survived: an accuracy of 0 is exact, however it was reached."""
    return tuple(
        check
        for one in sweep.trainings
        if one.curve(model).query("eps > 0")["accuracy"].any()
        for check in one.models[model].doubts()
    )


def gates_of(sweep: Sweep) -> list[Gate]:
    return [gate for model in sweep.models for gate in _gates(sweep, model)]


def _gates(sweep: Sweep, model: str) -> Iterator[Gate]:
    images, record = len(sweep.clean[model]), sweep.models[model]

    def withstood(named: float | None) -> tuple[float, np.ndarray]:
        eps = held_at(sweep.curve(model), named, "accuracy", lowest=True)[0]
        return eps, ~(sweep.breaks_of(model)["breaking_eps"] <= eps).to_numpy()

    def shortage(good: np.ndarray, least: float) -> Shortage | None:
        return share_shortage(good[sweep.distinct], least, sweep.not_drawn())

    for limit, named in each_limit(sweep.settings.fail_under):
        eps, good = withstood(named)
        verdict = Verdict.of_gate((value := float(good.mean())) >= limit, record.doubts(), shortage(good, limit))
        yield Gate("fail-under", model, limit, eps, named is not None, value, images, verdict)
    for limit, named in each_limit(sweep.settings.max_target_rate):
        eps, good = withstood(named)
        verdict = Verdict.of_gate((value := float((~good).mean())) <= limit, record.doubts(), shortage(good, 1 - limit))
        yield Gate("max-target-rate", model, limit, eps, named is not None, value, images, verdict)
    for limit, named in each_limit(sweep.settings.max_undetected):
        eps, value = held_at(slipped := sweep.slipped(model), named, "undetected_error")
        attacked, score = sweep.rows(model, ADAPTIVE, eps), slipped.loc[eps, "score"]
        good = ~sweep.undetected(model, attacked[attacked["target_score"] == score], score)
        verdict = Verdict.of_gate(value <= limit, record.doubts(*record.targets), shortage(good, 1 - limit))
        yield Gate("max-undetected", model, limit, eps, named is not None, value, images, verdict)


def held_at(rows: pd.DataFrame, named: float | None, column: str, lowest: bool = False) -> tuple[float, float]:
    """The epsilon that decides a gate, and the value there. `rows` go by epsilon; of equals, the largest decides."""
    values = rows[column].iloc[::-1]
    eps = named if named is not None else values.idxmin() if lowest else values.idxmax()
    return float(eps), float(values[eps])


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
