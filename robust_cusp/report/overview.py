"""A sweep's first screen, which the page, the terminal and the Markdown summary share."""

from dataclasses import dataclass

from robust_cusp.evaluation.records import Status
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.settings import each_limit
from robust_cusp.evaluation.verdicts import accuracy_doubts, counted_doubts
from robust_cusp.report.gates import heading
from robust_cusp.report.hardening import hardening_headlines
from robust_cusp.report.headlines import headlines
from robust_cusp.report.steps import Step, next_steps
from robust_cusp.report.tables import Table
from robust_cusp.report.wording import interval, percent, threat_in_words
from robust_cusp.threats.epsilon import format_eps


@dataclass(frozen=True)
class KeyFigure:
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Overview:
    heading: str
    verdict: Status
    sentences: list[str]
    figures: dict[str, list[KeyFigure]]
    """For each model, under the same labels."""
    steps: list[Step]

    @property
    def table(self) -> Table:
        rows = [[same[0].label, *(one.value for one in same)] for same in zip(*self.figures.values(), strict=True)]
        return Table("", ["", *self.figures], rows)


def overview_of(sweep: Sweep) -> Overview:
    record, eps = sweep.record, leading_eps(sweep)
    doubts = {model: checks[0] for model in sweep.models if (checks := counted_doubts(sweep, model))}
    known = dict.fromkeys(
        f"sees only the {model.access}" if model.queries else "knows the weights" for model in record.models
    )
    threat = f"The attacker {' or '.join(known)}, and may {threat_in_words(sweep, eps)}."
    return Overview(
        heading(record),
        record.status,
        [*(hardening_headlines(sweep, record.hardening) if record.hardening else headlines(sweep, doubts)), threat],
        {model: _key_figures(sweep, model, eps) for model in sweep.models},
        next_steps(sweep, eps, doubts),
    )


def halving_eps(sweep: Sweep, model: str) -> float | None:
    """The smallest of the run that leaves at most half of the clean accuracy."""
    curve, half = sweep.curve(model)["accuracy"], (1 if sweep.target else sweep.clean_accuracy(model)["accuracy"]) / 2
    return next((float(eps) for eps, accuracy in curve.items() if accuracy <= half and half), None)


def leading_eps(sweep: Sweep) -> float:
    """That of the gate that decided the verdict; with no gate, the first that halves every model's accuracy."""
    largest = sweep.settings.eps[-1]
    if sweep.record.hardening:
        return sweep.record.hardening.eps
    if gates := sweep.record.gates:
        return next(gate for gate in gates if gate.status == sweep.record.verdict).eps or largest
    return max(halving_eps(sweep, model) or largest for model in sweep.models)


def _key_figures(sweep: Sweep, model: str, eps: float) -> list[KeyFigure]:
    settings, doubted, at = sweep.settings, bool(accuracy_doubts(sweep, model)), f"at ε = {format_eps(eps)}"
    clean = sweep.plain_accuracy(model) if sweep.target else sweep.clean_accuracy(model)
    attacked = sweep.as_shown(sweep.curve(model).loc[eps])
    label, bound, truth, gate, strictest = (
        (f"Turned into {sweep.target}", "≥", "higher", settings.max_target_rate, min)
        if sweep.target
        else ("Under attack", "≤", "lower", settings.fail_under, max)
    )
    limits = [limit for limit, named in each_limit(gate) if named in (None, eps)]
    note = f"may be far {truth}" if doubted else interval(attacked, "accuracy")
    figures = [
        KeyFigure("Clean accuracy", percent(clean["accuracy"]), interval(clean, "accuracy")),
        KeyFigure(
            f"{label} {at}",
            f"{bound} " * doubted + percent(attacked["accuracy"]),
            note + (f"; the gate is {100 * strictest(limits):g}%" if limits else ""),
        ),
        _halving_figure(sweep, model, doubted),
    ]
    if sweep.claims_any_detector:
        label, slipped = f"Wrong with no alarm {at}", sweep.slipped(model)
        if eps not in slipped.index:
            return [*figures, KeyFigure(label, "–", "not tested")]
        ceilings = [limit for limit, named in each_limit(settings.max_undetected) if named in (None, eps)]
        note = f"at least, past {slipped.loc[eps, 'score']}"
        note += f"; the gate is {100 * min(ceilings):g}%" if ceilings else ""
        figures.append(KeyFigure(label, percent(slipped.loc[eps, "undetected_error"]), note))
    return figures


def _halving_figure(sweep: Sweep, model: str, doubted: bool) -> KeyFigure:
    label, epsilons = "Change that turns half" if sweep.target else "Change that halves accuracy", sweep.settings.eps
    if (eps := halving_eps(sweep, model)) is not None:
        below = [smaller for smaller in epsilons if 0 < smaller < eps and not doubted]
        note = f"not reached at {format_eps(below[-1])}" if below else "a smaller one may do"
        return KeyFigure(label, f"ε ≤ {format_eps(eps)}", note)
    if (
        doubted
        or not epsilons[-1]
        or not sweep.models[model].has_strong_attack
        or not sweep.curve(model)["accuracy"].any()
    ):
        return KeyFigure(label, "unknown", "these attacks cannot tell")
    return KeyFigure(label, f"ε > {format_eps(epsilons[-1])}", "the largest that was tried")
