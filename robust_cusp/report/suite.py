"""A review of several threats: a row for each, and the share of images that survive them all."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from robust_cusp.evaluation.records import Finding
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.suites import Suite
from robust_cusp.evaluation.verdicts import accuracy_doubts, counted_doubts, worst_status
from robust_cusp.report import curves, style
from robust_cusp.report.brief import Brief
from robust_cusp.report.gates import OUTCOMES, TOO_FEW_IMAGES, gate_finding, gate_record, plain_heading
from robust_cusp.report.overview import KeyFigure, Overview, overview_of
from robust_cusp.report.steps import Step, more_images
from robust_cusp.report.strip import examples_of
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.tables import Table
from robust_cusp.report.threat_model import filed_under, untested
from robust_cusp.report.wording import interval, listed, measure_of, percent, threat_in_words
from robust_cusp.threats.epsilon import format_eps
from robust_cusp.threats.registry import THREATS

_MOST_STEPS = 2
_OF_THE_DATA = ("inputs", "copies")
"""Findings that every threat's review repeats."""


def threat_title(sweep: Sweep) -> str:
    parts = [
        THREATS[sweep.norm].symbol,
        "masked" * bool(sweep.settings.mask),
        f"to {sweep.target}" * bool(sweep.target),
    ]
    return ", ".join(filter(None, parts))


def conclude_suite(suite: Suite) -> None:
    """Add `verdict`, `gates` and `findings` to its record, from its concluded reviews."""
    gates = [gate_record(gate) for gate in suite.overall_gates()]
    verdict = worst_status([*(gate.status for gate in gates), *(sweep.record.status for sweep in suite.sweeps)])
    findings = [gate_finding(gate) for gate in gates]
    for sweep, eps in suite.counted:
        title = threat_title(sweep)
        gates += [
            gate.model_copy(update={"model": f"{gate.model}, {title}", "message": f"{title}: {gate.message}"})
            for gate in sweep.record.gates
        ]
        findings += [
            replace(finding, message=f"{title}: {finding.message}")
            for finding in sweep.record.findings
            if finding.id == "gate" or (finding.severity != "info" and finding.id not in ("robustness", *_OF_THE_DATA))
        ]
        if eps < sweep.settings.eps[-1]:
            message = f"{title}: an earlier release counted it at ε = {format_eps(eps)}, and not at its largest size."
            findings.append(Finding("earlier-release", "warning", f"{message} Repeat the run."))
    findings += [finding for finding in suite.sweeps[0].record.findings if finding.id in _OF_THE_DATA]
    suite.record.verdict, suite.record.gates, suite.record.findings = verdict, gates, findings


def _withstood(sweep: Sweep, eps: float, model: str) -> float:
    return float(sweep.curve(model).loc[eps, "accuracy"])


def _threats_table(suite: Suite) -> Table:
    def cell(sweep: Sweep, eps: float, model: str) -> str:
        value = percent(1 - _withstood(sweep, eps, model) if sweep.target else _withstood(sweep, eps, model))
        bound = ("≥ " if sweep.target else "≤ ") * bool(accuracy_doubts(sweep, model))
        return bound + value + " turned" * bool(sweep.target)

    models = list(suite.sweeps[0].models)
    rows = [
        [
            threat_title(sweep),
            OUTCOMES[sweep.record.status],
            format_eps(eps),
            *(cell(sweep, eps, one) for one in models),
        ]
        for sweep, eps in suite.counted
    ]
    return Table("Each threat", ["Threat", "Verdict", "ε", *(models if models[1:] else ["Accuracy"])], rows, 2)


def _key_figures(suite: Suite, row: dict[str, Any]) -> list[KeyFigure]:
    """For one row of `overall`."""
    model, limit = row["model"], suite.record.fail_under
    clean = suite.widest.plain_accuracy(model)
    weakest, eps = min(suite.counted, key=lambda counted: _withstood(counted[0], counted[1], model))
    note = "may be far lower" if row["in_doubt"] else interval(row, "accuracy")
    note += "" if limit is None else f"; the gate is {100 * limit:g}%"
    return [
        KeyFigure("Clean accuracy", percent(clean["accuracy"]), interval(clean, "accuracy")),
        KeyFigure("Survive every threat", "≤ " * row["in_doubt"] + percent(row["accuracy"]), note),
        KeyFigure("The worst threat", threat_title(weakest), f"at ε = {format_eps(eps)}"),
    ]


def _sentences(suite: Suite) -> Iterator[str]:
    sweeps, gates = suite.sweeps, suite.record.gates
    if len(sweeps) > 1:
        yield f"{len(sweeps)} threats were tried on the same images, one at a time."
    if failed := [threat_title(sweep) for sweep in sweeps if sweep.record.status == "fail"]:
        yield f"A gate is missed under {listed(failed)}."
    unsettled = (sweep for sweep in sweeps if sweep.record.status == "inconclusive")
    if doubted := [threat_title(one) for one in unsettled if any(counted_doubts(one, model) for model in one.models)]:
        yield f"The attacks may not have worked under {listed(doubted)}."
    if any(gate.eps is None and gate.status == "fail" for gate in gates):
        yield "Too few images survive them all."
    if any(TOO_FEW_IMAGES in gate.reasons for gate in gates):
        yield "A gate is met on these images, but they are too few for a pass."


def suite_brief(suite: Suite) -> Brief:
    record = suite.record
    figures = {row["model"]: _key_figures(suite, row) for row in suite.overall.to_dict("records")}
    steps = more_images([gate for gate in record.gates if gate.eps is None], suite.widest.not_drawn() > 0)
    steps += [
        Step(f"{threat_title(sweep)}: {step.text}", step.command)
        for sweep in suite.sweeps
        if sweep.record.blocks_release
        for step in overview_of(sweep).steps[:1]
    ]
    steps = steps[:_MOST_STEPS] or [Step("Open the worst threat's own report, in its folder beside this one.")]
    overview = Overview(plain_heading(record), record.status, list(_sentences(suite)), figures, steps)
    return Brief(overview, record.findings, [_threats_table(suite)])


def suite_figures(suite: Suite) -> dict[str, CaptionedFigure]:
    figure, panels = style.wrapped_grid(len(suite.sweeps), most=3, sharey=True, height=2.0)
    colours = style.colours(suite.sweeps[0].models)
    for axes, sweep in zip(panels, suite.sweeps, strict=True):
        curves.draw_curves(axes, *curves.curves_of(sweep))
        axes.set(title=style.text(threat_title(sweep)), ylabel=measure_of(sweep))
    entries: dict[str, dict[str, Any]] = {model: {"color": colour, "marker": "o"} for model, colour in colours.items()}
    style.legend(
        figure, entries | ({"gate": curves.GATE_MARK} if any(one.record.gates for one in suite.sweeps) else {})
    )
    return {"accuracy": CaptionedFigure(figure, "Each threat's curve", "Bands are 95% intervals.")}


def suite_context(suite: Suite) -> dict[str, Any]:
    reviews = zip(suite.record.threats, suite.counted, strict=True)
    return {
        "models": list(suite.sweeps[0].models),
        "efforts": listed(dict.fromkeys(sweep.settings.effort for sweep in suite.sweeps)),
        "threats": _threats_table(suite),
        "examples": examples_of(*suite.sweeps)[:4],
        "reviews": [(name, threat_title(sweep), threat_in_words(sweep, eps)) for name, (sweep, eps) in reviews],
        "filed_under": filed_under(suite.sweeps[0]),
        "untested": untested(suite.sweeps),
    }
