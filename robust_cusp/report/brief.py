"""What the terminal and the Markdown summary say of a result. The page has the rest."""

from dataclasses import dataclass

from robust_cusp.evaluation.records import Finding
from robust_cusp.evaluation.results import Sweep
from robust_cusp.report import tables
from robust_cusp.report.overview import Overview, overview_of

_ALWAYS = ("gate", "comparison", "hardening", "inputs", "repaired-gradient", "repaired-score", "upper-bound")
_OVER_SEEDS = ("methods", "methods-detection", "against-softmax")


@dataclass(frozen=True)
class Brief:
    overview: Overview
    findings: list[Finding]
    tables: list[tables.Table]


def brief_of(sweep: Sweep, most: int) -> Brief:
    """With up to `most` epsilons in a table."""
    wanted = (*_ALWAYS, *_OVER_SEEDS * (len(sweep.trainings) > 1))
    findings = [
        finding
        for finding in sweep.record.findings
        if finding.id in wanted or (finding.severity != "info" and finding.id != "robustness")
    ]
    shown = [tables.results_table(sweep, most)]
    if not sweep.settings.review and sweep.claims_any_detector:
        shown.append(tables.detection_table(sweep, most=3))
    return Brief(overview_of(sweep), findings, shown)
