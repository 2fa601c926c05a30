"""A review of several threats: a row for each, and the share of images that survive them all."""

from typing import Any

from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.suites import Suite, counted_eps
from robust_cusp.evaluation.verdicts import accuracy_doubts
from robust_cusp.report import curves, style
from robust_cusp.report.brief import Brief
from robust_cusp.report.gates import OUTCOMES, plain_heading, tone_of
from robust_cusp.report.overview import KeyFigure, Overview, overview_of
from robust_cusp.report.steps import Step
from robust_cusp.report.strip import examples_of
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.tables import Table
from robust_cusp.report.threat_model import filed_under, untested
from robust_cusp.report.wording import interval, listed, measure_of, percent, threat_in_words
from robust_cusp.threats.epsilon import format_eps
from robust_cusp.threats.registry import THREATS

_MOST_STEPS = 2


def threat_title(sweep: Sweep) -> str:
    parts = [
        THREATS[sweep.norm].symbol,
        "masked" * bool(sweep.settings.mask),
        f"to {sweep.target}" * bool(sweep.target),
    ]
    return ", ".join(filter(None, parts))


def _withstood(sweep: Sweep, model: str) -> float:
    return float(sweep.curve(model).loc[counted_eps(sweep), "accuracy"])


def _threats_table(suite: Suite) -> Table:
    def cell(sweep: Sweep, model: str) -> str:
        value = percent(1 - _withstood(sweep, model) if sweep.target else _withstood(sweep, model))
        bound = ("≥ " if sweep.target else "≤ ") * bool(accuracy_doubts(sweep, model))
        return bound + value + " turned" * bool(sweep.target)

    models = list(suite.sweeps[0].models)
    rows = [
        [
            threat_title(sweep),
            OUTCOMES[str(sweep.record.verdict)] if sweep.record.gates or sweep.record.verdict != "pass" else "no gate",
            format_eps(counted_eps(sweep)),
            *(cell(sweep, model) for model in models),
        ]
        for sweep in suite.sweeps
    ]
    return Table("Each threat", ["Threat", "Verdict", "ε", *(models if models[1:] else ["Accuracy"])], rows, 2)


def suite_brief(suite: Suite) -> Brief:
    record, figures, sweeps = suite.record, {}, suite.sweeps
    widest = max(sweeps, key=lambda sweep: sweep.record.data.images)
    for row in suite.overall.to_dict("records"):
        clean, weakest = widest.plain_accuracy(row["model"]), min(sweeps, key=lambda one: _withstood(one, row["model"]))
        note = "may be far lower" if row["in_doubt"] else interval(row, "accuracy")
        note += "" if record.fail_under is None else f"; the gate is {100 * record.fail_under:g}%"
        figures[row["model"]] = [
            KeyFigure("Clean accuracy", percent(clean["accuracy"]), interval(clean, "accuracy")),
            KeyFigure("Survive every threat", "≤ " * row["in_doubt"] + percent(row["accuracy"]), note),
            KeyFigure("The worst threat", threat_title(weakest), f"at ε = {format_eps(counted_eps(weakest))}"),
        ]
    sentences = [f"{len(sweeps)} threats were tried on the same images, one at a time."] * (len(sweeps) > 1)
    for status, words in (
        ("fail", "A gate is missed under {}."),
        ("inconclusive", "The attacks may not have worked under {}."),
    ):
        if titles := [threat_title(sweep) for sweep in sweeps if sweep.record.verdict == status]:
            sentences.append(words.format(listed(titles)))
    if any(gate.eps is None and gate.status == "fail" for gate in record.gates):
        sentences.append("Too few images survive them all.")
    urgent = [sweep for sweep in sweeps if sweep.record.verdict != "pass"]
    steps = [
        Step(f"{threat_title(sweep)}: {step.text}", step.command)
        for sweep in urgent
        for step in overview_of(sweep).steps[:1]
    ]
    steps = steps[:_MOST_STEPS] or [Step("Open the worst threat's own report, in its folder beside this one.")]
    tone = tone_of(record.verdict, bool(record.gates))
    heading = plain_heading(record.verdict, bool(record.gates))
    return Brief(Overview(heading, tone, sentences, figures, steps), record.findings, [_threats_table(suite)])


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
    reviews = zip(suite.record.threats, suite.sweeps, strict=True)
    return {
        "models": list(suite.sweeps[0].models),
        "efforts": listed(dict.fromkeys(sweep.settings.effort for sweep in suite.sweeps)),
        "threats": _threats_table(suite),
        "examples": examples_of(*suite.sweeps)[:4],
        "reviews": [(name, threat_title(sweep), threat_in_words(sweep, counted_eps(sweep))) for name, sweep in reviews],
        "filed_under": filed_under(suite.sweeps[0]),
        "untested": untested(suite.sweeps),
    }
