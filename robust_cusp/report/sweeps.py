"""The figures and the contents of a sweep's page."""

from collections import defaultdict
from typing import Any

from robust_cusp.attacks.checks.kinds import KINDS, settled
from robust_cusp.attacks.registry import ADAPTIVE, WORST_CASE
from robust_cusp.evaluation.metrics import RELIABLE_CATCH
from robust_cusp.evaluation.records import Finding
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.seeds import SeedSweep
from robust_cusp.evaluation.verdicts import decide
from robust_cusp.report import curves, score_plots, tables
from robust_cusp.report.classes import classes_figure, classes_table
from robust_cusp.report.detectors import detector_row
from robust_cusp.report.gallery import gallery_figure
from robust_cusp.report.hardening import epochs_table
from robust_cusp.report.leads import leads_table
from robust_cusp.report.strip import examples_of
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.threat_model import filed_under, untested
from robust_cusp.report.wording import threat_in_words

# The section of the page that holds each kind of finding. Any other is a caveat, near the top.
_SECTIONS = {
    **dict.fromkeys(["robustness", "upper-bound"], "told otherwise"),
    **dict.fromkeys(KINDS, "checks"),
    **dict.fromkeys(["comparison", "one-seed", "methods"], "models"),
    **dict.fromkeys(["detector", "against-softmax", "methods-detection", "learned-confidence-loses"], "detection"),
    **dict.fromkeys(["inputs", "quick-setting"], "inputs"),
    "gate": "gates",
    "hardening": "hardening",
}


def sweep_figures(sweep: Sweep) -> dict[str, CaptionedFigure]:
    drawn: dict[str, CaptionedFigure | None] = {"accuracy": curves.overview_figure(sweep)}
    if not sweep.settings.review:
        drawn = {"overview": drawn["accuracy"], "accuracy": curves.accuracy_figure(sweep)}
    elif curves.attacks_of(sweep):
        drawn["attacks"] = curves.accuracy_figure(sweep)
    drawn["detection"] = curves.detection_figure(sweep)
    if isinstance(sweep, SeedSweep):
        drawn["difference"] = curves.difference_figure(sweep)
    else:
        drawn |= {"queries": curves.queries_figure(sweep), "gallery": gallery_figure(sweep)}
        if drawn["detection"]:
            cells = score_plots.cells(sweep)
            drawn["scores"] = score_plots.distributions_figure(sweep, cells)
            drawn["roc"] = score_plots.roc_figure(sweep, cells)
        if sweep.settings.review and not sweep.target:
            drawn["classes"] = classes_figure(sweep)
    return {name: figure for name, figure in drawn.items() if figure}


def sweep_context(sweep: Sweep) -> dict[str, Any]:
    settings = sweep.settings
    findings: dict[str, list[Finding]] = defaultdict(list)
    for finding in sweep.record.findings:
        findings[_SECTIONS.get(finding.id, "caveats")].append(finding)
    context: dict[str, Any] = {
        "findings": findings,
        "examples": examples_of(sweep),
        "has_effort": any({WORST_CASE, ADAPTIVE} & set(model.attacks) for model in sweep.record.models),
        "has_panels": bool(curves.attacks_of(sweep)[not settings.review :]),
        "results": tables.results_table(sweep, most=12 if settings.review else 8),
        "classes": [classes_table(sweep, model) for model in sweep.models if settings.review],
        "claims_detector": sweep.claims_any_detector,
        "reliable_catch": RELIABLE_CATCH,
        "detection": tables.detection_table(sweep),
        "against_softmax": leads_table("Its own score minus the largest softmax", sweep.against_softmax, sweep),
        "checks": {
            name: settled(check for one in sweep.trainings for check in one.models[name].checks)
            for name in sweep.models
        },
        "outsiders": [model for model in sweep.record.models if model.queries],
        "query_limit": settings.query_limit,
        "reach": threat_in_words(sweep, max(settings.eps)),
        "epochs": sweep.record.hardening and epochs_table(sweep.record.hardening),
        "target": sweep.target,
        "untested": untested([sweep]),
        "filed_under": filed_under(sweep),
    }
    if isinstance(sweep, SeedSweep):
        methods = leads_table(f"Each method minus {next(iter(sweep.models))}", sweep.methods, sweep)
        return context | {"methods": methods, "detectors": [], "mistakes": None}
    # The table of detectors says the same of those that nobody need be warned of.
    findings["detection"] = [one for one in findings["detection"] if (one.id, one.severity) != ("detector", "info")]
    verdicts = (verdict for verdict in decide(sweep).detectors if verdict.aimed_at or context["claims_detector"])
    detectors = [detector_row(sweep, verdict) for verdict in verdicts if not sweep.models[verdict.model].queries]
    return context | {"methods": None, "detectors": detectors, "mistakes": tables.mistakes_table(sweep)}
