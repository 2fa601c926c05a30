"""Gates and verdicts in words."""

from math import isnan

from robust_cusp.evaluation.records import FORMAT_VERSION, DataRecord, Finding, GateRecord, JudgedRecord, SweepRecord
from robust_cusp.evaluation.sample_size import Shortage
from robust_cusp.evaluation.verdicts import Gate
from robust_cusp.report.wording import percent
from robust_cusp.threats.epsilon import format_eps

# What each gate measures, and which way the truth may lie if the attack did not work.
_MEASURES = {
    "fail-under": ("worst-case accuracy", "far lower"),
    "max-undetected": ("the share wrong and unflagged", "far higher"),
    "max-target-rate": ("the target rate", "far higher"),
    "max-drop": ("the drop in accuracy", "another"),
}
_VERBS = {"pass": "passes", "fail": "fails", "inconclusive": "cannot pass"}
OUTCOMES = {"pass": "passed", "fail": "failed", "inconclusive": "inconclusive", "ungated": "ungated"}
TOO_FEW_IMAGES = "too-few-images"
"""Stands among a gate's reasons, beside the self-checks."""
_SHORTAGES = {
    "too few": "Even a perfect result on {distinct:,} distinct image{s} would not clear it: "
    "{needed:,} would settle it.",
    "sample": "The whole test set may still miss it, by a sample of {distinct:,} distinct image{s}: "
    "{needed:,} would settle it.",
    "copies": "It is met only because of copies: the {distinct:,} distinct image{s} miss it.",
    "unprovable": "No number of images can show that none ever falls.",
}


def plain_heading(record: JudgedRecord) -> str:
    words = f"Verdict: {OUTCOMES[record.status]}"
    if record.status == "ungated":
        return f"{words}, since no gate was set"
    if record.status == "pass" and record.format_version < FORMAT_VERSION:
        return f"{words}, by the weaker checks of robust-cusp {record.versions['robust-cusp']}"
    return words


def heading(record: SweepRecord) -> str:
    if record.hardening and record.status == "ungated":
        return "Trained, and the self-checks hold"
    words = plain_heading(record)
    if any(model.queries for model in record.models):
        words += f", within {record.settings.query_limit:,} queries an image"
    return words


def as_typed(name: str, limit: float, eps: float | None) -> str:
    return f"--{name} {limit:g}" + ("" if eps is None else f"@{format_eps(eps)}")


def _shortage_in_words(shortage: Shortage) -> str:
    return _SHORTAGES[shortage.cause].format(**vars(shortage), s="" if shortage.distinct == 1 else "s")


def gate_record(gate: Gate) -> GateRecord:
    status, (measure, truth) = gate.verdict.status, _MEASURES[gate.name]
    option = as_typed(gate.name, gate.limit, gate.eps if gate.is_at_one_eps else None)
    where = "on clean images" if gate.eps == 0 else f"at ε = {format_eps(gate.eps)}"
    measure, where = ("the share that survives every threat", "") if isnan(gate.eps) else (measure, where)
    if gate.value < 0:
        found = f"accuracy is {-100 * gate.value:.1f} points higher {where}"
    else:
        amount = f"{100 * gate.value:.1f} points" if gate.name == "max-drop" else percent(gate.value)
        found = (
            f"{measure} is {amount} ({round(gate.value * gate.images):,} of {gate.images:,} images) {where}".rstrip()
        )
    reasons, shortage = list(dict.fromkeys(check.id for check in gate.verdict.reasons)), gate.verdict.shortage
    if reasons:
        found += f", but the attack may not have worked, and the true figure may be {truth}"
    message = f"{gate.model} {_VERBS[status]} {option}: {found}."
    if shortage:
        reasons.append(TOO_FEW_IMAGES)
        message += f" {_shortage_in_words(shortage)}"
    return GateRecord(
        gate=gate.name,
        model=gate.model,
        value=gate.value,
        limit=gate.limit,
        eps=None if isnan(gate.eps) else gate.eps,
        is_at_one_eps=gate.is_at_one_eps,
        status=status,
        passed=status == "pass",
        reasons=reasons,
        images_needed=shortage.needed if shortage else None,
        message=message,
    )


def gate_finding(gate: GateRecord) -> Finding:
    return Finding("gate", "info" if gate.passed else "critical", gate.message)


def copies_findings(data: DataRecord) -> list[Finding]:
    if not data.copies:
        return []
    message = (
        f"{len(data.copies):,} of the images in {data.name} are exact copies of others. They count in the shares, but "
        "only once in intervals, and toward the images that a pass needs."
    )
    return [Finding("copies", "warning", message)]
