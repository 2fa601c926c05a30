"""A detector's verdict in words."""

from dataclasses import dataclass

from robust_cusp.evaluation.detectors import DetectorVerdict
from robust_cusp.evaluation.metrics import RELIABLE_CATCH
from robust_cusp.evaluation.results import Sweep, is_flagged
from robust_cusp.report.wording import eps_text, interval, percent


@dataclass(frozen=True)
class DetectorRow:
    model: str
    score: str
    answer: str
    reason: str
    threshold: str
    false_alarms: float


def detector_row(sweep: Sweep, verdict: DetectorVerdict) -> DetectorRow:
    clean, score = sweep.clean[verdict.model], verdict.score
    thresholds = " or ".join(f"{value:.3g}" for value in sorted(clean[f"{score}_threshold"].unique()))
    is_a_finding = verdict.aimed_at and verdict.answer != "yes" and sweep.claims_detector(verdict.model)
    reason = "See below." if is_a_finding else detector_reason(verdict, sweep.norm)
    return DetectorRow(verdict.model, score, verdict.answer, reason, thresholds, is_flagged(clean, score).mean())


def detector_reason(verdict: DetectorVerdict, norm: str) -> str:
    if verdict.answer == "not tested":
        return f"No attack aimed at it. Run the adaptive attack with --scores {verdict.score}."
    if (row := verdict.worst) is None:
        caught = "No attack succeeded, so there was nothing to catch"
    else:
        caught = (
            f"At {eps_text(norm, row['eps'])} it caught {percent(row['tpr_at_5fpr'])} of {row['n_adversarial']:.0f} "
            f"successful attacks (95% interval {interval(row, 'tpr_at_5fpr')})"
        )
    if verdict.doubts:
        return f"{caught}. That is inconclusive, because the self-check {verdict.doubts[0].id} failed."
    if verdict.answer == "yes":
        return f"{caught}, and never a smaller share. This holds for the epsilons and attacks tested."
    if verdict.answer == "undecided" and row is not None:
        return f"{caught}. More images would show whether it reaches {RELIABLE_CATCH:.0%}."
    return caught + ("." if verdict.aimed_at else ", though they were aimed at another score.")
